"""`laplace`, against scikit-learn and a Gaussian model's closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal, norm
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.gaussian_process.kernels import RBF, ConstantKernel

import jaxcso
from tests.bilevel.references import assert_right, checked


def test_the_outer_loss_of_a_gaussian_model_is_its_marginal_likelihood_on_any_tree():
    def negative_log_joint(x, latent):
        return -norm.logpdf(latent["effects"], 0, x).sum() - norm.logpdf(3.0, latent["effects"].sum())

    problem = jaxcso.problems.laplace(negative_log_joint, lambda x: None)
    mode = {"effects": jnp.full(2, 3 * 4 / 9), "name": "school", "count": 7}
    assert jax.jit(lambda x: problem.outer_loss(x, mode, None))(2.0) == pytest.approx(-norm.logpdf(3.0, 0, 3.0))


def test_a_joint_that_is_not_summed_is_refused():
    with pytest.raises(ValueError, match="negative_log_joint must return a scalar"):
        jaxcso.argmin(jaxcso.problems.laplace(lambda x, u: u**2, lambda x: jnp.zeros(3)), jaxcso.Newton(), 1.0)


@pytest.mark.slow
def test_it_matches_scikit_learns_gaussian_process_classifier(float64):
    random = np.random.default_rng(0)
    points = random.normal(size=(30, 3))
    labels = points[:, 0] * points[:, 1] + random.normal(size=30) / 2 > 0
    squares = ((points[:, None] - points) ** 2).sum(-1)

    def make(unit):
        def negative_log_joint(x, latent):
            values, kernel = latent / unit, jnp.exp(x[0] - squares / (2 * jnp.exp(2 * x[1])))
            prior = multivariate_normal.logpdf(values, jnp.zeros(30), kernel) - jnp.log(unit).sum()
            return jax.nn.softplus(jnp.where(labels, -values, values)).sum() - prior

        return jaxcso.problems.laplace(negative_log_joint, lambda x: jnp.zeros(30))

    peer, run = GaussianProcessClassifier(ConstantKernel() * RBF(), optimizer=None).fit(points, labels), checked(make)
    for x, unit in [([0.0, 0.0], np.ones(30)), ([2.0, 0.3], 10 ** random.uniform(-5, 5, 30))]:
        (value, slopes), result = peer.log_marginal_likelihood(np.array(x), eval_gradient=True), run(x, unit)
        assert_right(result, -slopes)
        assert result[2].value == pytest.approx(-value, rel=1e-9)


@pytest.mark.slow
def test_a_mode_without_positive_curvature_fails_with_that_cause(float64):
    def make(data):
        def negative_log_joint(x, u):
            return (u @ data["H"] @ u) * x[0] / 2 + data["quartic"] * u[1] ** 4 + 1

        return jaxcso.problems.laplace(negative_log_joint, lambda x: data["start"])

    run = checked(make)

    def at(H, quartic=0, start=(0, 0)):
        return run([1.0], {"H": np.array(H), "quartic": quartic, "start": np.array(start)})

    assert_right(at([[1, 1], [1, 1 + 1e-6]], start=(1, 2)), [1.0])
    assert at([[1, 0], [0, -1]], quartic=1)[1] == ("not_positive_definite",)  # a saddle
    assert at([[0.1, 0.3], [0.3, 0.9]], start=(1, 2))[1] == ("not_positive_definite",)  # only a sum is determined
    assert at([[1, 0], [0, 0]], quartic=1, start=(1, 2))[1] == ("not_positive_definite",)  # the curvature vanishes
    assert at([[1, 0], [0, -1]], start=(1, 2))[1] == ("no_minimum",)


def test_a_joint_density_that_is_not_summed_is_told_to_sum():
    problem = jaxcso.problems.laplace(lambda x, latent: (jnp.arange(3.0) - latent) ** 2, lambda x: 0.0)
    with pytest.raises(ValueError, match=r"negative_log_joint must return a scalar.*\.sum\(\)"):
        problem.inner_loss(0.0, 0.0, None)
