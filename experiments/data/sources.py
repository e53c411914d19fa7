"""Find a data set's file in the user's folder or in the cache, and download it into the cache if it is absent."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pooch

from experiments.data import DataError
from experiments.data.files import READ_ERRORS, in_any_case


@dataclasses.dataclass(frozen=True)
class Source:
    """One published file.

    Attributes:
        names: Its published name, then the names that it has when unpacked or repacked.
        folders: The subfolders in which people keep it. Downloads go to the first.
        urls: Where to get it, in the order to try.
        checksum: "ALGORITHM:DIGEST" of the published file.
    """

    names: tuple[str, ...]
    folders: tuple[str, ...]
    urls: tuple[str, ...]
    checksum: str

    def find(self, root: Path) -> Path | None:
        homes = [in_any_case(root, folder) for folder in self.folders]  # one may bear the name of the file in it
        paths = (in_any_case(folder, name) for folder in (*homes, root) for name in self.names)
        return next((path for path in paths if path.is_file() or (path.is_dir() and path not in homes)), None)

    def locate(self, data_dir: Path | None) -> Path:
        """The file under ``data_dir``; without one, the file in the cache, downloaded if need be."""
        if data_dir is None:
            return self.find(cache_dir()) or self.download(cache_dir() / self.folders[0] / self.names[0])
        if path := self.find(data_dir):
            return path
        where = f"{data_dir} or {data_dir / self.folders[0]}" if data_dir.is_dir() else f"{data_dir}: no such folder"
        raise DataError(
            f"{self.names[0]} is not in {where}. Get it from {self.urls[0]}, or leave out --data-dir to download it."
        )

    @contextlib.contextmanager
    def reading(self, path: Path) -> Iterator[None]:
        """Report a failure to read ``path`` with its name and the address of a sound copy."""
        try:
            yield
        except READ_ERRORS as error:
            raise DataError(f"cannot use {path}: {error}. Replace it with {self.urls[0]}") from None

    def download(self, target: Path) -> Path:
        """Try each address. ``target`` appears only once it is whole and its checksum is right."""
        as_stored = {"headers": {"Accept-Encoding": "identity"}, "hooks": {"response": _keep_packed}}
        downloader = pooch.HTTPDownloader(progressbar=True, **as_stored)
        failures = []
        for url in self.urls:
            try:
                pooch.retrieve(url, self.checksum, target.name, target.parent, downloader=downloader)
                target.chmod(0o644)  # Pooch leaves it private, and a cache may be shared
                return target
            except (OSError, ValueError) as error:
                failures.append(f"{url}: {_first_cause(error)}")
        raise DataError(
            f"cannot download {target.name} ({'; '.join(failures)}). "
            f"Get it by hand, and put it in {target.parent} or in a folder that you name with --data-dir."
        )


def _keep_packed(response: Any, **options: Any) -> None:
    """Some servers label a .gz file as gzip-encoded. Unpacked on the way, it would miss its checksum."""
    response.raw.headers.pop("Content-Encoding", None)


def _first_cause(error: BaseException) -> BaseException:
    """Such as "Connection refused", without the three layers that the HTTP libraries put round it."""
    return _first_cause(error.__context__) if error.__context__ else error


def cache_dir() -> Path:
    if folder := os.environ.get("JAXCSO_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxcso"
