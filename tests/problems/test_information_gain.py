import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from jax.scipy.stats import norm

import jaxcso
from jaxcso.problems import information_gain


def gains(design):
    return jnp.sqrt(jnp.array([jnp.exp(-(design**2)), 1.5 * (1 - jnp.exp(-(design**2)))]))


def coin_log_probability(design, theta, heads):
    return jax.nn.log_sigmoid(jnp.where(heads, 1, -1) * design * theta)


def sample_coin_prior(key):
    return jnp.where(jax.random.bernoulli(key), 2.0, -0.5)


def toss(key, design, theta):
    return jax.random.bernoulli(key, jax.nn.sigmoid(design * theta))


@pytest.mark.slow
def test_gaussian_gain_and_its_gradient(assert_mean):
    problem = information_gain(
        lambda design, theta, y: -jnp.sum((y - gains(design) * theta) ** 2) / 2,
        lambda key: jax.random.normal(key, (2,)),
        lambda key, design, theta: gains(design) * theta + jax.random.normal(key, (2,)),
    )
    estimator = jaxcso.jackknife(problem, inner_samples=32)
    assert_mean(estimator, 0.5, lambda design: -jnp.log1p(gains(design) ** 2).sum() / 2, repeats=30_000)


def test_discrete_outcome_has_the_gradient_of_the_enumerated_gain(assert_mean):
    def entropy(p):
        return -p * jnp.log(p) - (1 - p) * jnp.log1p(-p)

    def objective(design):
        heads = jax.nn.sigmoid(design * jnp.array([2.0, -0.5]))
        return entropy(heads).mean() - entropy(heads.mean())

    problem = information_gain(coin_log_probability, sample_coin_prior, toss, score_function=True)
    assert_mean(jaxcso.jackknife(problem, inner_samples=16), 0.8, objective, repeats=30_000)


def test_score_function_does_not_also_differentiate_a_continuous_outcome(assert_mean):
    problem = information_gain(
        lambda design, theta, y: -((y - design * theta) ** 2) / 2,
        jax.random.normal,
        lambda key, design, theta: design * theta + jax.random.normal(key),
        score_function=True,
    )
    assert_mean(jaxcso.jackknife(problem, inner_samples=32), 0.5, lambda x: -jnp.log1p(x**2) / 2, repeats=30_000)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_refuses_a_discrete_outcome_without_the_score_function(trace, dtype):
    problem = information_gain(coin_log_probability, sample_coin_prior, lambda *args: toss(*args).astype(dtype))
    with pytest.raises(ValueError, match="score_function=True"):
        trace(jaxcso.bsgd(problem, inner_samples=2), 1.0)


def test_accepts_a_discrete_part_that_the_design_does_not_affect(trace):
    problem = information_gain(
        lambda design, theta, y: coin_log_probability(1.0, theta, y[0]) - (y[1] - design * theta) ** 2 / 2,
        sample_coin_prior,
        lambda key, design, theta: (toss(key, 1.0, theta), design * theta),
    )
    assert trace(jaxcso.bsgd(problem, inner_samples=2), 1.0)[0].shape == ()


# theta ~ N(0, 1) and y = design theta + N(0, 1).
def gaussian(**options):
    return information_gain(
        lambda design, theta, y: norm.logpdf(y, design * theta),
        jax.random.normal,
        lambda key, design, theta: design * theta + jax.random.normal(key),
        **options,
    )


def minus_gain(design):
    return -jnp.log1p(design**2) / 2


def posterior(widening=1.0):
    def log_density(design, theta, y):
        return norm.logpdf(theta, design * y / (1 + design**2), widening / jnp.sqrt(1 + design**2))

    def propose(key, design, theta, y):
        draw = design * y / (1 + design**2) + widening / jnp.sqrt(1 + design**2) * jax.random.normal(key)
        return draw, log_density(design, draw, y)

    return {"log_prior": norm.logpdf, "proposal": propose, "log_proposal": log_density}


