"""`minimize` and `evaluate` on sampled objectives."""

import dataclasses
import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import jaxcso
from experiments.exact_problems import SAMPLED
from jaxcso.minimizing import _groups, _stream
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE
from tests.support import KEY, lower_bound

slow = pytest.mark.slow
UNITS = np.array([1e-3, 1e3, 30.0, 1.0, 1e-2, 1e4])
SEEDS = 20
LOWER_BOUND = lower_bound()


def normal(key, size=()):
    return jax.random.normal(key, size)


def single_level(sample, loss):
    return jaxcso.CSOProblem(sample, lambda key, xi: normal(key), lambda x, xi, eta: eta, lambda x, xi, u: loss(x, xi))


@functools.cache
def in_other_units(name):
    known = SAMPLED[name]()
    units = UNITS[: len(known.start)]
    return known, units, known.build(lambda x: x / units)


def study(name):
    """The misses and the errors of x and of the value, with a row for each seed."""
    (known, units, problem), rows = in_other_units(name), []
    for seed in range(SEEDS):
        result = jaxcso.minimize(problem, known.start * units, key=jax.random.key(seed), budget=1e5)
        x = np.asarray(result.params, float) / units
        misses = [*np.abs(x - known.answer), abs(result.value - known.objective(x))]
        rows.append([misses, [*result.error / units, result.value_error]])
        assert 0.9e5 < result.samples <= 1e5
    return np.swapaxes(rows, 0, 1)


def is_covered(misses, errors):
    """Each column's share is within three standard errors of 95%."""
    return bool(((misses <= errors).mean(axis=0) >= 0.95 - 3 * np.sqrt(0.95 * 0.05 / len(misses))).all())


def assert_covers(result, answer, within):
    """One run, so with half as much again: three standard errors."""
    miss, error = np.abs(np.asarray(result.params, float) - answer), np.asarray(result.error)
    assert (miss <= 1.5 * error).all(), (miss, error)
    assert (error <= within).all(), error


@slow
@pytest.mark.parametrize("name", ["log-mean-exp", "cvar", "tasks"])
def test_the_errors_cover_the_truth_and_are_not_idle(name):
    misses, errors = study(name)
    assert is_covered(misses, errors)
    assert np.median((errors / misses)[:, :-1]) < 5


@slow
def test_errors_that_left_out_the_bias_would_not(monkeypatch):
    monkeypatch.setattr(_stream.Stream, "choose_block", lambda *arguments: False)
    assert is_covered(*study("log-mean-exp"))
    monkeypatch.setattr(_groups.Pool, "bias_per_refinement", lambda *arguments: 0.0)
    assert not is_covered(*study("log-mean-exp"))


def test_the_first_call_needs_no_setting_and_the_same_key_repeats_it():
    first, again, other = (jaxcso.minimize(LOWER_BOUND, 0.0, key=key) for key in (None, KEY, jax.random.key(1)))
    assert_covers(first, 1, 0.005)
    assert abs(first.value + 0.5) <= 1.5 * first.value_error < 0.005
    assert first.params == again.params != other.params
    assert 0.99e6 < first.samples <= 1e6
    assert first.hessian() == pytest.approx(1, rel=0.1)


def test_a_biased_estimator_stands_for_its_problem():
    assert_covers(jaxcso.minimize(jaxcso.bsgd(LOWER_BOUND, inner_samples=2), 0.0), 1, 0.005)


def test_a_tolerance_is_met_or_fails_early_with_the_budget_that_meets_it():
    loose = jaxcso.minimize(LOWER_BOUND, 0.0, tolerance=0.01)
    assert_covers(loose, 1, 0.01)
    assert (loose.ended, loose.samples < 2e5) == ("tolerance", True)
    with pytest.raises(jaxcso.Failed, match=r"error of .* for a tolerance of 0.0007.*Pass budget=") as failure:
        jaxcso.minimize(LOWER_BOUND, 0.0, tolerance=7e-4, budget=1e6)
    assert failure.value.result.samples < 3e5
    needed = float(str(failure.value).split("budget=")[1].split(",")[0])
    enough = jaxcso.minimize(LOWER_BOUND, 0.0, tolerance=7e-4, budget=needed)
    assert_covers(enough, 1, 7e-4)
    assert enough.samples > needed / 10


@slow
def test_a_changed_global_is_seen_by_the_next_call():
    targets = [1.0]
    problem = lower_bound(outer=lambda z, xi, u: u**2 / 2 - targets[0] * u)
    assert_covers(jaxcso.minimize(problem, 0.0, budget=1e5), 1, 0.02)
    targets[0] = 2.0
    assert_covers(jaxcso.minimize(problem, 0.0, budget=1e5), 2, 0.04)


