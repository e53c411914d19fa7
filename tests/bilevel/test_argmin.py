import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from tests.bilevel.regressions import REGRESSIONS, validation_loss
from tests.support import CURVATURE, KEY, assert_close, descent, estimate, quadratic

TIGHT, ONES = jaxcso.ProximalGradient(3000, tolerance=1e-12), np.ones(3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "inexact"), [*((name, True) for name in REGRESSIONS), ("ball", False)])
def test_forward_reverse_and_second_derivatives_through_a_prox(name, inexact, float64):
    case = REGRESSIONS[name]

    def solution(x):
        return jaxcso.argmin(case.problem, TIGHT, x, steps=20, tolerance=1e-11, inexact=inexact)

    def derivatives(x):
        hessian = jax.hessian(lambda x: validation_loss(x, solution(x)))
        return jax.jacfwd(solution)(x), jax.jacrev(solution)(x), hessian(x)

    forward, reverse, second = jax.jit(derivatives)(np.array(case.x))
    expected = case.differences(case.solve).T
    assert_close((forward, reverse), (expected, expected), 1e-6)

    def hypergradient(x):
        return type(case)(x, case.prox, case.solve).hypergradient()

    assert_close(second, case.differences(hypergradient, 1e-4), 1e-4)


LOGARITHM = jaxcso.BilevelProblem(lambda x, y, batch: jnp.exp(y) - x * y, lambda x, y, batch: y, lambda x: 0.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner", [descent(100, 0.3), jaxcso.BlackBox(lambda x, y0, batch: np.log(x))], ids=["loop", "host"]
)
def test_derivatives_of_every_order_under_vmap(inner):
    def log(x):
        return jaxcso.argmin(LOGARITHM, inner, x, steps=1, inexact=isinstance(inner, jaxcso.BlackBox))

    x = np.array([1.0, 2.0])
    orders = [log, jax.grad(log), jax.grad(jax.grad(log)), jax.jacfwd(jax.jacfwd(jax.grad(log)))]
    assert_close(jax.jit(jax.vmap(lambda x: [f(x) for f in orders]))(x), [np.log(x), 1 / x, -1 / x**2, 2 / x**3], 1e-4)


@pytest.mark.parametrize("inexact", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_derivatives_in_closed_over_data_with_other_leaves_and_damping(inexact):
    def solution(curvature, damping):
        problem = jaxcso.BilevelProblem(
            lambda x, y, batch: curvature * y["w"] ** 2 / 2 - x["pull"] * x["n"] * y["w"],
            lambda x, y, batch: 0.0,
            lambda x: {"w": 0.0, "name": "model"},
        )
        y = jaxcso.argmin(
            problem, descent(), {"pull": 1.0, "n": np.int32(3)}, steps=1, damping=damping, inexact=inexact
        )
        assert y["name"] == "model"
        return y["w"]

    derivative = jax.jit(jax.grad(solution))
    assert_close((derivative(2.0, 0.0), derivative(2.0, 1.0)), (-3 / 4, -1.5 / 3))


@pytest.mark.slow
@pytest.mark.parametrize("inexact", [True, False])
def test_three_levels(inexact):
    # z = log y, and y minimises (z - x)^2/2, so y = exp(x), and y^2/2 has the derivative exp(2x).
    def middle_loss(x, y, batch):
        return (
            jaxcso.argmin(LOGARITHM, jaxcso.ProximalGradient(100, tolerance=1e-6), y, steps=1, inexact=True) - x
        ) ** 2 / 2

    problem = jaxcso.BilevelProblem(middle_loss, lambda x, y, batch: y**2 / 2, lambda x: 1.0)
    assert_close(estimate(jaxcso.aid(problem, descent(50, 1.0), steps=1, inexact=inexact), 0.3)[0], np.exp(0.6), 1e-4)


def test_a_solver_is_differentiated_on_its_own_batch():
    problem = jaxcso.BilevelProblem(
        lambda x, y, h: h * y**2 / 2 - x * y, lambda x, y, batch: y, lambda x: 0.0, sample_inner=jax.random.uniform
    )
    inner = jaxcso.Solver(lambda x, y0, h: x / h)
    y, slope = jax.jit(jax.value_and_grad(lambda x: jaxcso.argmin(problem, inner, x, KEY, steps=1, inexact=True)))(1.0)
    assert_close((y, slope), (jaxcso.solve_inner(problem, inner, 1.0, KEY),) * 2)
    with pytest.raises(ValueError, match="key is None"):
        jaxcso.argmin(problem, inner, 1.0, steps=1, inexact=True)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_the_derivative_of_a_failed_solve_is_nan_and_only_its_own(differentiate):
    def jacobian(inner, **options):
        return jax.jit(jax.vmap(differentiate(lambda x: jaxcso.argmin(quadratic(), inner, x, inexact=True, **options))))

    near, far = jacobian(descent(20, tolerance=1e-3), steps=3)(np.stack([0.01 * ONES, ONES]))
    assert_close(near, np.diag(1 / CURVATURE))
    assert np.isnan(far).all()
    assert np.isnan(jacobian(descent(), solver="fixed_point", steps=2, step_size=0.1, tolerance=1e-3)(ONES[None])).all()


@pytest.mark.slow
def test_an_unsolved_y_raises_or_is_nan_with_its_derivatives():
    def solution(x):
        return jaxcso.argmin(quadratic(), descent(3), x)

    with pytest.raises(jaxcso.Failed, match=r"argmin failed.*1% from a stationary point") as failure:
        solution(ONES)
    assert_close(failure.value.result, 1 / CURVATURE)
    assert np.isnan(jax.jit(jax.value_and_grad(lambda x: solution(x)[0]))(ONES)[1]).all()


@pytest.mark.slow
def test_only_the_derivative_along_a_flat_direction_is_nan():
    shares = np.array([0.2, 0.3, 0.5])
    problem = quadratic(inner_loss=lambda x, y, batch: jax.nn.logsumexp(y + x) - shares @ y)
    pullback = jax.vmap(lambda weights: jax.grad(lambda x: weights @ jaxcso.argmin(problem, jaxcso.Newton(), x))(ONES))
    contrast, single = jax.jit(pullback)(np.array([[1.0, -1, 0], [1, 0, 0]]))
    assert_close(contrast, np.array([-1, 1, 0]))
    assert np.isnan(single).all()


def test_when_inexact_a_saddle_gives_nan_and_a_projection_is_refused():
    saddle, options = quadratic(inner_loss=lambda x, y, batch: -y @ y / 2 - x @ y), {"steps": 3, "inexact": True}
    inner = jaxcso.Solver(lambda x, y0, batch: -x)
    assert np.isnan(jax.jit(jax.grad(lambda x: jaxcso.argmin(saddle, inner, x, **options).sum()))(ONES)).all()
    projecting = jaxcso.InnerLoop(optax.chain(optax.sgd(0.1), jaxcso.project(jnp.tanh)), 5)
    with pytest.raises(ValueError, match=r"argmin's formula is wrong.*inner_prox"):
        jaxcso.argmin(quadratic(), projecting, ONES, **options)
