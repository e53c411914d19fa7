"""Loops whose length is known only as they run.

A GPU asks the host whether to go on at each turn of such a loop, and idles meanwhile. So accelerators get scans.
"""

from collections.abc import Callable

import jax
import optax
from jax import lax

from jaxcso._core import hardware
from jaxcso._core.partition import Tree, is_traced

SCAN_LENGTH = 10  # it divides the default spacings of a history's rows
_MOST_IDLE_TURNS = 32


def asks_host() -> bool:
    return hardware.platform() != "cpu"


def count_through(first: jax.Array, stop: jax.Array, body: Callable[[jax.Array, Tree], Tree], state: Tree) -> Tree:
    """`lax.fori_loop` between traced bounds. On an accelerator, only the turns that fill no scan are made singly."""
    if not asks_host():
        return lax.fori_loop(first, stop, body, state)
    body = jax.jit(body)  # so that it is traced and lowered once

    def make_scan(number: jax.Array, state: Tree) -> Tree:
        turns = first + number * SCAN_LENGTH + lax.iota(first.dtype, SCAN_LENGTH)
        return lax.scan(lambda state, turn: (body(turn, state), None), state, turns)[0]

    scans = (stop - first) // SCAN_LENGTH
    return lax.fori_loop(first + scans * SCAN_LENGTH, stop, body, lax.fori_loop(0, scans, make_scan, state))


def at_most(
    turns: int | jax.Array, unfinished: Callable[[Tree], jax.Array], body: Callable[[Tree], Tree], state: Tree
) -> Tree:
    """`lax.while_loop`, for a condition that fails within so many turns. An accelerator makes all of a few."""
    if not asks_host() or is_traced(turns) or turns > _MOST_IDLE_TURNS:
        return lax.while_loop(unfinished, body, state)
    return lax.fori_loop(0, turns, lambda _, state: optax.tree.where(unfinished(state), body(state), state), state)
