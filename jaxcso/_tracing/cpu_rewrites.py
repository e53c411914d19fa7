"""Rewrites a traced program so that a CPU computes the same numbers faster, up to rounding.

Five things are slow there. JAX lowers each Threefry hash to a loop of five passes over memory. XLA does not vectorise
the inverse error function, which makes normal draws, along a short last axis. Inside a loop it uses its fast
convolution only for one layout, which gradients never have. It fuses nothing into a product, however small. And it
packs a large matrix anew for each product, of which forward mode makes two in a row.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxcso._core import checks, hardware
from jaxcso._core.partition import Tree
from jaxcso._tracing import threefry
from jaxcso._tracing.traced import Traced, unfused

BODIES = {"jit": "jaxpr", "scan": "jaxpr", "remat2": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_FEWEST_TO_FLATTEN = 512
_MOST_TERMS, _MOST_MULTIPLICATIONS = 32, 256  # XLA splits a longer sum into several kernels
_LEAST_SHARED, _SHARED_ROWS = 2**18, range(8, 257)  # of a matrix's entries, and of the rows that multiply it
_WIDE_DTYPES = ("int64", "uint64", "float64", "complex128")
_CONVOLUTION = {
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision", "preferred_element_type"),
}
_PARAMETERS: dict[str, set[str]] = {
    "conv_general_dilated": _CONVOLUTION,
    "dot_general": {"dimension_numbers", "precision", "preferred_element_type"},
    "erf_inv": set(),
    "random_bits": {"shape", "bit_width"},
    "random_fold_in": set(),
    "random_split": {"shape"},
}
# Only some versions of jax have these. At these values they change nothing.
_NEUTRAL = {"out_sharding": None, "num_streams": 1}

_setting = jax.make_user_context(default_value=True)  # `jit` traces again when it changes


def rewrites(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """A context in which jaxcso does, or does not, rewrite the programs that it traces. By default it does.

    On a CPU, :func:`run` and :func:`as_transform` replace JAX's default generator, convolutions and some matrix
    products with faster forms. Results agree up to rounding, and random bits exactly. Turn this off to compile your
    functions as you wrote them, for example to look for the cause of a fault.

    Args:
        enabled: Whether to rewrite. Like JAX's own settings, it holds for this thread, and for what is traced inside.

    Example:
        >>> estimator = jaxcso.bsgd(nested_problem, inner_samples=20)
        >>> with jaxcso.rewrites(False):
        ...     result = jaxcso.run(estimator, optax.sgd(0.1), jnp.zeros(5), key=jax.random.key(0), steps=10)
    """
    checks.instance("enabled", enabled, bool, "True or False")
    return _setting(enabled)


def speed_up(jaxpr: Any) -> Any:
    return _rewrite(jaxpr, {}) if _applies() else jaxpr


def call_sped_up(function: Callable[[], Tree]) -> Tree:
    """function(), inside a program that the user is tracing."""
    if not _applies():
        return function()
    traced = Traced(lambda _: function(), None)
    traced.closed = speed_up(traced.closed)
    return traced(None)


def _applies() -> bool:
    return _setting.value and jax.sharding.get_abstract_mesh().empty and hardware.platform() == "cpu"


def _rewrite(jaxpr: Any, done: dict[int, Any]) -> Any:
    if isinstance(jaxpr, tuple):
        return tuple(_rewrite(branch, done) for branch in jaxpr)
    if id(jaxpr) not in done:  # a body used twice must stay one object, to be lowered once
        if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:
            done[id(jaxpr)] = jaxpr.replace(jaxpr=_rewrite(jaxpr.jaxpr, done))
        else:
            done[id(jaxpr)] = jaxpr.replace(eqns=_paired([_rewrite_equation(old, done) for old in jaxpr.eqns]))
    return done[id(jaxpr)]


def _paired(equations: list[Any]) -> list[Any]:
    result = equations[:1]
    for second in equations[1:]:
        if _share_a_matrix(first := result[-1], second):
            both = first.replace(invars=[*first.invars, second.invars[0]], outvars=first.outvars + second.outvars)
            summed = first.params["dimension_numbers"][0][0], *second.params["dimension_numbers"][0]
            merged = _computed_by(_two_products, both, summed=summed, precision=first.params["precision"])
            result[-1:] = [first, second] if merged is both else [merged]
        else:
            result.append(second)
    return result


def _rewrite_equation(equation: Any, done: dict[int, Any]) -> Any:
    name, params = equation.primitive.name, equation.params
    if name in BODIES and BODIES[name] in params:
        return equation.replace(params={**params, BODIES[name]: _rewrite(params[BODIES[name]], done)})
    if not _is_known(equation):
        return equation
    if name == "erf_inv" and equation.invars[0].aval.size >= _FEWEST_TO_FLATTEN:
        return _computed_by(_flat_erf_inv, equation)
    if name == "conv_general_dilated":
        return _computed_by(_channels_last_convolution, equation, **params)
    if name == "dot_general" and _is_tiny_product(equation):
        return _computed_by(_sum_of_products, equation, dimension_numbers=params["dimension_numbers"])
    if name in threefry.RULES and _is_plain_threefry(equation):
        settings = {key: params[key] for key in ("shape", "bit_width") if key in params}
        return _computed_by(threefry.RULES[name], equation, **settings)
    return equation


def _is_known(equation: Any) -> bool:
    """Whether the equation has one result, exactly the parameters that a rewrite takes into account, and no mesh."""
    if equation.primitive.name not in _PARAMETERS or len(equation.outvars) != 1:
        return False
    active = {name for name, value in equation.params.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    on_one_device = all(atom.aval.sharding.mesh.empty for atom in (*equation.invars, *equation.outvars))
    return on_one_device and active == _PARAMETERS[equation.primitive.name]


def _computed_by(function: Callable[..., Any], equation: Any, **settings: Any) -> Any:
    """The equation as a call of the function, provided that its results keep their types."""
    # The user may have switched 64-bit types on or off for just this equation.
    wide = any(atom.aval.dtype.name in _WIDE_DTYPES for atom in (*equation.invars, *equation.outvars))
    call = _as_call(function, tuple(atom.aval for atom in equation.invars), wide, **settings)
    if [each.aval for each in call.outvars] != [each.aval for each in equation.outvars]:
        return equation
    return equation.replace(primitive=call.primitive, params=call.params)


@functools.lru_cache(maxsize=512)
def _as_call(function: Callable[..., Any], inputs: tuple[Any, ...], wide: bool, **settings: Any) -> Any:
    with jax.enable_x64(wide):
        examples = [jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in inputs]
        (call,) = jax.make_jaxpr(jax.jit(functools.partial(function, **settings)))(*examples).eqns
    return call


def _is_plain_threefry(equation: Any) -> bool:
    if equation.primitive.name == "random_bits" and equation.params["bit_width"] < 32:
        return False
    is_default = equation.invars[0].aval.dtype == jax.random.key_dtype(threefry.GENERATOR)
    with equation.ctx.manager:  # the settings under which it was traced, and will be lowered
        return is_default and jax.threefry_partitionable.value


def _is_plain_product(equation: Any) -> bool:
    """A dtype, or an algorithm given as the precision, may round on purpose. Such a product is left alone."""
    dtypes = {atom.aval.dtype.name for atom in (*equation.invars, *equation.outvars)}
    return dtypes in ({"float32"}, {"float64"}) and isinstance(equation.params["precision"], tuple | None)


def _terms(equation: Any) -> int:
    return math.prod(equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0])


def _is_tiny_product(equation: Any) -> bool:
    is_tiny = _terms(equation) * equation.outvars[0].aval.size <= _MOST_MULTIPLICATIONS
    return _is_plain_product(equation) and _terms(equation) <= _MOST_TERMS and is_tiny


def _share_a_matrix(first: Any, second: Any) -> bool:
    """Whether two independent products take a few rows each through one large matrix, in the same way."""

    def way(equation: Any) -> tuple[Any, ...] | None:
        if equation.primitive.name != "dot_general" or not (_is_known(equation) and _is_plain_product(equation)):
            return None
        (rows, matrix), ((_, summed), (batch, _)) = equation.invars, equation.params["dimension_numbers"]
        suits = not batch and matrix.aval.size >= _LEAST_SHARED and rows.aval.size // _terms(equation) in _SHARED_ROWS
        return (id(matrix), summed, equation.params["precision"]) if suits else None

    return way(first) is not None and way(first) == way(second) and second.invars[0] is not first.outvars[0]


def _two_products(
    first: jax.Array, matrix: jax.Array, second: jax.Array, *, summed: Any, precision: Any
) -> list[jax.Array]:
    """`summed` has the axes of the first rows, of the second, and of the matrix."""
    count = len(summed[2])
    both = [jnp.moveaxis(rows, axes, range(-count, 0)) for rows, axes in zip((first, second), summed, strict=False)]
    flat = [rows.reshape(-1, *rows.shape[rows.ndim - count :]) for rows in both]
    numbers = (tuple(range(1, count + 1)), summed[2]), ((), ())
    products = lax.dot_general(jnp.concatenate(flat), matrix, numbers, precision)
    parts = zip(jnp.split(products, [len(flat[0])]), both, strict=True)
    return [part.reshape(*rows.shape[: rows.ndim - count], *part.shape[1:]) for part, rows in parts]


def _sum_of_products(left: jax.Array, right: jax.Array, *, dimension_numbers: Any) -> jax.Array:
    def arranged(array: jax.Array, summed: tuple[int, ...], batch: tuple[int, ...]) -> jax.Array:
        return jnp.moveaxis(array, (*batch, *summed), (*range(len(batch)), *range(-len(summed), 0)))

    summed, batch = dimension_numbers
    left, right = map(arranged, (left, right), summed, batch)
    first, between = len(batch[0]), left.ndim - len(summed[0])
    last = between + right.ndim - first - len(summed[0])
    products = lax.mul(jnp.expand_dims(left, range(between, last)), jnp.expand_dims(right, range(first, between)))
    return products.sum(range(last, products.ndim))


def _flat_erf_inv(values: jax.Array) -> jax.Array:
    return unfused(lax.erf_inv, values.ravel()).reshape(values.shape)


def _channels_last_convolution(
    images: jax.Array, kernel: jax.Array, *, dimension_numbers: Any, **params: Any
) -> jax.Array:
    # Each spec lists the axes as (batch or output, feature or input, spatial...).
    (batch, feature, *space), (outputs, inputs, *window), (first, last, *middle) = dimension_numbers
    rank = images.ndim
    maps = (0, rank - 1, *range(1, rank - 1))
    result = lax.conv_general_dilated_p.bind(
        images.transpose(batch, *space, feature),
        kernel.transpose(*window, inputs, outputs),
        dimension_numbers=lax.ConvDimensionNumbers(maps, (rank - 1, rank - 2, *range(rank - 2)), maps),
        **params,
    )
    return result.transpose(np.argsort([first, *middle, last]))
