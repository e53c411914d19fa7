"""Paired timings. Contenders take turns within each round, so that a ratio compares like conditions."""

import ctypes
import dataclasses
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    train: Callable[[], Any]  # makes `steps` steps from the start
    steps: int
    gradient: Callable[[], Any]  # at the start, on draws that all contenders share


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    contenders: Sequence[Contender]  # jaxcso first
    tolerance: float = 1e-4


def compare(workload: Workload, rounds: int) -> list[Row]:
    contenders = workload.contenders
    differences = check_agreement(workload)
    first_calls = [seconds(contender.train) for contender in contenders]
    times = paired([contender.train for contender in contenders], rounds)
    per_step = times / np.array([contender.steps for contender in contenders])
    rows = []
    for index, contender in enumerate(contenders):
        row: Row = {
            "workload": workload.name,
            "contender": contender.name,
            "µs a step": f"{1e6 * np.median(per_step[:, index]):,.1f}",
            "set-up, s": f"{max(0, first_calls[index] - np.median(times[:, index])):.1f}",
            "peak MB": peak_megabytes(contender.train),
        }
        if contender.train is contender.gradient:  # the check has compiled it
            del row["set-up, s"]
        if index:
            ratios = per_step[:, index] / per_step[:, 0]
            row |= {"jaxcso is faster by": spread(ratios), "gradient differs by": f"{differences[index]:.0e}"}
            row["ratios"] = ratios.tolist()
        rows.append(row)
    return rows


def check_agreement(workload: Workload) -> list[float]:
    """Each contender's relative distance from jaxcso's gradient. Nothing is timed unless all are small."""
    gradients = [
        np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(contender.gradient())]).astype(float)
        for contender in workload.contenders
    ]
    differences = [float(np.linalg.norm(other - gradients[0]) / np.linalg.norm(gradients[0])) for other in gradients]
    for contender, difference in zip(workload.contenders, differences, strict=True):
        if not difference <= workload.tolerance:
            raise AssertionError(f"{workload.name}: the gradient of {contender.name} differs by {difference:.1e}")
    return differences


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def paired(functions: Sequence[Callable[[], Any]], rounds: int) -> np.ndarray:
    """Seconds, with a row for each round and a column for each function."""
    return np.array([[seconds(function) for function in functions] for _ in range(rounds)])


def spread(ratios: Any) -> str:
    return f"{statistics.median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})"


def peak_megabytes(function: Callable[[], Any]) -> str:
    """How far one call raises the process's resident memory. Only Linux with glibc can tell, and only of a CPU."""
    if jax.default_backend() != "cpu":
        return "unknown"

    def read(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return "unknown"
    before = read("VmRSS")
    jax.block_until_ready(function())
    return f"{max(0, read('VmHWM') - before) / 1024:.1f}"


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    contenders: dict[str, Callable[[], float]]  # jaxcso first. Each builds its problem anew, and returns its loss
    tolerance: float | None  # by which a peer's loss may differ. None if it may be higher by any amount


def cold(function: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds of a call with nothing compiled, and its result."""
    jax.clear_caches()
    results = []
    return seconds(lambda: results.append(jax.block_until_ready(function()))), results[0]


def race(task: Task, rounds: int) -> list[Row]:
    """Cold calls. jaxcso's loss must be no higher than any peer's."""
    times, losses = np.transpose([[cold(each) for each in task.contenders.values()] for _ in range(rounds)], (2, 0, 1))
    excess = losses[0] / losses[0, 0] - 1
    if not (excess.min() >= -1e-5 and (task.tolerance is None or excess.max() <= task.tolerance)):
        raise AssertionError(f"{task.name}: the contenders reach other losses, {losses[0]}")
    rows: list[Row] = []
    for index, name in enumerate(task.contenders):
        ratios = times[:, index] / times[:, 0]
        rows.append({"workload": task.name, "contender": name, "seconds": f"{np.median(times[:, index]):.3g}"})
        rows[-1] |= {"loss": f"{losses[0, index]:.6g}"}
        rows[-1] |= {"jaxcso is faster by": spread(ratios), "ratios": ratios.tolist()} if index else {}
    return rows