@slow
@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"bounds": (0, [0.5, 9, 9])}, [0.5, 0.5, 0]),
        ({"projection": optax.projections.projection_simplex}, [0.65, 0.35, 0]),
        ({"projection": optax.projections.projection_l2_ball}, np.array([0.8, 0.5, -0.3])),
    ],
    ids=["bounds", "simplex", "ball"],
)
def test_constraints(options, answer):
    assert_covers(jaxcso.minimize(NOISY_BOWL, np.full(3, 0.2), budget=2e5, **options), answer, 0.03)


NOISY_BOWL = jaxcso.CSOProblem(
    lambda key: np.array([0.8, 0.5, -0.3]) + normal(key, (3,)),
    lambda key, xi: 1 + normal(key, (3,)),
    lambda x, xi, eta: eta * x,
    lambda x, xi, u: jnp.sum((u - xi) ** 2),
)


@slow
def test_a_mesh_shares_the_draws_and_changes_only_rounding():
    alone = jaxcso.minimize(NOISY_BOWL, np.zeros(3, np.float32), budget=2e5)
    with jax.set_mesh(jax.make_mesh((4,), ("devices",))):
        shared = jaxcso.minimize(NOISY_BOWL, np.zeros(3, np.float32), budget=2e5)
    np.testing.assert_allclose(shared.params, alone.params, atol=alone.error.min() / 10)
    assert len(vars(NOISY_BOWL)["_programs"]) >= 4  # the mesh got programs of its own


@slow
def test_a_redundant_entry_has_an_infinite_error():
    problem = single_level(normal, lambda x, xi: (x[0] + x[1] - 1 - xi) ** 2 + (x[2] - 2 * jnp.exp(xi - 0.5)) ** 2)
    result = jaxcso.minimize(problem, np.zeros(3), budget=1e5)
    assert np.isinf(result.error).tolist() == [True, True, False]
    assert abs(result.params[2] - 2) < 1.5 * result.error[2] < 0.1
    assert abs(result.params[:2].sum() - 1) < 0.01


@slow
def test_a_hundred_entries():
    answer = np.random.default_rng(0).normal(size=100)
    problem = jaxcso.CSOProblem(
        lambda key: normal(key, (100,)),
        lambda key, xi: 1 + normal(key),
        lambda x, xi, eta: eta * (xi @ x),
        lambda x, xi, u: (u - xi @ answer) ** 2,
    )
    result = jaxcso.minimize(problem, np.zeros(100), budget=1e5)
    assert (np.abs(result.params - answer) <= result.error).mean() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 100)
    assert np.median(result.error / np.abs(result.params - answer)) < 5


@slow
def test_a_sampler_that_refuses_strata_gets_plain_keys():
    problem = lower_bound(sample_inner=lambda key, xi: jax.random.poisson(key, 1.0).astype(float))
    assert_covers(jaxcso.minimize(problem, 0.0, budget=1e5), 1, 0.02)


@slow
def test_a_score_function_is_followed_although_its_values_jump():
    def chance(design, theta):
        return jax.nn.sigmoid(2 * (theta - design))

    problem = jaxcso.problems.information_gain(
        lambda design, theta, y: jnp.log(jnp.where(y, chance(design, theta), chance(theta, design))),
        lambda key: 1 + normal(key),
        lambda key, design, theta: jax.random.bernoulli(key, chance(design, theta)),
        score_function=True,
    )
    assert_covers(jaxcso.minimize(problem, 0.0), 1, 0.1)


@slow
def test_a_bilevel_problem_with_a_random_outer_batch():
    problem = jaxcso.BilevelProblem(
        lambda x, y, batch: (y - 2 * x) ** 2,
        lambda x, y, batch: (y - batch) ** 2,
        lambda x: 0.0,
        sample_outer=jax.random.exponential,
    )
    assert_covers(jaxcso.minimize(problem, 0.0, budget=1e5), 0.5, 0.01)


def first_order_maml(task):
    loss = lambda x, y, batch: jnp.exp(task) * (y - task) ** 2 / 2  # noqa: E731
    inner = jaxcso.InnerLoop(optax.sgd(0.3), 2)
    return jaxcso.itd(jaxcso.BilevelProblem(loss, loss, lambda x: x), inner, first_order=True)


