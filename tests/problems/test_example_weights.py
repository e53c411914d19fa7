"""Scores against the closed form of a ridge regression, and against differences of retraining."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxcso
from jaxcso.problems import example_weights

ROWS, RIDGE, KEY = 11, 0.3, jax.random.key(0)
_table = np.random.default_rng(0).normal(size=(ROWS + 5, 4))
TRAIN, TEST = ((part[:, :3], part[:, 3]) for part in (_table[:ROWS], _table[ROWS:]))
HESSIAN = TRAIN[0].T @ TRAIN[0] / ROWS + RIDGE * np.eye(3)
SOLUTION = np.linalg.solve(HESSIAN, TRAIN[0].T @ TRAIN[1] / ROWS)


def gradients(rows):
    return (rows[0] @ SOLUTION - rows[1])[:, None] * rows[0]


def exact_scores(damping=0.0):
    return -gradients(TEST) @ np.linalg.solve(HESSIAN + damping * np.eye(3), gradients(TRAIN).T) / ROWS


def ridge(**options):
    defaults = {"loss": lambda w, row: (row[0] @ w - row[1]) ** 2 / 2, "params": jnp.zeros(3), "train": TRAIN}
    return example_weights(**defaults | {"test": TEST, "penalty": lambda w: RIDGE / 2 * w @ w} | options)


def network_loss(params, row):
    return (jnp.tanh(row[0] @ params["hidden"]) @ params["head"] - row[1]) ** 2


def network(width=4, test=TEST):
    hidden, head = np.split(np.random.default_rng(1).normal(size=(4, width)), [3])
    return example_weights(network_loss, {"hidden": hidden, "head": head[0] / width}, TRAIN, test, batch_size=4)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        pytest.param({}, {}, marks=pytest.mark.slow),
        ({"batch_size": 4}, {"damping": 0.5, "inexact": True}),
        pytest.param({"batch_size": 4}, {"damping": 0.5}, marks=pytest.mark.slow),
        pytest.param({"batch_size": 3, "shuffle": False}, {"chunk_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_influence_is_the_exact_ridge_score_of_every_row(options, settings):
    scores = ridge(**options).influence_scores(SOLUTION, tolerance=1e-5, **settings)
    np.testing.assert_allclose(scores, exact_scores(settings.get("damping", 0.0)), atol=1e-5)


def test_unrolling_to_convergence_gives_the_exact_ridge_score():
    scores = ridge().unrolled_scores(jaxcso.InnerLoop(optax.sgd(0.5), 100), KEY)
    np.testing.assert_allclose(scores, exact_scores(), atol=1e-5)


@pytest.mark.slow
def test_a_group_has_the_sum_of_its_rows_scores():
    groups = np.arange(ROWS) % 3
    problem = ridge(groups=groups, batch_size=5)
    scores = jax.jit(lambda trained: problem.influence_scores(trained, tolerance=1e-5))(SOLUTION)
    np.testing.assert_allclose(scores, exact_scores() @ np.eye(3)[groups], atol=1e-5)


@pytest.mark.parametrize("max_states", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_unrolling_gives_the_differences_of_retraining_on_shuffled_batches(float64, max_states):
    problem, inner = network(), jaxcso.InnerLoop(optax.sgd(optax.linear_schedule(0.1, 0, 9), momentum=0.9), 9)

    @jax.jit
    @jax.vmap
    def retrained_losses(weights):
        return jax.vmap(network_loss, (None, 0))(jaxcso.solve_inner(problem, inner, weights, KEY), TEST)

    differences = (retrained_losses(1 + 1e-6 * np.eye(ROWS)) - retrained_losses(1 - 1e-6 * np.eye(ROWS))) / 2e-6
    assert (np.abs(differences).max(axis=1) > 1e-3).all()
    np.testing.assert_allclose(problem.unrolled_scores(inner, KEY, max_states=max_states), differences.T, atol=1e-7)


@pytest.mark.slow
def test_an_estimator_gives_the_mean_score_of_every_row():
    estimator, ones = jaxcso.aid(ridge(batch_size=4)), jnp.ones(ROWS)
    gradient = jax.jit(estimator.estimate)(KEY, ones, estimator.init(ones))[0]
    np.testing.assert_allclose(gradient, exact_scores().mean(axis=0), atol=1e-5)


NOT_FINITE = {"train": (TRAIN[0], TRAIN[1] * np.nan), "test": (TEST[0], TEST[1] * np.nan)}


@pytest.mark.parametrize(
    ("options", "settings", "cause"),
    [
        ({}, {"steps": 1, "inexact": True}, "linear_capped"),
        ({"penalty": lambda w: -5 * w @ w}, {"inexact": True}, "negative_curvature"),
        (NOT_FINITE, {"inexact": True}, "not_finite"),
        pytest.param({"penalty": None}, {}, "inner_solution", marks=pytest.mark.slow),
    ],
)
def test_an_unsolved_problem_fails_with_its_cause(options, settings, cause):
    with pytest.raises(jaxcso.Failed, match="influence_scores failed") as failure:
        ridge(**options).influence_scores(SOLUTION, **settings)
    assert failure.value.doubts == (cause,)
    assert np.isnan(failure.value.result).all()


def compiled(scores, test_rows):
    test = jax.tree.map(lambda column: np.resize(column, (test_rows, *column.shape[1:])), TEST)
    return jax.jit(lambda: scores(network(64, test))).lower().compile()


@pytest.mark.slow
def test_test_rows_share_the_stored_states():
    inner = jaxcso.InnerLoop(optax.sgd(0.1), 500)
    few, many = (
        compiled(lambda problem: problem.unrolled_scores(inner, KEY), rows).memory_analysis().temp_size_in_bytes
        for rows in (2, 32)
    )
    assert few > 500 * 4 * 64 * 4  # the states are what is being measured
    assert many < 1.2 * few


@pytest.mark.slow
@pytest.mark.parametrize("method", ["unrolled", "influence"])
def test_test_rows_share_the_forward_passes(method):
    """Only a test row's own loss takes a tanh that depends on it, once for each hidden unit."""

    def scores(problem):
        if method == "influence":
            return problem.influence_scores(problem.inner_init(None), damping=1.0)
        return problem.unrolled_scores(jaxcso.InnerLoop(optax.sgd(0.1), 9), KEY)

    few, many = (compiled(scores, rows).cost_analysis()["transcendentals"] for rows in (2, 32))
    assert 0 < many - few < 30 * 64 * 2


