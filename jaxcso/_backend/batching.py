"""Means over samples, directions and tasks: in one `vmap` when they fit, in chunks when not, across a mesh if set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcso._backend import mesh
from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree, is_float, is_traced
from jaxcso._tracing.questions import has_reverse_rule
from jaxcso._tracing.traced import Traced

_SMALL = 2**16  # entries

Sampler = Callable[[Tree], Tree]
KeyOf = Callable[[jax.Array, Any], Tree]  # from the key of all samples and an index, what the sampler receives


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """Samples made at once, or the key that makes them as they are needed. Sample i is the same either way."""

    key: jax.Array | None
    values: Tree


def draw_many(
    sample: Sampler, key: jax.Array, count: int, *, key_of: KeyOf = jax.random.fold_in, for_mesh: bool = False
) -> Draws:
    """`count` samples. With `for_mesh`, each device of a mesh is left to make its own share."""
    if for_mesh and count > 1 and mesh.free_axes():
        return Draws(key, None)
    traced = Traced(sample, key if key_of is jax.random.fold_in else key_of(key, 0))
    if count > 1 and count * traced.footprint() > hardware.limits().held_bytes:
        return Draws(key, None)
    return Draws(None, map_items(lambda index: traced(key_of(key, index)), jnp.arange(count), count))


@dataclasses.dataclass(frozen=True)
class LazyStack:
    """Like-shaped trees that may not exist yet: take one by a traced index, or stack them all."""

    count: int
    take: Callable[[ArrayLike], Tree]
    stack: Callable[[], Tree]

    @classmethod
    def given(cls, stacked: Tree, count: int) -> "LazyStack":
        return cls(count, functools.partial(trees.row, stacked), lambda: stacked)

    @classmethod
    def computed(cls, take: Callable[[Any], Tree], count: int) -> "LazyStack":
        return cls(count, take, lambda: map_items(take, jnp.arange(count), count))

    @classmethod
    def drawn(cls, sample: Sampler, draws: Draws, count: int, key_of: KeyOf = jax.random.fold_in) -> "LazyStack":
        key = draws.key
        if key is None:
            return cls.given(draws.values, count)
        return cls.computed(lambda index: sample(key_of(key, index)), count)

    def section(self, start: int, count: int) -> "LazyStack":
        return LazyStack(
            count,
            lambda index: self.take(start + index),
            lambda: jax.tree.map(lambda leaf: leaf[start : start + count], self.stack()),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Maximum:
    """Marks a result of which the largest is wanted, not the mean."""

    value: Tree


def mean(function: Callable[[Tree], Tree], items: LazyStack, chunk_size: int | None = None) -> Tree:
    """The mean of a function over items, in float32 or wider. Reverse mode keeps one chunk's values at a time."""
    return mean_and_stack(lambda item: (function(item), None), items, chunk_size)[0]


def mean_and_stack(
    function: Callable[[Tree], tuple[Tree, Tree]], items: LazyStack, chunk_size: int | None = None
) -> tuple[Tree, Tree]:
    """The `mean` of the function's first results, and its second ones stacked."""
    if items.count == 1:
        term, kept = function(items.take(0))
        return trees.widen(term), jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], kept)

    def chunk_sum(chunk: Tree, included: jax.Array) -> tuple[Tree, Tree]:
        terms, kept = map_items(function, chunk, included.size)
        return _masked_sum(terms, included), kept

    return _add_chunks(chunk_sum, function, items, chunk_size)


def mean_gradient(
    loss: Callable[[Tree, Tree], tuple[jax.Array, Tree]], x: Tree, items: LazyStack, chunk_size: int | None = None
) -> tuple[Tree, Tree]:
    """The gradient in x of the mean of loss(x, item)[0], and the mean of loss(x, item)[1]."""
    if items.count == 1:
        return trees.widen(jax.grad(loss, has_aux=True)(x, items.take(0)))

    def chunk_sum(chunk: Tree, included: jax.Array) -> tuple[Tree, None]:
        def total(x: Tree) -> Tree:
            return _masked_sum(map_items(functools.partial(loss, x), chunk, included.size), included)

        # The gradient of the sum, not a sum of gradients: no array has one copy of x for each item.
        return trees.widen(jax.grad(total, has_aux=True)(x)), None

    return _add_chunks(chunk_sum, functools.partial(loss, x), items, chunk_size)[0]


