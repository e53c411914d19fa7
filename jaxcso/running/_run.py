"""`run`: an estimator and an optimizer, from start to finish."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxcso._core import checks
from jaxcso._core.optimizers import check_optimizer
from jaxcso._core.partition import Skeleton, Tree, split, split_parameters
from jaxcso._core.protocol import Estimator, check_estimator
from jaxcso.running import _layout, _overflow
from jaxcso.running._budget import steps_within
from jaxcso.running._chunks import Between, run_in_chunks
from jaxcso.running._compiling import Compiler, using_mesh
from jaxcso.running._folder import local_folder
from jaxcso.running._history import Spacing, check_can_extend
from jaxcso.running._injected import injected
from jaxcso.running._loop import Loop, Span, most_cells
from jaxcso.running._outputs import OUTPUTS
from jaxcso.running._result import Position, Result
from jaxcso.running._verdict import Verdict


def run(
    estimator: Estimator,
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
) -> Result:
    """Minimises with an estimator and an optax optimizer, in one compiled loop.

    Step t = 0, 1, ... uses ``jax.random.fold_in(key, t)``, so the result does not depend on recording, progress,
    checkpoints or devices, beyond rounding. Without ``progress`` and ``checkpoint`` it is pure, and works inside
    ``jit`` and ``vmap``. A second call with the same estimator and optimizer compiles nothing.

    If an update is not finite, the parameters and the output freeze at their last finite values, and
    ``result.diverged_at`` is that step. Outside ``jit`` and ``vmap``, a warning says so. The same goes for
    ``result.doubts``, the reasons found to distrust the gradients, of which ``progress`` also warns during the run.

    Args:
        estimator: The gradient estimator.
        optimizer: An optax optimizer. It is handed ``value=info.value``. One with a line search, such as
            ``optax.lbfgs``, needs an estimator that is ``deterministic``.
        x0: The start: a pytree. Leaves that are not floats pass through unchanged.
        key: A JAX key, of either style.
        steps: The number of steps, those of a resumed run included.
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
        mesh: Devices over which to split outer samples, directions, tasks and batches.

    Returns:
        A :class:`Result`. Its history has ``step`` (the steps made), ``samples`` (their draws), the ``value``,
        residuals and extras of the row's last step, and what ``evaluate`` returns.

    Raises:
        Interrupted: On Ctrl-C with ``progress`` or ``checkpoint``. It holds the work done so far.

    Example:
        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=20)
        >>> result = jaxcso.run(estimator, optax.adam(1e-2), jnp.zeros(5), key=jax.random.key(0), steps=2000)
        >>> int(result.history["step"][-1]), int(result.history["samples"][-1])
        (2000, 42000)
    """
    loop = _checked_loop(estimator, optimizer, output, weights, evaluate)
    if (steps is None) == (budget is None):
        raise TypeError(f"run got steps={steps} and budget={budget}. Pass exactly one of them.")
    steps = checks.count("steps", steps) if budget is None else steps_within(estimator, budget)
    spacing = Spacing.choose(checks.optional_count("record_every", record_every), steps)
    checkpoint_every = checks.optional_count("checkpoint_every", checkpoint_every)
    folder = local_folder(checkpoint)
    if checkpoint is None and checkpoint_every is not None:
        raise ValueError(f"checkpoint_every is {checkpoint_every}, but checkpoint is None. Pass a folder to save to.")
    checks.instance("resume", resume, Result | None, "the result of an earlier run")
    checks.instance("mesh", mesh, Mesh | None, 'a mesh, such as jax.make_mesh((jax.device_count(),), ("devices",))')

    # A transfer guard is for transfers made by mistake. Those of the arguments and the history are meant.
    with jax.transfer_guard("allow"):
        key, (x, given_skeleton) = checks.key(key), split_parameters(x0, "x0")
        _overflow.try_batch_schedule(estimator, steps)
        with using_mesh(mesh) as mesh:
            compiler = Compiler(loop, mesh)
            _overflow.try_weights(compiler, steps)
            key, x, skeleton = compiler.place((key, x, given_skeleton))
            verdict = Verdict(compiler, key, x, skeleton)
            if resume is None:
                carry = compiler.starter(x, skeleton)((x, skeleton))
                position = Position(0, carry, x, None, spacing, injected(carry.optimizer_state))
            else:
                position = _resumed(compiler, resume, x, skeleton, steps)
            if progress or folder is not None:
                between = Between(progress, folder, checkpoint_every, verdict)
                position = run_in_chunks(compiler, position, skeleton, key, steps, spacing, between)
            elif position.steps < steps:
                position = _run_at_once(compiler, position, skeleton, key, steps, spacing)
            doubts = verdict.at_end(position)
        return position.as_result(given_skeleton, doubts)  # placing it would narrow a 64-bit integer


def _checked_loop(estimator: Any, optimizer: Any, output: str, weights: Any, evaluate: Any) -> Loop:
    check_estimator("estimator", estimator)
    check_optimizer("optimizer", optimizer)
    checks.choice("output", output, OUTPUTS)
    checks.function("weights", weights, "count", optional=True)
    checks.function("evaluate", evaluate, "x", "estimator_state", optional=True)
    if weights is not None and output == "last":
        raise ValueError('weights were given with output="last", which ignores them. Pass "average" or "random".')
    return Loop(estimator, optimizer, output, weights, evaluate)


def _resumed(compiler: Compiler, result: Result, x: Tree, skeleton: Skeleton, steps: int) -> Position:
    if steps < result.steps:
        raise ValueError(f"steps is {steps}, and resume has made {result.steps}. Pass the number of steps in all.")
    start = compiler.starter(x, skeleton)
    position = Position.of_result(result, split(result.last_params)[1])
    found = dataclasses.replace(position.carry, capped=None)  # the history's columns are compared in its place
    if difference := _layout.differences(_layout.layout(found), _layout.layout(start.shapes)):
        raise ValueError(
            f"resume comes from another kind of run: {difference}. "
            "Pass the estimator, optimizer and output that made it, or start afresh from its last_params."
        )
    if injected(start.shapes.optimizer_state) is None:
        return position
    return position.with_injected(injected(start((x, skeleton)).optimizer_state))


def _run_at_once(
    compiler: Compiler, position: Position, skeleton: Skeleton, key: jax.Array, steps: int, spacing: Spacing
) -> Position:
    length = steps - position.steps
    arguments = (position.carry, skeleton, key, Span.of(position.steps, steps, spacing.every, True))
    rows = most_cells(length, spacing.every)
    advance = compiler.advancer(arguments, rows, length)
    check_can_extend(position.history, advance.shapes[2], rows)
    carry, chosen, buffer, _ = advance(arguments)
    return position.advanced(steps, carry, chosen, buffer, spacing, final=True)
