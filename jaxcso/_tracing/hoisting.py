"""Lifts large arrays out of the jitted functions that close over them. XLA would compile them in."""

import functools
from typing import Any

import jax
from jax.extend import core

from jaxcso._core.trees import size_in_bytes

_LARGEST_LEFT_BYTES = 2**16
# The bodies of each primitive that can take more inputs, with the parameter that counts their constants.
_BODIES: dict[str, dict[str, str | None]] = {
    "jit": {"jaxpr": None},
    "remat2": {"jaxpr": None},
    "scan": {"jaxpr": "num_consts"},
    "while": {"cond_jaxpr": "cond_nconsts", "body_jaxpr": "body_nconsts"},
    "cond": {"branches": None},
    "custom_jvp_call": {"call_jaxpr": "num_consts"},
    "custom_vjp_call": {"call_jaxpr": "num_consts"},
}

Arrays = dict[int, Any]  # by their ids


def hoisted(closed: Any) -> tuple[Any, list[Any]]:
    """The same jaxpr, with these arrays as its first inputs."""
    held = functools.cache(lambda body: _held(body, held, own=True))
    arrays = _held(closed, held, own=False)
    return _taking(closed, arrays, held, own=False) if arrays else closed, list(arrays.values())


def _bodies(equation: Any) -> list[Any]:
    names = _BODIES.get(equation.primitive.name, {})
    if equation.effects or not names.keys() <= equation.params.keys():
        return []
    return list(equation.params["branches"]) if "branches" in names else [equation.params[name] for name in names]


def _held(body: Any, held: Any, *, own: bool) -> Arrays:
    constants = getattr(body, "consts", ()) if own else ()
    arrays = {id(array): array for array in constants if size_in_bytes(array) > _LARGEST_LEFT_BYTES}
    for equation in body.eqns:
        for inner in _bodies(equation):
            arrays |= held(inner)
    return arrays


def _taking(body: Any, arrays: Arrays, held: Any, *, own: bool = True) -> Any:
    jaxpr, kept = getattr(body, "jaxpr", body), []
    variables: dict[int, Any] = {}
    for variable, array in zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True):
        if own and id(array) in arrays and id(array) not in variables:
            variables[id(array)] = variable
        else:
            kept.append((variable, array))
    variables = {name: variables.get(name) or core.Var(jax.typeof(array)) for name, array in arrays.items()}
    jaxpr = jaxpr.replace(
        constvars=[variable for variable, _ in kept],
        invars=[*variables.values(), *jaxpr.invars],
        eqns=[_passing(equation, variables, held) for equation in jaxpr.eqns],
    )
    return core.ClosedJaxpr(jaxpr, [array for _, array in kept]) if hasattr(body, "consts") else jaxpr


def _passing(equation: Any, variables: dict[int, Any], held: Any) -> Any:
    arrays = {name: array for body in _bodies(equation) for name, array in held(body).items()}
    if not arrays:
        return equation
    params, inputs, extra = dict(equation.params), list(equation.invars), [variables[name] for name in arrays]
    first = int("branches" in params)  # a branch's number comes first
    for name, count in _BODIES[equation.primitive.name].items():
        params[name] = jax.tree.map(lambda body: _taking(body, arrays, held), params[name])
        inputs[first:first] = extra
        if count in params:
            params[count] += len(extra)
            first += params[count]
    if "ft_in" in params:  # from jax 0.11, a scan has a tree of (constants, carry, rows) in place of the count
        constants, *others = params["ft_in"].unpack()
        group = type(params["ft_in"])
        params["ft_in"] = group(group(*[_one_leaf()] * len(extra), constants), *others)
    for name, plain in _plain_input().items():
        if isinstance(params.get(name), tuple):
            params[name] = plain * len(extra) + params[name]
    return equation.replace(invars=inputs, params=params)


@functools.cache
def _plain_input() -> dict[str, tuple[Any]]:
    """The parameters with an entry for each input, as they are for one of which nothing is asked."""
    (call,) = jax.make_jaxpr(jax.jit(lambda value: -value))(0.0).eqns
    names = "in_shardings", "in_layouts", "donated_invars"
    return {"prevent_cse": (False,)} | {name: call.params[name] for name in names}


def _one_leaf() -> Any:
    (scan,) = jax.make_jaxpr(lambda value: jax.lax.scan(lambda now, _: (-now, None), value, length=2))(0.0).eqns
    return scan.params["ft_in"].unpack()[1]
