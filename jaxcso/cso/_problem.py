"""The conditional stochastic optimization problem, and checked calls of its functions."""

import bisect
import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend.batching import call_in_lane
from jaxcso._core import checks, hardware, trees
from jaxcso._core.partition import Tree, is_traced, split
from jaxcso._tracing.questions import lacks_derivative
from jaxcso._tracing.traced import Traced

_MORE_THAN_IS_STORED = 2**20


@dataclasses.dataclass(frozen=True, eq=False)
class CSOProblem:
    r"""A nested problem: the mean of a function of a conditional mean.

    .. math::

        \min_x\ F(x) = \mathbb{E}_\xi\, f\big(x, \xi, \mathbb{E}_{\eta \mid \xi}\, g(x, \xi, \eta)\big)

    :math:`f` is ``outer`` and :math:`g` is ``inner``. :math:`\xi` (``xi``) is an outer point, and :math:`\eta`
    (``eta``) is an inner draw, whose law may depend on :math:`\xi`.

    ``x``, ``xi``, ``eta`` and the inner values are pytrees. Samplers return one draw, and the library maps them.
    Functions close over their data, which may be traced. Inner values may be complex. A sampler that ignores its key on
    purpose is wrapped in :func:`deterministic`.

    Attributes:
        sample_outer: ``sample_outer(key) -> xi``. May be ``None`` for :func:`sox` and :func:`msvr`.
        sample_inner: ``sample_inner(key, xi) -> eta``. May be ``None`` if ``sample_inner_batch`` is given.
        inner: ``inner(x, xi, eta) -> pytree``.
        outer: ``outer(x, xi, mean) -> scalar``.
        pool: ``"mean"``, or ``"logmeanexp"``: ``inner`` returns log g, and ``outer`` receives log mean g.
        inner_mean: ``inner_mean(x, xi, etas)``: a faster batched form. It must equal the pooled values of ``inner``
            for any number of etas.
        sample_inner_batch: ``sample_inner_batch(key, xi, m) -> etas``, for logged data: m stored samples, without
            replacement and in random order.
        has_aux: Whether ``outer`` returns ``(scalar, dict)``. The dict's mean goes to ``info.extras``.
        inner_count: ``inner_count(xi) -> integer``, for logged data of unequal size: how many samples this point has
            stored. ``sample_inner_batch`` then returns the real samples first, in random order, and finite padding
            after them; it may return fewer than m in all. A point uses the lesser of m and its count. One with a single
            sample gets BSGD's estimate at m = 1, with its bias. A count below 1 or above what is stored is refused, or
            gives NaN where it is not known before the run. ``inner_mean`` is not used, since it cannot skip padding.
        features: ``features(x)``, such as the embeddings of a batch. ``inner``, ``inner_mean`` and ``outer`` then
            receive its result in place of x. It is computed once a step, and so is its derivative.

    Example:
        >>> problem = jaxcso.CSOProblem(
        ...     sample_outer=lambda key: jax.random.normal(key, (5,)),
        ...     sample_inner=lambda key, xi: xi + jax.random.normal(key, (5,)),
        ...     inner=lambda x, xi, eta: eta @ x,
        ...     outer=lambda x, xi, mean: (mean - xi.sum()) ** 2,
        ... )
    """

    sample_outer: Callable[[chex.PRNGKey], Tree] | None
    sample_inner: Callable[[chex.PRNGKey, Tree], Tree] | None
    inner: Callable[[Tree, Tree, Tree], Tree]
    outer: Callable[[Tree, Tree, Tree], Any]
    _: dataclasses.KW_ONLY
    pool: str = "mean"
    inner_mean: Callable[[Tree, Tree, Tree], Tree] | None = None
    sample_inner_batch: Callable[[chex.PRNGKey, Tree, int], Tree] | None = None
    has_aux: bool = False
    inner_count: Callable[[Tree], Any] | None = None
    features: Callable[[Tree], Tree] | None = None

    def __post_init__(self) -> None:
        checks.function("sample_outer", self.sample_outer, "key", optional=True)
        checks.function("sample_inner", self.sample_inner, "key", "xi", optional=self.sample_inner_batch is not None)
        checks.function("inner", self.inner, "x", "xi", "eta")
        checks.function("outer", self.outer, "x", "xi", "mean")
        checks.choice("pool", self.pool, ("mean", "logmeanexp"))
        checks.function("inner_mean", self.inner_mean, "x", "xi", "etas", optional=True)
        checks.function("sample_inner_batch", self.sample_inner_batch, "key", "xi", "m", optional=True)
        checks.function("inner_count", self.inner_count, "xi", optional=True)
        checks.function("features", self.features, "x", optional=True)
        if self.inner_count is not None and self.sample_inner_batch is None:
            raise ValueError(
                "inner_count counts stored samples, but sample_inner_batch is None. Pass it too, or leave out "
                "inner_count: a sampler of single draws never runs out."
            )

    def _batch_size(self) -> int | None:
        """If xi is a position in a batch."""
        return None


