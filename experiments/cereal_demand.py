"""Nevo's (2000) demand for cereal: a random-coefficients logit, by one-step GMM.

The inner root matches 2,256 market shares. `minimize` gets no setting. The figures to match are those of pyblp 1.3.0.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxcso
from experiments import harness, published
from experiments.data.tables import INSTRUMENTS, NODES, Table, load_cereals

# Each parameter weighs an agent's trait in the taste for a characteristic. Then come Nevo's start and pyblp's estimate.
PARAMETERS = {
    ("constant", "nodes0"): (0.3302, "0.5581"),
    ("prices", "nodes1"): (2.4526, "3.3125"),
    ("sugar", "nodes2"): (0.0163, "-0.0058"),
    ("mushy", "nodes3"): (0.2441, "0.0934"),
    ("constant", "income"): (5.4819, "2.2920"),
    ("constant", "age"): (0.2037, "1.2844"),
    ("prices", "income"): (15.8935, "588.33"),
    ("prices", "income_squared"): (-1.2, "-30.192"),
    ("prices", "child"): (2.6342, "11.055"),
    ("sugar", "income"): (-0.2506, "-0.3850"),
    ("sugar", "age"): (0.0511, "0.0522"),
    ("mushy", "income"): (1.265, "0.7484"),
    ("mushy", "age"): (-0.8091, "-1.3534"),
}
NAMES = [f"{characteristic} by {'a random taste' if trait in NODES else trait}" for characteristic, trait in PARAMETERS]
START, ESTIMATES = zip(*PARAMETERS.values(), strict=True)
PUBLISHED = {"objective": "4.5615", "price coefficient": "-62.730"} | dict(zip(NAMES, ESTIMATES, strict=True))


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    seeds: int = harness.option(2, "starts", quick=1)


def within_products(values: jax.Array) -> jax.Array:
    """A row for each product in each market, with the product effects absorbed."""
    return (values - values.mean(axis=0)).reshape(-1, *values.shape[2:])


class Demand:
    """x is the nonlinear parameters, and y is the mean utility of each product in each market."""

    def __init__(self, products: Table, agents: Table) -> None:
        products = products | {"constant": np.ones_like(products["prices"])}
        self.shares, self.prices = products["shares"], within_products(jnp.asarray(products["prices"]))
        self.characteristics = np.stack([products[name] for name, _ in PARAMETERS], axis=-1)
        self.traits = np.stack([agents[name] for _, name in PARAMETERS], axis=-1)
        # In an orthonormal basis of the instruments, the weighting matrix of two-stage least squares is the identity.
        self.instruments = jnp.linalg.qr(within_products(jnp.stack([products[name] for name in INSTRUMENTS], -1)))[0]
        self.problem = jaxcso.BilevelProblem(
            inner_root=self.share_errors,
            outer_loss=lambda x, utilities, batch: jnp.sum((self.shocks(utilities) @ self.instruments) ** 2),
            inner_init=lambda x: jnp.log(self.shares / (1 - self.shares.sum(axis=1, keepdims=True))),
        )

    def share_errors(self, x: jax.Array, utilities: jax.Array, batch: None) -> jax.Array:
        odds = jnp.exp(utilities[:, :, None] + jnp.einsum("tjk,k,tik->tji", self.characteristics, x, self.traits))
        return jnp.log((odds / (1 + odds.sum(axis=1, keepdims=True))).mean(axis=2) / self.shares)

    def price_coefficient(self, utilities: jax.Array) -> jax.Array:
        fitted = self.prices @ self.instruments
        return fitted @ (within_products(utilities) @ self.instruments) / (fitted @ fitted)

    def shocks(self, utilities: jax.Array) -> jax.Array:
        return within_products(utilities) - self.price_coefficient(utilities) * self.prices

    def standard_errors(self, x: jax.Array, utilities: jax.Array) -> np.ndarray:
        """Robust to heteroskedasticity: of x, and then of the price coefficient."""
        response = jax.jit(jax.jacfwd(lambda x: jaxcso.argmin(self.problem, jaxcso.Newton(), x, y0=utilities)))(x)
        slopes = self.instruments.T @ jnp.column_stack([within_products(response), -self.prices])
        influences = np.linalg.pinv(slopes) @ np.asarray(self.instruments.T * self.shocks(utilities))
        return np.linalg.norm(influences, axis=1)


def trial(settings: Settings, seed: int) -> harness.Run:
    with jax.enable_x64(True):
        demand = Demand(*load_cereals(settings.data_dir))
        fit = jaxcso.minimize(demand.problem, published.start(START, seed))
        values = np.append(fit.params, demand.price_coefficient(fit.y))
        errors = demand.standard_errors(fit.params, fit.y)
    run: harness.Run = {"objective": fit.value, "steps": int(fit.history["step"][-1])}
    for name, value, error in zip([*NAMES, "price coefficient"], values, errors, strict=True):
        run |= {name: value, f"{name}, standard error": error}
    return run


def main(argv: Sequence[str]) -> None:
    study = harness.Study("cereal-demand", Settings, argv, description=__doc__)
    (result,) = study.sweep(trial, [{}])
    study.table("With demographics, and product effects absorbed", published.comparison(result, PUBLISHED))
    study.finish()
