"""The checkpoint folder itself: what may name one, and the lock that gives it to one run at a time."""

import contextlib
import os
import pathlib
import re
import sys
from collections.abc import Iterator

from jaxcso._core import checks
from jaxcso.running import _processes

_LOCK = "jaxcso.lock"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # pathlib drops the second slash; one letter is a drive


def local_folder(checkpoint: str | os.PathLike[str] | None) -> pathlib.Path | None:
    checks.instance("checkpoint", checkpoint, str | os.PathLike | None, "the path of a folder")
    if checkpoint is None:
        return None
    if _URL.match(os.fspath(checkpoint)):
        raise ValueError(
            f"checkpoint is {checkpoint}, a URL, and saves go only to a file system. Mount the bucket and pass the "
            "path of the mount, or pass a local folder and copy it to the bucket."
        )
    return pathlib.Path(checkpoint).expanduser().absolute()


@contextlib.contextmanager
def claimed(folder: pathlib.Path) -> Iterator[str | None]:
    """Makes the folder and locks it. It yields None, or the reason why nothing can be written there."""
    with contextlib.ExitStack() as stack:
        busy, reason = False, None
        try:
            if _processes.is_first():
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(folder / _LOCK))
        except BlockingIOError:
            busy = True
        except OSError as error:
            reason = str(error)
        busy, unwritable = _processes.votes(busy, reason is not None)[0]
        if busy:
            raise ValueError(
                f"checkpoint is {folder}, which another run is using. Wait for that run to end, or pass another folder."
            )
        yield (reason or "process 0 has the error") if unwritable else None


@contextlib.contextmanager
def _locked(path: pathlib.Path) -> Iterator[None]:
    """The system drops this lock when the process dies, so a file that a killed run leaves means nothing."""
    while True:
        with path.open("a") as file:
            _lock(file.fileno())
            if not _is_at(file.fileno(), path):  # its last holder removed it meanwhile
                continue
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    path.unlink()
            return


def _lock(descriptor: int) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # some cluster file systems have no locks, and runs on them must go on
            pass


def _is_at(descriptor: int, path: pathlib.Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
