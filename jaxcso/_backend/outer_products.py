"""Finds the products (a b')C that are cheaper as a (b'C). XLA forms the outer product, and multiplies by all of it.

Reverse mode makes many: the gradient in a matrix that met one vector is an outer product. Other chains (AB)C keep
their order, since the sums in AB may be there to cancel something large.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxcso._backend.known_equations import is_known

Labels = tuple[int, ...]  # of axes, as in `einsum`

_ALGEBRA = ("dot_general", "transpose", "mul", "add", "add_any")
_LEAST_SAVING = 8192  # multiplications that pay for one more kernel
_MOST_TERMS = 4


class Order(NamedTuple):
    """The labels of C, of the factor that meets it first, of their product, of the other factor, and of the result."""

    matrix: Labels
    near: Labels
    partial: Labels
    far: Labels
    result: Labels


class Chain(NamedTuple):
    atoms: tuple[Any, ...]  # C, the near factor, the far factor, then any scalars
    order: Order
    cost: float


@dataclasses.dataclass(frozen=True)
class Product:
    factors: tuple[Any, Any]
    labels: tuple[Labels, Labels]
    result: Labels
    scalars: tuple[Any, ...] = ()

    @classmethod
    def of(cls, dot: Any) -> "Product":
        (left_summed, right_summed), (left_batch, right_batch) = dot.params["dimension_numbers"]
        left_rank, right_rank = (atom.aval.ndim for atom in dot.invars)
        shared = dict(zip((*right_summed, *right_batch), (*left_summed, *left_batch), strict=True))
        left, right = tuple(range(left_rank)), tuple(shared.get(axis, left_rank + axis) for axis in range(right_rank))
        free = (label for label in left + right if label not in shared.values())
        return cls(tuple(dot.invars), (left, right), (*left_batch, *free))

    def cost(self) -> int:
        return math.prod(_sizes(self.factors, self.labels).values())


def cheaper_sums(equations: Sequence[Any]) -> Iterator[list[Chain] | None]:
    """For each equation, chains that add up to its result in fewer multiplications, if there are any."""
    known: dict[Any, list[Product]] = {}  # the values that are sums of outer products
    for equation in equations:
        if equation.primitive.name not in _ALGEBRA or not is_known(equation) or _rounds(equation):
            yield None
            continue
        sums = [[] if isinstance(atom, core.Literal) else known.get(atom, []) for atom in equation.invars]
        known[equation.outvars[0]] = _as_outer_products(equation, sums)
        yield _reorder(Product.of(equation), sums) if equation.primitive.name == "dot_general" else None


def add_chains(*arrays: jax.Array, orders: tuple[tuple[Order, int], ...]) -> jax.Array:
    """Each order comes with the number of arrays that are its own."""
    terms = []
    for order, count in orders:
        (matrix, near, far, *scalars), arrays = arrays[:count], arrays[count:]
        partial = jnp.einsum(matrix, order.matrix, near, order.near, order.partial, precision="highest")
        partial = math.prod(scalars, start=partial)
        terms.append(jnp.einsum(partial, order.partial, far, order.far, order.result, precision="highest"))
    return sum(terms[1:], terms[0])


def _rounds(equation: Any) -> bool:
    """Whether a dtype, or an algorithm given as the precision, may round to less than float32 on purpose."""
    dtypes = {atom.aval.dtype.name for atom in (*equation.invars, *equation.outvars)}
    algorithm = equation.primitive.name == "dot_general" and not isinstance(equation.params["precision"], tuple | None)
    return algorithm or dtypes not in ({"float32"}, {"float64"})


def _as_outer_products(equation: Any, sums: list[list[Product]]) -> list[Product]:
    """The equation's result as a sum of outer products, given those of its inputs. It is empty if there is none."""
    name = equation.primitive.name
    if name == "dot_general":
        product = Product.of(equation)
        return [product] if product.cost() == equation.outvars[0].aval.size else []
    if name == "transpose":
        permutation = equation.params["permutation"]
        return [dataclasses.replace(term, result=tuple(term.result[i] for i in permutation)) for term in sums[0]]
    left, right = equation.invars
    if name != "mul":
        terms = sums[0] + sums[1]
        return terms if all(sums) and left.aval.shape == right.aval.shape and len(terms) <= _MOST_TERMS else []
    if left.aval.ndim and right.aval.ndim:
        return []
    scalar, terms = (right, sums[0]) if left.aval.ndim else (left, sums[1])
    return [dataclasses.replace(term, scalars=(*term.scalars, scalar)) for term in terms]


def _reorder(written: Product, sums: list[list[Product]]) -> list[Chain] | None:
    def cost(chains: list[Chain]) -> float:
        return sum(chain.cost + _LEAST_SAVING for chain in chains)

    choices = [[_best_chain(written, side, term) for term in terms] for side, terms in enumerate(sums) if terms]
    # The outer product may be needed elsewhere, so leaving it out counts for nothing.
    return min((chains for chains in choices if cost(chains) < written.cost()), key=cost, default=None)


def _best_chain(written: Product, side: int, term: Product) -> Chain:
    """`term` stands for one side of the written product, and C is the other."""
    matrix, matrix_labels = written.factors[1 - side], written.labels[1 - side]
    renamed, first_free_label = dict(zip(term.result, written.labels[side], strict=True)), sum(map(len, written.labels))
    labels = [tuple(renamed.get(label, first_free_label + label) for label in axes) for axes in term.labels]
    sizes = _sizes((matrix, *term.factors), (matrix_labels, *labels))

    def size(axes: Labels) -> int:
        return math.prod(sizes[label] for label in set(axes))

    def chain(near: int, far: int) -> Chain:
        involved = matrix_labels + labels[near]
        partial = tuple(label for label in dict.fromkeys(involved) if label in labels[far] + written.result)
        fits = size(partial) <= max(map(size, (*written.labels, written.result)))  # no array outgrows the user's
        cost = size(involved) + size(partial + labels[far]) if fits else math.inf
        order = Order(matrix_labels, labels[near], partial, labels[far], written.result)
        return Chain((matrix, term.factors[near], term.factors[far], *term.scalars), order, cost)

    return min(chain(0, 1), chain(1, 0), key=lambda chain: chain.cost)


def _sizes(atoms: Sequence[Any], labels: Sequence[Labels]) -> dict[int, int]:
    pairs = zip(atoms, labels, strict=True)
    return {label: size for atom, axes in pairs for label, size in zip(axes, atom.aval.shape, strict=True)}