FAILING = {
    "unbounded": (lambda: single_level(normal, lambda x, xi: (xi - 1) * x), "unbounded"),
    "cauchy": (lambda: single_level(jax.random.cauchy, lambda x, xi: (x - xi) ** 2), "heavy_tail"),
    "pareto": (
        lambda: single_level(lambda key: jax.random.pareto(key, 1.0), lambda x, xi: x**2 - x * xi),
        "heavy_tail",
    ),
    "nan": (lambda: single_level(normal, lambda x, xi: x**2 + jnp.log(xi + 2.5)), "not_finite"),
    "jump": (lambda: single_level(normal, lambda x, xi: (x - xi) ** 2 / 2 + 3.0 * (xi > x)), "not_a_gradient"),
    "first order": (lambda: jaxcso.over_tasks(first_order_maml, jax.random.uniform, tasks=2), "not_a_gradient"),
}


@slow
@pytest.mark.parametrize("name", FAILING)
def test_a_failure_is_early_and_names_its_cause(name):
    make, cause = FAILING[name]
    with pytest.raises(jaxcso.Failed) as failure:
        jaxcso.minimize(make(), 0.0)
    assert failure.value.doubts == (cause,)
    assert failure.value.result.samples < 5e5


@slow
def test_a_long_tail_with_a_variance_is_no_failure():
    problem = single_level(lambda key: jnp.exp(1.5 * normal(key)), lambda x, xi: x**2 / 2 - x * xi)
    assert_covers(jaxcso.minimize(problem, 0.0), np.exp(1.5**2 / 2), 0.2)


def test_an_interval_is_widened_for_a_skewed_mean():
    """Groups of stratified lognormal draws, for which Student's interval alone covers too seldom."""
    random, repeats, covered = np.random.default_rng(0), 600, []
    draws = np.exp(1.6 * scipy.special.ndtri((np.arange(64) + random.random((repeats, 30, 64))) / 64)).mean(axis=2)
    for means in draws:
        pool = _groups.Pool([_groups.Group(0, [None], np.full((9, 1), mean), ()) for mean in means])
        errors = np.linalg.norm(pool.margins(means)), 2.045 * np.linalg.norm(pool.scatter(means))
        covered.append(abs(means.mean() - np.exp(1.6**2 / 2)) <= np.array(errors))
    widened, plain = np.mean(covered, axis=0)
    assert plain < 0.88 < widened - 3 * np.sqrt(0.95 * 0.05 / repeats)


def nested_tail(outer):
    """The expected loss is normal, with a mean of 1 and a deviation of 1. One outcome has a deviation of 3."""
    return jaxcso.CSOProblem(normal, lambda key, xi: xi + 3 * normal(key), lambda x, xi, eta: 1 + eta, outer)


GAUSSIAN = statistics.NormalDist()
VALUES = {
    "cvar": (
        lambda: nested_tail(lambda t, xi, loss: t + jax.nn.relu(loss - t) / 0.05),
        1 + GAUSSIAN.inv_cdf(0.95),
        1 + GAUSSIAN.pdf(GAUSSIAN.inv_cdf(0.95)) / 0.05,
    ),
    "probability": (lambda: nested_tail(lambda t, xi, loss: 1.0 * (loss > t)), 2.0, GAUSSIAN.cdf(-1)),
}


@slow
@pytest.mark.parametrize("name", VALUES)
def test_a_values_interval_counts_its_bias(name, monkeypatch):
    make, x, truth = VALUES[name]
    problem = make()

    def intervals():
        values = [jaxcso.evaluate(problem, x, key=jax.random.key(seed), budget=2e5) for seed in range(SEEDS)]
        assert max(value.samples for value in values) <= 2e5
        return np.transpose([[abs(value.value - truth), value.error] for value in values])

    misses, errors = intervals()
    assert is_covered(misses, errors)
    assert np.median(errors / misses) < 5
    monkeypatch.setattr(_groups.Pool, "bias_per_refinement", lambda *arguments: 0.0)
    plain_mean = lambda pool, term: pool.terms[:, term, :1] - (term == ESTIMATE) * pool.terms[:, CORRECTION, :1]  # noqa: E731
    monkeypatch.setattr(_groups.Pool, "column", plain_mean)
    assert not is_covered(*intervals())


def far_cvar(level):
    return jaxcso.problems.nested_cvar(lambda _, xi, eta: eta, normal, lambda key, xi: xi + normal(key), level=level)