def collect(function: Callable[[Tree], Tree], items: LazyStack, chunk_size: int | None = None) -> Tree:
    """The function's results, stacked. Reverse mode keeps one chunk's values at a time."""
    chunk = choose_chunk(function, items, items.count, chunk_size)
    if chunk == items.count:
        return map_items(function, mesh.shard_rows(items.stack()), items.count)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def map_chunk(indices: jax.Array) -> Tree:
        return map_items(lambda index: function(items.take(index)), mesh.shard_rows(indices), chunk)

    padded = jnp.minimum(jnp.arange(-(-items.count // chunk) * chunk), items.count - 1)
    return _joined(jax.lax.map(map_chunk, padded.reshape(-1, chunk)), items.count)


def map_items(function: Callable[[Tree], Tree], stacked: Tree, count: int) -> Tree:
    """`vmap` over bare leaves, so that a sparse array stays one item's. A single item does without it."""
    leaves, structure = jax.tree.flatten(stacked)
    if count == 1:
        result = function(jax.tree.unflatten(structure, [leaf[0] for leaf in leaves]))
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)
    result_structures = []

    def on_leaves(leaves: list[jax.Array]) -> list[jax.Array]:
        results, result_structure = jax.tree.flatten(function(jax.tree.unflatten(structure, leaves)))
        result_structures.append(result_structure)
        return results

    results = jax.vmap(on_leaves, axis_size=count)(leaves)
    return jax.tree.unflatten(result_structures[0], results)


def call_in_lane(function: Callable[[], Tree], differentiated: Tree) -> Tree:
    """function(), where it is the user's and a `vmap` around it will be differentiated.

    If all lanes share a result of a `custom_vjp`, each is handed the sum of their cotangents, and jax 0.10 counts it
    once for each in silence. So such a function gets its own copy of what is differentiated in every lane. So it does
    of other small values that it closes over, but not of a data set.
    """
    traced = Traced(lambda _: function(), None)
    if not has_reverse_rule(traced):
        return traced(None)
    named = set(map(id, jax.tree.leaves(differentiated)))

    wanted = {
        index: value
        for index, value in enumerate(traced.constants)
        if is_traced(value) and is_float(value) and (id(value) in named or value.size <= _SMALL)
    }
    copies = batched_like(traced.constants, wanted)
    return traced(None, [copies.get(index, value) for index, value in enumerate(traced.constants)])


def map_lanes(function: Callable[[Tree], Tree], stacked: Tree, differentiated: Tree) -> Tree:
    """`vmap` of a user's function, where the result will be differentiated."""
    return jax.vmap(lambda item: call_in_lane(lambda: function(item), differentiated))(stacked)


def batched_like(inputs: Tree, outputs: Tree) -> Tree:
    """The outputs, each of which any `vmap` now batches if it batches an input. XLA removes these operations."""
    empties = [leaf[None][:0] for leaf in jax.tree.leaves(inputs) if is_traced(leaf)]
    never = jnp.any(jnp.array([jnp.any(empty != empty) for empty in empties], bool))
    return jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), outputs)


def choose_chunk(function: Callable[[Tree], Tree], items: LazyStack, count: int, requested: int | None) -> int:
    """How many of `count` items to put under one `vmap`."""
    traced = Traced(lambda index: function(items.take(index)), jnp.int32(0))
    if requested is not None:
        chunk = min(requested, count)
        hardware.require_memory(chunk * traced.widest(), f"A chunk of {chunk:,}", "Lower chunk_size, or leave it out.")
        return chunk
    limits = hardware.limits()
    if traced.has_varying_kernel() and not limits.grouped_convolutions:
        return 1
    chunks = -(-count // max(1, limits.chunk_bytes // traced.footprint()))
    return -(-count // chunks)


def _add_chunks(
    chunk_sum: Callable[[Tree, jax.Array], tuple[Tree, Tree]],
    function: Callable[[Tree], Tree],
    items: LazyStack,
    requested: int | None,
) -> tuple[Tree, Tree]:
    count, devices = items.count, mesh.device_count()
    share = -(-count // devices)
    chunk = choose_chunk(function, items, share, requested)
    if chunk == count and devices == 1:
        totals, kept = chunk_sum(items.stack(), jnp.ones(count, bool))
        return _finish(totals, count), kept

    def add_share(device: ArrayLike) -> tuple[Tree, Tree]:
        def add_chunk(first: jax.Array) -> tuple[Tree, Tree]:
            offsets = first + jnp.arange(chunk, dtype=jnp.int32)
            indices = device * share + offsets
            # Padding repeats the last item, so that it can bring no NaN of its own.
            padded = map_items(items.take, jnp.minimum(indices, count - 1), chunk)
            return chunk_sum(padded, (offsets < share) & (indices < count))

        if chunk == share:
            return add_chunk(jnp.int32(0))
        traced = Traced(add_chunk, jnp.int32(0))
        shapes = traced.shapes[0]
        start = _by_kind(trees.Sum.starting_at, lambda worst: worst - jnp.inf, trees.zeros(shapes))

        def step(totals: Tree, first: jax.Array) -> tuple[Tree, Tree]:
            terms, kept = jax.checkpoint(lambda first: traced(first), prevent_cse=False)(first)
            return _by_kind(lambda term, total: total.add(term), jnp.maximum, terms, totals), kept

        totals, kept = jax.lax.scan(step, start, jnp.arange(0, share, chunk, dtype=jnp.int32))
        return _by_kind(lambda _, total: total.total, lambda _, worst: worst, shapes, totals), _joined(kept, share)

    if devices == 1:
        totals, kept = add_share(0)
        return _finish(totals, count), kept
    totals, kept = mesh.on_each_device(add_share)
    return _finish(_masked_sum(totals, jnp.ones(devices, bool)), count), _joined(kept, count)


def _joined(pieces: Tree, count: int) -> Tree:
    """Two leading axes as one, without the padding at its end."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])[:count], pieces)


def _by_kind(on_sum: Callable[..., Any], on_worst: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    def apply(leaf: Any, *others: Any) -> Any:
        return jax.tree.map(on_worst, leaf, *others) if isinstance(leaf, Maximum) else on_sum(leaf, *others)

    return jax.tree.map(apply, tree, *others, is_leaf=lambda node: isinstance(node, Maximum))


def _masked_sum(stacked: Tree, included: jax.Array) -> Tree:
    def add(leaf: jax.Array) -> jax.Array:
        return jnp.where(included.reshape(-1, *[1] * (leaf.ndim - 1)), leaf, 0).sum(axis=0)

    return _by_kind(add, lambda worst: worst.max(axis=0), trees.widen(stacked))


def _finish(totals: Tree, count: int) -> Tree:
    return _by_kind(lambda total: total / count, lambda worst: worst, totals)
