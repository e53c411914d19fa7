"""Samplers that are told which batch of a sequence is wanted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.experimental import checkify

from jaxcso._backend import mesh
from jaxcso._backend.samplers import draws_at_random
from jaxcso._backend.stratified import shuffled
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree, is_array
from jaxcso._tracing.questions import indexes_by_argument
from jaxcso._tracing.traced import Traced

_ROUNDS = 24  # two rows keep their distance with probability about 2**-24
_MOST_ROWS = 2**30


@dataclasses.dataclass(frozen=True, eq=False)
class Indexed:
    """A sampler of a :class:`BilevelProblem` that is told where it is, as passes over data need.

    Each use of it is a sequence of its own: the inner steps, the Hessian products, the cross term, and the outer loss.
    The first three start anew with every cold solve. Under a warm start they go on from one outer step to the next,
    until a restart. The outer loss's sequence lasts for as long as the estimator's state is carried.

    Attributes:
        sample: ``sample(key, step) -> batch``. ``step`` counts the sequence's batches from 0. ``key`` is the same for
            the whole sequence, and new for each. So ignoring it gives a fixed order, and anything that must be fresh
            for each batch, such as dropout, takes ``jax.random.fold_in(key, step)``.
            A function that draws from the key and ignores ``step`` is refused. A step that reads past an array's end
            fails, so index by ``step % length``.

    Example:
        >>> batches = jnp.arange(12.0).reshape(4, 3)
        >>> in_order = jaxcso.Indexed(lambda key, step: batches[step % 4])
    """

    sample: Callable[[chex.PRNGKey, jax.Array], Tree]

    def __post_init__(self) -> None:
        checks.function("sample", self.sample, "key", "step")


@dataclasses.dataclass(frozen=True, eq=False)
class Epochs(Indexed):
    """What `epochs` returns. It knows its rows, so a function can be averaged over all of them."""

    take: Callable[[jax.Array], Tree]  # the batch of these rows
    rows: int
    batch_size: int

    def mean(self, function: Callable[[Tree], Tree]) -> Tree:
        """The mean over a whole pass, with each row counted once. Its derivatives too keep one batch at a time.

        A short last batch is filled with the last row. One more batch, of that row alone, takes the excess away.
        """
        batches, excess = -(-self.rows // self.batch_size), -self.rows % self.batch_size

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def term(number: jax.Array) -> Tree:
            places = jnp.minimum(number * self.batch_size + jnp.arange(self.batch_size, dtype=jnp.int32), self.rows - 1)
            values = trees.widen(function(mesh.shard_rows(self.take(places))))
            weight = jnp.where(number < batches, self.batch_size, -excess)
            return jax.tree.map(lambda value: value * weight.astype(value.dtype) / self.rows, values)

        terms = jax.lax.map(term, jnp.arange(batches + bool(excess), dtype=jnp.int32))
        return jax.tree.map(lambda leaf: leaf.sum(0), terms)


def require_step(name: str, sampler: Indexed) -> None:
    """For a sequence of several batches."""
    traced = Traced(lambda pair: sampler.sample(*pair), (jax.random.key(0), jnp.int32(0)))
    if draws_at_random(sampler.sample) and frozenset[int]().union(*traced.dependencies(())) == {0}:
        raise ValueError(
            f"{name} is an Indexed that ignores step. Its key is the same for a whole sequence, so every batch would "
            "be the same. Draw from jax.random.fold_in(key, step). If one batch for the whole sequence is meant, "
            "pass Indexed(jaxcso.deterministic(sample))."
        )


def runs_out(sampler: Indexed, step: chex.Numeric) -> jax.Array | None:
    """Whether this batch is read from past an array's end, which JAX allows in silence. None if that cannot happen."""
    if isinstance(sampler, Epochs):
        return None
    traced = Traced(lambda step: sampler.sample(jax.random.key(0), step), jnp.int32(0))
    if traced.calls_host() or not indexes_by_argument(traced):
        return None
    error, _ = checkify.checkify(lambda step: traced(step), checkify.index_checks)(jnp.asarray(step, jnp.int32))
    return jnp.array([leaf for leaf in jax.tree.leaves(error) if jnp.result_type(leaf) == jnp.bool], bool).any()


def epochs(data: Tree, batch_size: int, *, shuffle: bool = True) -> Indexed:
    """A sampler that makes shuffled passes over the rows of a data set. A batch costs its own size, not the data's.

    Each pass gives every row once, in a new order. No remainder is dropped: if ``batch_size`` does not divide the rows,
    a pass's last batch is filled from the next pass, and can then hold a row twice.

    As ``sample_inner``, it lets :func:`aid`, :func:`argmin` and :class:`Newton` work on the whole data set, one batch
    at a time, with each row counted exactly once.

    Args:
        data: A pytree of arrays that share their leading axis. A batch has the same structure.
        batch_size: The rows of a batch.
        shuffle: Whether to shuffle. If not, every pass is in the stored order.

    Example:
        >>> sampler = jaxcso.epochs({"row": jnp.arange(6)}, batch_size=3)
        >>> first, second = (sampler.sample(jax.random.key(0), step)["row"].tolist() for step in (0, 1))
        >>> sorted(first + second)
        [0, 1, 2, 3, 4, 5]
    """
    columns, structure = jax.tree.flatten(data, is_leaf=lambda node: hasattr(node, "shape"))  # sparse ones stay whole
    lengths = {column.shape[0] if getattr(column, "ndim", 0) else 0 for column in columns}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [getattr(column, "shape", type(column).__name__) for column in columns[:8]]
        raise ValueError(f"data must be arrays that share a non-empty leading axis, but got {shapes}. Stack the rows.")
    rows, batch_size = lengths.pop(), checks.count("batch_size", batch_size)
    if batch_size > rows:
        raise ValueError(f"batch_size is {batch_size}, but data has {rows} rows. Pass {rows} or fewer.")
    if rows > _MOST_ROWS:
        raise ValueError(f"data has {rows} rows, more than epochs can count. Pass it to run(data=...) in parts.")
    columns = [jnp.asarray(column) if is_array(column) else column for column in columns]

    def take(places: jax.Array) -> Tree:
        return jax.tree.unflatten(structure, [column[places] for column in columns])

    def sample(key: chex.PRNGKey, step: Any) -> Tree:
        epoch, first = _divide_product(jnp.asarray(step, jnp.uint32), batch_size, rows)
        places = first + jnp.arange(batch_size, dtype=jnp.uint32)
        spills, places = places >= rows, places % rows
        if shuffle:
            this, following = (jax.random.bits(jax.random.fold_in(key, epoch + n), (), "uint32") for n in (0, 1))
            places = shuffled(places, jnp.uint32(rows), jnp.where(spills, following, this), _ROUNDS)
        return take(places.astype(jnp.int32))

    return Epochs(sample, take, rows, batch_size)


def _divide_product(a: jax.Array, b: int, divisor: int) -> tuple[jax.Array, jax.Array]:
    """divmod(a * b, divisor), one binary digit of b at a time, since the product can overflow."""
    (whole, part), quotient, remainder = divmod(a, divisor), jnp.uint32(0), jnp.uint32(0)
    for digit in map(int, f"{b:b}"):
        carried, remainder = divmod(2 * remainder + digit * part, divisor)
        quotient = 2 * quotient + digit * whole + carried
    return quotient, remainder
