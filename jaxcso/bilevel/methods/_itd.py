"""Iterative differentiation: the chain rule through the steps of the inner solver."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks
from jaxcso._core.partition import is_traced
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._unrolling import Unrolling
from jaxcso.bilevel._unrolling_memory import fits_in_memory
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver

_MOST_PLANNED_STEPS = 4_000_000  # their plan takes about 1 GB while it is made


def itd(
    problem: BilevelProblem,
    inner: InnerSolver,
    *,
    truncate: int | None = None,
    checkpoint: bool = False,
    mode: str = "reverse",
    max_states: int | None = None,
    first_order: bool = False,
    step_weights: Any = None,
) -> Estimator:
    r"""Iterative differentiation: the exact gradient of the outer loss after N inner steps.

    The inner solver's state :math:`s_k` holds :math:`y_k` and the optimizer's state, and its step :math:`\Phi_k` runs
    on batch :math:`k`:

    .. math::

        s_k &= \Phi_k(s_{k-1}, x) \quad \text{for } k = 1, \dots, N \\
        \text{estimate} &= f_x + \left(\frac{d y_N}{d x}\right)^\top f_y

    :math:`f_x` and :math:`f_y` are the gradients of the outer loss at :math:`(x, y_N)`, and :math:`N` is the solver's
    ``steps``. The derivative follows x into the start, the inner optimizer and the prox too, and is right with a
    projection or frozen parts.

    Reverse mode stores something of every step. For a model whose activations dwarf its parameters that is only y, its
    gradient and the optimizer's state, since second derivatives are then taken in forward mode. A model with a
    ``custom_vjp`` or ``custom_jvp`` of its own stays in plain reverse mode, and stores its activations.

    Args:
        problem: The problem.
        inner: An :class:`InnerLoop` without a line search, a :class:`ProximalGradient` or a :class:`Solver`. It must
            have no tolerance.
        truncate: Differentiate only this many last steps.
        checkpoint: Keep about :math:`2 \sqrt{N}` iterates and recompute the rest, for two more forward passes.
        mode: ``"reverse"``; or ``"forward"``, whose memory does not grow with N, but whose time and memory grow with
            the number of entries in x.
        max_states: Keep at most this many copies of y and the optimizer's state, beside those that one step works on,
            and recompute the rest. With k of them, r more forward passes reverse ``comb(k + r, r)`` steps. It takes
            at most four million.
        first_order: Treat the inner gradients as constants, as first-order MAML does. No second derivative is taken.
            A leaf of x that acts only through them, as a penalty does, is refused.
        step_weights: :math:`N` weights, as in MAML++ or for a learnt optimizer. The objective is then
            :math:`\sum_k w_k f(x, y_k)` for :math:`k = 1, \dots, N`, all on the step's one outer batch. They may be
            traced. The auxiliary dict is that at :math:`y_N`.

    Example:
        Three steps of MAML.

        >>> loss = lambda x, y, batch: y**2 / 2
        >>> problem = jaxcso.BilevelProblem(loss, loss, inner_init=lambda x: x)
        >>> estimator = jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.1), steps=3))
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), 1.0, estimator.init(1.0))
        >>> round(float(gradient), 4)
        0.5314

    References:
        Franceschi, Donini, Frasconi and Pontil, `Forward and Reverse Gradient-Based Hyperparameter Optimization
        <https://proceedings.mlr.press/v70/franceschi17a.html>`__, ICML 2017.
    """
    check_solver(problem, inner)
    inner.check_unrollable("itd")
    checks.choice("mode", mode, ("reverse", "forward"))
    truncate, max_states = checks.optional_count("truncate", truncate), checks.optional_count("max_states", max_states)
    if inner.steps is None and (truncate or checkpoint or max_states or first_order or step_weights is not None):
        raise ValueError(
            "truncate, checkpoint, max_states, first_order and step_weights act on steps, and a Solver shows none. "
            "Leave them out."
        )
    step_weights = None if step_weights is None else _checked_weights(step_weights, inner.steps)
    if (mode == "forward") + bool(checkpoint) + bool(max_states) > 1:
        raise ValueError('mode="forward", checkpoint and max_states are three ways to save memory. Pass one of them.')
    skipped = max(0, inner.steps - truncate) if truncate and inner.steps else 0
    if max_states and inner.steps and inner.steps - skipped > _MOST_PLANNED_STEPS:
        raise ValueError(
            f"max_states plans every step on the host, and inner has {inner.steps:,}. Pass checkpoint=True in its "
            f"place, or truncate={_MOST_PLANNED_STEPS} or fewer."
        )
    unrolling = Unrolling(inner, mode == "forward", skipped, checkpoint, max_states, first_order, step_weights)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, _: None) -> Step:
        gradient, solution, f = unrolling.differentiate(oracle, x, batch.solve, batch.outer)
        return Step(gradient, solution, outer=f, doubts=unrolling.doubts(oracle, x, y, gradient))

    guards: list[_guards.Guard] = [_guards.can_unroll, _guards.warm_start_keeps_start]
    if skipped:
        guards += [_guards.truncation_keeps_start, _guards.truncation_keeps_schedule]
    if first_order:
        guards += [_guards.first_order_reaches_x]
    return build_method(
        "itd",
        problem,
        step,
        solver=inner,
        settings={"truncate": truncate, "first_order": first_order},
        guards=[*guards, functools.partial(fits_in_memory, unrolling)],
        handles_prox=True,
        handles_root=True,
        handles_constraints=True,
        handles_state=True,
        deterministic=not (inner.warm_start or skipped or first_order),
    )


def _checked_weights(given: Any, steps: int | None) -> Any:
    remedy = f"Pass {steps} numbers, one for the y after each inner step."
    try:
        weights = jnp.asarray(given, float) if is_traced(given) else np.array(given, float)
    except (TypeError, ValueError):
        raise TypeError(f"step_weights is {checks.describe(given)}. {remedy}") from None
    if weights.shape != (steps,):
        raise ValueError(f"step_weights has shape {weights.shape}, and inner makes {steps} steps. {remedy}")
    if not is_traced(weights) and not (np.isfinite(weights).all() and weights.any()):
        raise ValueError(f"step_weights must be finite, and not all zero. {remedy}")
    return weights
