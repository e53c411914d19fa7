"""Gives roots and quotients the finite derivatives that an optimizer's step has where its gradient stays zero.

Adam's step is m/(sqrt(v) + eps). Where m and v are zero the root's infinite slope is multiplied by m, and adds nothing.
LAMB divides by a norm of zero, and discards the result. Plain differentiation gives NaN for both.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxcso._core.partition import Tree
from jaxcso._core.trees import nonzero
from jaxcso._tracing.cpu_rewrites import BODIES
from jaxcso._tracing.traced import Traced


def call_with_finite_slopes(function: Callable[[], Tree]) -> Tree:
    """function(), with the same values."""
    traced = Traced(lambda _: function(), None)
    traced.closed = _rewrite(traced.closed)
    return traced(None)


def _rewrite(jaxpr: Any) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(map(_rewrite, jaxpr))
    if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:
        return jaxpr.replace(jaxpr=_rewrite(jaxpr.jaxpr))
    return jaxpr.replace(eqns=list(map(_rewrite_equation, jaxpr.eqns)))


def _rewrite_equation(equation: Any) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in BODIES and BODIES[name] in params:
        return equation.replace(params={**params, BODIES[name]: _rewrite(params[BODIES[name]])})
    if name not in _RULES or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.floating):
        return equation
    (call,) = jax.make_jaxpr(_RULES[name])(*(atom.aval for atom in equation.invars)).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


@jax.custom_jvp
def _root(value: jax.Array) -> jax.Array:
    return jax.lax.sqrt(value)


@_root.defjvp
def _root_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    root = _root(*primals)
    return root, jnp.where(root == 0, 0, tangents[0] / (2 * nonzero(root)))


@jax.custom_jvp
def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.lax.div(a, b)


def _quotient_jvp(primals: tuple[jax.Array, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule also squares the divisor, and 1/eps**2 times a large cotangent overflows."""
    (a, b), (da, db) = primals, tangents
    quotient, divisor = _quotient(a, b), nonzero(b)
    terms = [] if isinstance(da, SymbolicZero) else [jnp.broadcast_to(da, quotient.shape)]
    terms += [] if isinstance(db, SymbolicZero) else [-_quotient(a, divisor) * db]
    return quotient, sum(terms[1:], terms[0]) / divisor


_quotient.defjvp(_quotient_jvp, symbolic_zeros=True)
_RULES = {"sqrt": jax.jit(_root), "div": jax.jit(_quotient)}
