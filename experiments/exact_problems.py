"""Problems whose minimiser and objective are known in closed form, each of which can be stated in other units."""

import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize

import jaxcso

MU, STRENGTHS = np.linspace(0.1, 0.3, 5), np.linspace(0.6, 1.4, 5)
CURVATURE, TARGET = np.array([1.0, 2.0, 4.0]), np.array([1.0, -0.5, 0.25])


@dataclasses.dataclass(frozen=True)
class Known:
    """x is a vector. `build(read)` states the problem with `read(x)` wherever it uses x."""

    build: Callable[[Callable[[Any], Any]], Any]
    start: Any
    answer: Any
    objective: Callable[[np.ndarray], float]
    bounds: tuple[Any, Any] = (-np.inf, np.inf)


def normal(key: jax.Array, size: int = 5) -> jax.Array:
    return jax.random.normal(key, (size,))


def nested(problem: jaxcso.CSOProblem) -> Callable[[Callable[[Any], Any]], jaxcso.CSOProblem]:
    return lambda read: dataclasses.replace(
        problem,
        inner=lambda x, xi, eta: problem.inner(read(x), xi, eta),
        outer=lambda x, xi, mean: problem.outer(read(x), xi, mean),
    )


def lower_bound() -> Known:
    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: None,
        sample_inner=lambda key, xi: 1 + 2 * jax.random.normal(key),
        inner=lambda x, xi, eta: eta * x[0],
        outer=lambda x, xi, u: u**2 / 2 - u,
    )
    return Known(nested(problem), [0.0], [1.0], lambda x: x[0] ** 2 / 2 - x[0])


def utility() -> Known:
    problem = jaxcso.CSOProblem(
        normal, lambda key, xi: 2 * normal(key), lambda x, xi, eta: -x @ (MU + xi + eta), lambda x, xi, u: jnp.exp(u)
    )
    return Known(nested(problem), np.zeros(5), MU, lambda x: np.exp(x @ x / 2 - MU @ x))


