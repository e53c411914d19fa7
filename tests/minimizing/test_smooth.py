"""Newton's method on the host, which `minimize` prefers to `aid` on an ordinary smooth problem."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxcso
from jaxcso._backend.programs import Programs
from jaxcso.minimizing import _exact, _inverses, _smooth
from jaxcso.minimizing._coordinates import Coordinates


@pytest.fixture
def used(monkeypatch):
    """The names of what served a call."""
    names = set()

    def record(owner, method, name):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given, **more: names.add(name) or original(*given, **more))

    record(_inverses.Factor, "solve", "factor")
    record(_inverses.Krylov, "solve", "cg")
    record(_inverses.Krylov, "_sketched", "sketch")
    record(_exact.Objective, "_at", "aid")
    return names


def linear_system(size, kind, seed=0):
    """(A + exp(x) D) y = b, with each entry of y in units of its own."""
    random = np.random.default_rng(seed)
    if kind == "banded":
        matrix = 2.5 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)
    elif kind == "lopsided":
        matrix = 2.5 * np.eye(size) - 2 * np.eye(size, k=1) + 0.3 * np.eye(size, k=-7)
    else:
        factors = random.normal(size=(size, 30)) * np.geomspace(1, 30, 30) / size**0.5
        matrix = factors @ factors.T
    b, units = random.normal(size=size), 10 ** random.uniform(-2, 2, size)
    target = np.linalg.solve(matrix + np.e * np.eye(size), b) + 0.01 * random.normal(size=size)

    def exact(x):
        return np.mean((np.linalg.solve(matrix + np.exp(x) * np.eye(size), b) - target) ** 2)

    def root(x, y, batch):
        return matrix @ (y / units) + jnp.exp(x) * y / units - b

    def loss(x, y, batch):
        return (y / units) @ (root(x, y, batch) - b) / 2

    problem = jaxcso.BilevelProblem(
        **{"inner_root": root} if kind == "lopsided" else {"inner_loss": loss},
        outer_loss=lambda x, y, batch: jnp.mean((y / units - target) ** 2),
        inner_init=lambda x: jnp.zeros(size),
    )
    return problem, scipy.optimize.minimize_scalar(exact, bounds=(0, 2), options={"xatol": 1e-9})


@pytest.mark.parametrize(
    ("size", "kind", "inverses"),
    [
        (40, "full", {"factor"}),
        (700, "lopsided", {"factor"}),
        pytest.param(40, "lopsided", {"factor"}, marks=pytest.mark.slow),
        pytest.param(700, "banded", {"factor"}, marks=pytest.mark.slow),
        pytest.param(700, "full", {"cg", "sketch"}, marks=pytest.mark.slow),
    ],
)
def test_each_inverse_gives_the_exact_minimum_on_raw_units(size, kind, inverses, used):
    problem, answer = linear_system(size, kind)
    result = jaxcso.minimize(problem, 0.0)
    assert abs(result.params - answer.x) <= result.error + 1e-7 < 0.01
    assert abs(result.value - answer.fun) <= result.value_error < 0.01 * answer.fun
    assert used == inverses


@pytest.mark.slow
def test_a_blend_of_recent_solutions_saves_solves(monkeypatch):
    """On fixed points close together, as at the end of a search, whose own length turns on rounding."""
    problem, coordinates, programs = linear_system(700, "full")[0], Coordinates(0.0, "x0"), Programs()
    first, path = jaxcso.aid(problem).init(0.0), np.random.default_rng(0).uniform(0, 0.1, (20, 1))

    def walk():
        smooth, solved, ys = _smooth.Smooth(problem, programs, coordinates, first), None, []
        for x in path:
            solved = smooth.solve(x, solved, lambda *_: False, tests_derivatives=False)
            ys.append(solved.y)
        return smooth.work, np.array(ys)

    blended_work, blended = walk()
    monkeypatch.setattr(_smooth.Smooth, "_guess", lambda self, x, start: self._visit(start.y, start.v))
    plain_work, plain = walk()
    assert np.linalg.norm(blended - plain) < 1e-4 * np.linalg.norm(plain)
    assert blended_work < 0.8 * plain_work


@jax.custom_jvp
def falsely_cubed(y):
    return y**3


falsely_cubed.defjvps(lambda tangent, value, y: 2 * y**2 * tangent)


@pytest.mark.slow
def test_a_singular_hessian_is_left_to_aid_which_solves_it(used):
    problem = jaxcso.BilevelProblem(
        lambda x, y, _: (y.sum() - x) ** 2, lambda x, y, _: 1 + (y.sum() - 2) ** 2, lambda x: jnp.zeros(2)
    )
    result = jaxcso.minimize(problem, 0.5)
    assert abs(result.params - 2) <= result.error < 1e-3 and "aid" in used


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        {"inner_loss": lambda x, y, _: (y[0] - x) ** 2 - y[1] ** 2},
        {"inner_root": lambda x, y, _: falsely_cubed(y) + y - x},
    ],
    ids=["saddle", "false derivative"],
)
def test_the_host_passes_nothing_that_aid_refuses(inner, used):
    problem = jaxcso.BilevelProblem(
        **inner, outer_loss=lambda x, y, _: ((y - 1) ** 2).sum(), inner_init=lambda x: jnp.zeros(2)
    )
    with pytest.raises(jaxcso.Failed):
        jaxcso.minimize(problem, 0.5)
    assert "aid" in used
