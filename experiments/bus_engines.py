"""Rust's (1987) model of when to replace a bus engine, by maximum likelihood.

The inner root is a Bellman equation with a discount of 0.9999. `minimize` gets no setting.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxcso
from experiments import harness, published
from experiments.data.tables import Table, load_buses

STATES, DISCOUNT, COST_SCALE = 90, 0.9999, 0.001
START = (2.0, 10.0)
PARAMETERS = ("replacement cost", "running cost")
PUBLISHED = {"replacement cost": "10.0750", "running cost": "2.2930", "-log L": "163.584"}


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    seeds: int = harness.option(3, "starts", quick=1)


def transitions(usage: np.ndarray) -> np.ndarray:
    """The state rises with the observed shares, and stops at the last."""
    shares, states = np.bincount(usage) / len(usage), np.arange(STATES)
    return shares @ np.eye(STATES)[np.minimum(states[:, None] + np.arange(len(shares)), STATES - 1)]


def choice_values(x: jax.Array, expected: jax.Array) -> jax.Array:
    """Of keeping and of replacing the engine, in each state."""
    keep = -COST_SCALE * x[1] * jnp.arange(STATES) + DISCOUNT * expected
    return jnp.stack([keep, jnp.full(STATES, keep[0] - x[0])], axis=1)


def likelihood(buses: Table) -> jaxcso.BilevelProblem:
    """x is the replacement cost and the running cost, and y is the expected value of each state."""
    moves, counts = transitions(buses["usage"]), np.zeros((STATES, 2))
    np.add.at(counts, (buses["state"], buses["decision"]), 1)
    return jaxcso.BilevelProblem(
        inner_root=lambda x, expected, batch: expected - moves @ jax.nn.logsumexp(choice_values(x, expected), axis=1),
        outer_loss=lambda x, expected, batch: -jnp.sum(counts * jax.nn.log_softmax(choice_values(x, expected))),
        inner_init=lambda x: jnp.zeros(STATES),
    )


def trial(settings: Settings, seed: int) -> harness.Run:
    with jax.enable_x64(True):
        fit = jaxcso.minimize(likelihood(load_buses(settings.data_dir)), published.start(START, seed))
        errors = np.sqrt(np.diag(np.linalg.inv(fit.hessian())))
    run: harness.Run = {"-log L": fit.value, "steps": int(fit.history["step"][-1])}
    for name, value, error in zip(PARAMETERS, np.asarray(fit.params), errors, strict=True):
        run |= {name: value, f"{name}, standard error": error}
    return run


def main(argv: Sequence[str]) -> None:
    study = harness.Study("bus-engines", Settings, argv, description=__doc__)
    (result,) = study.sweep(trial, [{}])
    study.table("Group 4, with a linear running cost", published.comparison(result, PUBLISHED))
    study.finish()
