"""Reads logged data: the samples stored for an outer point, and how many of them are real."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core import checks, hardware, trees
from jaxcso._core.partition import Tree, is_traced
from jaxcso._tracing.traced import Traced
from jaxcso.cso._problem import CSOProblem

_MORE_THAN_IS_STORED = 2**20


def draw_stored(problem: CSOProblem, key: chex.PRNGKey, xi: Tree, m: int) -> Tree:
    """m samples from `sample_inner_batch`. With `inner_count` it may have fewer, and the rest is padding."""
    sample_batch = problem.sample_inner_batch
    assert sample_batch is not None
    traced = Traced(lambda key: sample_batch(key, xi, m), key)
    length = _leading_length(traced.shapes)
    if length != m and jax.tree.leaves(traced.shapes) and (problem.inner_count is None or not 0 < length < m):
        shapes = [leaf.shape for leaf in jax.tree.leaves(traced.shapes)]
        raise ValueError(
            f"sample_inner_batch must return {m} samples along the leading axis, but returned shapes {shapes}. "
            "If fewer are stored, lower inner_samples or levels, or give the problem an inner_count."
        )
    size = trees.size_in_bytes(traced.shapes) * m // max(length, 1)
    hardware.require_memory(size, f"A batch of {m:,} from sample_inner_batch", "Lower inner_samples or levels.")
    if length == m:
        return traced(key)
    return jax.tree.map(lambda leaf: leaf[jnp.minimum(jnp.arange(m), length - 1)], traced(key))


def real_samples(problem: CSOProblem, xi: Tree, m: int) -> jax.Array | None:
    """The lesser of m and the point's count, or 0 for a count that cannot be right. None without `inner_count`."""
    if problem.inner_count is None:
        return None
    try:
        count, stored = problem.inner_count(xi), _stored(problem, xi, m)
    except jax.errors.TracerArrayConversionError as error:
        error.add_note("inner_count is traced. To index a NumPy array with xi, wrap the array in jnp.asarray.")
        raise
    if jnp.shape(count) != () or not jnp.issubdtype(jnp.result_type(count), jnp.integer):
        raise TypeError(f"inner_count returned {checks.describe(count)}. Return one integer for the point.")
    _refuse_known_counts(count, stored)
    count = jnp.asarray(count).astype(jnp.int32)
    return jnp.where((count >= 1) & (count <= stored), jnp.minimum(count, m), 0)


def check_counts(problem: CSOProblem, points: Tree, m: int) -> None:
    """Refuses a wrong count among outer points that are all known."""
    if problem.inner_count is not None:
        _refuse_known_counts(jax.vmap(problem.inner_count)(points), _stored(problem, trees.row(points, 0), m))


def _refuse_known_counts(counts: Any, stored: int) -> None:
    if is_traced(counts):
        return
    counts = np.asarray(counts)
    if counts.min() < 1:
        raise ValueError(
            f"inner_count returned {counts.min()}, and a point needs at least one sample. Leave such points out."
        )
    if counts.max() > stored:
        raise ValueError(
            f"inner_count returned {counts.max()}, but sample_inner_batch has only {stored} samples for a point. "
            "Count the samples that are stored, or store more."
        )


def _stored(problem: CSOProblem, xi: Tree, m: int) -> int:
    """The most samples that a point can have, as shown by the shape of a batch that falls short. It only traces."""
    sample_batch = problem.sample_inner_batch
    assert sample_batch is not None
    for asked in (max(m, _MORE_THAN_IS_STORED), m):
        try:
            shapes = jax.eval_shape(lambda asked=asked: sample_batch(jax.random.key(0), xi, asked))
        except Exception:  # a sampler may refuse so many in any way; a fault at m is raised when it draws
            continue
        if 0 < (length := _leading_length(shapes)) < asked:
            return length
    return checks.LARGEST_COUNT


def _leading_length(shapes: Tree) -> int:
    """The length of the axis that all leaves share, or 0."""
    lengths = {leaf.shape[0] if leaf.shape else 0 for leaf in jax.tree.leaves(shapes)}
    return lengths.pop() if len(lengths) == 1 else 0
