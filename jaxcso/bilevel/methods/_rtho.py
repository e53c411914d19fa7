"""Real-time hyperparameter optimization: forward mode along one long run."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree, split
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import NamedBatches
from jaxcso.bilevel._estimator import Step, build_method
from jaxcso.bilevel._inner_problem import Solution
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._unrolling import Unrolling, contract, push_forward
from jaxcso.bilevel._unrolling_memory import fits_in_memory
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def rtho(problem: BilevelProblem, inner: InnerSolver) -> Estimator:
    r"""Real-time hyperparameter optimization: forward mode along one long training run.

    The inner solver's state :math:`s` holds y and the optimizer's state. The method carries :math:`Z = ds/dx` from one
    outer step to the next, and each inner step :math:`\Phi` moves both:

    .. math::

        Z &\leftarrow \frac{\partial \Phi}{\partial s} Z + \frac{\partial \Phi}{\partial x}, \qquad
        s \leftarrow \Phi(s, x) \\
        \text{estimate} &= f_x + Z_y^\top f_y

    :math:`Z_y` is the part of :math:`Z` that belongs to y, and :math:`f_x` and :math:`f_y` are the gradients of the
    outer loss. At a fixed x, the estimate is the exact gradient through the whole run so far, where a warm-started
    :func:`itd` sees only the latest solve. When x moves, :math:`Z` mixes the values that it has had. Time and memory
    grow with the entries of x.

    Args:
        problem: The problem.
        inner: A solver as for :func:`itd`, with a warm start. Without one there is nothing to carry, and this is
            :func:`itd` in forward mode.

    Example:
        One inner step for each outer step reaches the exact hypergradient.

        >>> estimator = jaxcso.rtho(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 1, warm_start=True))
        >>> estimate, state = estimator.estimate, estimator.init(jnp.ones(3))
        >>> for step in range(100):
        ...     gradient, state, info = estimate(jax.random.key(step), jnp.ones(3), state)
        >>> [round(value, 4) for value in gradient.tolist()]
        [1.0, 0.25, 0.0625]

    References:
        Franceschi, Donini, Frasconi and Pontil, `Forward and Reverse Gradient-Based Hyperparameter Optimization
        <https://proceedings.mlr.press/v70/franceschi17a.html>`__, ICML 2017.
    """
    check_solver(problem, inner)
    inner.check_unrollable("rtho")
    unrolling = Unrolling(inner, forward=True)

    def step(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, Z: Tree) -> Step:
        warm = oracle.warm or WarmStart(y, None, is_new=jnp.array(True))
        s, skeleton = split((warm.y, warm.optimizer_state))

        def Phi(moved: X, s: Tree) -> tuple[Tree, dict[str, Any]]:
            """All N steps."""
            y, optimizer_state = skeleton.fill(s)
            resumed = dataclasses.replace(oracle, warm=WarmStart(y, optimizer_state, warm.is_new))
            y, report = unrolling.unrolled(resumed, batch.solve, batch.outer, x, moved)
            return split((y, report.get("optimizer_state")))[0], report

        (y, _), Z, report = push_forward(Phi, x, (s, Z if inner.warm_start else no_response(oracle, x, y)))
        f = oracle.outer(x, y, batch.outer)
        gradient = optax.tree.add(f.grad_x, contract(Z[0], x, f.grad_y))
        return Step(gradient, Solution(**report), Z if inner.warm_start else None, outer=f)

    def no_response(oracle: BilevelOracle, x: X, y: Y) -> Tree:
        s, entries = split((y, inner.carried_state(oracle.losses, x, y)))[0], optax.tree.size(x)
        hardware.require_memory(entries * trees.size_in_bytes(s), "dy/dx", "Use itd or aid for so many entries of x.")
        return jax.tree.map(lambda leaf: jnp.zeros((entries, *leaf.shape), leaf.dtype), s)

    return build_method(
        "rtho",
        problem,
        step,
        solver=inner,
        guards=[_guards.can_unroll, functools.partial(fits_in_memory, unrolling)],
        init_memory=no_response if inner.warm_start else None,
        follows_start=True,
        handles_prox=True,
        handles_root=True,
        handles_constraints=True,
        handles_state=True,
    )
