"""`inner_root`: right against independent solves and in any units, or failed with its cause."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import strategies

import jaxcso
from jaxcso.bilevel._gmres import gmres
from tests.bilevel.references import assert_right, checked, differences, units
from tests.support import KEY, descent, estimate, settled

MATRIX = ((1.0, 0.6, 0.0), (-0.4, 1.0, 0.3), (0.2, -0.5, 1.0))  # far from symmetric
X = (0.5, -1.0, 2.0)


def bent(x, y, batch=None, xp=jnp):
    return xp.array(MATRIX) @ y + xp.tanh(y) / 4 - x


def root(**changes):
    return dataclasses.replace(
        jaxcso.BilevelProblem(inner_root=bent, outer_loss=lambda x, y, batch: y @ y / 2, inner_init=jnp.zeros_like),
        **changes,
    )


def solution(x):
    return scipy.optimize.fsolve(lambda y: bent(x, y, xp=np), np.zeros(3), xtol=1e-12)


EXPECTED = solution(np.array(X)) @ differences(solution, X)


def fixed_point(step, y, turns):
    for _ in range(turns):
        y = step(y)
    return y


def in_units(data, equations, outer_loss, **options):
    """The problem in u = y / data["y"], with each equation times its entry of data["F"]."""
    return jaxcso.BilevelProblem(
        inner_root=lambda x, y, batch: data["F"] * equations(x, y / data["y"]),
        outer_loss=lambda x, y, batch: outer_loss(y / data["y"]),
        inner_init=lambda x: data["y"] * data.get("start", 0.0),
        **options,
    )


@pytest.mark.parametrize("size", [5, 40])
def test_gmres_solves_a_system_that_is_not_symmetric(size):
    random = np.random.default_rng(0)
    matrix, b = 2 * np.eye(size) + random.normal(size=(size, size)) / size**0.5, random.normal(size=size)
    solved = gmres(lambda v: jnp.asarray(matrix) @ v, jnp.asarray(1e-25 * b), 100)
    np.testing.assert_allclose(1e25 * solved.v, np.linalg.solve(matrix, b), atol=1e-4)
    assert not solved.short_of_goal


REFUSED = {
    "darts is for the minimum": lambda: jaxcso.darts(root(), step_size=0.1),
    "saba is for the minimum": lambda: jaxcso.saba(root(), np.ones(2), np.ones(2), step_size=0.1),
    "f2sa is for the minimum": lambda: jaxcso.f2sa(root(), descent(), penalty=10.0),
    "bome is for the minimum": lambda: jaxcso.bome(root(), descent(), step_size=0.1),
    "direct is for the minimum": lambda: jaxcso.direct(root(), descent()),
    "finite_difference.*transposed": lambda: jaxcso.aid(root(), hessian="finite_difference"),
    "finite_difference.*pzobo": lambda: jaxcso.soba(root(), step_size=0.1, hessian="finite_difference"),
    "step_size and accelerated=False": lambda: jaxcso.itd(root(), jaxcso.ProximalGradient(10)),
    "Leave inexact out": lambda: jaxcso.argmin(root(), descent(), jnp.ones(3), steps=5, inexact=True),
    "both say what y solves": lambda: root(inner_loss=lambda x, y, batch: y @ y),
    "inner_root must return F": lambda: jaxcso.solve_inner(
        root(inner_root=lambda x, y, batch: y @ y), descent(), jnp.ones(3), KEY
    ),
    "reads the loss's value, as a line": lambda: jaxcso.solve_inner(
        root(), jaxcso.InnerLoop(optax.lbfgs(), 5), jnp.ones(3), KEY
    ),
    "reads the loss's value": lambda: jaxcso.solve_inner(
        root(), jaxcso.InnerLoop(optax.polyak_sgd(), 5), jnp.ones(3), KEY
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_needs_a_loss_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


LOOP, PROBES = descent(80, 0.5), {"directions": 3, "distribution": "orthogonal", "central": True, "smoothing": 1e-4}
METHODS = {
    "itd": lambda problem: jaxcso.itd(problem, LOOP),
    "rtho": lambda problem: jaxcso.rtho(problem, descent(1, 0.5, warm_start=True)),
    "soba": lambda problem: jaxcso.soba(problem, step_size=0.5),
    "stocbio": lambda problem: jaxcso.stocbio(problem, LOOP, steps=80, step_size=0.5),
    "amigo": lambda problem: jaxcso.amigo(problem, LOOP, steps=2, step_size=0.5),
    "pzobo": lambda problem: jaxcso.pzobo(problem, LOOP, **PROBES),
    "hozog": lambda problem: jaxcso.hozog(problem, LOOP, **PROBES),
    "inexact aid": lambda problem: jaxcso.aid(problem, LOOP, steps=3, inexact=True),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "soba")) for name in METHODS])
def test_each_method_that_takes_a_root_is_right(name, float64):
    np.testing.assert_allclose(settled(METHODS[name](root()), jnp.array(X), steps=150)[0], EXPECTED, rtol=1e-6)


@pytest.mark.slow
def test_a_series_may_grow_for_a_while_but_not_spiral_outwards(float64):
    def series(matrix):
        problem = root(inner_root=lambda x, y, batch: jnp.array(matrix) @ y - x, outer_loss=lambda x, y, batch: y[0])
        solver = jaxcso.Solver(lambda x, y0, batch: jnp.linalg.solve(jnp.array(matrix), x))
        return estimate(jaxcso.stocbio(problem, solver, steps=12, step_size=0.5), jnp.ones(2))[2].doubts

    assert not series([[1.0, -2000], [0, 1]])["linear_system"]
    assert series([[1.0, -4], [4, 1]])["linear_system"]


@pytest.mark.slow
def test_unrolling_a_large_root_never_takes_the_symmetric_shortcut(monkeypatch, float64):
    monkeypatch.setattr("jaxcso.bilevel._unrolling._MIXED_RATIO", 0)
    monkeypatch.setattr("jaxcso.bilevel._unrolling._MIXED_BYTES", 0)
    monkeypatch.setattr("jaxcso.bilevel._unrolling.allows_mixed_mode", lambda objective: True)
    np.testing.assert_allclose(estimate(jaxcso.itd(root(), LOOP), jnp.array(X))[0], EXPECTED, rtol=1e-6)


@pytest.mark.slow
def test_a_host_solver_is_polished_over_whole_passes_and_a_wrong_one_fails(float64):
    shifts = np.linspace(-1, 1, 7)  # their mean is zero
    problem = root(inner_root=lambda x, y, shift: bent(x, y) + shift.mean(), sample_inner=jaxcso.epochs(shifts, 3))
    run = checked(lambda _: problem, jaxcso.BlackBox(lambda x, y0, batch: solution(x) * (1.001 if x[0] > 0 else 1.2)))
    assert_right(run(X), EXPECTED)
    assert run(-np.array(X))[1] == ("inner_solution",)


@pytest.mark.slow
def test_argmin_has_forward_reverse_and_second_derivatives(float64):
    def y(x):
        return jaxcso.argmin(root(), jaxcso.Newton(), x)

    def with_forward_slopes(x):
        return jax.grad(lambda x: y(x)[0])(x), y(x)

    (second, forward), x = jax.jit(jax.jacfwd(with_forward_slopes))(jnp.array(X)), np.array(X)
    np.testing.assert_allclose(forward, differences(solution, x), atol=1e-8)

    def exact_slopes(x):
        return np.linalg.inv(np.array(MATRIX) + np.diag(1 - np.tanh(solution(x)) ** 2) / 4)[0]

    np.testing.assert_allclose(second, differences(exact_slopes, x), atol=1e-8)


@pytest.mark.slow
def test_a_game_with_a_player_at_a_bound(float64):
    """Three firms choose outputs under a tax, x[0], and a capacity, x[1]. The game has no potential."""
    costs, slopes = np.array([1.0, 3.0, 4.0]), np.array([[2.0, 0.3, 0.5], [1.0, 2.0, 0.2], [0.4, 1.2, 2.0]])

    def marginal_losses(x, outputs):
        return costs + x[0] - 12 + slopes @ outputs + outputs**2 / 10

    def equilibrium(x):
        return fixed_point(lambda y: np.clip(y - marginal_losses(x, y) / 4, 0, x[1]), np.zeros(3), 200)

    def welfare(outputs):
        return outputs @ np.array([1.0, -2.0, 3.0]) + outputs @ outputs

    def make(data):
        return in_units(data, marginal_losses, welfare, inner_prox=lambda x, y, step: jnp.clip(y, 0, x[1] * data["y"]))

    run, x, random = checked(make), np.array([1.0, 3.0]), np.random.default_rng(0)
    assert (equilibrium(x) == x[1]).tolist() == [True, False, False]
    for decades in (0, 3, 6):
        data = {"y": units(random, 3, decades), "F": units(random, 3, decades)}
        assert_right(run(x, data), differences(lambda x: welfare(equilibrium(x)), x))


@pytest.mark.slow
def test_an_equilibrium_layer_of_ten_thousand_units_forms_no_matrix(float64, optimised):
    size, random = 10_000, np.random.default_rng(0)
    inputs, target = random.normal(size=(2, size))
    up, down = random.normal(size=(2, size, 4)) / size**0.5

    def layer(x, y, xp=jnp):
        return xp.tanh(x[0] * xp.roll(y, 1) + x[1] * up @ (y @ down) + x[2] * inputs)

    def make(data):
        return in_units(data, lambda x, y: y - layer(x, y), lambda y: y @ target + y @ y)

    def value(x):
        y = fixed_point(lambda y: layer(x, y, np), np.zeros(size), 150)
        return y @ target + y @ y

    @jax.jit
    def gradient(x, data):
        estimator = jaxcso.aid(make(data))
        return estimator.estimate(KEY, x, estimator.init(x))[0]

    x, plain = np.array([0.5, 0.4, 1.0]), {"y": np.ones(size), "F": np.ones(size)}
    compiled = gradient.lower(x, plain).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * size**2 / 10
    for data in (plain, {"y": units(random, size, 3), "F": units(random, size, 3)}):
        np.testing.assert_allclose(compiled(x, data), differences(value, x), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_random_roots_in_any_units_and_with_any_signs(wide):
    """Each is built from its solution. An arctangent sends undamped steps away, and some equations stand alone."""

    def make(data):
        def equations(x, y):
            return jnp.arctan(data["A"] @ (y - data["solution"]) - data["B"] @ x)

        return in_units(data, equations, lambda y: jnp.sin(y).sum())

    run = checked(make)

    @hypothesis.settings(max_examples=60)
    @hypothesis.given(strategies.integers(0, 2**32), strategies.sampled_from([0, 0.2, 1]), strategies.integers(0, 4))
    def check(seed, density, decades):
        random = np.random.default_rng(seed)
        A = np.eye(6) + np.where(random.random((6, 6)) < density, random.uniform(-0.2, 0.2, (6, 6)), 0)
        data = {"A": A, "B": random.normal(size=(6, 2)), "solution": random.normal(size=6)}
        data |= {"y": units(random, 6, decades), "F": units(random, 6, decades) * random.choice([-1, 1], 6)}
        expected = np.cos(data["solution"]) @ np.linalg.solve(A, data["B"])
        assert_right(run(np.zeros(2), data | {"start": 5 * random.normal(size=6)}), expected, 1e-6 if wide else 1e-3)

    with jax.enable_x64(wide):
        check()


@pytest.mark.slow
def test_a_root_that_is_absent_or_singular_fails_with_that_cause(float64):
    """y[0] solves a cubic, and y[1:] a linear system."""

    def make(data):
        def equations(x, y, batch):
            cubic = jnp.polyval(data["cubic"], y[0]) + data["frozen"] * jax.lax.stop_gradient(y[0]) - x[0]
            return jnp.append(cubic, data["A"] @ y[1:] - data["b"] * x[1])

        return root(inner_root=equations, outer_loss=lambda x, y, _: data["f"] @ y, inner_init=lambda x: data["start"])

    run = checked(make)
    sound = {"cubic": np.array([0, 0, 1, 0]), "A": np.eye(2), "b": np.ones(2), "f": np.ones(3), "frozen": 0}

    def with_changes(x=(0, 1), start=(1.3, 0, 0), **changes):
        return run(x, sound | {"start": np.array(start)} | {name: np.array(value) for name, value in changes.items()})

    assert with_changes(cubic=[0, 1, 0, 1])[1] == ("no_root",)
    assert with_changes(cubic=[0, 1, -2, 1])[1] == ("singular_jacobian",)  # two roots meet
    assert with_changes(cubic=[0, 1, 0, 0], start=(0, 0, 0))[1] == ("singular_jacobian",)
    assert with_changes(frozen=0.3)[1] == ("derivatives",)
    assert with_changes(b=[np.nan, 1])[1] == ("not_finite",)
    # Newton's method alone cycles on this cubic, and creeps for long from the far start.
    assert_right(with_changes(cubic=[1, 0, -2, 2], start=(0, 0, 0)), [1 / (3 * 1.7692923542386**2 - 2), 2])
    assert_right(with_changes(x=(1, 1), cubic=[1, 0, 0, 0], start=(1e6, 0, 0)), [1 / 3, 2])

    level = {"A": [[1, -1], [-3, 3]], "b": [1, -3]}  # only the difference is determined
    assert_right(with_changes(**level, f=[1, 1, -1]), [1, 1])
    assert with_changes(**level, f=[1, 1, 0])[1] == ("singular_jacobian",)
    assert with_changes(x=(0, 0), A=level["A"], f=[1, 1, -1])[1] == ("singular_jacobian",)  # x parts the equations
    assert with_changes(A=level["A"], f=[1, 1, -1])[1] == ("no_root",)


@pytest.mark.slow
def test_without_a_matrix_a_free_level_is_sound_only_if_the_outer_loss_ignores_it(float64):
    size = 300
    wave, weights = np.sin(2 * np.pi * np.arange(size) / size), np.random.default_rng(0).normal(size=size)
    weights -= weights.mean()

    def centred(y):
        return y + 0.5 * jnp.roll(y, 1) - 1.5 * y.mean()

    def make(level):
        return root(
            inner_root=lambda x, y, batch: centred(y) - x[0] * wave,
            outer_loss=lambda x, y, batch: (weights + level) @ y,
            inner_init=lambda x: jnp.zeros(size),
        )

    run = checked(make)
    assert_right(run([1.0], 0), [weights @ np.linalg.solve(np.eye(size) + 0.5 * np.roll(np.eye(size), 1, 0), wave)])
    assert run([1.0], 1)[1] == ("singular_jacobian",)


@pytest.mark.slow
def test_solve_inner_names_a_root_that_it_cannot_find():
    with pytest.raises(jaxcso.Failed, match="did not reach a root of inner_root") as caught:
        jaxcso.solve_inner(root(inner_root=lambda x, y, batch: jnp.cosh(y - 1) + x), jaxcso.Newton(), 1.0, KEY)
    assert caught.value.doubts == ("no_root",)
