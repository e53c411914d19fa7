"""miniImageNet, from the user's folder: ImageNet's terms allow no download from here."""

import collections
import csv
from pathlib import Path

import numpy as np

from experiments.data import DataError
from experiments.data.files import decode_image, is_image, visible_files

SIZE = 84
FOLDERS = ("mini-imagenet", "mini_imagenet", "miniimagenet", "miniImageNet", "")
SPLITS = ("train", "val", "test")
REMEDY = (
    "Build miniImageNet from ImageNet (https://image-net.org), and name with --data-dir a folder that holds "
    "train/CLASS/, val/CLASS/ and test/CLASS/, or images/ beside train.csv, val.csv and test.csv."
)


def load_mini_imagenet(data_dir: Path | None) -> tuple[np.ndarray, ...]:
    """The training, validation and test classes, each as uint8 (classes, images, 84, 84, 3)."""
    if data_dir is None:
        raise DataError(f"miniImageNet cannot be downloaded. {REMEDY}")
    roots = (data_dir / folder for folder in FOLDERS)
    root = next((root for root in roots if (root / "train").is_dir() or (root / "train.csv").is_file()), data_dir)
    try:
        splits = [_list_classes(root, split) for split in SPLITS]  # all three first, as decoding takes minutes
        return tuple(np.array([[_decode(file) for file in files] for files in classes]) for classes in splits)
    except (OSError, ValueError) as error:
        raise DataError(f"cannot use miniImageNet: {error}. {REMEDY}") from None


def _decode(file: Path) -> np.ndarray:
    return decode_image(file, file.read_bytes(), mode="RGB", size=SIZE)


def _list_classes(root: Path, split: str) -> list[list[Path]]:
    classes = collections.defaultdict(list)
    if (place := root / split).is_dir():
        for file in filter(is_image, visible_files(place)):
            classes[file.parent.name].append(file)
    elif (place := root / f"{split}.csv").is_file():
        rows = csv.DictReader(place.read_text(encoding="utf-8-sig", errors="replace").splitlines(), restval="")
        if not {"filename", "label"} <= set(rows.fieldnames or ()):
            raise ValueError(f"{place} must start with the line filename,label")
        for row in rows:
            classes[row["label"]].append(root / "images" / row["filename"])
    else:
        raise ValueError(f"{root} has neither {split}/ nor {split}.csv")
    if not classes:
        raise ValueError(f"{place} has no images")
    most = max(map(len, classes.values()))
    for name, files in classes.items():
        if len(files) != most:
            raise ValueError(f"class {name} of {place} has {len(files)} images, where others have {most}")
    return [sorted(classes[name]) for name in sorted(classes)]
