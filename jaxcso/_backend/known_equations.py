"""The equations that the CPU rewrites understand. jax changes its primitives without notice."""

from typing import Any

_CONVOLUTION = {
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers"),
    *("feature_group_count", "batch_group_count", "precision", "preferred_element_type"),
}
_PARAMETERS: dict[str, set[str]] = {
    "add": set(),
    "add_any": set(),
    "conv_general_dilated": _CONVOLUTION,
    "dot_general": {"dimension_numbers", "precision", "preferred_element_type"},
    "erf_inv": set(),
    "mul": set(),
    "random_bits": {"shape", "bit_width"},
    "random_fold_in": set(),
    "random_split": {"shape"},
    "transpose": {"permutation"},
}
# Only some versions of jax have these. At these values they change nothing.
_NEUTRAL = {"out_sharding": None, "out_dtype": None, "num_streams": 1}


def is_known(equation: Any) -> bool:
    """Whether the equation has one result, and exactly the parameters that a rewrite takes into account."""
    active = {name for name, value in equation.params.items() if name not in _NEUTRAL or value != _NEUTRAL[name]}
    return len(equation.outvars) == 1 and active == _PARAMETERS.get(equation.primitive.name)
