"""Spread trials over the cores or the accelerators at hand."""

import multiprocessing
import os
import queue
import signal
import warnings
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import jax
import threadpoolctl


def usable_cores() -> list[int]:
    """The cores that this process may run on, which under taskset or in a container are not all of them."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def available() -> int:
    """How many trials can run at once without sharing a core or a device."""
    return len(usable_cores()) if jax.default_backend() == "cpu" else jax.local_device_count()


def start(count: int) -> Executor:
    return _core_pool(count) if jax.default_backend() == "cpu" else device_pool(count)


def device_pool(count: int) -> Executor:
    """A thread for each device. A second process could not open a device that this one holds."""
    devices: queue.SimpleQueue = queue.SimpleQueue()
    for index in range(count):
        devices.put(jax.local_devices()[index % jax.local_device_count()])
    # The setting is local to the thread, and is left on for its whole life.
    return ThreadPoolExecutor(count, initializer=lambda: jax.default_device(devices.get()).__enter__())


def _core_pool(count: int) -> Executor:
    """A process for each share of the cores, so that a trial's CPU seconds are its own."""
    context = multiprocessing.get_context("spawn")  # JAX's threads do not survive a fork
    cores, shares = usable_cores(), context.SimpleQueue()
    for index in range(count):
        shares.put(cores[index::count] or cores)
    return ProcessPoolExecutor(count, context, initializer=_settle, initargs=(shares, jax.enable_x64.value))


def _settle(shares: Any, double_precision: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, leave the talking to the parent
    show_each_warning_once()
    jax.config.update("jax_enable_x64", double_precision)
    share = shares.get()
    threadpoolctl.threadpool_limits(len(share))  # NumPy sized its pool for all the cores, and spare threads spin
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share)  # before XLA sizes its thread pool


def show_each_warning_once() -> None:
    """Python forgets what it has shown whenever a filter changes, so a sweep would repeat a warning in every trial."""
    show, shown = warnings.showwarning, set()

    def show_if_new(message: Warning | str, *where: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            show(message, *where)

    warnings.showwarning = show_if_new  # type: ignore[assignment]
