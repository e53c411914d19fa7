"""Reaction times under sleep deprivation (Belenky et al., 2003), with a random intercept and slope for each subject.

`problems.laplace` gives the marginal likelihood, and `minimize` gets no setting. The figures to match are lme4's.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxcso
from experiments import harness, published
from experiments.data.tables import SUBJECTS, Table, load_sleep_study

DEVIATIONS = ("deviation of the intercepts", "deviation of the slopes", "residual deviation")
EFFECTS = ("intercept", "slope")
PUBLISHED = {
    "ml": ("1751.939", "251.405", "10.467", "23.780", "5.717", "25.592"),
    "reml": ("1743.628", "251.405", "10.467", "24.741", "5.922", "25.592"),
}


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(("ml", "reml"), "maximum likelihood, or its restricted form")
    seeds: int = harness.option(2, "starts", quick=1)


def negative_log_joint(spread: jax.Array, effects: jax.Array, latent: jax.Array, subject: Table) -> jax.Array:
    """`spread` is the logarithms of the three deviations and the correlation's artanh. The latents are standardised."""
    deviations, correlation = jnp.exp(spread[:3]), jnp.tanh(spread[3])
    own = deviations[:2] * jnp.array([latent[0], correlation * latent[0] + latent[1] / jnp.cosh(spread[3])])
    intercept, slope = effects + own
    fit = norm.logpdf(subject["Reaction"], intercept + slope * subject["Days"], deviations[2])
    return -fit.sum() - norm.logpdf(latent).sum()


def likelihood(subjects: Table) -> jaxcso.Estimator:
    """The mean over the subjects. x is the spread, and then the fixed effects."""

    def of_subject(subject: Table) -> jaxcso.Estimator:
        def joint(x: jax.Array, latent: jax.Array) -> jax.Array:
            return negative_log_joint(x[:4], x[4:], latent, subject)

        return jaxcso.aid(jaxcso.problems.laplace(joint, lambda x: jnp.zeros(2)))

    return jaxcso.over_tasks(of_subject, batch=subjects)


def joint_with_effects(subjects: Table, spread: jax.Array, latents: jax.Array) -> jax.Array:
    """For REML, the first row of the latents is the fixed effects, which tie the subjects together."""
    return jax.vmap(negative_log_joint, (None, None, 0, 0))(spread, latents[0], latents[1:], subjects).sum()


def trial(settings: Settings, seed: int, *, method: str) -> harness.Run:
    subjects, spread = load_sleep_study(settings.data_dir), np.log(published.start(np.ones(4), seed))
    with jax.enable_x64(True):
        if method == "ml":
            fit = jaxcso.minimize(likelihood(subjects), np.append(spread, np.zeros(2)))
            value, effects = SUBJECTS * fit.value, fit.params[4:]
            variances = np.diag(np.linalg.inv(SUBJECTS * fit.hessian()))[4:]
        else:
            joint = functools.partial(joint_with_effects, subjects)
            fit = jaxcso.minimize(jaxcso.problems.laplace(joint, lambda x: jnp.zeros((1 + SUBJECTS, 2))), spread)
            value, effects = fit.value, fit.y[0]
            curvature = jax.hessian(joint, 1)(fit.params, fit.y).reshape(fit.y.size, -1)
            variances = np.diag(np.linalg.inv(curvature))[:2]
    run: harness.Run = {"-2 log L": 2 * value, "steps": int(fit.history["step"][-1])}
    run |= dict(zip(DEVIATIONS, np.exp(fit.params)[:3], strict=True))
    for name, effect, variance in zip(EFFECTS, np.asarray(effects), variances, strict=True):
        run |= {name: effect, f"{name}, standard error": np.sqrt(variance)}
    return run


def figures(method: str) -> dict[str, str]:
    return dict(zip(["-2 log L", *EFFECTS, *DEVIATIONS], PUBLISHED[method], strict=True))


def main(argv: Sequence[str]) -> None:
    study = harness.Study("mixed-model", Settings, argv, description=__doc__)
    results = study.sweep(trial, harness.grid(method=study.settings.methods))
    for result in results:
        study.table(result.cell["method"].upper(), published.comparison(result, figures(result.cell["method"])))
    study.finish()
