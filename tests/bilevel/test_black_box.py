import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg

import jaxcso
from tests.support import CURVATURE, HYPERGRADIENT, KEY, assert_close, descent, estimate, quadratic, settled

ONES = jnp.ones(3)
DENSE = jaxcso.BlackBox(lambda x, y0, batch: scipy.linalg.solve(np.diag(CURVATURE), x))


@pytest.mark.parametrize("method", [jaxcso.pzobo, jaxcso.hozog])
def test_gives_the_estimate_of_a_converged_inner_loop(method):
    gradient, state, info = estimate(method(quadratic(inner_loss=None), DENSE, directions=5, smoothing=0.1), ONES)
    assert_close(gradient, estimate(method(quadratic(), descent(), directions=5, smoothing=0.1), ONES)[0], 1e-4)
    assert_close(state.y, 1 / CURVATURE)
    assert info.inner_residual is None


@pytest.mark.slow
def test_run_finds_the_minimiser_through_it():
    problem = quadratic(inner_loss=None, outer_loss=lambda x, y, batch: jnp.sum((y - HYPERGRADIENT) ** 2))
    result = jaxcso.run(jaxcso.pzobo(problem, DENSE, directions=2), optax.adam(0.05), ONES, key=KEY, steps=300)
    assert_close(result.params, CURVATURE * HYPERGRADIENT, 1e-2)


def test_the_solver_gets_numpy_arrays_one_batch_for_all_solves_and_its_warm_start():
    calls = []

    def solve(x, y0, batch):
        calls.append((type(x), float(y0[0]), tuple(batch["key"])))
        y0 += x
        return y0

    problem = quadratic(sample_inner=lambda key: {"key": key})
    _, state, info = settled(
        jaxcso.pzobo(problem, jaxcso.BlackBox(solve, warm_start=True), directions=2), ONES, steps=2
    )
    assert_close((state.y, info.inner_residual), (np.full(3, 2), np.linalg.norm(2 * CURVATURE - 1)))
    assert [call[:2] for call in calls] == [(np.ndarray, 0.0)] * 3 + [(np.ndarray, 1.0)] * 3
    assert len(set(calls)) == 2
    assert calls[0][2] != calls[3][2]


def failing(x, y0, batch):
    raise ArithmeticError("the matrix is singular")


@pytest.mark.parametrize(
    ("solve", "message"),
    [(failing, "the matrix is singular"), (lambda x, y0, batch: y0[None], "structure and shapes of y0")],
)
def test_a_failure_surfaces_with_its_message(solve, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jaxcso.run(jaxcso.direct(quadratic(), jaxcso.BlackBox(solve)), optax.sgd(0.1), ONES, key=KEY, steps=2)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (jaxcso.itd, {}),
        (jaxcso.aid, {"steps": 1}),
        (jaxcso.stocbio, {"steps": 1, "step_size": 0.1}),
        (jaxcso.amigo, {"steps": 1, "step_size": 0.1}),
        (jaxcso.f2sa, {"penalty": 10}),
    ],
)
def test_methods_that_need_derivatives_name_those_that_do_not(method, options):
    with pytest.raises(TypeError, match=f"{method.__name__} needs derivatives.*pzobo, hozog or direct"):
        method(quadratic(inner_loss=None), DENSE, **options)


def test_float64_reaches_the_solver_under_a_local_setting(float64):
    solver = jaxcso.BlackBox(lambda x, y0, batch: x / CURVATURE + batch * 1e-12)
    problem = quadratic(sample_inner=lambda key: jax.random.randint(key, (), 3, 4))
    result = jaxcso.run(jaxcso.direct(problem, solver), optax.sgd(0.0), np.ones(3) + 1e-10, key=KEY, steps=1)
    np.testing.assert_allclose(result.estimator_state.y, (1 + 1e-10) / CURVATURE + 3e-12, rtol=1e-15)


@pytest.mark.slow
def test_all_the_solves_of_a_step_run_side_by_side():
    everyone = threading.Barrier(5)

    def solve(x, y0, batch):
        everyone.wait(timeout=60)
        return x / CURVATURE

    together, in_turn = (
        estimate(jaxcso.pzobo(quadratic(), solver, directions=2, central=True), ONES)[0]
        for solver in (jaxcso.BlackBox(solve, workers=5), DENSE)
    )
    assert_close(together, in_turn)


COUNTED = {
    "directions": (lambda solver: jaxcso.pzobo(quadratic(), solver, directions=5, chunk_size=4), 6),
    "tasks": (
        lambda solver: jaxcso.over_tasks(
            lambda task: jaxcso.aid(quadratic(sample_inner=jaxcso.deterministic(lambda key: task)), solver, steps=3),
            batch=jnp.arange(5.0),
        ),
        5,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COUNTED)
def test_chunks_and_a_mesh_add_no_solves(name):
    (build, solves), calls = COUNTED[name], []
    estimator = build(jaxcso.BlackBox(lambda x, y0, batch: calls.append(1) or x / CURVATURE))
    alone, split = (
        jaxcso.run(estimator, optax.sgd(0.1), ONES, key=KEY, steps=2, mesh=mesh).params
        for mesh in (None, jax.make_mesh((4,), ("devices",)))
    )
    assert_close(alone, split)
    assert len(calls) == 2 * 2 * solves


@pytest.mark.slow
def test_a_task_reaches_the_solver_as_its_batch_and_not_by_closure():
    def estimator(hand_over):
        def on_task(scale):
            problem = quadratic(
                inner_loss=lambda x, y, batch: quadratic().inner_loss(scale * x, y, None),
                inner_prox=lambda x, y, step: y * (step > 0),
                sample_inner=jaxcso.deterministic(lambda key: scale),
            )
            solver = jaxcso.BlackBox(lambda x, y0, batch: np.asarray(batch if hand_over else scale) * x / CURVATURE)
            return jaxcso.aid(problem, solver, steps=3)

        return jaxcso.over_tasks(on_task, batch=np.array([1.0, 3.0]))

    assert estimator(True).deterministic
    assert_close(estimate(estimator(True), ONES)[0], 5 * HYPERGRADIENT)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="Hand it over as the batch"):
        jax.block_until_ready(estimate(estimator(False), ONES))
