"""Methods written with `jaxcso.extend` alone get what the library's own do."""

import ast
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import jaxcso
from jaxcso.extend import Batches, Step, add_scaled, bilevel_estimator
from tests.methods import Bilevel
from tests.support import HYPERGRADIENT, KEY, assert_close, assert_mean, descent, estimate, gradients, quadratic

ONES = jnp.ones(3)


def series(problem, inner, **options):
    def step(oracle, batch, x, y, memory):
        solution = oracle.solve(x, y, batch.solve)
        f = oracle.outer(x, solution.y, batch.outer)

        def improve(i, v):
            _, Hv = oracle.inner(x, solution.y, batch.hessian.take(i)).products(v)
            return add_scaled(v, -0.3, optax.tree.sub(Hv, f.grad_y))

        v = jax.lax.fori_loop(0, 40, improve, f.grad_y)
        Jv, _ = oracle.inner(x, solution.y, batch.cross_term).products(v)
        return Step(optax.tree.sub(f.grad_x, Jv), solution, outer=f)

    batches = {"hessian": Batches("inner", 40), "cross_term": Batches("inner")}
    return bilevel_estimator("series", problem, step, inner=inner, batches=batches, **options)


def unrolled(problem, inner):
    def step(oracle, batch, x, y, memory):
        def outer_loss(x):
            y = oracle.solve(x, oracle.start(x), batch.solve).y
            return oracle.outer_loss(x, y, batch.outer), y

        return Step(*jax.grad(outer_loss, has_aux=True)(x))

    return bilevel_estimator("unrolled", problem, step, inner=inner, through_solver=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", [series, unrolled])
def test_features_pytrees_and_named_batches(method):
    case = Bilevel("nested", noisy=True)
    estimator = method(case.problem, descent(30, 0.4))
    assert_mean(gradients(estimator, case.x, 200), case.exact, resolves=0.1)
    jaxcso.extend.check_estimator(estimator, case.x)


def test_x_through_the_start_is_followed_or_refused():
    problem = jaxcso.BilevelProblem(lambda x, y, batch: y**2 / 2, lambda x, y, batch: y**2 / 2, lambda x: x)
    gradient, _, info = estimate(unrolled(problem, descent(3, 0.1)), 1.0)
    assert_close((gradient, info.inner_residual, info.value), (0.531441, 0.729, 0.729**2 / 2))
    for estimator in (series(problem, descent()), unrolled(problem, descent(warm_start=True))):
        with pytest.raises(ValueError, match="only through inner_init"):
            estimator.init(1.0)


@pytest.mark.slow
def test_other_leaves_dtypes_extras_differences_a_mesh_and_a_checkpoint(tmp_path):
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: quadratic().inner_loss(x["w"] * x["count"], y, batch),
        lambda x, y, batch: (y @ y / 2, {"first": y[0]}),
        lambda x: jnp.zeros(3),
        has_aux=True,
    )
    x = {"w": ONES.astype(jnp.bfloat16), "count": jnp.int32(1), "name": "model"}
    estimator = series(problem, descent(), differences=True)
    mesh = Mesh(np.array(jax.devices("cpu")), ("devices",))
    for _ in range(2):  # the second call only reads the save
        result = jaxcso.run(estimator, optax.sgd(1.0), x, key=KEY, steps=1, mesh=mesh, checkpoint=tmp_path)
        assert (result.params["w"].dtype, result.params["name"]) == (jnp.bfloat16, "model")
        assert_close((np.float32(result.params["w"]), result.history["first"]), (1 - HYPERGRADIENT, np.ones(1)), 1e-2)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda oracle, batch, x, y, memory: (x, y), "result of step is a tuple.*Step"),
        (lambda oracle, batch, x, y, memory: Step(x[0], y), r"a gradient that is laid out wrongly: it is \[\] there"),
        (
            lambda oracle, batch, x, y, memory: Step(x, y, y),
            r"a memory that is laid out wrongly: it is \[3\] there and absent",
        ),
        (lambda oracle, batch, x, y, memory: oracle.solve(x, y, None), "no solver"),
        (lambda oracle, batch, x, y, memory: batch.hessian, "batches are inner, outer, and none is called hessian"),
    ],
)
def test_a_wrong_step_is_named(step, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        estimate(bilevel_estimator("wrong", quadratic(), step), ONES)


# The inner minimisers are the circle of radius x, so the best is x TARGET/|TARGET|, and then x = (3 + 5)/2.
TARGET = np.array([3.0, 4.0])
CIRCLE = jaxcso.BilevelProblem(
    inner_loss=lambda x, y, batch: (jnp.linalg.norm(y) - x) ** 2 / 2,
    outer_loss=lambda x, y, batch: ((x - 3) ** 2 + jnp.sum((y - TARGET) ** 2)) / 2,
    inner_init=lambda x: jnp.array([1.0, 0.0]),
)


@pytest.mark.slow
def test_bome_finds_the_best_of_many_minimisers_where_aid_does_not():
    rate, inner = optax.cosine_decay_schedule(0.2, 2000), descent(10, 0.5)
    result = jaxcso.run(jaxcso.bome(CIRCLE, inner, step_size=rate), optax.sgd(rate), 1.0, key=KEY, steps=2000)
    assert_close((result.params, result.estimator_state.y), (4.0, TARGET * 4 / 5), 5e-3)
    # aid never leaves the minimiser nearest to the start, on the first axis, where the best x is (3 + 3)/2.
    implicit = jaxcso.aid(CIRCLE, inner, steps=1, inexact=True)
    assert_close(jax.jit(lambda: jaxcso.run(implicit, optax.sgd(0.2), 1.0, key=KEY, steps=100).params)(), 3.0, 1e-2)


@pytest.mark.parametrize(("y0", "multiplier"), [(2.0, 0.0), (-1.0, 0.25), (1.0, 0.5)])
def test_one_step_of_bome(y0, multiplier):
    # y' = x = 1, so grad q = (1 - y, y - 1), and grad f = (0, y).
    problem = jaxcso.BilevelProblem(lambda x, y, _: (y - x) ** 2 / 2, lambda x, y, _: y**2 / 2, lambda x: y0)
    gradient, state, info = estimate(jaxcso.bome(problem, descent(1, 1.0), step_size=0.1), 1.0)
    expected = multiplier * (1 - y0), y0 - 0.1 * (y0 + multiplier * (y0 - 1)), multiplier
    assert_close((gradient, state.y, info.extras["multiplier"]), expected)


def test_bome_imports_nothing_of_the_library_but_extend():
    nodes = ast.walk(ast.parse(inspect.getsource(inspect.getmodule(jaxcso.bome))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert {module for module in modules if module.startswith("jaxcso")} == {"jaxcso.extend"}


def test_a_method_that_loses_the_start_warns():
    problem = jaxcso.BilevelProblem(lambda x, y, _: y @ y / 2, lambda x, y, _: y @ y / 2, lambda x: x)

    def gradient(start):
        def step(oracle, batch, x, y, memory):
            def objective(x):
                solved = oracle.solve(x, start(oracle, x, y), batch.solve).y
                return oracle.outer_loss(x, solved, batch.outer), solved

            return Step(*jax.grad(objective, has_aux=True)(x))

        inner = jaxcso.InnerLoop(optax.sgd(0.1), 3)
        return estimate(bilevel_estimator("mine", problem, step, inner=inner, through_solver=True), jnp.ones(3))[0]

    assert_close(gradient(lambda oracle, x, y: oracle.start(x)), jnp.full(3, 0.9**6))
    with pytest.raises(ValueError, match=r"mine never calls oracle\.start"):
        gradient(lambda oracle, x, y: y)


@pytest.mark.parametrize("index", [-1, 3])
def test_a_batch_past_the_count_is_refused(index):
    def step(oracle, batch, x, y, memory):
        return Step(x, y, outer=oracle.outer(x, y, batch.more.take(index)))

    estimator = bilevel_estimator("mine", quadratic(), step, batches={"more": Batches("outer", 3)})
    with pytest.raises(IndexError, match="Pass 0 to 2"):
        estimate(estimator, jnp.ones(3))
