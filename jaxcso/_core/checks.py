"""Checks of arguments. Each error names the argument, what was received and the remedy."""

import inspect
import math
import numbers
import sys
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._core.partition import Tree, is_array, is_key

LARGEST_COUNT = 2**31 - 1  # counters and key indices are 32-bit


def describe(value: Any) -> str:
    if is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return repr(value) if value is None or isinstance(value, numbers.Number | str) else f"a {type(value).__name__}"


def count(name: str, value: Any, *, least: int = 1) -> int:
    """A whole number that is known before compiling."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} fixes array shapes, but got a traced value. Pass a Python int (static under jit).")
    if is_array(value) and value.shape == ():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a whole number, but got {describe(value)}. Pass an int of {least} or more.")
    if not math.isfinite(value) or value != math.floor(value) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but got {value}. Pass such an int.")
    if value > LARGEST_COUNT:
        raise ValueError(f"{name} is {value}, more than a 32-bit counter holds. Lower it to {LARGEST_COUNT} or less.")
    return math.floor(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def positive(name: str, value: Any, *, or_zero: bool = False, at_most: float = math.inf) -> Any:
    """A finite positive scalar. A traced one, as in a sweep, can only be checked for its shape."""
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) or (is_array(value) and value.shape == ())):
        raise TypeError(f"{name} must be a scalar, but got {describe(value)}. Pass one number.")
    if isinstance(value, jax.core.Tracer):
        return value
    number = float(value)
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero) or number > at_most:
        bounds = ("zero or more" if or_zero else "above zero") + (
            f" and at most {at_most}" if at_most < math.inf else ""
        )
        raise ValueError(f"{name} must be finite and {bounds}, but got {number}. Pass a number in that range.")
    return number


def rate(name: str, value: Any, *, at_most: float = math.inf) -> Callable[[Any], Any]:
    """A positive number or an optax schedule, as a schedule."""
    if callable(value):
        function(name, value, "count")
        return value
    value = positive(name, value, at_most=at_most)
    return lambda _: value


def choice(name: str, value: Any, options: Collection[str]) -> None:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} is {describe(value)}. Pass one of {', '.join(map(repr, options))}.")


def instance(name: str, value: Any, kind: Any, remedy: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is {describe(value)}. Pass {remedy}.")


def function(name: str, value: Any, *arguments: str, optional: bool = False) -> None:
    """A function that can be called with these positional arguments."""
    wanted = f"{name}({', '.join(arguments)})"
    if optional and value is None:
        return
    if not callable(value):
        raise TypeError(f"{name} must be a function, but got {describe(value)}. Pass a function {wanted}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # some built-ins have none
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        raise TypeError(
            f"{name} is called as {wanted}, but got a function of {signature}. "
            "Give it those arguments, and close over anything else."
        ) from None


def key(value: Any) -> jax.Array:
    """One typed key, from either style of JAX key."""
    if is_array(value):
        if value.dtype == np.uint32 and value.ndim == 1:
            return jax.random.wrap_key_data(value)
        if is_key(value) and value.shape == ():
            return value
    raise TypeError(
        f"key must be one JAX key, but got {describe(value)}. Pass jax.random.key(seed); for several, use jax.vmap."
    )


def key_to_draw_with(value: Any) -> jax.Array:
    """Under `vmap` the `rbg` generators use only the first key, so theirs are hashed to the default one's."""
    given = key(value)
    if "rbg" not in str(jax.random.key_impl(given)):
        return given
    first, second, third, fourth = jnp.unstack(jax.random.key_data(given))
    start = jax.random.wrap_key_data(jnp.stack([first, second]), impl="threefry2x32")
    return jax.random.fold_in(jax.random.fold_in(start, third), fourth)


def scalar(name: str, value: Any, reduction: str = "mean") -> jax.Array:
    """The result of a loss function."""
    if not (is_array(value) or isinstance(value, numbers.Real)):
        remedy = "To return (scalar, dict), set has_aux=True." if isinstance(value, tuple) else "Return one number."
        raise TypeError(f"{name} must return a scalar, but returned {describe(value)}. {remedy}")
    value = jnp.asarray(value)
    if value.shape != ():
        raise ValueError(
            f"{name} must return a scalar, but returned shape {value.shape}. Reduce it with .{reduction}()."
        )
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must return a real float, but returned {value.dtype}. Return a differentiable loss.")
    return value


def scalar_and_extras(name: str, result: Any, has_aux: bool) -> tuple[jax.Array, dict[str, Any]]:
    """The result of an objective that may also return a dict."""
    if not has_aux:
        return scalar(name, result), {}
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(
            f"With has_aux=True, {name} must return (scalar, dict), but returned {describe(result)}. "
            'Return, say, (loss, {"accuracy": accuracy}).'
        )
    return scalar(name, result[0]), result[1]


def stacked(name: str, tree: Tree) -> tuple[Tree, int]:
    """A tree whose leaves share a leading axis, as JAX arrays, and that axis's length."""
    leaves = jax.tree.leaves(tree)
    lengths = {leaf.shape[0] if is_array(leaf) and leaf.ndim else 0 for leaf in leaves}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [leaf.shape if is_array(leaf) else type(leaf).__name__ for leaf in leaves[:8]]
        raise ValueError(
            f"{name} must be arrays that share a non-empty leading axis, but got {shapes}. "
            "Stack the entries. Pad those of unequal size, and add a mask that keeps the padding out of the loss."
        )
    # A stacked sparse array must describe one entry, since entries are cut from its bare leaves.
    sparse = getattr(sys.modules.get("jax.experimental.sparse"), "BCOO", ())
    entry = jax.tree.map(
        lambda node: node[0] if isinstance(node, sparse) else node, tree, is_leaf=lambda node: isinstance(node, sparse)
    )
    return jax.tree.unflatten(jax.tree.structure(entry), map(jnp.asarray, leaves)), lengths.pop()


def optional_positive(name: str, value: Any) -> Any:
    return None if value is None else positive(name, value)


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether a function can be called with this many positional arguments."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # some built-ins have no signature
        pass
    return True
