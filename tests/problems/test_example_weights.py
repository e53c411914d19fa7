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


@pytest.mark.slow
@pytest.mark.parametrize("max_states", [None, 3])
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


def test_the_check_reports_the_exact_effect_of_dropping_rows_from_a_mean():
    train, test = np.arange(20.0) ** 2, np.array([500.0, -500.0])
    problem = example_weights(lambda w, row: (w - row) ** 2 / 2, 0.0, train, test)
    inner = jaxcso.InnerLoop(optax.sgd(1.0), 20)
    scores = problem.unrolled_scores(inner, KEY)
    check = problem.check_scores(scores, inner, KEY, share=0.1, weight=0.9, subsets=8)
    assert (np.sort(check.moves, axis=1) == [0.9 - 1] * 2 + [0] * 18).all()
    means = (1 + check.moves) @ train / (1 + check.moves).sum(1)
    np.testing.assert_allclose(check.losses, (means[:, None] - test) ** 2 / 2, rtol=1e-5)
    np.testing.assert_allclose([check.correlation, check.slope], 1, atol=0.02)
    np.testing.assert_allclose(check.of(-scores).correlation, -1)
    assert "1.00" in str(check) and "well" in str(check)
    assert "too chaotic" in str(check.of(0 * scores))
    for options, message in [({"share": 1}, "all the subsets would be the same"), ({"subsets": 2}, "at least 3")]:
        with pytest.raises(ValueError, match=message):
            problem.check_scores(scores, inner, KEY, **options)
    with pytest.raises(ValueError, match=r"Pass the shape \(2, 20\)"):
        problem.check_scores(scores.T, inner, KEY)
    with pytest.raises(ValueError, match="scores has a NaN"):
        check.of(np.nan * scores)


@pytest.mark.slow
def test_the_check_tells_a_chaotic_run_from_a_smooth_one():
    problem = network(16)

    def correlation(rate):
        inner = jaxcso.InnerLoop(optax.adam(rate, eps=1e-3), 150)
        return problem.check_scores(problem.unrolled_scores(inner, KEY), inner, KEY, share=0.3, weight=0.9).correlation

    assert correlation(0.003).mean() > 0.95
    assert correlation(1.0).mean() < 0.5


def with_dropout(params, row, key):
    inputs = row[0] if key is None else row[0] * jax.random.bernoulli(key, 0.5, (3,)) * 2
    return network_loss(params, (inputs, row[1]))


def with_statistics(params, rows, mean, key):
    centre = mean if key is None else rows[0].mean(0)
    losses = jax.vmap(with_dropout, (None, 0, None))(params, (rows[0] - centre, rows[1]), key)
    return losses, 0.8 * mean + 0.2 * centre


def draw_network(key):
    return {"hidden": jax.random.normal(key, (3, 4)), "head": jnp.ones(4) / 4}


@pytest.mark.slow
@pytest.mark.parametrize("has_state", [False, True])
def test_scores_with_dropout_and_statistics_are_the_differences_of_retraining(float64, has_state):
    loss, state = (with_statistics, jnp.zeros(3)) if has_state else (with_dropout, None)
    problem = example_weights(loss, draw_network, TRAIN, TEST, batch_size=4, state=state)
    inner = jaxcso.InnerLoop(optax.sgd(0.05), 9)
    one, mean = (problem.unrolled_scores(inner, KEY, seeds=seeds) for seeds in (1, 3))
    assert np.abs(one - mean).max() > 0.01
    for scores, seeds in [(one, 1), (mean, 3)]:
        check = problem.check_scores(scores, inner, KEY, share=0.3, weight=1 - 1e-6, subsets=5, seeds=seeds)
        np.testing.assert_allclose(np.diff(check.losses, axis=0), np.diff(check.predicted, axis=0), atol=1e-11)
        assert np.abs(np.diff(check.losses, axis=0)).max() > 1e-8

    trained = jaxcso.solve_inner(problem, inner, jnp.ones(ROWS), KEY)
    params, centre = trained if has_state else (trained, 0)
    held = example_weights(network_loss, params, (TRAIN[0] - centre, TRAIN[1]), (TEST[0] - centre, TEST[1]))
    options = {"damping": "auto", "inexact": True, "tolerance": 1e-9}
    scores, info = problem.influence_scores(trained, with_info=True, **options)
    np.testing.assert_allclose(
        scores, held.influence_scores(params, **options | {"damping": info.extras["damping"][0]})
    )


def test_every_row_and_step_has_its_own_key_and_a_test_row_none():
    def loss(w, row, key=None):
        return w * (1.0 if key is None else jax.random.uniform(key))

    problem = example_weights(loss, 0.0, np.zeros(4), np.zeros(1), batch_size=4)
    first, both = (-4 * problem.unrolled_scores(jaxcso.InnerLoop(optax.sgd(1.0), n), KEY)[0] for n in (1, 2))
    draws = np.concatenate([first, both - first])
    assert len(set(draws.round(4))) == 8 and ((draws > 0) & (draws < 1)).all()


def test_scores_at_other_weights():
    scores = ridge(penalty=None).unrolled_scores(jaxcso.InnerLoop(optax.sgd(0.1), 5), KEY)
    np.testing.assert_allclose(
        ridge(penalty=None).unrolled_scores(jaxcso.InnerLoop(optax.sgd(0.2), 5), KEY, at=0.5), 2 * scores, atol=1e-6
    )


@pytest.mark.parametrize(
    ("loss", "state", "message"),
    [
        (lambda w, rows, state, key: (w.sum(), state), np.zeros(1), "a loss for each row, and not their mean"),
        (lambda w, rows, state, key: rows[1], np.zeros(1), r"return \(losses, new_state\)"),
        (lambda w, rows, state, key: (rows[1], state), None, "Pass the statistics as state"),
    ],
)
def test_a_loss_with_a_state_must_return_each_rows_loss_and_the_state(loss, state, message):
    with pytest.raises(ValueError, match=message):
        problem = ridge(loss=loss, state=state)
        jaxcso.solve_inner(problem, jaxcso.InnerLoop(optax.sgd(0.1), 1), jnp.ones(ROWS), KEY)
