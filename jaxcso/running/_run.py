"""`run`: an estimator and an optimizer, from start to finish.

A run is a `RunState` and a `History`. `Loop.step` is one step of it, and `_in_chunks` is all that the host does between
compiled chunks of steps: data, failures, callbacks, saves and signals.
"""

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sized
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxcso._backend import processes
from jaxcso._core import checks, doubts
from jaxcso._core.partition import Tree, split_parameters
from jaxcso._core.protocol import Estimator, example_estimator
from jaxcso._core.stopping import means_stop
from jaxcso.running import _arguments, _signals
from jaxcso.running._compiling import Compiler, using_mesh
from jaxcso.running._data import Reader
from jaxcso.running._history import Spacing
from jaxcso.running._job import Job
from jaxcso.running._state import Result, with_result
from jaxcso.running._step import LONGEST_BLOCK, Loop

if TYPE_CHECKING:
    from jaxcso.running._checkpoint import Checkpoints

Callback = Callable[[dict[str, Any], Result], Any]

_CHUNK_SECONDS = 0.3
_MOST_GROWTH = 8  # of a chunk over the one before, since steps can get dearer


def run(
    estimator: Estimator | Callable[[Tree], Estimator],
    optimizer: optax.GradientTransformation,
    x0: Tree,
    *,
    key: jax.Array,
    steps: int | None = None,
    budget: float | None = None,
    output: str = "last",
    weights: Callable[[Any], Any] | None = None,
    evaluate: Callable[[Tree, Any], Any] | None = None,
    record_every: int | None = None,
    progress: bool = False,
    resume: Result | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    mesh: Mesh | None = None,
    data: Iterable[Tree] | None = None,
    callback: Callback | None = None,
    throw: bool = True,
) -> Result:
    """Minimises with an estimator and an optax optimizer, in a compiled loop.

    Step t = 0, 1, ... uses ``jax.random.fold_in(key, t)``, so the result does not depend on recording, progress,
    callbacks, checkpoints or devices, beyond rounding. Without ``progress``, ``checkpoint``, ``data`` and ``callback``
    it is pure, and works inside ``jit`` and ``vmap``. Outside ``jit``, a second call with the same estimator and
    optimizer compiles nothing, whatever its ``steps``. ``x0`` and ``resume`` stay valid.

    Args:
        estimator: The gradient estimator. With ``data``, a function ``make_estimator(item) -> Estimator``, which is
            traced. The state passes from each item's estimator to the next one's.
        optimizer: An optax optimizer. It is handed ``value=info.value``. One with a line search, such as
            ``optax.lbfgs``, needs an estimator that is ``deterministic``.
        x0: The start: a pytree. Leaves that are not floats pass through unchanged. Sharded leaves stay sharded,
            and so do the states and the output that mirror them.
        key: A JAX key, of either style.
        steps: The number of steps, those of a resumed run included. By default, ``len(data)``.
        budget: In place of ``steps``: make as many steps as this many draws pay for, on average.
        output: ``"last"``; or the ``"average"`` or a ``"random"`` one of the points where gradients were taken.
        weights: ``weights(count)``: the weight of a step's point in the average or the random choice.
        evaluate: ``evaluate(x, estimator_state) -> dict``, at the current iterate, for each row of the history.
        record_every: The steps between rows of the history; the last step has one too. By default, the least power
            of ten that gives at most 1,000 rows.
        progress: Whether to show a progress bar.
        resume: An earlier result to continue.
        checkpoint: A folder to save to, and to resume from if it holds a save. It needs the ``checkpoint`` extra.
        checkpoint_every: The steps between saves. By default, a save is made about once a minute.
        mesh: Devices over which to split outer samples, directions, tasks and batches, along the axes that shard no
            parameter. By default, the mesh that shards ``x0``, if any.
        data: An iterable of pytrees of arrays, of fixed shapes. Step t gets item t, in a resumed run too: an iterator
            with ``get_state`` and ``set_state`` is restored, and any other is read past the items used.
        callback: ``callback(row, result)``, called on the host after each row of the history. ``row`` is a dict of
            Python numbers and NumPy arrays, and ``result`` is the run so far. Returning True stops the run there.
        throw: Whether a run that fails raises. If not, and always inside ``jit`` or ``vmap``, it returns NaN
            ``params``, the last finite ``last_params``, and ``doubts`` that name the cause.

    Returns:
        A :class:`Result`. Its history has ``step`` (the steps made), ``samples`` (their draws), the ``value``,
        ``gradient_norm``, residuals and extras of the row's last step, and what ``evaluate`` returns.

    Raises:
        Failed: If an estimate fails; an update or the gradient's squared norm is not finite; a line search stalls
            short of a minimum; ``data`` ends early; ``weights`` are negative or all zero; or the last save cannot be
            written. Its ``result`` holds the work done so far.
        Interrupted: On Ctrl-C, with such a ``result``. An exception from ``data``, ``callback`` or a call to the host
            gains one too.

    Example:
        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=20)
        >>> result = jaxcso.run(estimator, optax.adam(1e-2), jnp.zeros(5), key=jax.random.key(0), steps=2000)
        >>> int(result.history["step"][-1]), int(result.history["samples"][-1])
        (2000, 42000)
    """
    _arguments.check_parts(estimator, optimizer, output, weights, evaluate, data)
    checks.function("callback", callback, "row", "result", optional=True)
    checks.instance("resume", resume, Result | None, "the result of an earlier run")
    checks.instance("mesh", mesh, Mesh | None, 'a mesh, such as jax.make_mesh((jax.device_count(),), ("devices",))')
    checks.instance("throw", throw, bool, "True or False")
    if steps is None and budget is None and isinstance(data, Sized):
        steps = checks.count("len(data), the default for steps,", len(data))
    if (steps is None) == (budget is None):
        raise TypeError(f"run got steps={steps} and budget={budget}. Pass exactly one of them.")
    record_every = checks.optional_count("record_every", record_every)
    folder, checkpoint_every = _arguments.checked_checkpoint(checkpoint, checkpoint_every)
    if folder is not None:
        from jaxcso.running import _checkpoint  # it needs the extra

    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.transfer_guard("allow"))  # the transfers of the arguments and the history are meant
        key, (x, skeleton) = checks.key(key), split_parameters(x0, "x0")
        reader, maker = None, None
        if data is not None and not isinstance(estimator, Estimator):
            resuming = resume is not None or (folder is not None and bool(_checkpoint.saves_in(folder)))
            reader, maker = stack.enter_context(Reader.of(data, resuming=resuming)), estimator
            estimator = example_estimator(maker, lambda items: items.item(0), reader.first)
        assert isinstance(estimator, Estimator)
        steps = checks.count("steps", steps) if budget is None else _arguments.steps_within(estimator, budget)
        spacing = Spacing.choose(record_every, steps)
        # A callback ends a chunk at every row, and draws made further ahead would be thrown away.
        longest_block = LONGEST_BLOCK if callback is None else min(LONGEST_BLOCK, spacing.every)
        loop = Loop(estimator, maker, optimizer, output, weights, evaluate, longest_block)
        compiler = Compiler(loop, stack.enter_context(using_mesh(mesh, x)))
        _arguments.try_schedules(compiler, steps)
        job = Job(compiler, key, x, skeleton, steps, spacing, reader, resume, stops_at_rows=callback is not None)

        found: dict[str, str] = {}  # the failures that the host finds, with their messages
        if not job.is_traced:
            saves = None if folder is None else _checkpoint.Checkpoints(folder, checkpoint_every, job)
            found = _in_chunks(job, saves, callback, progress)
        elif progress or any(option is not None for option in (folder, data, callback)):
            raise ValueError(
                "data, callback, progress and checkpoint act between compiled chunks, and this run is inside jit or "
                "vmap. Leave them out here, or call run outside."
            )
        elif job.history.steps < steps:
            job.advance(steps)
        result = job.result(found)
        causes = doubts.raised(result.doubts)
        if causes and not throw:
            result = job.result(found, failed=True)
    if causes and throw:
        step = int(result.diverged_at)
        where = f"The run failed at step {step:,}." if step >= 0 else f"The run failed after {result.steps:,} steps."
        raise doubts.Failed(
            " ".join([where, *(found.get(name) or doubts.message(name) for name in causes)]), result, causes
        )
    return result


