"""The stochastic methods that both parts compare, on data that is cut into fixed batches."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness

PROBING = {"pzobo": "PZOBO-S", "pzobo-cv": "PZOBO-S, control variate"}  # only for an x with few entries
METHODS = {"saba": "SABA", "soba": "SOBA", "amigo": "AmIGO", "stocbio": "stocBiO", "untuned": "no tuning"} | PROBING
METHODS["minimize"] = "minimize"  # on all the rows at once, with no step size
BATCH_SIZE = 50
DIRECTIONS, SMOOTHING = 4, 0.01
LOOP_STEPS = 10  # of the inner loop and of the linear solver, where a method has them


def in_batches(rows: np.ndarray) -> jax.Array:
    """Add a leading axis of batches, and drop the rows that do not fill one."""
    return jnp.asarray(rows[: len(rows) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE, *rows.shape[1:]))


def minimise(
    problem: jaxcso.BilevelProblem,
    x0: jax.Array,
    *,
    batches: int,
    gradients: int,
    evaluate: Callable[[jaxcso.Minimum], Mapping[str, Any]],
) -> tuple[harness.Run, jaxcso.Minimum]:
    """`minimize` for so many gradients, scored off the clock after each step. Each counts as one pass of `batches`."""
    steps: list[tuple[jaxcso.Minimum, dict[str, float]]] = []

    def note(row: dict[str, Any], result: jaxcso.Minimum) -> bool:
        steps.append((result, {"samples": batches * row["samples"]} | watch.read()))
        return row["samples"] >= gradients

    with harness.Stopwatch() as watch:
        result = jaxcso.minimize(problem, x0, callback=note)
    rows = [clock | {name: float(value) for name, value in evaluate(at).items()} for at, clock in steps]
    return {name: [row[name] for row in rows] for name in rows[0]}, result


def scaled_rate(method: str, rate: float) -> float:
    """A method with loops moves x less often, so its grid of outer rates lies that much higher."""
    return rate if method in ("saba", "soba") else rate * LOOP_STEPS


def make_estimator(
    method: str,
    inner_loss: Callable[..., jax.Array],
    outer_loss: Callable[..., jax.Array],
    start: Any,
    batches: tuple[int, int],
    step_size: float,
) -> jaxcso.Estimator:
    """The losses receive the number of a batch; ``batches`` says how many each level has."""
    problem = jaxcso.BilevelProblem(
        inner_loss,
        outer_loss,
        inner_init=lambda x: start,
        sample_inner=lambda key: jax.random.randint(key, (), 0, batches[0]),
        sample_outer=lambda key: jax.random.randint(key, (), 0, batches[1]),
    )
    inner = jaxcso.InnerLoop(optax.sgd(step_size), LOOP_STEPS, warm_start=True)
    match method:
        case "saba":
            return jaxcso.saba(problem, jnp.arange(batches[0]), jnp.arange(batches[1]), step_size=step_size)
        case "soba":
            return jaxcso.soba(problem, step_size=step_size)
        case "amigo":
            return jaxcso.amigo(problem, inner, steps=LOOP_STEPS, step_size=step_size)
        case "stocbio":
            return jaxcso.stocbio(problem, inner, steps=LOOP_STEPS, step_size=step_size)
        case "pzobo":
            return jaxcso.pzobo(problem, inner, directions=DIRECTIONS, smoothing=SMOOTHING)
        case "pzobo-cv":
            return jaxcso.pzobo(
                problem,
                inner,
                directions=DIRECTIONS,
                smoothing=SMOOTHING,
                distribution="orthogonal",
                control_variate=True,
            )
    return jaxcso.direct(problem, inner)  # zero here: the model trains, and x stays
