"""miniImageNet, from the user's folder: ImageNet's terms allow no download from here."""

import collections
import csv
import re
from pathlib import Path

import numpy as np

from experiments.data import DataError
from experiments.data.files import decode_image, decode_lines, in_any_case, is_image, visible_files

SIZE = 84
FOLDERS = ("mini-imagenet", "mini_imagenet", "mini imagenet", "miniimagenet")
COLUMNS = ("filename", "label")
SEPARATORS = ",;\t| "
SPLITS = ("train", "val", "test")
REMEDY = (
    "Build miniImageNet from ImageNet (https://image-net.org), and name with --data-dir a folder that holds "
    "train/CLASS/, val/CLASS/ and test/CLASS/, or images/ beside train.csv, val.csv and test.csv."
)


def load_mini_imagenet(data_dir: Path | None) -> tuple[np.ndarray, ...]:
    """The training, validation and test classes, each as uint8 (classes, images, 84, 84, 3)."""
    if data_dir is None:
        raise DataError(f"miniImageNet cannot be downloaded. {REMEDY}")
    try:
        roots = (in_any_case(data_dir, folder) for folder in FOLDERS)
        root = next(
            (r for r in roots if in_any_case(r, "train").is_dir() or in_any_case(r, "train.csv").is_file()), data_dir
        )
        splits = [_list_classes(root, split) for split in SPLITS]  # all three first, as decoding takes minutes
        return tuple(np.array([[_decode(file) for file in files] for files in classes]) for classes in splits)
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(f"cannot use miniImageNet: {error}. {REMEDY}") from None


def _decode(file: Path) -> np.ndarray:
    return decode_image(file, file.read_bytes(), mode="RGB", size=SIZE)


def _list_classes(root: Path, split: str) -> list[list[Path]]:
    if (place := in_any_case(root, split)).is_dir():
        labels = {file: file.parent.name for file in visible_files(place) if is_image(file)}
    elif (place := in_any_case(root, f"{split}.csv")).is_file():
        labels = _read_labels(place, in_any_case(root, "images"))
    else:
        raise ValueError(f"{root} has neither {split}/ nor {split}.csv")
    classes = collections.defaultdict(list)
    for file, label in labels.items():
        classes[label].append(file)
    if not classes:
        raise ValueError(f"{place} has no images")
    if len(classes) == 1:
        raise ValueError(f"all the images of {place} are in one class, {next(iter(classes))!r}")
    most = max(map(len, classes.values()))
    for name, files in classes.items():
        if len(files) != most:
            raise ValueError(f"class {name} of {place} has {len(files)} images, where others have {most}")
    return [sorted(classes[name]) for name in sorted(classes)]


def _read_labels(table: Path, images: Path) -> dict[Path, str]:
    labels: dict[Path, str] = {}
    for number, name, label in _rows(table):
        where = f"line {number} of {table}"
        if not (name and label):
            raise ValueError(f"{where} has no {'label' if name else 'filename'}; fill it in")
        if not (file := images / name).is_file():
            raise ValueError(f"{where} names {name!r}, which is not in {images}")
        if file in labels:
            raise ValueError(f"{where} names {name!r} a second time; keep one")
        labels[file] = label.lower()
    return labels


def _rows(table: Path) -> list[tuple[int, str, str]]:
    """Each row's line, filename and label. The separator is the one under which some row holds the headings."""
    lines = decode_lines(table.read_bytes())
    for separator in SEPARATORS:
        # A line at a time, so that a stray quote swallows no other row.
        rows = [next(csv.reader([line], delimiter=separator, skipinitialspace=True)) for line in lines]
        for start, row in enumerate(rows, 1):
            headings = [re.sub(r"[\s_-]", "", cell).lower() for cell in row]
            if any(headings.count(column) != 1 for column in COLUMNS):
                continue
            name, label = map(headings.index, COLUMNS)
            padded = ([cell.strip() for cell in cells] + [""] * len(row) for cells in rows[start:])
            return [(number, cells[name], cells[label]) for number, cells in enumerate(padded, start + 1) if any(cells)]
    raise ValueError(f"{table} needs a line of headings with filename and label, once each")
