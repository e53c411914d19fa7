"""Sizes of blocks and chunks for each backend, and the refusal of what cannot fit."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxcso._core import checks

_MB = 2**20
_assumed_memory: contextvars.ContextVar[float | None] = contextvars.ContextVar("assumed_memory", default=None)


@dataclasses.dataclass(frozen=True)
class Limits:
    """Bounds on `Traced.footprint`, which counts values that XLA fuses away and so is several times the real use."""

    block_bytes: int  # the draws that `run` makes ahead
    held_bytes: int  # the draws of one step that are made at once, before they are used
    chunk_bytes: int  # the items under one `vmap`
    branch_bytes: int  # the least work that is worth a branch to skip
    grouped_convolutions: bool  # whether they beat a loop


_CPU = Limits(
    block_bytes=16 * _MB, held_bytes=64 * _MB, chunk_bytes=128 * _MB, branch_bytes=_MB // 4, grouped_convolutions=False
)
_ACCELERATOR = Limits(
    block_bytes=512 * _MB,
    held_bytes=512 * _MB,
    chunk_bytes=2048 * _MB,
    branch_bytes=64 * _MB,
    grouped_convolutions=True,
)


def platform() -> str:
    return _default_device().platform


def limits() -> Limits:
    return _CPU if platform() == "cpu" else _ACCELERATOR


def full_precision(needed: bool = True) -> contextlib.AbstractContextManager[Any]:
    """GPUs and TPUs round the inputs of matrix products, which drowns a difference. The user's own setting wins."""
    if not needed or jax.default_matmul_precision.value:
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


@contextlib.contextmanager
def assume_device_memory(size: float) -> Iterator[None]:
    """Inside this context, jaxcso's memory checks take one device to hold ``size`` bytes.

    Use it to trace or export a program for a larger machine, or to find out here whether a smaller one would refuse it.

    Example:
        >>> with jaxcso.assume_device_memory(80 * 2**30):
        ...     state = jaxcso.itd(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 100)).init(jnp.ones(3))
    """
    token = _assumed_memory.set(size if size == math.inf else checks.positive("size", size))
    try:
        yield
    finally:
        _assumed_memory.reset(token)


def device_memory() -> float:
    """The bytes that one device can hold, or infinity where the system does not say."""
    return _assumed_memory.get() or _memory_of(_default_device())


def _default_device() -> Any:
    chosen = jax.default_device.value  # a device, a platform's name or None
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _memory_of(device: Any) -> float:
    statistics = device.memory_stats() or {}
    if "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    if sys.platform == "win32":
        return math.inf
    import resource

    allowed = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, _cgroup_limit(), *(limit for limit in allowed if limit != resource.RLIM_INFINITY))


@functools.cache
def _cgroup_limit(root: pathlib.Path = pathlib.Path("/")) -> float:
    """That of a container or a cluster's job: the least over this process's groups and their parents, in v1 or v2."""
    limit, groups = math.inf, root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = pathlib.PurePosixPath(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such group in here, or one without a limit
                limit = min(limit, int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return limit


def require_memory(size: float, what: str, remedy: str) -> None:
    if size > device_memory():
        raise ValueError(
            f"{what} would take {size / 2**30:,.1f} GiB of memory, and the device has "
            f"{device_memory() / 2**30:,.1f} GiB. {remedy}"
        )
