"""What a traced function does with derivative rules, keys and counts, where running it would not show that."""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxcso._core.partition import Tree, is_array, is_key, is_traced
from jaxcso._tracing.traced import Traced, equations_in

# Mixed mode takes jax's own primitives, but for those that carry a rule or a function of the user's.
_PRIMITIVES = {
    *(
        each.name
        for module in (jax.lax, jax.lax.linalg, core.primitives)
        for each in vars(module).values()
        if isinstance(each, core.Primitive)
    ),
    *("remat2", "eval_jaxpr", "name", "reshard", "empty", "random_wrap", "random_unwrap", "bcoo_dot_general"),
}
_CARRY_RULES = ("custom_", "linear_call")
_TRUE_DERIVATIVES = (
    *(
        os.path.join(os.path.dirname(jax.__file__), "_src", part)
        for part in ("nn", "numpy", "ops", "scipy", os.path.join("lax", "other"))
    ),
    os.path.dirname(optax.__file__) + os.sep,
)
_GROWING = ("mul", "integer_pow", "pow", "square", "shift_left")
_INDEXING = ("dynamic_slice", "gather")


def allows_mixed_mode(objective: Traced) -> bool:
    """Mixed mode needs forward derivatives and a symmetric Hessian. A user's derivative rule may spoil either."""
    return not objective.calls_host() and all(map(_has_true_derivative, objective.equations()))


def _has_true_derivative(equation: Any) -> bool:
    name, params = equation.primitive.name, equation.params
    if name != "custom_jvp_call" or not {"call_jaxpr", "jvp_jaxpr_fun"} <= params.keys():
        return name in _PRIMITIVES and not name.startswith(_CARRY_RULES)
    function, rule = params["call_jaxpr"].jaxpr, params["jvp_jaxpr_fun"]
    if not (function.debug_info.func_filename or "").startswith(_TRUE_DERIVATIVES):
        return False
    # These two have their rules from `defjvps`, which hides who wrote them. A user's rule around one holds jax's.
    is_relu = function.debug_info.func_name in ("relu", "relu6") and all(
        each.primitive.name != name for each in equations_in(function)
    )
    return is_relu or (rule.debug_info.func_filename or "").startswith(_TRUE_DERIVATIVES)


def has_reverse_rule(function: Traced) -> bool:
    """Whether it holds a `custom_vjp`, or what stands for one under `jax_custom_vjp3`."""
    return any(each.primitive.name.startswith(("custom_vjp", "call_hi_primitive")) for each in function.equations())


def lacks_derivative(function: Callable[[Tree], Tree], floats: Tree) -> list[bool]:
    """For each leaf of the result, whether it moves with the argument in a way that differentiation cannot see."""
    traced = Traced(function, floats)
    places = [index for index, leaf in enumerate(jax.tree.leaves(traced.shapes)) if _is_inexact(leaf)]

    def inexact(result: Tree) -> list[Any]:
        return [leaf for leaf in jax.tree.leaves(result) if _is_inexact(leaf)]

    pullback = Traced(lambda slopes: jax.vjp(lambda at: inexact(traced(at)), floats)[1](slopes), inexact(traced.shapes))
    derived = {places[index] for sources in pullback.dependencies() for index in sources}
    return [bool(moves) and index not in derived for index, moves in enumerate(traced.dependencies())]


def _is_inexact(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def multiplies_integers(function: Traced) -> bool:
    """Whether an integer made from the argument could overflow."""
    return any(
        operation.name in _GROWING and jnp.issubdtype(operation.equation.outvars[0].aval.dtype, jnp.integer)
        for operation in function.operations()
    )


def indexes_by_argument(function: Traced) -> bool:
    """Whether the argument reaches an array's index without being wrapped round or hashed."""
    operations = function.operations(("rem", "random_fold_in"))
    return any(each.name in _INDEXING and any(each.sources[1:]) for each in operations)


def looks_up(function: Traced, tables: int) -> bool:
    """Whether it indexes one of its argument's first `tables` leaves by a later one, which is not wrapped round."""
    return any(
        min(each.sources[0], default=tables) < tables <= max(frozenset[int]().union(*each.sources[1:]), default=0)
        for each in function.operations(("rem",))
        if each.name in _INDEXING
    )


def can_vary(sampler: Traced) -> bool:
    """Whether the result comes from the key, or from a traced value that it closes over, such as an item or a task."""
    opened = Traced(lambda arguments: sampler(*arguments), (jax.eval_shape(jax.random.key, 0), sampler.constants))
    _, (uses_key, *used) = partial_eval.dce_jaxpr(opened.closed.jaxpr, [True] * len(sampler.shapes))
    return uses_key or is_traced(list(itertools.compress(sampler.constants, used)))


def have_same_constants(first: Traced, second: Traced) -> bool:
    before, after = (list(_constants(traced.closed)) for traced in (first, second))
    return len(before) == len(after) and all(map(_same, before, after))


def _constants(program: Any) -> Iterator[Any]:
    """The arrays and literals of a jaxpr, those in its calls, loops and branches included."""
    yield from getattr(program, "consts", ())
    atoms = [*program.outvars, *(atom for equation in program.eqns for atom in equation.invars)]
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal))
    for equation in program.eqns:
        for body in core.jaxprs_in_params(equation.params):
            yield from _constants(body)


def _same(a: Any, b: Any) -> bool:
    if a is b or is_traced((a, b)):
        return True
    with jax.core.eval_context():
        a, b = (jax.random.key_data(value) if is_array(value) and is_key(value) else value for value in (a, b))
    return np.asarray(jax.device_get(a)).tobytes() == np.asarray(jax.device_get(b)).tobytes()  # NaN equals itself
