"""Random problems, ill-conditioned and in raw units: a checked gradient is right, or it fails.

Each problem is built backwards from its solution, so the exact hypergradient needs no solver but a small float64 one.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcso
from tests.support import KEY

ACCURACY, NEVER_FAILS_BELOW = {"float32": 1e-3, "float64": 1e-6}, {"float32": 1e3, "float64": 1e6}
BEND = 0.2


def inner_loss(data, x, y):
    """In u = units * y: a quadratic in r = Au, a term that bends it, and a pull that moves with x."""
    u = data["units"] * y
    r = data["A"] @ u
    return jnp.sum(r**2 / 2 + BEND * jnp.sqrt(1 + r**2)) - u @ (data["pull"] + data["B"] @ x)


PROXES = {
    "smooth": None,
    "lasso": lambda data, x, y, step: jaxcso.prox.l1(y, step * data["units"] * data["weight"] * (1 + x[0])),
    "box": lambda data, x, y, step: jnp.clip(y, -(1 + x[0]) / data["units"], (1 + x[0]) / data["units"]),
}


@functools.cache
def compiled(kind, dtype, accuracy):
    def estimate(data):
        problem = jaxcso.BilevelProblem(
            lambda x, y, _: data["scale"] * inner_loss(data, x, y),
            lambda x, y, _: jnp.sum((data["units"] * y - data["target"]) ** 2) / 2,
            lambda x: jnp.zeros_like(data["units"]),
            inner_prox=PROXES[kind] and (lambda x, y, step: PROXES[kind](data, x, y, step * data["scale"])),
        )
        estimator, x = jaxcso.aid(problem, accuracy=accuracy), jnp.zeros(3, dtype)
        gradient, _, info = estimator.estimate(KEY, x, estimator.init(x))
        return gradient, info.error, info.doubts

    return jax.jit(estimate)


@dataclasses.dataclass
class Outcome:
    condition: float  # of the Hessian, scaled to a unit diagonal
    error: float  # as a share of the size of the gradient's terms
    reported: float
    causes: list


def outcome(kind, size, dtype, seed, accuracy=None):
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.normal(size=(size, size)))[0]
    spectrum = 10 ** (-random.uniform(0, 8) * np.append([0, 1], random.uniform(size=size - 2)))
    A = (np.sqrt(spectrum)[:, None] * rotation).astype(dtype).astype(float)

    def gradient_and_hessian(u):
        r = A @ u
        return A.T @ (r + BEND * r / np.sqrt(1 + r**2)), A.T * (1 + BEND / (1 + r**2) ** 1.5) @ A

    # The solution u, and the subgradient of the penalty that holds it there.
    signs, free = random.choice([-1.0, 1.0], size), (random.uniform(size=size) < 0.7) | (kind == "smooth")
    u, weight = signs * random.uniform(0.1, 0.9, size), 0.1
    subgradient = weight * signs * random.uniform(0.1, 0.9, size) * ~free
    if kind == "lasso":
        u, subgradient = u * free, subgradient + weight * signs * free
    if kind == "box":
        u = np.where(free, u, signs)
    data = {
        "A": A,
        "units": 2.0 ** random.integers(-13, 14, size),
        "scale": 2.0 ** random.integers(-13, 14),
        "pull": gradient_and_hessian(u)[0] + subgradient,
        "B": random.normal(size=(size, 3)),
        "target": random.normal(size=size),
        "weight": weight,
    }
    data = {name: np.asarray(value, dtype) for name, value in data.items()}
    for _ in range(8):  # the data have been rounded, and the solution moves with them
        gradient, hessian = gradient_and_hessian(u)
        imbalance = gradient - data["pull"] + float(data["weight"]) * signs * (kind == "lasso")
        u[free] -= np.linalg.solve(hessian[free][:, free], imbalance[free])

    pressure = (data["pull"] - gradient) * signs
    is_inside = np.where(free, (u * signs > 0) & (abs(u) < 1), (pressure > 0) & (pressure < weight))
    if kind != "smooth" and not is_inside.all():  # so far that it has another active set
        return outcome(kind, size, dtype, random.integers(2**31), accuracy)

    f_u, cross = u - data["target"], data["B"].astype(float)
    held = signs * ~free * (kind == "box")  # how the held entries move with x[0]
    cross[:, 0] -= hessian @ held + float(data["weight"]) * signs * (kind == "lasso")
    terms = np.linalg.solve(hessian[free][:, free], f_u[free])[:, None] * cross[free]
    exact = terms.sum(0) + np.array([f_u @ held, 0, 0])

    gradient, reported, doubts = compiled(kind, dtype, accuracy)(data)
    diagonal = np.sqrt(np.diag(hessian))
    return Outcome(
        np.linalg.cond(hessian / diagonal / diagonal[:, None]),
        np.linalg.norm(gradient - exact) / max(np.linalg.norm(exact), np.linalg.norm(terms)),
        float(reported),
        [name for name, flag in doubts.items() if flag],
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize(("size", "draws"), [(12, 100), (260, 12)], ids=["dense", "matrix-free"])
@pytest.mark.parametrize("kind", PROXES)
def test_right_or_failed_with_no_false_alarm_and_a_true_error(kind, size, draws, dtype, optimised):
    with jax.enable_x64(dtype == "float64"):
        outcomes = [outcome(kind, size, dtype, seed) for seed in range(draws)]
    for each in outcomes:
        if each.causes:
            assert each.condition > NEVER_FAILS_BELOW[dtype], each
            continue
        assert each.error <= ACCURACY[dtype], each
        rounding = each.condition * np.finfo(dtype).eps
        assert each.error <= 10 * each.reported or each.error <= rounding, each


@pytest.mark.slow
def test_an_error_above_rounding_is_reported_to_a_factor_of_ten(float64, optimised):
    """A loose accuracy lets conjugate gradients stop early."""
    outcomes = [outcome("smooth", 260, "float64", seed, accuracy=0.03) for seed in range(12)]
    assert not any(each.causes for each in outcomes)
    measurable = [each for each in outcomes if each.error > 1e-7]
    assert len(measurable) >= 8
    for each in measurable:
        assert each.error / 10 < each.reported < 10 * each.error < 0.3, each