def instruments() -> Known:
    truth = np.linspace(-1, 1, 5)

    def sample_observation(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        instrument, confounder = jax.random.normal(key, (2, 5))
        return instrument, (STRENGTHS * instrument + confounder) @ truth + confounder[0]

    problem = jaxcso.problems.instrumental_variables(
        jnp.dot, sample_observation, lambda key, instrument: STRENGTHS * instrument + normal(key)
    )
    least = np.sum((truth + np.eye(5)[0]) ** 2)
    return Known(nested(problem), np.zeros(5), truth, lambda x: np.sum((STRENGTHS * (x - truth)) ** 2) + least)


def log_mean_exp() -> Known:
    target = np.linspace(0.2, 0.6, 5)
    problem = jaxcso.CSOProblem(
        sample_outer=normal,
        sample_inner=lambda key, xi: xi + normal(key),
        inner=lambda x, xi, eta: x @ eta,
        outer=lambda x, xi, log_mean: log_mean - target @ x,
        pool="logmeanexp",
    )
    return Known(nested(problem), np.zeros(5), target, lambda x: x @ x / 2 - target @ x)


def cvar() -> Known:
    """With a ridge, without which it has no minimiser. The last entry is the threshold."""
    mu, level, gaussian = np.linspace(0.5, 1.5, 5), 0.8, statistics.NormalDist()
    quantile = gaussian.inv_cdf(level)
    size = np.linalg.norm(mu) - gaussian.pdf(quantile) / (1 - level)
    best = size * mu / np.linalg.norm(mu)
    problem = jaxcso.problems.nested_cvar(
        lambda w, market, returns: w @ w / 2 - w @ returns,
        lambda key: mu + normal(key),
        lambda key, market: market + 2 * normal(key),
        level=level,
    )

    def objective(x: np.ndarray) -> float:
        w, spread = x[:5], np.linalg.norm(x[:5])
        z = (w @ w / 2 - mu @ w - x[5]) / spread
        return x[5] + spread * (gaussian.pdf(z) + z * gaussian.cdf(z)) / (1 - level)

    return Known(
        lambda read: nested(problem)(lambda x: (read(x)[:5], read(x)[5])),
        [0.2] * 5 + [0.0],
        [*best, size**2 / 2 - mu @ best + quantile * size],
        objective,
    )


def information_gain() -> Known:
    def gains(design: Any) -> jax.Array:
        return jnp.sqrt(jnp.array([jnp.exp(-(design[0] ** 2)), 1.5 * (1 - jnp.exp(-(design[0] ** 2)))]))

    problem = jaxcso.problems.information_gain(
        log_likelihood=lambda design, theta, y: -jnp.sum((y - gains(design) * theta) ** 2) / 2,
        sample_prior=functools.partial(normal, size=2),
        sample_outcome=lambda key, design, theta: gains(design) * theta + normal(key, 2),
    )

    def objective(x: np.ndarray) -> float:
        return -(np.log1p(np.exp(-(x[0] ** 2))) + np.log1p(1.5 * (1 - np.exp(-(x[0] ** 2))))) / 2

    return Known(nested(problem), [1.5], [np.sqrt(np.log(3))], objective)


def sinkhorn() -> Known:
    """Regression of b = a'truth + noise, for standard normal a."""
    truth, penalty, variance, noise = np.array([1.0, -0.5]), 20.0, 0.25, 0.5

    def sample_point(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        draws = normal(key, 3)
        return draws[:2], draws[:2] @ truth + noise * draws[2]

    problem = jaxcso.problems.sinkhorn_dro(
        lambda theta, point: (theta @ point[0] - point[1]) ** 2,
        sample_point,
        lambda key, point: (point[0] + variance**0.5 * normal(key, 2), point[1]),
        temperature=penalty * variance,
    )

    def objective(x: np.ndarray) -> float:
        k = 1 - 2 * x @ x / penalty
        return (np.sum((x - truth) ** 2) + noise**2) / k - penalty * variance / 2 * np.log(k)

    length = scipy.optimize.minimize_scalar(lambda length: objective(length * truth), (0, 1), tol=1e-12).x
    return Known(nested(problem), np.zeros(2), length * truth, objective)


def tasks() -> Known:
    """Three steps of MAML on (w - task)^2/2, for drawn tasks."""

    def build(read: Callable[[Any], Any]) -> jaxcso.Estimator:
        def adapt_to(task: jax.Array) -> jaxcso.Estimator:
            def loss(x: Any, y: jax.Array, batch: None) -> jax.Array:
                return jnp.sum((y - task) ** 2) / 2

            return jaxcso.itd(jaxcso.BilevelProblem(loss, loss, read), jaxcso.InnerLoop(optax.sgd(0.1), 3))

        return jaxcso.over_tasks(adapt_to, lambda key: TARGET * jax.random.exponential(key, (3,)), tasks=4)

    return Known(build, np.zeros(3), TARGET, lambda x: 0.9**6 * (np.sum((x - TARGET) ** 2) + TARGET @ TARGET) / 2)


def quadratic(cap: float = np.inf) -> Known:
    """y = min(x/curvature, cap) is steered to a target, with a ridge on x. Under the cap the minimum is at a kink."""

    def build(read: Callable[[Any], Any]) -> jaxcso.BilevelProblem:
        return jaxcso.BilevelProblem(
            lambda x, y, batch: y @ (CURVATURE * y) / 2 - read(x) @ y,
            lambda x, y, batch: jnp.sum((y - TARGET) ** 2 + 0.1 * read(x) ** 2) / 2,
            lambda x: jnp.zeros(3),
            inner_prox=None if np.isinf(cap) else lambda y: jnp.minimum(y, cap),
        )

    def objective(x: np.ndarray) -> float:
        return np.sum((np.minimum(x / CURVATURE, cap) - TARGET) ** 2 + 0.1 * x**2) / 2

    answer = np.minimum(CURVATURE * TARGET / (1 + 0.1 * CURVATURE**2), cap * CURVATURE)
    return Known(build, np.ones(3), answer, objective)


def unrolled() -> Known:
    """The same, after ten steps of 0.1 from zero."""
    gains = (1 - (1 - 0.1 * CURVATURE) ** 10) / CURVATURE
    return Known(
        lambda read: jaxcso.itd(quadratic().build(read), jaxcso.InnerLoop(optax.sgd(0.1), 10)),
        np.ones(3),
        gains * TARGET / (gains**2 + 0.1),
        lambda x: np.sum((gains * x - TARGET) ** 2 + 0.1 * x**2) / 2,
    )


def lasso() -> Known:
    """On an orthogonal design, in the log penalty. The minimum is the kink at which the second weight leaves."""
    train, validation = np.array([3.0, 0.8, -0.2]), np.array([2.5, -0.5, 0.0])

    def build(read: Callable[[Any], Any]) -> jaxcso.BilevelProblem:
        return jaxcso.BilevelProblem(
            lambda x, y, batch: jnp.sum((y - train) ** 2) / 2,
            lambda x, y, batch: jnp.sum((y - validation) ** 2),
            lambda x: jnp.zeros(3),
            inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * jnp.exp(read(x)[0])),
        )

    def objective(x: np.ndarray) -> float:
        return np.sum((np.sign(train) * np.maximum(np.abs(train) - np.exp(x[0]), 0) - validation) ** 2)

    return Known(build, [-2.0], [np.log(0.8)], objective)


def weights() -> Known:
    """A ridge regression whose first row has a weight from 0 to 5. The best one makes the fit 0.75."""
    rows, targets = np.array([1.0, 2.0, -1.0]), np.array([3.0, 1.0, 0.0])

    def build(read: Callable[[Any], Any]) -> jaxcso.BilevelProblem:
        return jaxcso.BilevelProblem(
            lambda x, y, batch: (jnp.append(read(x), jnp.ones(2)) @ (rows * y - targets) ** 2 + y**2) / 2,
            lambda x, y, batch: (y - 0.75) ** 2 + 1,
            lambda x: 0.0,
        )

    return Known(build, [0.0], [10 / 9], lambda x: ((3 * x[0] + 2) / (x[0] + 6) - 0.75) ** 2 + 1, (0.0, 5.0))


SAMPLED = {
    "lower-bound": lower_bound,
    "utility": utility,
    "instruments": instruments,
    "log-mean-exp": log_mean_exp,
    "cvar": cvar,
    "information-gain": information_gain,
    "sinkhorn": sinkhorn,
    "tasks": tasks,
}
DETERMINISTIC: dict[str, Callable[[], Known]] = {
    "quadratic": quadratic,
    "capped": functools.partial(quadratic, 0.4),
    "unrolled": unrolled,
    "lasso": lasso,
    "weights": weights,
}
