"""Penalised and constrained regressions, each with an exact solver that shares nothing with the library."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import optax
import scipy.optimize
from sklearn.linear_model import ElasticNet, Lasso

import jaxcso
from jaxcso import prox

RANDOM = np.random.default_rng(0)
ROWS, SIZE = 30, 6
A, VALIDATION = RANDOM.normal(size=(2, ROWS, SIZE)) + 0.5 * RANDOM.normal(size=(2, ROWS, 1))
TRUTH = np.array([1.5, -1.0, 0.6, 0.05, 0, 0])
TARGETS, VALIDATION_TARGETS = (rows @ TRUTH + 0.3 * RANDOM.normal(size=ROWS) for rows in (A, VALIDATION))
GRAM, PULL, GROUPS = A.T @ A / ROWS, A.T @ TARGETS / ROWS, np.array([0, 0, 1, 1, 2, 2])
SKLEARN = {"fit_intercept": False, "tol": 1e-15, "max_iter": 100_000}


def squared_error(x, y, batch):
    return jnp.mean((A.copy() @ y - TARGETS.copy()) ** 2) / 2


def validation_loss(x, y, batch=None):
    return ((VALIDATION.copy() @ y - VALIDATION_TARGETS.copy()) ** 2).mean() + 0.1 * x.sum() * y[0]


def iterate(shrink, gradient=lambda y: GRAM @ y - PULL):
    y, step = np.zeros(SIZE), 1 / np.linalg.eigvalsh(GRAM).max()
    for _ in range(3000):
        y = shrink(y - step * gradient(y), step)
    return y


def shrink_groups(z, weights):
    norms = np.sqrt(np.bincount(GROUPS, z**2))
    return z * np.maximum(0, 1 - weights / norms)[GROUPS]


def on_ball(x):
    def solution(multiplier):
        return np.linalg.solve(GRAM + multiplier * np.eye(SIZE), PULL)

    return solution(scipy.optimize.brentq(lambda m: np.linalg.norm(solution(m)) - x[0], 0, 100, xtol=1e-15))


def on_simplex(x):
    """Tries every support, and returns the one that meets the optimality conditions."""
    for code in range(1, 2**SIZE):
        free = (code >> np.arange(SIZE)) % 2 == 1
        ones = np.ones((1, free.sum()))
        system = np.block([[GRAM[np.ix_(free, free)], ones.T], [ones, np.zeros((1, 1))]])
        y = np.zeros(SIZE)
        *y[free], multiplier = np.linalg.solve(system, np.append(PULL[free], x[0]))
        if (y >= 0).all() and (GRAM @ y - PULL + multiplier > -1e-10).all():
            return y
    raise AssertionError


@dataclasses.dataclass
class Regression:
    x: list
    prox: Callable
    solve: Callable
    loss: Callable = squared_error

    @property
    def problem(self):
        return jaxcso.BilevelProblem(self.loss, validation_loss, lambda x: jnp.zeros(SIZE), inner_prox=self.prox)

    def differences(self, function, step=1e-5):
        x = np.array(self.x)
        return np.array([(function(x + shift) - function(x - shift)) / (2 * step) for shift in step * np.eye(len(x))])

    def hypergradient(self):
        return self.differences(lambda x: validation_loss(x, self.solve(x)))


LABELS = np.sign(TARGETS)
REGRESSIONS = {
    "lasso": Regression(
        [0.15], lambda x, y, step: prox.l1(y, step * x[0]), lambda x: Lasso(x[0], **SKLEARN).fit(A, TARGETS).coef_
    ),
    "weighted lasso": Regression(
        np.linspace(0.1, 0.3, SIZE),
        lambda x, y, step: prox.l1(y, step * x),
        lambda x: Lasso(1.0, **SKLEARN).fit(A / x, TARGETS).coef_ / x,
    ),
    "elastic net": Regression(
        [0.3, 0.7],
        lambda x, y, step: prox.elastic_net(y, step * x[0], l1_ratio=x[1]),
        lambda x: ElasticNet(x[0], l1_ratio=x[1], **SKLEARN).fit(A, TARGETS).coef_,
    ),
    "group lasso": Regression(
        [0.2, 0.1, 0.4],
        lambda x, y, step: prox.group_l2(y, step * x, groups=GROUPS),
        lambda x: iterate(lambda z, step: shrink_groups(z, step * x)),
    ),
    "l1 logistic": Regression(
        [0.08],
        lambda x, y, step: prox.l1(y, step * x[0]),
        lambda x: iterate(
            lambda z, step: np.sign(z) * np.maximum(np.abs(z) - step * x[0], 0),
            lambda y: -A.T @ (LABELS / (1 + np.exp(LABELS * (A @ y)))) / ROWS,
        ),
        lambda x, y, batch: jnp.mean(jnp.logaddexp(0, -LABELS.copy() * (A.copy() @ y))),
    ),
    "box": Regression(
        [-0.5, 1.0],
        lambda x, y, step: optax.projections.projection_box(y, x[0], x[1]),
        lambda x: scipy.optimize.lsq_linear(A, TARGETS, x, method="bvls", tol=1e-15).x,
    ),
    "ball": Regression([1.2], lambda x, y, step: optax.projections.projection_l2_ball(y, x[0]), on_ball),
    "simplex": Regression([1.5], lambda x, y, step: optax.projections.projection_simplex(y, x[0]), on_simplex),
}
