"""`inner_equalities` and `inner_inequalities`: right against independent solves, or failed with the cause."""

import dataclasses
import itertools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import strategies

import jaxcso
from tests.bilevel.references import assert_right, checked, differences, units
from tests.support import KEY, descent, quadratic

SIZE, EQUALITIES, INEQUALITIES = 5, 2, 8
CAPPED = quadratic(inner_inequalities=lambda x, y: y - 0.4)

REFUSED = {
    "aid with inexact=True would ignore": lambda: jaxcso.aid(CAPPED, steps=5, inexact=True),
    "argmin with inexact=True would": lambda: jaxcso.argmin(
        CAPPED, jaxcso.Newton(), jnp.ones(3), steps=5, inexact=True
    ),
    "stocbio would ignore": lambda: jaxcso.stocbio(CAPPED, jaxcso.Newton(), steps=5, step_size=0.1),
    "amigo would ignore": lambda: jaxcso.amigo(CAPPED, jaxcso.Newton(), steps=5, step_size=0.1),
    "soba would ignore": lambda: jaxcso.soba(CAPPED, step_size=0.1),
    "saba would ignore": lambda: jaxcso.saba(CAPPED, np.ones(2), np.ones(2), step_size=0.1),
    "darts would ignore": lambda: jaxcso.darts(CAPPED, step_size=0.1),
    "f2sa would ignore": lambda: jaxcso.f2sa(CAPPED, descent(), penalty=10.0),
    "bome would ignore": lambda: jaxcso.bome(CAPPED, jaxcso.Newton(), step_size=0.1),
    "InnerLoop, which would ignore": lambda: jaxcso.itd(CAPPED, descent()),
    "ProximalGradient, which would ignore": lambda: jaxcso.solve_inner(CAPPED, jaxcso.ProximalGradient(), 1.0, KEY),
    "without constraints": lambda: jaxcso.aid(CAPPED, hessian="finite_difference"),
    "has the multipliers too": lambda: jaxcso.aid(CAPPED, preconditioner=lambda v: v),
    "y - cap, and not y <= cap": lambda: jaxcso.argmin(
        quadratic(inner_inequalities=lambda x, y: y <= 1), jaxcso.Newton(), jnp.ones(3)
    ),
    "at most 4,096 together": lambda: jaxcso.argmin(
        quadratic(inner_inequalities=lambda x, y: y[0] - jnp.ones(5000)), jaxcso.Newton(), jnp.ones(3)
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_ignore_the_constraints_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def by_active_sets(H, q, E, e, A, b):
    """The y that minimises y'Hy/2 + q'y with Ey = e and Ay <= b, and the multipliers of A, from trying every set."""
    for active in map(np.flatnonzero, itertools.product([False, True], repeat=len(b))):
        G = np.vstack([E, A[active]])
        matrix = np.block([[H, G.T], [G, np.zeros((len(G), len(G)))]])
        if np.linalg.matrix_rank(matrix) == len(matrix):
            y, _, pressures = np.split(np.linalg.solve(matrix, np.r_[-q, e, b[active]]), np.cumsum([len(q), len(e)]))
            if (A @ y <= b + 1e-12).all() and (pressures >= 0).all():
                return y, np.bincount(active, pressures, len(b))
    raise AssertionError("infeasible")


@pytest.mark.slow
def test_a_portfolio_with_active_caps_from_a_host_solver_that_returns_only_y(float64):
    """x is the aversion to risk, and the caps of two sectors."""
    factors, sectors = np.random.default_rng(0).normal(size=(5, 5)), np.array([[1.0, 1, 0, 0, 0], [0, 0, 1, 1, 0]])
    risk, returns = factors @ factors.T / 50 + np.eye(5) / 20, np.array([0.3, 0.28, 0.2, -0.2, 0.05])
    A, x = np.vstack([sectors, -np.eye(5)]), np.array([2.0, 0.5, 0.3])

    def exact(x):
        return by_active_sets(x[0] * risk, -returns, np.ones((1, 5)), [1], A, np.r_[x[1:], np.zeros(5)])

    def on_host(x, y0, batch):
        limits = [scipy.optimize.LinearConstraint(sectors, ub=x[1:]), scipy.optimize.LinearConstraint(np.ones(5), 1, 1)]
        limits = limits[1:] if x[0] > 2 else limits  # then it solves another problem
        loss = lambda y: problem.inner_loss(x, y, None)  # noqa: E731
        return scipy.optimize.minimize(loss, y0, constraints=limits, bounds=[(0, None)] * 5, tol=1e-9).x

    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: x[0] * y @ risk @ y / 2 - returns @ y,
        lambda x, y, batch: y @ y + y[0],
        lambda x: jnp.zeros(5),
        inner_equalities=lambda x, y: y.sum() - 1,
        inner_inequalities=lambda x, y: {"caps": sectors @ y - x[1:], "long": -y},
    )
    run, pressures = checked(lambda _: problem, jaxcso.BlackBox(on_host)), exact(x)[1]
    assert (pressures[:2] > 0).all() and (pressures[2:] > 0).any()
    result = run(x)
    assert_right(result, differences(lambda x: problem.outer_loss(x, exact(x)[0], None), x))
    found = result[2].extras["inequality_multipliers"]
    np.testing.assert_allclose(np.r_[found["caps"], found["long"]], pressures, atol=1e-10)
    assert result[2].extras["equality_multipliers"].shape == ()
    assert run([2.1, 0.5, 0.3])[1] == ("inner_solution",)


def programme(data):
    """A quadratic programme in u = y / data["y"]. Its slope and both right-hand sides move with x."""

    def loss(x, y, batch):
        u = y / data["y"]
        return data["loss"] * (u @ data["H"] @ u / 2 + (data["q"] + data["dq"] @ x) @ u)

    def side(name):
        return lambda x, y: data[name + " units"] * (data[name] @ (y / data["y"]) - data[name + " side"] @ jnp.r_[1, x])

    return jaxcso.BilevelProblem(
        loss,
        lambda x, y, batch: data["f"] @ (y / data["y"]),
        lambda x: jnp.zeros(SIZE),
        inner_equalities=side("E"),
        inner_inequalities=side("A"),
    )


RUN = checked(programme)


def built_from_its_solution(seed, kind, decades):
    """A programme, and its hypergradient at x = 0."""
    random = np.random.default_rng(seed)
    factors, (y, f), dq = random.normal(size=(SIZE, SIZE)), random.normal(size=(2, SIZE)), random.normal(size=(SIZE, 2))
    E, A = random.normal(size=(EQUALITIES, SIZE)), random.normal(size=(INEQUALITIES, SIZE))
    dE, dA = random.normal(size=(EQUALITIES, 2)), random.normal(size=(INEQUALITIES, 2))
    H = factors @ factors.T / SIZE + np.eye(SIZE) / 10
    H = {"linear": 0 * H, "not convex": H - E.T @ E}.get(kind, H)
    count = {"linear": 3, "dependent": 2}.get(kind, random.integers(4))
    is_active = np.arange(INEQUALITIES) < count
    pressures, slacks = random.uniform(0.1, 2, (2, INEQUALITIES)) * [is_active, ~is_active]
    if kind == "dependent":
        A[-1], dA[-1], slacks[-1], E[1], dE[1] = A[0] + 2 * A[1], dA[0] + 2 * dA[1], 0, 3 * E[0], 3 * dE[0]
    G = np.vstack([E, A[is_active]])
    matrix = np.block([[H, G.T], [G, np.zeros((len(G), len(G)))]])
    response = np.linalg.lstsq(matrix, np.vstack([-dq, dE, dA[is_active]]), rcond=1e-12)[0][:SIZE]
    data = {"H": H, "q": -H @ y - A.T @ pressures - E.T @ random.normal(size=EQUALITIES), "dq": dq, "f": f}
    data |= {"E": E, "E side": np.c_[E @ y, dE], "A": A, "A side": np.c_[A @ y + slacks, dA]}
    sizes = {"y": SIZE, "E units": EQUALITIES, "A units": INEQUALITIES, "loss": ()}
    return data | {name: units(random, size, decades) for name, size in sizes.items()}, f @ response


def nearest_to(point, *inequalities, equality=None, f=(1, 1), H=(1, 1)):
    """In the first two entries of y. A constraint is (a, b, db), for a'y <= b + db x[0]. x[1] moves point[0]."""

    def rows(constraints, count, idle):
        table = np.array([[*a, 0, 0, 0, b, db, 0] for a, b, db in [*constraints, *[((0, 0), idle, 0)] * count][:count]])
        return table[:, :SIZE], table[:, SIZE:]

    data = {"H": np.diag([*H, 1, 1, 1]), "q": -np.r_[point, 0, 0, 0], "dq": -np.outer(np.eye(SIZE)[0], [0, 1])}
    data |= dict(zip(["A", "A side"], rows(inequalities, INEQUALITIES, 1), strict=True))
    data |= dict(zip(["E", "E side"], rows([equality] if equality else [], EQUALITIES, 0), strict=True))
    data |= {"y": np.ones(SIZE), "E units": np.ones(EQUALITIES), "A units": np.ones(INEQUALITIES), "loss": 1}
    return RUN(np.zeros(2), data | {"f": np.r_[f, 0, 0, 0]})


@pytest.mark.slow
def test_random_programmes_are_right_and_those_without_a_derivative_say_why(float64):
    """One test, since they share a compiled program."""

    @hypothesis.settings(max_examples=100)
    @hypothesis.given(
        strategies.integers(0, 2**32),
        strategies.sampled_from(["convex", "linear", "not convex", "dependent"]),
        strategies.integers(0, 4),
    )
    def check(seed, kind, decades):
        data, expected = built_from_its_solution(seed, kind, decades)
        assert_right(RUN(np.zeros(2), data), expected)

    check()
    first, second = ((1, 0), 1, 0), ((0, 1), 1, 0)
    assert nearest_to((0, 0), first, ((-1, 0), -2, 0))[1] == ("infeasible",)
    assert nearest_to((0, 0), first, equality=((1, 0), 1.001, 0))[1] == ("infeasible",)
    assert nearest_to((1, 1), first, H=(0, 0))[1] == ("no_minimum",)
    assert nearest_to((2, 0), first, H=(1, -1))[1] == ("negative_curvature",)
    assert nearest_to((2, 0), first, H=(1, 0))[1] == ("singular",)

    assert nearest_to((1, 0), first)[1] == ("weakly_active",)
    assert_right(nearest_to((1, 2), first, ((0, 1), 1, 1), f=(0, 1)), [1, 0])  # the outer loss ignores the kink
    assert_right(nearest_to((2, 1), ((1, 0), 1, 1), second), [1, 0])  # x does not move y across it
    assert_right(nearest_to((1 + 1e-9, 0), first), [0, 0])
    assert_right(nearest_to((3, 3), ((1, 0), np.inf, 0), ((0, 1), 1, 1)), [1, 1])

    assert nearest_to((3, 3), first, second, ((1, 1), 2, 1))[1] == ("dependent_constraints",)
    assert_right(nearest_to((3, 3), ((1, 0), 1, 1), second, ((1, 1), 2, 1)), [1, 0])
    assert_right(nearest_to((3, 3), first, first, ((-1, 0), -1, 0), second), [0, 0])


@pytest.mark.slow
def test_argmin_under_a_nonlinear_constraint_has_every_derivative_that_exists(float64):
    """The nearest point of an ellipse that moves with x. A cap, which the problem closes over, may touch that point."""
    point = np.array([3.0, 4.0])

    def nearest(x):
        multiplier = scipy.optimize.brentq(lambda m: x @ (point / (1 + m * x)) ** 2 - 1, 0, 100, xtol=1e-15, rtol=1e-15)
        return point / (1 + multiplier * x)

    def first_entry(x, cap):
        problem = jaxcso.BilevelProblem(
            lambda x, y, batch: jnp.sum((y - point) ** 2) / 2,
            inner_init=jnp.zeros_like,
            inner_inequalities=lambda x, y: (x @ y**2 - 1, y[0] - cap),
        )
        return jaxcso.argmin(problem, jaxcso.Newton(), x)[0]

    @jax.jit
    def derivatives(x, cap):
        return jax.jvp(lambda x: jax.value_and_grad(first_entry, (0, 1))(x, cap), (x,), (jnp.array([1.0, 0.0]),))

    x, slopes = np.array([1.0, 2.0]), lambda x: differences(nearest, x, 1e-4)[0]
    (value, (reverse, in_cap)), (forward, (second, _)) = derivatives(x, 5.0)
    np.testing.assert_allclose([value, forward, *reverse, in_cap], [nearest(x)[0], slopes(x)[0], *slopes(x), 0], 1e-6)
    np.testing.assert_allclose(second, differences(slopes, x, 1e-4)[:, 0], rtol=1e-5)
    (value, (reverse, in_cap)), (forward, _) = derivatives(x, float(nearest(x)[0]))
    assert value == pytest.approx(nearest(x)[0]) and np.isnan([forward, *reverse, in_cap]).all()


@pytest.mark.slow
def test_a_run_in_float32_records_the_multipliers_of_a_game_with_a_shared_limit_and_a_prox():
    """The first player is held at 0, and the other two share the limit x. Then y[1] = (x - 1)/4."""
    slopes = np.array([[2.0, 1, 1], [0, 2, 1], [1, -1, 2]])
    problem = dataclasses.replace(
        quadratic(inner_loss=None, inner_init=lambda x: jnp.ones(3), outer_loss=lambda x, y, batch: (y[1] - 0.5) ** 2),
        inner_root=lambda x, y, batch: slopes @ y - jnp.array([1, 9, 10]),
        inner_inequalities=lambda x, y: y.sum() - x,
        inner_prox=optax.projections.projection_non_negative,
    )
    result = jaxcso.run(jaxcso.aid(problem), optax.sgd(4.0), 2.0, key=KEY, steps=20)
    assert result.params == pytest.approx(3, abs=1e-4)
    assert result.history["inequality_multipliers"][-1] == pytest.approx(9 - 2 * 0.5 - 2.5, abs=1e-3)
