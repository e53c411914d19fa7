"""Hypergradients from inner solves at perturbed points, and the direct term alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend import batching
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel import _guards
from jaxcso.bilevel._inner import solve, solver_batches, solver_settings
from jaxcso.bilevel._losses import Batches
from jaxcso.bilevel._method import Outcome, Point, bilevel_estimator
from jaxcso.bilevel._problem import BilevelProblem, BlackBox, InnerLoop, check_solver


def pzobo(
    problem: BilevelProblem,
    inner: InnerLoop | BlackBox,
    *,
    directions: int = 1,
    smoothing: float = 0.01,
    distribution: str = "gaussian",
    central: bool = False,
    chunk_size: int | None = None,
) -> Estimator:
    """The exact direct term, plus a zeroth-order estimate of the response of y. With samplers this is PZOBO-S.

    The inner problem is solved at x and at ``x + mu u_j``, on the same batches. With ``delta_j = (y_j - y)/mu``, the
    estimate is ``f_x + mean_j <delta_j, f_y> u_j``. Its mean is the N-step hypergradient, up to the smoothing, and its
    variance grows as dim(x)/Q.

    Args:
        problem: The problem.
        inner: The inner solver.
        directions: Q.
        smoothing: mu. It is widened for an entry of x so large that its dtype would round the step away.
        distribution: ``"gaussian"``, as published; ``"sphere"``, unit norm with the factor dim(x), which has the same
            mean; or ``"unit"``, unit norm for each tensor and no factor, as in the authors' code. ``"unit"`` is biased:
            it divides each tensor's indirect term by the tensor's size.
        central: Whether to solve at ``x - mu u_j`` too: twice the solves, and less error from curvature.
        chunk_size: How many directions to process at once. By default, as many as fit, or on a CPU one at a time
            through convolutions.

    Example:
        >>> estimator = jaxcso.pzobo(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=5000)
        >>> gradient, state, info = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> bool(jnp.allclose(gradient, jnp.array([1, 1 / 4, 1 / 16]), atol=0.07))
        True

    References:
        Sow, Ji and Liang, On the Convergence Theory for Hessian-Free Bilevel Algorithms, NeurIPS 2022.
    """
    return _zeroth_order("pzobo", _pzobo_rule, problem, inner, directions, smoothing, distribution, central, chunk_size)


def hozog(
    problem: BilevelProblem,
    inner: InnerLoop | BlackBox,
    *,
    directions: int = 1,
    smoothing: float = 0.01,
    distribution: str = "gaussian",
    central: bool = False,
    chunk_size: int | None = None,
) -> Estimator:
    """A zeroth-order estimate of the whole hypergradient: ``mean_j (f(x + mu u_j, y_j) - f(x, y))/mu u_j``.

    It takes no derivative of the outer loss, and so the direct term is noisy too. The arguments are those of
    :func:`pzobo`.

    Example:
        >>> estimator = jaxcso.hozog(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50), directions=8, central=True)

    References:
        Gu, Liu, Zhang, Geng and Huang, Optimizing Large-Scale Hyperparameters via Automated Learning Algorithm, 2021.
    """
    return _zeroth_order("hozog", _hozog_rule, problem, inner, directions, smoothing, distribution, central, chunk_size)


def direct(problem: BilevelProblem, inner: InnerLoop | BlackBox) -> Estimator:
    """The direct term ``f_x(x, y)`` alone: the baseline that ignores how y responds to x.

    It is zero where the outer loss does not use x, as in hyperparameter tuning.

    Example:
        >>> estimator = jaxcso.direct(bilevel_problem, jaxcso.InnerLoop(optax.sgd(0.2), 50))
    """
    check_solver(problem, inner)

    def rule(point: Point) -> Outcome:
        y, residual = solve(point.losses, inner, point.x, point.y, point.batches[0])
        outer = point.losses.outer_gradients(point.x, y, point.batch(1))
        return Outcome(outer.f_x, y, outer.value, outer.extras, residual)

    batches = [solver_batches(problem, inner), Batches(problem.sample_outer)]
    return bilevel_estimator(
        "direct", solver_settings(inner), problem, rule, batches=batches, warm_start=inner.warm_start
    )


# Estimates the gradient of a function of (x, y(x)), given as its change from one (x, y) pair to another.
Probe = Callable[[Callable[[Tree, Tree], jax.Array]], Tree]


def _pzobo_rule(point: Point, y: Tree, probe: Probe) -> tuple[Tree, jax.Array, Any]:
    outer = point.losses.outer_gradients(point.x, y, point.batch(1))
    indirect = probe(lambda to, start: trees.dot(optax.tree.sub(to[1], start[1]), outer.f_y))
    return optax.tree.add(outer.f_x, indirect), outer.value, outer.extras


def _hozog_rule(point: Point, y: Tree, probe: Probe) -> tuple[Tree, jax.Array, Any]:
    batch = point.batch(1)
    value, extras = point.losses.outer(point.x, y, batch)

    def outer_value(pair: Tree) -> jax.Array:
        return value if pair[0] is point.x else point.losses.outer(pair[0], pair[1], batch)[0]

    return probe(lambda to, start: outer_value(to) - outer_value(start)), value, extras


def _zeroth_order(
    name: str,
    combine: Callable[[Point, Tree, Probe], tuple[Tree, jax.Array, Any]],
    problem: BilevelProblem,
    inner: InnerLoop | BlackBox,
    directions: int,
    smoothing: float,
    distribution: str,
    central: bool,
    chunk_size: int | None,
) -> Estimator:
    check_solver(problem, inner)
    directions, smoothing = checks.count("directions", directions), checks.positive("smoothing", smoothing)
    checks.choice("distribution", distribution, ("gaussian", "sphere", "unit"))
    chunk_size = checks.optional_count("chunk_size", chunk_size)

    def rule(point: Point) -> Outcome:
        losses, x = point.losses, point.x
        y, residual = solve(losses, inner, x, point.y, point.batches[0])
        steps = _resolvable_steps(x, smoothing, distribution)
        factor = (optax.tree.size(x) if distribution == "sphere" else 1) / (2 if central else 1)

        def respond(shift: Tree, sign: int) -> tuple[Tree, Tree]:
            moved = trees.add_scaled(x, sign, shift)
            start = point.y if inner.warm_start else trees.widen(losses.start(moved))
            return moved, solve(losses, inner, moved, start, point.batches[0])[0]

        def probe(change: Callable[[Tree, Tree], jax.Array]) -> Tree:
            def along(key: jax.Array) -> Tree:
                u = _direction(key, x, distribution)
                shift = optax.tree.mul(steps, u)
                difference = change(respond(shift, 1), respond(shift, -1) if central else (x, y))
                return trees.scale(factor * difference, optax.tree.div(u, steps))

            keys = LazyStack.computed(lambda index: jax.random.fold_in(point.key, index), directions)
            return batching.mean(along, keys, chunk_size)

        gradient, value, extras = combine(point, y, probe)
        return Outcome(gradient, y, value, extras, residual)

    def check(point: Point) -> None:
        _guards.resolves_step(
            "smoothing", smoothing, smoothing, (point.x, point.y), lambda least: f"Pass {least:.1e} or more"
        )
        _guards.resolves_differences(name, point, in_outer=name == "hozog")
        _guards.warm_start_keeps_start(name, point, inner)

    settings = {"directions": directions, "smoothing": smoothing, "distribution": distribution, "central": central}
    return bilevel_estimator(
        name,
        settings | solver_settings(inner),
        problem,
        rule,
        batches=[solver_batches(problem, inner), Batches(problem.sample_outer)],
        warm_start=inner.warm_start,
        differences=True,
        check=check,
    )


def _direction(key: jax.Array, x: Tree, distribution: str) -> Tree:
    u = optax.tree.random_like(key, x)
    if distribution == "sphere":
        return trees.divide(u, optax.tree.norm(u))
    return jax.tree.map(lambda leaf: leaf / optax.tree.norm(leaf), u) if distribution == "unit" else u


def _resolvable_steps(x: Tree, smoothing: float, distribution: str) -> Tree:
    """mu for each entry of x, widened where x + mu u would round back towards x."""

    def step(leaf: jax.Array) -> jax.Array:
        spread = {"gaussian": 1, "sphere": optax.tree.size(x), "unit": leaf.size}[distribution]
        least = _guards.RESOLUTION * trees.epsilon(leaf) * math.sqrt(spread) * jnp.abs(leaf)
        return jnp.maximum(smoothing, least).astype(leaf.dtype)

    return jax.tree.map(step, x)
