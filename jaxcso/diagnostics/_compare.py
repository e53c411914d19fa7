"""Calls estimators again and again at one point, in independent groups, and sets them against a reference."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import hardware, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.program import Program
from jaxcso.diagnostics._statistics import Measurement, Norm, mean_cross_product, variance_terms

_NOTABLE_DRIFT = 0.05  # as a share of the bias
_ROUNDING = 1e-4  # as a share of the reference


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One row of the table."""

    bias: Norm
    variance: Measurement
    cosine: Measurement
    samples: Measurement
    seconds: Measurement


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Summary:
    """Means over a stretch of steps."""

    gradient: Any
    spread: Any  # the squared distance of an estimate from that mean
    direction: Any  # the estimate at unit length
    samples: Any
    failures: Any  # whether the estimate was not finite


@dataclasses.dataclass(frozen=True)
class Repeats:
    """Each array has a row for each group."""

    measured: Summary
    seconds: np.ndarray
    settling: np.ndarray | None  # the mean gradient in the second half of the warm-up


def precise_program(function: Callable[[Tree], Tree], example: Tree) -> Program:
    """Every figure of a diagnosis is a difference of like numbers, so its programs ask for full precision."""
    with hardware.full_precision():
        return Program(function, example, None)


def flatten(floats: Tree) -> jax.Array:
    return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(trees.widen(floats))])


def stack(rows: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.array(leaves, np.float64), *rows)


def repeat(
    estimator: Estimator, x: Tree, skeleton: Skeleton, key: jax.Array, groups: int, steps: int, warmup: int
) -> Repeats:
    """Each group starts from `init`. A stateful estimator first makes `warmup` steps that do not count."""
    with hardware.full_precision():
        warmup, start = warmup if estimator.stateful else 0, estimator.init(skeleton.fill(x))

    def stretch(arguments: tuple[Tree, Skeleton, jax.Array, Any, jax.Array]) -> tuple[Any, Summary]:
        x, skeleton, key, state, (group, first, stop) = arguments
        group_key = jax.random.fold_in(key, group)

        def step(index: jax.Array, carry: tuple[Any, Summary]) -> tuple[Any, Summary]:
            gradient, state, info = estimator.estimate(jax.random.fold_in(group_key, index), skeleton.fill(x), carry[0])
            return state, _include(carry[1], flatten(skeleton.select(gradient)), info.samples, index - first + 1)

        vector = jnp.zeros_like(flatten(x))
        zero = jnp.zeros((), vector.dtype)
        return jax.lax.fori_loop(first, stop, step, (state, Summary(vector, zero, vector, zero, zero)))

    program = precise_program(stretch, (x, skeleton, key, start, np.zeros(3, np.int32)))

    def advance(state: Any, group: int, first: int, stop: int) -> tuple[Any, Summary]:
        return jax.block_until_ready(program((x, skeleton, key, state, np.array([group, first, stop], np.int32))))

    advance(advance(start, 0, 0, 0)[0], 0, 0, 0)  # compiles off the clock, also if a returned state has other types
    measured, seconds, settling = [], [], []
    for group in range(groups):
        state = start
        if warmup:
            state, _ = advance(state, group, 0, warmup // 2)
            state, late = advance(state, group, warmup // 2, warmup)
            settling.append(late.gradient)
        began = time.perf_counter()
        _, summary = advance(state, group, warmup, warmup + steps)
        seconds.append((time.perf_counter() - began) / steps)
        measured.append(summary)
    return Repeats(stack(measured), np.array(seconds), stack(settling) if warmup else None)


def compare(repeats: Repeats, reference: np.ndarray) -> Comparison:
    """`reference` has an independent estimate of the true gradient for each group, so its noise is in every error."""
    measured = repeats.measured
    return Comparison(
        bias=Norm.of_mean(measured.gradient - reference),
        variance=Measurement.of_mean(variance_terms(measured.gradient, measured.spread)),
        cosine=_cosine(measured.direction, reference),
        samples=Measurement.of_mean(measured.samples),
        seconds=Measurement.of_mean(repeats.seconds),
    )


def estimator_warnings(name: str, repeats: Repeats, bias: Norm, reference: Norm) -> Iterator[str]:
    if share := repeats.measured.failures.mean():
        yield f"{name}: {100 * share:.3g}% of the estimates were not finite. Look for an overflow or a step too large."
    elif repeats.settling is not None and bias.detected and bias.value > _ROUNDING * reference.value:
        drift = Norm.of_mean(repeats.measured.gradient - repeats.settling)
        if drift.detected and drift.value > _NOTABLE_DRIFT * bias.value:
            yield f"{name}: its state was still settling, so some of its bias may pass. Raise warmup."


def _cosine(directions: np.ndarray, reference: np.ndarray) -> Measurement:
    if not Norm.of_mean(reference).detected:
        return Measurement(math.nan, math.nan)
    products, gram = directions @ reference.T, reference @ reference.T

    def cosine(groups: np.ndarray) -> float:
        return products[np.ix_(groups, groups)].mean() / np.sqrt(mean_cross_product(gram, groups))

    return Measurement.of_statistic(cosine, len(reference))


@trees.mixes_dtypes
def _include(summary: Summary, gradient: jax.Array, samples: Any, count: jax.Array) -> Summary:
    """Welford's update, in which a small variance survives a large mean."""
    offset = gradient - summary.gradient
    newest = Summary(
        gradient,
        jnp.sum(offset**2) * (count - 1) / count,
        gradient / trees.nonzero(trees.norm(gradient)),
        samples,
        ~jnp.isfinite(gradient).all(),
    )
    return jax.tree.map(lambda mean, new: (mean + (new - mean) / count).astype(mean.dtype), summary, newest)
