"""Asks the compiler how much memory a function needs, without running it or allocating its arguments."""

from collections.abc import Callable

import jax

from jaxcso._backend.tracing import Traced
from jaxcso._core.partition import Tree


def compiled_bytes(function: Callable[[Tree], Tree], argument: Tree) -> int:
    """Of arguments, closed-over arrays, results and temporaries, on one device. It works inside a trace too."""
    traced = Traced(function, argument)
    types = jax.tree.map(jax.typeof, (jax.tree.leaves(argument), traced.constants))
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type), types)
    with jax.core.eval_context():
        use = jax.jit(traced).lower(*shapes).compile().memory_analysis()
    assert use is not None
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes
