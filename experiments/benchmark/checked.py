"""How the time and the memory of a checked gradient grow with the problem."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Row, paired, spread

SIZES = {"rows": 2000, "columns": 300, "penalties": 1, "folds": 1}
GROWING = {  # the name of the size, its first value, and its second
    "ten times the rows": ("rows", 2000, 20_000),
    "ten times the entries of y, with a matrix": ("columns", 25, 250),
    "ten times the entries of y, without": ("columns", 300, 3000),
    "one more entry of y, past the switch": ("columns", 256, 257),
    "ten times the entries of x": ("penalties", 30, 300),
    "ten times the folds": ("folds", 2, 20),
}


def signed_rows(rows: int, columns: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) / columns**0.5 - 1 / columns


@jax.jit
def plain_products(rows: jax.Array) -> jax.Array:
    """A hundred with the Hessian of a least squares, by hand. They slow down as the rows outgrow each cache."""
    return jax.lax.fori_loop(0, 100, lambda _, v: jnp.tanh(rows @ v @ rows), rows[0])


def logistic(rows: int, columns: int, penalties: int, folds: int) -> tuple[jaxcso.Estimator, jax.Array]:
    """Each fold holds out every so many rows. A penalty serves every so many columns."""
    signed = signed_rows(rows, columns)

    def on_fold(number: Any) -> jaxcso.Estimator:
        is_held_out = jnp.arange(rows) % max(folds, 5) == number
        problem = jaxcso.BilevelProblem(
            lambda x, y, _: (
                jax.nn.softplus(signed @ y).mean(where=~is_held_out) + jnp.resize(jnp.exp(x), (columns,)) @ y**2
            ),
            lambda x, y, _: jax.nn.softplus(signed @ y).mean(where=is_held_out),
            lambda x: jnp.zeros(columns),
        )
        return jaxcso.aid(problem)

    estimator = on_fold(0) if folds == 1 else jaxcso.over_tasks(on_fold, batch=np.arange(folds))
    return estimator, jnp.full(penalties, -np.log(10.0 * columns))


def growth(rounds: int) -> list[Row]:
    """Memory counts the data too."""
    table = []
    for name, (size, *values) in GROWING.items():
        both = [SIZES | {size: value} for value in values]
        cases = [logistic(**sizes) for sizes in both]
        calls = [functools.partial(estimator.estimate, KEY, x, estimator.init(x)) for estimator, x in cases]
        if not all(np.isfinite(call()[0]).all() for call in calls):
            raise AssertionError(f"{name}: a gradient failed its check")
        calls += [functools.partial(plain_products, jnp.array(signed_rows(s["rows"], s["columns"]))) for s in both]
        jax.block_until_ready([call() for call in calls[2:]])
        times, (small, large) = paired(calls, rounds), (jaxcso.memory_needed(*case) for case in cases)
        row = {"change": name, "from": f"{values[0]:,}", "ms at first": f"{1e3 * np.median(times[:, 0]):.3g}"}
        row |= {"time": spread(times[:, 1] / times[:, 0]), "plain products": spread(times[:, 3] / times[:, 2])}
        table.append(row | {"memory": f"{large / small:.3g}x"})
    return table


PARTS = {"checked-growth": growth}
