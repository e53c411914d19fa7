"""Two ways to spend less memory on reverse mode through a loop of gradient steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxcso._core import trees
from jaxcso._core.partition import Tree
from jaxcso._tracing.traced import Traced

_GRADIENT = "jaxcso inner gradient"


def mixed_value_and_grad(objective: Callable[[Tree], jax.Array]) -> Callable[[Tree], tuple[jax.Array, Tree]]:
    """`jax.value_and_grad`, whose own reverse pass keeps only the inputs, and runs forward mode over the gradient.

    Second derivatives are symmetric, so pulling a cotangent back through g_y is the change of (g_x, g_y) as y moves
    along it. Kemaev et al., Scalable Meta-Learning via Mixed-Mode Differentiation, 2025.
    """

    def value_and_grad(y: Tree) -> tuple[jax.Array, Tree]:
        traced = Traced(objective, y)

        def forward(y: Tree, constants: list[Any]) -> tuple[Tree, Tree]:
            y, inputs = _values(y), _values(constants)
            return jax.value_and_grad(traced)(y, inputs), (y, inputs, _perturbed(constants))

        def backward(saved: Tree, cotangents: Tree) -> Tree:
            y, constants, perturbed = saved

            def gradients(y: Tree) -> Tree:
                return jax.grad(lambda y, some: traced(y, _filled(some, constants)), (0, 1))(y, perturbed)

            first, second = jax.jvp(gradients, (y,), (_instantiated(cotangents[1]),))
            return second if isinstance(cotangents[0], SymbolicZero) else trees.add_scaled(second, cotangents[0], first)

        function = jax.custom_vjp(lambda y, constants: jax.value_and_grad(traced)(y, constants))
        function.defvjp(forward, backward, symbolic_zeros=True)
        return jax.tree.map(lambda leaf: checkpoint_name(leaf, _GRADIENT), function(y, traced.constants))

    return value_and_grad


def keeping_only_gradients(step: Callable[[Tree, jax.Array], Tree]) -> Callable[[Tree, jax.Array], Tree]:
    """Reverse mode then stores a step's input and its `mixed_value_and_grad`, and recomputes the cheap remainder."""
    policy = jax.checkpoint_policies.save_only_these_names(_GRADIENT)
    return jax.checkpoint(lambda iterate, index: step(iterate, index), prevent_cse=False, policy=policy)


def binomial_loop(step: Callable[[Tree, jax.Array], Tree], start: Tree, first: int, stop: int, *, slots: int) -> Tree:
    """Steps `first` to `stop` - 1. Reverse mode keeps `slots` iterates, and recomputes as few steps as that allows."""
    traced, structure = Traced(lambda pair: step(*pair), (start, jnp.int32(0))), jax.tree.structure(start)
    count = stop - first
    slots = min(slots, count)
    loads, bounds, legs = _binomial_schedule(count, slots)

    def one_step(leaves: list[Any], constants: list[Any], index: jax.Array) -> list[Any]:
        return jax.tree.leaves(traced((leaves, first + index), constants))

    def walk(stored: list[Any], constants: list[Any], turn: Any, overshoot: int = 0) -> tuple[list[Any], list[Any]]:
        """From a stored iterate to the one that is reversed in this turn, storing others on the way."""
        last_leg = jnp.asarray(bounds)[turn + 1] - 1

        def leg(number: jax.Array, loop: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
            slot, begin, end = jnp.asarray(legs)[number]
            end = jnp.where(number == last_leg, end + overshoot, end)
            stored = trees.with_row(loop[0], slot, loop[1])
            return stored, jax.lax.fori_loop(begin, end, lambda index, now: one_step(now, constants, index), loop[1])

        loaded = trees.row(stored, jnp.asarray(loads)[turn])
        return jax.lax.fori_loop(jnp.asarray(bounds)[turn], last_leg + 1, leg, (stored, loaded))

    def sweep(leaves: list[Any], constants: list[Any]) -> tuple[list[Any], list[Any]]:
        return walk([jnp.broadcast_to(leaf, (slots, *jnp.shape(leaf))) for leaf in leaves], constants, 0, overshoot=1)

    def forward(leaves: list[Any], constants: list[Any]) -> tuple[list[Any], Tree]:
        stored, end = sweep(_values(leaves), _values(constants))
        return end, (stored, _values(constants), _perturbed(constants))

    def backward(saved: Tree, cotangents: list[Any]) -> Tree:
        stored, constants, perturbed = saved

        def reverse_one(turn: jax.Array, loop: tuple[Any, ...]) -> tuple[Any, ...]:
            stored, cotangents, total = loop
            stored, leaves = walk(stored, constants, turn)

            def on_floats(floats: list[Any], some: list[Any]) -> list[Any]:
                return _floats(one_step(_filled(floats, leaves), _filled(some, constants), count - turn))

            cotangents, term = jax.vjp(on_floats, _floats(leaves), perturbed)[1](cotangents)
            return stored, cotangents, trees.add_scaled(total, 1, term)

        loop = (stored, _instantiated(_floats(cotangents)), trees.zeros(trees.widen(perturbed)))
        _, cotangents, total = jax.lax.fori_loop(jnp.int32(1), jnp.int32(count + 1), reverse_one, loop)
        return cotangents, trees.cast_like(total, perturbed)

    function = jax.custom_vjp(lambda leaves, constants: sweep(leaves, constants)[1])
    function.defvjp(forward, backward, symbolic_zeros=True)
    return jax.tree.unflatten(structure, function(jax.tree.leaves(start), traced.constants))


def _binomial_schedule(count: int, slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Griewank's schedule. Turn 0 is the forward sweep, and turn t reverses step count - t.

    A turn loads slot `loads[t]`, then walks legs `bounds[t]` to `bounds[t + 1]` - 1. A leg (slot, begin, end)
    stores the iterate that it starts from, and takes steps begin to end - 1.
    """
    held, loads, bounds, legs = [0], [], [0], []
    for target in [count - 1, *reversed(range(count))]:
        while held[-1] > target:
            held.pop()
        loads.append(len(held) - 1)
        while True:
            slot, begin = len(held) - 1, held[-1]
            end = begin + _first_leg(target + 1 - begin, slots - slot)
            if end > begin or count == 1:
                legs.append((slot, begin, end))
            if end == target:
                break
            held.append(end)
        bounds.append(len(legs))
    return np.array(loads, np.int32), np.array(bounds, np.int32), np.array(legs, np.int32)


def _first_leg(steps: int, slots: int) -> int:
    """With r sweeps, s slots can reverse comb(s + r, s) steps."""
    if slots == 1 or steps <= 2:
        return steps - 1
    sweeps = 1
    while math.comb(slots + sweeps, slots) < steps:
        sweeps += 1
    return max(1, steps - math.comb(slots - 1 + sweeps, sweeps), math.comb(slots + sweeps - 2, slots))


def _values(primals: Tree) -> Tree:
    return jax.custom_derivatives.custom_vjp_primal_tree_values(primals)


def _perturbed(primals: Sequence[Any]) -> list[Any]:
    """The values that need a cotangent, with None for the others."""
    return [primal.value if primal.perturbed and _is_inexact(primal.value) else None for primal in primals]


def _floats(leaves: Sequence[Any]) -> list[Any]:
    return [leaf if _is_inexact(leaf) else None for leaf in leaves]


def _filled(some: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [other if one is None else one for one, other in zip(some, others, strict=True)]


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def _instantiated(cotangents: Tree) -> Tree:
    return jax.tree.map(lambda leaf: trees.zeros(leaf) if isinstance(leaf, SymbolicZero) else leaf, cotangents)
