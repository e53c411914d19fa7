"""Tuning the lasso of `sparse-regression` by cross-validation, against jaxopt, at equal accuracy of the hypergradient.

Both sides make the same Adam steps. Each gets the loosest tolerances at which its hypergradients along the exact run
stay within `ACCURACY` of the closed form. Both are faster with the folds in turn than under `vmap`. jaxopt is fastest
with momentum and a fixed step: its backtracking stalls in float32, and is slower in float64.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxopt
import numpy as np
import optax
from jaxopt import implicit_diff, linear_solve

import jaxcso
from experiments import sparse_regression
from experiments.benchmark import contenders
from experiments.benchmark.timing import Contender, Workload, seconds
from experiments.sparse_regression import Fold

ACCURACY = 1e-3  # relative
STEPS, OPTIMIZER = 20, optax.adam(0.1)
MOST_STEPS = 2000
TOLERANCES = [float(f"{digit}e-{power}") for power in range(4, 8) for digit in (7, 5, 3, 2, 1)]
TIGHT = 1e-6  # the linear tolerance while the inner one is chosen
LONGER_STEPS = (1.0, 1.5)  # times the safe step; 2 diverges

ROWS = sparse_regression.load("synthetic", features=1000, seed=0)[0]
EXACT_FOLDS = sparse_regression.stacked_folds(ROWS)
FOLDS = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), EXACT_FOLDS)
X0 = jnp.float32(sparse_regression.first_log_penalty(ROWS))
SAFE_STEP = 1 / max(float(np.linalg.norm(rows, 2)) ** 2 / len(rows) for rows in EXACT_FOLDS.train.features)

Hypergradient = Callable[[jax.Array, Any], tuple[jax.Array, Any]]  # (x, state) -> (gradient, state)


@dataclasses.dataclass(frozen=True)
class Options:
    warm_start: bool
    step_size: float | None = None  # None: backtracking
    on_the_support: bool = True  # for jaxopt: CG on the non-zero weights, in place of its default normal equations
    tolerance: Any = None
    linear_tolerance: Any = None


def estimator(options: Options, folds: Fold) -> jaxcso.Estimator:
    inner = jaxcso.ProximalGradient(
        MOST_STEPS,
        step_size=options.step_size,
        tolerance=options.tolerance,
        warm_start=options.warm_start,
    )
    linear: dict[str, Any] = {"tolerance": options.linear_tolerance, "warm_start": options.warm_start}
    return jaxcso.over_tasks(
        lambda fold: jaxcso.aid(sparse_regression.lasso(fold), inner, steps=MOST_STEPS, inexact=True, **linear),
        batch=folds,
        chunk_size=1,
        carry_state=options.warm_start,
    )


def with_jaxcso(options: Options, folds: Fold) -> tuple[Hypergradient, Any]:
    made = estimator(options, folds)
    return lambda x, state: made.estimate(contenders.KEY, x, state)[:2], made.init(X0)


def with_jaxopt(options: Options, folds: Fold) -> tuple[Hypergradient, Any]:
    """Differentiating `solver.run` calls `root_vjp`. Called by hand, it lets the linear solve start warm too."""

    def on_fold(x: jax.Array, fold: Fold, starts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Any]:
        solver = jaxopt.ProximalGradient(
            lambda weights: fold.train.squared_error(weights) / 2,
            jaxopt.prox.prox_lasso,
            stepsize=options.step_size or 0.0,
            maxiter=MOST_STEPS,
            tol=options.tolerance,
        )
        penalty = jnp.exp(x)
        ends = [solver.run(starts[0], penalty).params]

        def solve(operator: Any, b: jax.Array) -> jax.Array:
            settings = {"tol": options.linear_tolerance, "maxiter": MOST_STEPS}
            settings |= {"init": starts[1]} if options.warm_start else {}
            if options.on_the_support:  # the rest of the solution has no effect on the lasso
                on = ends[0] != 0
                settings |= {"init": on * starts[1]} if options.warm_start else {}
                ends.append(linear_solve.solve_cg(lambda u: -(on * operator(u)), -(on * b), **settings))
            else:
                ends.append(linear_solve.solve_normal_cg(operator, b, **settings))
            return ends[1]

        slope = jax.grad(fold.validation.squared_error)(ends[0])
        (gradient,) = implicit_diff.root_vjp(solver.optimality_fun, ends[0], (penalty,), slope, solve)
        return penalty * gradient, tuple(ends) if options.warm_start else starts

    def hypergradient(x: jax.Array, state: Any) -> tuple[jax.Array, Any]:
        gradients, state = jax.lax.map(lambda item: on_fold(x, *item), (folds, state))
        return gradients.mean(), state

    return hypergradient, (jnp.zeros_like(folds.train.features[:, 0]),) * 2


@functools.cache
def exact_run() -> tuple[np.ndarray, np.ndarray]:
    """The points of the tuning run, and their hypergradients."""
    x, state, visited = X0, OPTIMIZER.init(X0), []
    for _ in range(STEPS):
        gradient = sparse_regression.exact_hypergradient(EXACT_FOLDS, float(x))
        visited.append((float(x), gradient))
        update, state = OPTIMIZER.update(jnp.float32(gradient), state)
        x = x + update
    points, gradients = np.transpose(visited)
    return points, gradients


def along_exact_run(library: Any, options: Options) -> Callable[[float, float], np.ndarray]:
    """(tolerance, linear tolerance) -> the hypergradients, from one compiled program."""
    points = exact_run()[0]

    @jax.jit
    def follow(folds: Fold, tolerance: Any, linear_tolerance: Any) -> jax.Array:
        tried = dataclasses.replace(options, tolerance=tolerance, linear_tolerance=linear_tolerance)
        hypergradient, start = library(tried, folds)
        return jax.lax.scan(lambda state, x: hypergradient(x, state)[::-1], start, points)[1]

    return lambda *tolerances: np.asarray(follow(FOLDS, *tolerances))


def error(gradients: np.ndarray) -> float:
    """The relative error that nine steps in ten stay within. At a near tie, any solver can find the wrong support."""
    return float(np.quantile(np.abs(gradients / exact_run()[1] - 1), 0.9, method="inverted_cdf"))


def calibrate(library: Any, options: Options) -> tuple[float, Options]:
    """The seconds of a run at the loosest tolerances that are accurate enough, and the options with them."""
    follow = along_exact_run(library, options)

    def loosest(gradients_at: Callable[[float], np.ndarray]) -> float:
        for tolerance in TOLERANCES:
            if error(gradients_at(tolerance)) <= ACCURACY:
                return tolerance
        raise AssertionError(f"{library.__name__} does not reach an error of {ACCURACY} with {options}")

    inner = loosest(lambda tolerance: follow(tolerance, TIGHT))
    linear = loosest(lambda tolerance: follow(inner, tolerance))
    time = min(seconds(lambda: follow(inner, linear)) for _ in range(2))
    return time, dataclasses.replace(options, tolerance=inner, linear_tolerance=linear)


def fastest(library: Any, candidates: list[Options]) -> Options:
    options = min((calibrate(library, one) for one in candidates), key=lambda timed: timed[0])[1]
    print(f"{library.__name__}: {options}", flush=True)
    return options


def peer(name: str, options: Options) -> Contender:
    @jax.jit
    def tune(folds: Fold) -> jax.Array:
        hypergradient, start = with_jaxopt(options, folds)

        def step(carry: tuple[Any, ...], _: None) -> tuple[tuple[Any, ...], None]:
            x, state, optimizer_state = carry
            gradient, state = hypergradient(x, state)
            update, optimizer_state = OPTIMIZER.update(gradient, optimizer_state)
            return (x + update, state, optimizer_state), None

        return jax.lax.scan(step, (X0, start, OPTIMIZER.init(X0)), length=STEPS)[0][0]

    @jax.jit
    def first_gradient(folds: Fold) -> jax.Array:
        hypergradient, start = with_jaxopt(options, folds)
        return hypergradient(X0, start)[0]

    return Contender(name, lambda: tune(FOLDS), STEPS, lambda: first_gradient(FOLDS))


def workload(warm_start: bool) -> Workload:
    ours = fastest(with_jaxcso, [Options(warm_start)])
    theirs = fastest(with_jaxopt, [Options(warm_start, factor * SAFE_STEP) for factor in LONGER_STEPS])
    both = [contenders.library(estimator(ours, FOLDS), OPTIMIZER, X0, STEPS), peer("jaxopt", theirs)]
    if warm_start:
        stock = fastest(with_jaxopt, [dataclasses.replace(theirs, on_the_support=False)])
        both.append(peer("jaxopt, default linear solver", stock))
    # One step may be the one in ten that misses the accuracy.
    return Workload(f"Lasso, {'warm' if warm_start else 'cold'} starts", both, 10 * ACCURACY)


def workloads(data_dir: Path | None) -> list[Workload]:
    return [workload(warm_start=True), workload(warm_start=False)]
