"""A long table of samples, as it is."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxcso
from tests.support import KEY, assert_mean, gradients

SIZES = np.array([2, 5, 3, 9, 4, 2])
GROUPS = np.random.default_rng(0).permutation(np.repeat(np.arange(6), SIZES))
PRICES = np.random.default_rng(1).normal(2, 1, len(GROUPS))
SALES = np.linspace(1, 3, 6)


def regression(points=SALES, samples=PRICES, groups=GROUPS):
    return jaxcso.problems.grouped(
        lambda x, sales, price: x * price,
        lambda x, sales, mean: (mean - sales) ** 2,
        points=points,
        samples=samples,
        groups=groups,
    )


def moments(prices=PRICES, groups=GROUPS, sales=SALES):
    """The objective is a x^2 - 2 b x + c. Products of two different samples estimate a squared mean without bias."""
    parts = [prices[groups == group] for group in range(len(sales))]
    squares = [np.mean([a * b for a, b in itertools.permutations(part, 2)]) for part in parts]
    return np.mean(squares), np.mean([part.mean() for part in parts] * sales), np.mean(sales**2)


def test_a_batch_is_the_groups_own_samples_once_each_in_a_uniform_order():
    problem, keys = regression(), jax.random.split(KEY, 4000)
    batches = np.asarray(jax.jit(jax.vmap(lambda key: problem.sample_inner_batch(key, 1, 8)))(keys))
    own = np.sort(PRICES[GROUPS == 1].astype(np.float32))
    assert (np.sort(batches[:, :5]) == own).all()
    pairs = [(batches[:, 0] == a) & (batches[:, 1] == b) for a, b in itertools.permutations(own, 2)]
    assert_mean(np.transpose(pairs), 1 / 20, resolves=0.02)
    assert_mean(np.eye(6)[jax.jit(jax.vmap(problem.sample_outer))(keys)], 1 / 6, resolves=0.03)


@pytest.mark.slow
def test_the_jackknife_cancels_the_bias_of_small_groups():
    a, b, _ = moments()
    estimates = gradients(jaxcso.jackknife(regression(), inner_samples=4, outer_samples=16), 1.0, 4000)
    assert_mean(estimates, 2 * (a - b), resolves=0.1)


@pytest.mark.slow
def test_minimize_and_evaluate_find_the_debiased_objective():
    (a, b, c), problem = moments(), regression()
    result, value = jaxcso.minimize(problem, 0.0, budget=2e5), jaxcso.evaluate(problem, 1.0, key=KEY, budget=2e5)
    plain = b / np.mean([PRICES[group == GROUPS].mean() ** 2 for group in range(6)])
    # The jackknife leaves a square no bias, so the errors count none.
    assert abs(result.params - b / a) < 1.5 * result.error < abs(plain - b / a) / 2
    assert abs(value.value - (a - 2 * b + c)) < 1.5 * value.error < 0.1


@pytest.mark.slow
def test_groups_of_one_are_named_and_their_bias_is_in_the_error():
    random = np.random.default_rng(0)
    markets, groups = random.normal(size=4000), np.repeat(np.arange(4000), np.tile([8, 1], 2000))
    with pytest.warns(UserWarning, match="only one sample to rows 1, 3, 5, 7, 9, 11, 13, 15 and 1,992 more"):
        problem = regression(2 * markets, markets[groups] + random.normal(size=len(groups)), groups)
    result = jaxcso.minimize(problem, 0.0, budget=2e5)
    assert 0.5 < 2 - result.params < result.error < 2  # they pull the slope to 4/3
    with pytest.raises(jaxcso.Failed, match="stored inner samples leave a bias"):
        jaxcso.minimize(problem, 0.0, tolerance=0.01)


@pytest.mark.slow
def test_logged_data_of_one_size_is_not_asked_for_more():
    prices = np.random.default_rng(2).normal(2, 1, (6, 3))
    problem = jaxcso.CSOProblem(
        lambda key: jax.random.randint(key, (), 0, 6),
        None,
        lambda x, row, price: x * price,
        lambda x, row, mean: (mean - jnp.asarray(SALES)[row]) ** 2,
        sample_inner_batch=lambda key, row, m: jax.random.choice(key, jnp.asarray(prices)[row], (m,), replace=False),
    )
    a, b, _ = moments(prices.ravel(), np.repeat(np.arange(6), 3))
    assert jaxcso.minimize(problem, 0.0, budget=2e5).params == pytest.approx(b / a, abs=0.01)


def test_lists_data_frames_and_whole_floats_are_taken_as_they_are():
    problem = jaxcso.problems.grouped(
        lambda x, point, sample: x * sample["price"],
        lambda x, point, mean: mean * point,
        points=[1.0, 2.0],
        samples=pd.DataFrame({"price": [3, 4, 3, 4]}),
        groups=[0.0, 1.0, 0.0, 1.0],
    )
    assert (
        problem.outer(0.0, 1, problem.inner(2.0, 1, jax.tree.map(jnp.mean, problem.sample_inner_batch(KEY, 1, 2))))
        == 16
    )


def test_labels_are_looked_up_in_the_index():
    names = np.array([f"store{number}" for number in (10, 2, 7, 1, 30, 4)])
    problem = regression(points=pd.Series(SALES, names), groups=pd.Series(names[GROUPS]))
    assert [int(problem.inner_count(row)) for row in range(6)] == SIZES.tolist()
    with pytest.raises(ValueError, match="'store4', which is not in the index"):
        regression(points=pd.Series(SALES, names)[:5], groups=pd.Series(names[GROUPS]))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"points": np.ones(8)}, "no sample to rows 6, 7 of points"),
        ({"groups": GROUPS + 1}, "groups holds 6, which is no row of points, from 0 to 5"),
        ({"groups": GROUPS - 1}, "groups holds -1"),
        ({"groups": GROUPS + 0.5}, r"groups holds \d\.5"),
        ({"groups": np.array(list("abcdef"))[GROUPS]}, "groups holds '.'.*as its index"),
        ({"groups": GROUPS[1:]}, r"groups has shape \(24,\), and samples has 25 rows"),
        ({"samples": {"a": PRICES, "b": PRICES[1:]}}, "samples must be arrays that share"),
        ({"samples": pd.DataFrame({"name": ["a"] * 25})}, "samples has the column 'name' of dtype"),
    ],
)
def test_a_faulty_table_is_refused(changes, words):
    with pytest.raises((TypeError, ValueError), match=words):
        regression(**changes)
