"""Arithmetic on trees of real or complex floats. Results keep their dtypes, and sums are in float32 or wider."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxcso._core.packing import packed
from jaxcso._core.partition import Tree, is_traced, split

_MANY_TERMS = 2**16

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def mixes_dtypes(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Exempts arithmetic that promotes on purpose from strict dtype promotion. It must call no function of a user's."""

    @functools.wraps(function)
    def promoting(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        with jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **options)

    return promoting


def wide_dtype(dtype: Any) -> Any:
    """The dtype in which to add up values of this one."""
    is_wide = jnp.issubdtype(dtype, jnp.inexact) and jnp.finfo(dtype).bits >= 32
    return jnp.result_type(dtype if is_wide else jnp.float32)


def epsilon(tree: Tree) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(tree))


def widen(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, wide_dtype(jnp.result_type(leaf))), tree)


def cast_like(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, model: jnp.asarray(leaf, model.dtype), tree, like)


def summed_wide(tree: Tree) -> Callable[[], Tree]:
    """Hands out the tree for use in a loop, so that reverse mode adds up its gradient in float32 or wider."""
    floats, skeleton = split(tree)
    wide = widen(floats)
    return lambda: skeleton.fill(cast_like(wide, floats))


def keep_dtypes(new: Tree, old: Tree) -> Tree:
    """Undoes the promotion of a state's floats, which a loop's carry cannot have."""

    def keep(leaf: jax.Array, model: Any) -> jax.Array:
        dtype = jax.typeof(model).dtype
        return jnp.asarray(leaf, dtype) if jnp.issubdtype(dtype, jnp.inexact) else leaf

    return jax.tree.map(keep, new, old)


def size_in_bytes(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path).removeprefix(".")


def named_leaves(tree: Tree) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def layout(tree: Tree, *, dtypes: bool = True) -> dict[str, str]:
    """Each leaf's dtype and shape, by its path."""
    types = {name: leaf if hasattr(leaf, "dtype") else jax.typeof(leaf) for name, leaf in named_leaves(tree).items()}
    return {name: f"{each.dtype if dtypes else ''}{list(each.shape)}" for name, each in types.items()}


def differences(found: Mapping[str, Any], wanted: Mapping[str, Any], there: str = "there", here: str = "here") -> str:
    """The first few differences in words, or an empty string."""
    pairs = {name: (found.get(name, "absent"), wanted.get(name, "absent")) for name in {**found, **wanted}}
    listed = [f"{name or 'it'} is {a} {there} and {b} {here}" for name, (a, b) in pairs.items() if a != b]
    return "; ".join(listed[:4]) + (f"; and {len(listed) - 4} more" if len(listed) > 4 else "")


def zeros(shapes: Tree) -> Tree:
    """Zeros for a tree of arrays or of their shapes."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


@mixes_dtypes
def add_scaled(tree: Tree, factor: ArrayLike, other: Tree) -> Tree:
    """tree + factor * other."""
    return jax.tree.map(lambda a, b: (a + factor * b).astype(a.dtype), tree, other)


@mixes_dtypes
def scale(factor: ArrayLike, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: (factor * leaf).astype(leaf.dtype), tree)


@mixes_dtypes
def ravel(tree: Tree) -> tuple[jax.Array, Callable[[jax.Array], Tree]]:
    """`ravel_pytree`, which by itself refuses mixed dtypes under strict promotion."""
    flat, unravel = ravel_pytree(tree)
    return flat, mixes_dtypes(unravel)


def row(tree: Tree, index: ArrayLike) -> Tree:
    """One entry along the leading axis of every leaf."""
    return jax.tree.map(
        lambda leaf: jax.lax.dynamic_index_in_dim(leaf, index, keepdims=False, allow_negative_indices=False), tree
    )


def with_row(tree: Tree, index: ArrayLike, new: Tree) -> Tree:
    update = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
    return jax.tree.map(update, tree, new)


@mixes_dtypes
def dot(a: Tree, b: Tree) -> jax.Array:
    """The real inner product, in which a complex number counts as a pair of real ones."""
    products = jax.tree.map(lambda left, right: (left.conj() * right).real, widen(a), widen(b))
    return jnp.asarray(optax.tree.sum(products))


@mixes_dtypes
def largest(tree: Tree) -> jax.Array:
    """The largest magnitude in the tree."""
    return functools.reduce(jnp.maximum, (jnp.max(jnp.abs(leaf), initial=0) for leaf in packed(widen(tree))))


def nonzero(value: jax.Array) -> jax.Array:
    """A safe divisor: 1 in place of 0. NaN stays."""
    return jnp.where(value == 0, 1, value)


@mixes_dtypes
def divide(tree: Tree, divisor: ArrayLike) -> Tree:
    return jax.tree.map(lambda leaf: (leaf / divisor).astype(leaf.dtype), tree)


@mixes_dtypes
def norm(tree: Tree) -> jax.Array:
    """The Euclidean norm, without overflow or underflow in the squares."""
    leaves = packed(widen(tree))
    size = largest(leaves)
    scaled = divide(leaves, nonzero(size))
    # Not times the safe divisor: XLA may compute the tree twice, and round only one copy to zero.
    return size * jnp.sqrt(dot(scaled, scaled))


def all_finite(tree: Tree) -> jax.Array:
    by_type: dict[Any, jax.Array] = {}  # each reduction is several kernels, so like leaves share one
    for finite in map(jnp.isfinite, jax.tree.leaves(tree)):
        kind = jax.typeof(finite)
        by_type[kind] = by_type[kind] & finite if kind in by_type else finite
    return functools.reduce(jnp.logical_and, map(jnp.all, by_type.values()))


def fused_sum(terms: jax.Array) -> jax.Array:
    """XLA fuses a reduction of two arrays with what makes them. For one, it would store every term."""
    if terms.size < _MANY_TERMS:
        return terms.sum()
    zero = jnp.zeros((), terms.dtype)
    total, nan = jax.lax.reduce(
        (terms, jnp.isnan(terms)), (zero, False), lambda a, b: (a[0] + b[0], a[1] | b[1]), range(terms.ndim)
    )
    return jnp.where(nan, jnp.nan, total)


def copied(tree: Tree) -> Tree:
    """The tree in buffers of its own, which nothing that holds the original can lose or donate."""

    def copy(leaf: Any) -> jax.Array:
        # `device_put` compiles nothing, but refuses an array that other processes share.
        return jax.device_put(leaf, may_alias=False) if getattr(leaf, "is_fully_addressable", True) else jnp.copy(leaf)

    return tree if is_traced(tree) else jax.tree.map(copy, tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sum:
    """A compensated (Kahan) sum: a plain float32 one stops growing after 2**24 like terms."""

    total: Tree
    excess: Tree

    @classmethod
    def starting_at(cls, tree: Tree) -> "Sum":
        return cls(widen(tree), optax.tree.zeros_like(widen(tree)))

    def add(self, term: Tree) -> "Sum":
        term = optax.tree.sub(cast_like(term, self.total), self.excess)
        total = optax.tree.add(self.total, term)
        return Sum(total, optax.tree.sub(optax.tree.sub(total, self.total), term))


@jax.custom_jvp
def with_gradient(value: jax.Array, x: Tree, gradient: Tree) -> jax.Array:
    """`value`, with `gradient` as its derivative in x."""
    return value


@with_gradient.defjvp
def _with_gradient_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    value, _, gradient = primals
    return value, dot(gradient, tangents[1]).astype(value.dtype)
