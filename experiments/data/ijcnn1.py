"""ijcnn1, in LIBSVM's text format: on each line a label, then INDEX:VALUE pairs, counted from 1."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.data.files import decode_lines, read_bytes
from experiments.data.sources import Source

HOME = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/binary"
CHECKSUMS = {"ijcnn1": "c3e9162f8e38e0b6c0e02d313a59de2b", "ijcnn1.t": "66433ab8089acee9e56dc61ac89a2fe2"}
ROWS = {"ijcnn1": 49_990, "ijcnn1.t": 91_701}
COLUMNS = 22


class Rows(NamedTuple):
    features: np.ndarray  # float32 (rows, columns)
    labels: np.ndarray  # float32 (rows,)


def load_ijcnn1(data_dir: Path | None = None) -> tuple[Rows, Rows]:
    """The training rows and the test rows, with labels -1 and 1."""
    return _read("ijcnn1", data_dir), _read("ijcnn1.t", data_dir)


def _read(name: str, data_dir: Path | None) -> Rows:
    source = Source(
        names=(f"{name}.bz2", f"{name}.gz", f"{name}.txt", name),
        folders=("ijcnn1",),
        urls=(f"{HOME}/{name}.bz2",),
        checksum=f"md5:{CHECKSUMS[name]}",
    )
    path = source.locate(data_dir)
    with source.reading(path):
        rows = parse_libsvm(read_bytes(path), COLUMNS)
        if len(rows.labels) != ROWS[name]:
            raise ValueError(f"it has {len(rows.labels)} rows, not {ROWS[name]}")
        if not np.isin(rows.labels, (-1, 1)).all():
            raise ValueError("it has labels other than -1 and 1")
    return rows


def parse_libsvm(content: bytes, columns: int) -> Rows:
    """Parse into dense rows. A ValueError names the first line that breaks the format."""
    features, labels = [], []
    for number, line in enumerate(decode_lines(content), 1):
        if fields := line.partition("#")[0].split():
            try:
                labels.append(_finite(fields[0]))
                features.append(_dense_row(fields[1:], columns))
            except ValueError:
                expected = f"a label and INDEX:VALUE pairs with rising indices from 1 to {columns}"
                raise ValueError(f"line {number} should be {expected}, but starts {line[:60]!r}") from None
    return Rows(np.array(features, np.float32).reshape(-1, columns), np.array(labels, np.float32))


def _dense_row(pairs: list[str], columns: int) -> list[float]:
    row, previous = [0.0] * columns, 0
    for pair in pairs:
        index, value = pair.split(":")
        if not previous < int(index) <= columns:
            raise ValueError(pair)
        previous = int(index)
        row[previous - 1] = _finite(value)
    return row


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value