def _in_chunks(job: Job, saves: "Checkpoints | None", callback: Callback | None, progress: bool) -> dict[str, str]:
    """Makes the steps, and returns the failures that are the host's to find. However it stops, the work is kept."""
    found: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        # A SIGTERM is held back until this block is left, and ends the process then: after the save and the lock.
        request = stack.enter_context(_signals.deferred(sigterm=saves is not None))
        if saves is not None:
            stack.enter_context(saves.claimed())
            saves.resume()
        try:
            if job.reader is not None:
                job.reader.seek(job.history.steps, job.bookmark, request, is_finished=job.history.steps == job.steps)
            if not _make_steps(job, saves, callback, request, stack.enter_context(_progress_bar(progress, job))):
                found["data_ended"] = doubts.message("data_ended")
            error = None
        except BaseException as caught:  # from a second Ctrl-C, the data, the callback or a call to the host
            if job.is_lost:
                raise
            error = caught

        # A failed state must not push out the saves that a gentler optimizer could go on from.
        trouble = None if saves is None or job.has_failed else saves.save()
        if trouble:
            found["not_saved"] = f"{trouble} Free some space, or pass this result as resume= with another checkpoint."
        if error is not None or request.number:
            error = with_result(error or KeyboardInterrupt(), job.result())
            if saves is not None and job.history.steps and not job.has_failed:
                error.add_note(trouble or f"It is saved in {saves.folder}, and the same call goes on from there.")
            raise error
    return found