def check_problem(problem: Any, *, samples_outer: bool = True) -> None:
    checks.instance("problem", problem, CSOProblem, "a CSOProblem; a BilevelProblem takes pzobo, itd, aid and so on")
    if samples_outer:
        checks.function("sample_outer", problem.sample_outer, "key")


def at_features(problem: CSOProblem, x: Tree) -> tuple[CSOProblem, Tree]:
    """The problem in its features, and their value. The functions below take such a pair."""
    if problem.features is None:
        return problem, x
    return dataclasses.replace(problem, features=None), problem.features(x)


def inner_value(problem: CSOProblem, x: Tree, xi: Tree, eta: Tree) -> Tree:
    return call_in_lane(lambda: problem.inner(x, xi, eta), x)


def outer_value(problem: CSOProblem, x: Tree, xi: Tree, mean: Tree) -> tuple[jax.Array, dict[str, Any]]:
    return call_in_lane(
        lambda: checks.scalar_and_extras("outer", problem.outer(x, xi, mean), problem.has_aux), (x, mean)
    )


def require_derivative(problem: CSOProblem, x: Tree, xi: Tree, eta: Tree) -> None:
    """Refuses an inner value that moves with x in jumps, if the objective uses its mean, which moves smoothly."""
    floats, skeleton = split(x)

    def inner(floats: Tree) -> Tree:
        return problem.inner(at_features(problem, skeleton.fill(floats))[1], xi, eta)

    if not any(jumps := lacks_derivative(inner, floats)):
        return
    mean = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf, 1.0)), inner(floats))
    (used,) = Traced(lambda mean: outer_value(*at_features(problem, x), xi, mean)[0], mean).dependencies()
    paths = [path for index, (path, _) in enumerate(jax.tree.leaves_with_path(mean)) if jumps[index] and index in used]
    if paths:
        raise ValueError(
            f"inner's result{jax.tree_util.keystr(paths[0])} depends on x but has no derivative in it, as a discrete "
            "draw or a threshold does, so the gradient of its mean would be lost. Return its expectation or a smooth "
            "relaxation; or weight it by the likelihood ratio exp(log_p - stop_gradient(log_p)). If no gradient is "
            "wanted, wrap it in jax.lax.stop_gradient."
        )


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


def most_stored(problem: CSOProblem) -> int:
    """The largest batch that `sample_inner_batch` gives in full. It only traces."""
    sample_outer, sample_batch = problem.sample_outer, problem.sample_inner_batch
    assert sample_outer is not None and sample_batch is not None

    def length(m: int) -> int:
        try:
            return _leading_length(
                jax.eval_shape(lambda key: sample_batch(key, sample_outer(key), m), jax.random.key(0))
            )
        except Exception:  # a sampler may refuse so many in any way; a fault at every m is raised when it draws
            return 0

    if (most := length(_MORE_THAN_IS_STORED)) == _MORE_THAN_IS_STORED:
        return checks.LARGEST_COUNT
    return (
        most
        or bisect.bisect(range(1, _MORE_THAN_IS_STORED), False, key=lambda m: length(m) < m)
        or checks.LARGEST_COUNT
    )