@pytest.mark.slow
def test_a_model_with_leaves_that_are_not_floats():
    model = eqx.nn.MLP(3, "scalar", 1, 0, use_final_bias=False, key=KEY)
    problem = ridge(
        loss=lambda model, row: (model(row[0]) - row[1]) ** 2 / 2,
        params=model,
        penalty=lambda model: RIDGE / 2 * (model.layers[0].weight ** 2).sum(),
    )
    inner = jaxcso.InnerLoop(optax.sgd(0.5), 100)
    trained = jaxcso.solve_inner(problem, inner, jnp.ones(ROWS), KEY)
    for scores in (problem.unrolled_scores(inner, KEY), problem.influence_scores(trained, tolerance=1e-5)):
        np.testing.assert_allclose(scores, exact_scores(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, "groups must give each of the 11 rows"),
        ({"groups": np.arange(ROWS) - 1}, "an integer from 0"),
        ({"groups": ["web"] * ROWS}, "np.unique"),
        ({"batch_size": 12}, "train has 11 rows"),
        ({"test": (TEST[0], TEST[1][:2])}, "test must be arrays that share"),
        ({"loss": lambda w, row: row[0] * w}, "loss must return a scalar"),
        ({"groups": np.arange(ROWS) % 2}, r"one weight for each group, but got \(11,\). Pass jnp.ones\(2\)"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jaxcso.solve_inner(ridge(**options), jaxcso.InnerLoop(optax.sgd(0.1), 1), jnp.ones(ROWS), KEY)


def test_the_scores_of_a_diverged_run_fail():
    problem = jaxcso.problems.example_weights(lambda w, row: (w - row) ** 2, 0.0, np.array([2.0, 4.0]), np.ones(1))
    with pytest.raises(jaxcso.Failed, match="diverged"):
        problem.unrolled_scores(jaxcso.InnerLoop(optax.sgd(100.0), 50), jax.random.key(0))