@pytest.mark.parametrize("score_function", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_one_draw_from_the_posterior_has_no_bias(assert_mean, score_function):
    problem = gaussian(**posterior(), score_function=score_function)
    assert_mean(jaxcso.bsgd(problem, inner_samples=1), 2.0, minus_gain, repeats=100_000)


@pytest.mark.slow
@pytest.mark.parametrize(("contrastive", "m"), [(False, 16), (True, 64)])
def test_a_wide_proposal_is_weighted_back(assert_mean, contrastive, m):
    """The true theta leaves the gradient a bias of about 1/m^2, which at m = 16 is four standard errors."""
    estimator = jaxcso.jackknife(gaussian(**posterior(1.5), contrastive=contrastive), inner_samples=m, stratified=True)
    assert_mean(estimator, 2.0, minus_gain, repeats=50_000)


@pytest.mark.slow
def test_a_discrete_proposal_that_follows_the_design_gives_the_enumerated_gradient(assert_mean):
    thetas = jnp.array([2.0, -0.5])

    def propose(key, design, theta, heads):
        logits = jax.nn.log_softmax(coin_log_probability(design, thetas, heads))
        index = jax.random.categorical(key, logits)
        return thetas[index], logits[index]

    def objective(design):
        joint = jnp.exp(coin_log_probability(design, thetas, jnp.array([[True], [False]]))) / 2
        return -jnp.sum(joint * jnp.log(2 * joint / joint.sum(axis=1, keepdims=True)))

    options = {"log_prior": lambda theta: jnp.log(0.5), "proposal": propose, "score_function": True}
    problem = information_gain(coin_log_probability, sample_coin_prior, toss, **options)
    assert_mean(jaxcso.bsgd(problem, inner_samples=1), 0.8, objective, repeats=100_000)


@pytest.mark.slow
def test_a_draw_outside_the_priors_support_has_no_weight():
    def build(log_likelihood):
        problem = information_gain(
            log_likelihood,
            jax.random.exponential,
            lambda key, design, theta: design * jnp.sqrt(theta) + jax.random.normal(key),
            log_prior=jax.scipy.stats.expon.logpdf,
            proposal=lambda key, *_: (draw := 1 + 2 * jax.random.normal(key), norm.logpdf(draw, 1, 2)),
        )
        return jax.value_and_grad(jaxcso.saa(problem, jax.random.key(0), inner_samples=32, outer_samples=8))(1.0)

    undefined = build(lambda design, theta, y: norm.logpdf(y, design * jnp.sqrt(theta)))
    assert np.isfinite(undefined).all()
    np.testing.assert_allclose(undefined, build(lambda d, theta, y: norm.logpdf(y, d * jnp.sqrt(abs(theta)))), 1e-5)


def contrastive_coin_bound(design, m):
    """Minus the bound, enumerated over the generating theta, the toss, and how many inner thetas are the first."""
    chance = jnp.exp(coin_log_probability(design, jnp.array([2.0, -0.5]), jnp.array([[True], [False]])))
    first = np.arange(m + 1)[:, None, None]
    evidence = (chance + first * chance[:, :1] + (m - first) * chance[:, 1:]) / (m + 1)
    return jnp.sum(scipy.stats.binom.pmf(first, m, 0.5) * chance / 2 * jnp.log(evidence / chance))


CONTRASTIVE = {  # an estimator, and its mean in terms of the bound at m
    "jackknife": (lambda p: jaxcso.jackknife(p, inner_samples=2), lambda at: 2 * at(2) - at(1)),
    "chunks": (lambda p: jaxcso.bsgd(p, inner_samples=5, chunk_size=2), lambda at: at(5)),
    "scheduled": (lambda p: jaxcso.bsgd(p, inner_samples=lambda t: t + 9, max_inner_samples=20), lambda at: at(9)),
    "mlmc": (lambda p: jaxcso.mlmc(p, inner_samples=1, levels=2, outer_samples=1), lambda at: at(4)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTRASTIVE)
def test_the_contrastive_bound_is_the_enumerated_one(assert_mean, name):
    build, mean = CONTRASTIVE[name]
    problem = information_gain(coin_log_probability, sample_coin_prior, toss, score_function=True, contrastive=True)
    assert_mean(build(problem), 0.8, lambda x: mean(lambda m: contrastive_coin_bound(x, m)), repeats=200_000)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, posterior(2.0)], ids=["prior", "proposal"])
def test_the_two_bounds_enclose_the_gain(options):
    for contrastive, side in ((True, -1), (False, 1)):
        estimator = jaxcso.bsgd(gaussian(**options, contrastive=contrastive), inner_samples=2)
        keys = jax.random.split(jax.random.key(0), 50_000)
        values = jax.jit(jax.vmap(lambda key, one=estimator: one.estimate(key, 2.0, one.init(2.0))[2].value))(keys)
        assert side * (minus_gain(2.0) - values.mean()) > 4 * values.std() / np.sqrt(len(values))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"log_prior": None}, "proposal needs log_prior"),
        ({"log_proposal": None, "contrastive": True}, "Pass log_proposal"),
        ({"proposal": None}, "proposal is None"),
        ({"proposal": lambda key, design, theta, y: (theta + y, 0.0), "contrastive": True}, "no lower bound"),
        ({"proposal": lambda key, design, theta, y: y}, "Return the pair"),
        ({"proposal": lambda key, design, theta, y: (jnp.zeros(2), 0.0)}, "shape of sample_prior's"),
        ({"proposal": lambda key, design, theta, y: (y, jnp.zeros(2))}, "Sum it"),
    ],
)
def test_refuses_a_proposal_that_would_give_a_wrong_gain(trace, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(jaxcso.bsgd(gaussian(**posterior() | changes), inner_samples=2), 1.0)
