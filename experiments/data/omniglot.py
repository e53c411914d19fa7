"""Omniglot at 28 x 28, in Lake's split: from the published images, or from arrays made of them."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.data.files import decode_image, is_image, read_tree
from experiments.data.sources import Source

HOME = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
CHECKSUMS = {"background": "68d2efa1b9178cc56df9314c21c6e718", "evaluation": "6b91aef0f799c5bb55b94e3f2daec811"}
CHARACTERS = {"background": 964, "evaluation": 659}
DRAWINGS, SIZE = 20, 28
ARRAYS = "omniglot28.npz"


class Characters(NamedTuple):
    images: np.ndarray  # uint8 (characters, 20, 28, 28, 1), ink 255
    alphabets: np.ndarray  # (characters,), numbered in alphabetical order


def load_omniglot(data_dir: Path | None = None) -> tuple[Characters, Characters]:
    """The background alphabets and the evaluation alphabets."""
    return _read_split("background", data_dir), _read_split("evaluation", data_dir)


def _read_split(split: str, data_dir: Path | None) -> Characters:
    source = Source(
        names=(f"images_{split}.zip", f"images_{split}", ARRAYS),
        folders=("omniglot", "omniglot-py", "omniglot/python"),
        urls=(f"{HOME}/images_{split}.zip",),
        checksum=f"md5:{CHECKSUMS[split]}",
    )
    path = source.locate(data_dir)
    with source.reading(path):
        characters = _read_arrays(path, split) if path.name.lower() == ARRAYS else _read_images(path)
        if (count := len(characters.images)) != CHARACTERS[split]:
            raise ValueError(f"it has {count} {split} characters, not {CHARACTERS[split]}")
    return characters


def _read_arrays(path: Path, split: str) -> Characters:
    names = f"{split}_images", f"{split}_alphabet"
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is not a NumPy archive")
        file.seek(0)
        arrays = np.load(file)
        if not set(names) <= set(arrays.files):
            raise ValueError(f"it needs the arrays {names[0]} and {names[1]}")
        pixels, alphabets = (arrays[name] for name in names)
    if pixels.dtype != np.uint8 or pixels.shape != (*alphabets.shape, DRAWINGS, SIZE, SIZE):
        expected = (alphabets.size, DRAWINGS, SIZE, SIZE)
        raise ValueError(f"{names[0]} is {pixels.dtype} {pixels.shape}, not uint8 {expected}")
    return Characters(pixels[..., None], alphabets)


def _read_images(path: Path) -> Characters:
    files = {name: content for name, content in read_tree(path).items() if is_image(name)}
    pixels, alphabets = [], []
    for character, names in itertools.groupby(files, key=lambda name: name.parent):
        drawings = [255 - decode_image(name, files[name], mode="L", size=SIZE) for name in names]
        if len(drawings) != DRAWINGS:
            raise ValueError(f"{character} has {len(drawings)} drawings, not {DRAWINGS}")
        pixels.append(drawings)
        alphabets.append(character.parent.name)
    return Characters(np.array(pixels), np.unique(alphabets, return_inverse=True)[1])
