"""Read files, archives, text and images, however they are packed."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePath, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

READ_ERRORS = (OSError, EOFError, ValueError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".webp"}


def read_bytes(path: Path) -> bytes:
    """The decompressed content. The first bytes decide, since browsers unpack files and keep their names."""
    if path.is_dir():  # some unpackers wrap a lone file in a folder of the same name
        inside = [child for child in path.iterdir() if not is_hidden([child.name])]
        if len(inside) != 1:
            raise ValueError("it is a folder, not a file")
        return read_bytes(inside[0])
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        return gzip.decompress(content)
    if content.startswith(b"BZh"):
        return bz2.decompress(content)
    if content.startswith(b"\xfd7zXZ"):
        return lzma.decompress(content)
    return content


def read_tree(path: Path) -> dict[PurePosixPath, bytes]:
    """The visible files of a folder, a zip or a tar archive, sorted by name. Each name starts with ``path``'s own."""
    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file.read_bytes() for file in visible_files(path)}
    elif (content := read_bytes(path)).startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as zipped:
            files = {entry.filename: zipped.read(entry) for entry in zipped.infolist() if not entry.is_dir()}
    elif tarfile.is_tarfile(io.BytesIO(content)):
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            files = {entry.name: file.read() for entry in tar if entry.isfile() and (file := tar.extractfile(entry))}
    else:
        raise ValueError("it is neither a zip nor a tar archive")
    names = {PurePosixPath(name.replace("\\", "/")): name for name in files}
    return {path.name / name: files[names[name]] for name in sorted(names) if not is_hidden(name.parts)}


def in_any_case(root: Path, relative: str) -> Path:
    """``root / relative``, or where that is absent, the same path in the letter case in which it exists."""
    pattern = "".join(f"[{letter.lower()}{letter.upper()}]" if letter.isalpha() else letter for letter in relative)
    return root / relative if (root / relative).exists() else min(root.glob(pattern), default=root / relative)


def visible_files(folder: Path) -> list[Path]:
    """Every file below ``folder`` that is not hidden, sorted."""
    files = (Path(parent, name) for parent, _, names in os.walk(folder, followlinks=True) for name in names)
    return sorted(file for file in files if not is_hidden(file.relative_to(folder).parts))


def is_hidden(parts: Iterable[str]) -> bool:
    return any(part.startswith(".") or part.lower() in SYSTEM_FILES for part in parts)


def decode_lines(content: bytes) -> list[str]:
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    return content.decode("utf-16" if wide else "utf-8-sig", "backslashreplace").splitlines()


def is_image(name: PurePath) -> bool:
    return name.suffix.lower() in IMAGE_SUFFIXES


def decode_image(name: PurePath, content: bytes, *, mode: str, size: int) -> np.ndarray:
    """The central square as uint8 (size, size, channels), in Pillow's ``mode``."""
    try:
        with Image.open(io.BytesIO(content)) as image:
            square = ImageOps.fit(image.convert(mode), (size, size), Image.Resampling.LANCZOS)
    except (OSError, SyntaxError):  # Pillow raises the second for a broken PNG chunk
        raise ValueError(f"{name} is truncated or is not an image") from None
    return np.asarray(square).reshape(size, size, -1)
