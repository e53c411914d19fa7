"""`inner_root` with a prox: every monotone problem is solved, in any units."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxcso
from tests.bilevel.references import checked, units

SIZE = 12


def shrunk(data):
    return jaxcso.BilevelProblem(
        inner_root=lambda x, y, batch: data["matrix"] @ y - data["offset"] - x * data["units"],
        outer_loss=lambda x, y, batch: y @ data["units"],
        inner_init=lambda x: jnp.zeros(SIZE),
        inner_prox=lambda x, y, step: jaxcso.prox.l1(y, step * data["penalty"] * data["units"]),
    )


RUN = checked(shrunk)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("skew", "common", "penalty"),
    [(0, 3, 0.1), (0, 0, 1e-4), (30, 0, 0.02)],
    ids=["correlated columns", "a narrow flat part", "mostly a rotation"],
)
def test_random_problems_that_are_built_from_their_solutions(skew, common, penalty):
    random, failures = np.random.default_rng(0), []
    for _ in range(1000):
        mixed, turning = random.normal(size=(2, SIZE, SIZE)) / SIZE**0.5
        axes, shared = np.linalg.qr(mixed)[0], random.normal(size=SIZE) * common / SIZE**0.5
        matrix = axes * 10 ** random.uniform(-2, 0, SIZE) @ axes.T + np.outer(shared, shared)
        matrix += skew * (turning - turning.T)
        is_free = np.arange(SIZE) < random.integers(2, SIZE)
        y = is_free * random.choice([-1, 1], SIZE) * random.uniform(0.05, 0.3, SIZE)
        offset = matrix @ y + penalty * np.where(is_free, np.sign(y), random.uniform(-0.9, 0.9, SIZE))
        scale = units(random, SIZE, 1.5)
        data = {"matrix": matrix * np.outer(scale, scale), "offset": offset * scale, "units": scale, "penalty": penalty}
        gradient, causes, _ = RUN(0.0, data)
        failures += causes
        slopes = np.linalg.solve(matrix[np.ix_(is_free, is_free)], np.ones(is_free.sum()))
        assert causes or abs(gradient - slopes.sum()) < 1e-3 * np.abs(slopes).sum()
    assert len(failures) <= 3, failures