def _make_steps(
    job: Job, saves: "Checkpoints | None", callback: Callback | None, request: _signals.Request, bar: Any
) -> bool:
    """Each turn is one compiled chunk of about a third of a second. It returns whether the data lasted."""
    reader, save_every = job.reader, None if saves is None else saves.every
    length, stopping = job.program.chunk_length if reader is None else 1, job.has_failed
    while job.history.steps < job.steps and not stopping:
        began, start, items = time.monotonic(), job.history.steps, None
        stop = job.chunk_end(start, length, save_every)
        if reader is not None:
            items, count = reader.upcoming(stop - start, request)
            if count == 0 and reader.has_ended():
                return False
            stop = start + count  # fewer if the loader is slow, and none if a signal came first

        if stop > start:
            value = job.advance(stop, items)
        if reader is not None and stop < job.steps:  # the chunk is still being computed, so the loader needs no thread
            reader.read_ahead(job.chunk_end(stop, length, save_every) - stop, request)
        stopping = job.has_failed  # this waits for the chunk
        pace = (stop - start) / max(time.monotonic() - began, 1e-6)

        if bar is not None and stop > start:
            bar.set_postfix(value=f"{np.mean(np.asarray(value)):.4g}", refresh=False)
            bar.update(stop - start)
        asked: int = True
        try:
            has_row = job.spacing.rows(start, stop, final=stop == job.steps)
            asked = bool(callback and has_row and not stopping and _asks_to_stop(callback, job.result(on_host=True)))
        finally:  # all processes must leave at the same chunk, also if the callback raises in one of them
            length = processes.least(max(1, min(int(pace * _CHUNK_SECONDS), _MOST_GROWTH * length, 2**30)))
            job.program.chunk_length = length
            signal, asked, is_due = processes.most(request.number, asked, saves is not None and saves.is_due())
        request.number = max(request.number, signal)
        stopping = bool(stopping or asked or signal or stop == job.steps)
        if saves is not None and is_due and not stopping and (trouble := saves.save()):
            warnings.warn(f"{trouble} The run goes on, and earlier saves are intact.", RuntimeWarning, stacklevel=4)
    return True


def _asks_to_stop(callback: Callback, result: Result) -> bool:
    row = jax.tree.map(lambda column: column[-1].item() if column.ndim == 1 else column[-1].copy(), result.history)
    return means_stop(callback(row, result))


def _progress_bar(wanted: bool, job: Job) -> contextlib.AbstractContextManager[Any]:
    if not wanted or not processes.is_first() or job.history.steps == job.steps:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm  # importing it looks for a notebook

    large = job.steps >= 10_000
    return tqdm(total=job.steps, initial=job.history.steps, unit="step", unit_scale=large, dynamic_ncols=True)
