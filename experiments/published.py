"""What the replications of published fits share: their starts, and the table that compares the figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from experiments import harness


def start(usual: Any, seed: int) -> np.ndarray:
    """Seed 0 takes the usual start. Any other scales each of its entries by a factor from 1/2 to 2."""
    usual = np.asarray(usual, float)
    return usual * 2 ** np.random.default_rng(seed).uniform(-1, 1, usual.shape) if seed else usual


def comparison(result: harness.Result, published: Mapping[str, str]) -> list[dict[str, str]]:
    """A row for each figure, from the first start, with as many decimals as were published."""
    rows = []
    for name, figure in published.items():
        values, spec = result.final(name), f".{len(figure.partition('.')[2])}f"
        error = result.runs[0].get(f"{name}, standard error")
        rows.append(
            {
                "figure": name,
                "published": figure,
                "found": format(values[0], spec),
                "standard error": "" if error is None else format(error, "#.4g"),
                "range over the starts": f"{np.ptp(values):.0e}",
            }
        )
    return rows