@slow
@pytest.mark.parametrize("level", [0.99, 0.999])
def test_a_far_level_is_no_heavy_tail_and_its_errors_cover(level):
    """At 0.999 the first pilot meets two cases beyond the threshold, so its curvature says nothing."""
    problem, threshold = far_cvar(level), GAUSSIAN.inv_cdf(level)
    results = [jaxcso.minimize(problem, ((), 0.0), key=jax.random.key(seed)) for seed in range(12)]
    found = np.array([[each.params[1], each.value] for each in results])
    errors = np.array([[each.error[1], each.value_error] for each in results])
    assert is_covered(np.abs(found - [threshold, GAUSSIAN.pdf(threshold) / (1 - level)]), errors)
    assert np.median(errors) < 0.2


@slow
def test_too_few_rare_cases_fail_with_a_budget_that_meets_enough():
    problem, threshold = far_cvar(0.999), GAUSSIAN.inv_cdf(0.999)
    with pytest.raises(jaxcso.Failed, match="rare cases"):
        jaxcso.minimize(problem, ((), 0.0), budget=1e5)
    with pytest.raises(jaxcso.Failed, match="rare cases") as failure:
        jaxcso.evaluate(problem, ((), threshold), budget=1e5)
    needed = float(str(failure.value).split("budget=")[1].split(",")[0])
    value = jaxcso.evaluate(problem, ((), threshold), budget=needed)
    assert abs(value.value - GAUSSIAN.pdf(threshold) / 0.001) < 1.5 * value.error < 0.5


@slow
def test_the_default_budget_grows_to_meet_enough_rare_cases():
    threshold = GAUSSIAN.inv_cdf(0.9997)
    value = jaxcso.evaluate(far_cvar(0.9997), ((), threshold))
    assert abs(value.value - GAUSSIAN.pdf(threshold) / 0.0003) < 1.5 * value.error < 0.5
    assert 1e6 < value.samples <= 1e7


@pytest.mark.parametrize("chance", [1.0, 0.05, 0.01, 0.002])
@pytest.mark.parametrize("noise", [0, 1])
def test_a_rare_event_passes_just_if_its_own_tail_is_light(chance, noise):
    random = np.random.default_rng(0)

    def passes(sizes):
        tail, shape = _groups.Tail(), (2048, 1)
        for _ in range(28):
            tail.add(noise * random.normal(size=shape) + (random.random(shape) < chance) * sizes(size=shape) / chance)
            if tail.is_heavy(surely=True):
                return False
        return not (tail.is_heavy() or tail.is_too_thin())

    assert sum(passes(random.exponential) for _ in range(20)) >= 19
    assert sum(passes(random.standard_cauchy) for _ in range(20)) <= 6


def test_a_values_tolerance_is_met_or_fails_early():
    value = jaxcso.evaluate(LOWER_BOUND, 1.0, key=KEY, tolerance=0.01)
    assert abs(value.value + 0.5) <= 1.5 * value.error <= 0.015
    with pytest.raises(jaxcso.Failed, match="Pass budget=") as failure:
        jaxcso.evaluate(LOWER_BOUND, 1.0, key=KEY, tolerance=1e-6)
    assert failure.value.result.samples < 1e5


@slow
@pytest.mark.parametrize("level", ["outer", "inner"])
def test_an_infinite_value_is_no_number(level):
    problem = single_level(jax.random.cauchy, lambda x, xi: xi**2)
    if level == "inner":  # the mean of exp(eta^2) is infinite, while every estimate is finite
        problem = dataclasses.replace(
            problem, inner=lambda x, xi, eta: eta**2, outer=lambda x, xi, u: u, pool="logmeanexp"
        )
    with pytest.raises(jaxcso.Failed, match="tail is too heavy"):
        jaxcso.evaluate(problem, 1.0, key=KEY)


@slow
def test_a_bias_of_rounding_alone_is_no_heavy_tail():
    """With the exact posterior as the proposal, all the inner values of a point are equal."""
    normal_density = jax.scipy.stats.norm.logpdf

    def posterior(key, design, theta, outcome):
        mean, deviation = design * outcome / (1 + design**2), (1 + design**2) ** -0.5
        draw = mean + deviation * normal(key)
        return draw, normal_density(draw, mean, deviation)

    problem = jaxcso.problems.information_gain(
        log_likelihood=lambda design, theta, outcome: normal_density(outcome, design * theta),
        sample_prior=normal,
        sample_outcome=lambda key, design, theta: design * theta + normal(key),
        log_prior=normal_density,
        proposal=posterior,
    )
    value = jaxcso.evaluate(problem, 30.0)
    assert abs(value.value + np.log(1 + 30**2) / 2) <= 1.5 * value.error < 0.02
