"""How results are written: as strict, compact JSON that is never half written, and as tables."""

import json
import math
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def plain(value: Any, digits: int = 17) -> Any:
    """Turn arrays and tuples into lists, round floats to significant digits, and write None for non-finite ones."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {name: plain(item, digits) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, digits) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            return None
        return int(value) if digits < 17 and value.is_integer() and abs(value) < 2**53 else float(f"{value:.{digits}g}")
    return value


def write_json(path: Path, value: Any) -> None:
    """Write beside the target, then rename: a reader sees the whole file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}")
    try:
        partial.write_text(json.dumps(value, allow_nan=False, separators=(",", ":")) + "\n", encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """The file's content, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return None


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """One line for each row, under the keys as headings, for a terminal or Markdown. A row may lack a key."""
    headings = list(dict.fromkeys(name for row in rows for name in row))
    lines = [headings, *([_text(row.get(name, "")) for name in headings] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)
