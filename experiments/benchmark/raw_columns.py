"""One hypergradient of a logistic regression whose 1,000 columns are in units from 0.1 to 10, to 0.1%, from y = 0.

`aid` gets no setting. Each peer gets L-BFGS and CG, at the loosest tolerances that reach that accuracy.
"""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import jaxopt
import lineax
import numpy as np
import optimistix
import scipy.special

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Contender, Workload

ROWS, COLUMNS, ACCURACY, MOST_STEPS = 4000, 1000, 1e-3, 5000
TOLERANCES = 10.0 ** -np.arange(1, 7.1, 0.5)

_random, _units = np.random.default_rng(0), np.logspace(-1, 1, COLUMNS)
_rows = _random.standard_normal((2, ROWS, COLUMNS))
_signs = np.sign(_rows @ _random.standard_normal(COLUMNS) / COLUMNS**0.5 + _random.logistic(size=(2, ROWS)))
DATA = tuple((-_signs[..., None] * _rows * _units).astype(np.float32))  # for training, and held out
X = np.full(COLUMNS, -5, np.float32)  # a log penalty for each column


def inner_loss(y: jax.Array, x: jax.Array, rows: jax.Array) -> jax.Array:
    return jax.nn.softplus(rows @ y).mean() + jnp.exp(x) @ y**2 / 2


@functools.cache
def exact() -> np.ndarray:
    (train, held_out), penalty, y = np.array(DATA, float), np.exp(X, dtype=float), np.zeros(COLUMNS)
    for _ in range(8):
        chance = scipy.special.expit(train @ y)
        hessian = train.T * (chance * (1 - chance)) @ train / ROWS + np.diag(penalty)
        y -= np.linalg.solve(hessian, chance @ train / ROWS + penalty * y)
    return -penalty * y * np.linalg.solve(hessian, scipy.special.expit(held_out @ y) @ held_out / ROWS)


def error(gradient: Any) -> float:
    return float(np.linalg.norm(gradient - exact()) / np.linalg.norm(exact()))


def with_jaxopt(x: jax.Array, rows: jax.Array, inner: Any, linear: Any) -> jax.Array:
    solve = functools.partial(jaxopt.linear_solve.solve_cg, tol=linear, maxiter=MOST_STEPS)
    solver = jaxopt.LBFGS(inner_loss, tol=inner, maxiter=MOST_STEPS, implicit_diff_solve=solve, verbose=False)
    return solver.run(jnp.zeros(COLUMNS), x, rows).params


def with_optimistix(x: jax.Array, rows: jax.Array, inner: Any, linear: Any) -> jax.Array:
    return optimistix.minimise(
        lambda y, arguments: inner_loss(y, *arguments),
        optimistix.LBFGS(rtol=inner, atol=inner),
        jnp.zeros(COLUMNS),
        (x, rows),
        max_steps=MOST_STEPS,
        adjoint=optimistix.ImplicitAdjoint(lineax.CG(rtol=linear, atol=linear, stabilise_every=None)),
        tags=frozenset([lineax.positive_semidefinite_tag]),
        throw=False,
    ).value


def peer(name: str, solve: Callable[..., jax.Array], dtype: Any) -> Contender | None:
    """None if no tolerances are accurate enough in this dtype."""
    with jax.enable_x64(dtype == np.float64):
        data = [jnp.asarray(part, dtype) for part in (X, *DATA)]

    @functools.partial(jax.jit, static_argnums=(1, 2) if name == "optimistix" else ())
    def compiled(data: Any, inner: float, linear: float) -> jax.Array:
        return jax.grad(lambda x: jax.nn.softplus(data[2] @ solve(x, data[1], inner, linear)).mean())(data[0])

    def gradient(inner: Any, linear: Any) -> np.ndarray:
        with jax.enable_x64(dtype == np.float64):
            return np.asarray(compiled(data, float(inner), float(linear)))

    def loosest(gradient_at: Callable[[float], np.ndarray]) -> float | None:
        return next((each for each in TOLERANCES if error(gradient_at(each)) <= ACCURACY), None)

    inner = loosest(lambda tolerance: gradient(tolerance, 1e-6))
    linear = inner and loosest(functools.partial(gradient, inner))
    print(f"{name}, {dtype.__name__}: tolerances {inner} and {linear}", flush=True)
    call = functools.partial(gradient, inner, linear)
    return Contender(f"{name}, {dtype.__name__}", call, 1, call) if linear else None


def workloads(data_dir: Path | None) -> list[Workload]:
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: inner_loss(y, x, DATA[0]), lambda x, y, _: jax.nn.softplus(DATA[1] @ y).mean(), jnp.zeros_like
    )
    estimator = jaxcso.aid(problem)
    ours = functools.partial(lambda state: estimator.estimate(KEY, X, state)[0], estimator.init(X))
    if not error(ours()) <= ACCURACY:
        raise AssertionError(f"aid is off by {error(ours()):.1e}")
    contenders = [Contender("jaxcso", ours, 1, ours)]
    for name, solve in {"jaxopt": with_jaxopt, "optimistix": with_optimistix}.items():
        contenders += itertools.islice(filter(None, (peer(name, solve, each) for each in (np.float32, np.float64))), 1)
    return [Workload("One gradient, 1,000 raw columns", contenders, 2 * ACCURACY)]
