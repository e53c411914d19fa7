"""Compiles a function with its closed-over data as arguments."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcso._core import hardware
from jaxcso._core.partition import Tree, is_key, is_traced
from jaxcso._core.trees import size_in_bytes
from jaxcso._tracing.callbacks import Callbacks
from jaxcso._tracing.cpu_rewrites import speed_up
from jaxcso._tracing.hoisting import hoisted
from jaxcso._tracing.traced import Traced, is_eager

_LARGEST_EMBEDDED_BYTES = 1024  # XLA folds small constants to good effect, and takes very long over large ones


class Program:
    """A jitted function of one pytree."""

    def __init__(self, function: Callable[[Tree], Tree], example: Tree, mesh: Mesh | None) -> None:
        traced = Traced(function, example)
        self._callbacks = Callbacks()
        closed, lifted = hoisted(traced.closed)
        closed = speed_up(closed)
        self.calls_host = traced.calls_host()
        jaxpr = (self._callbacks.take_from(closed) if self.calls_host else closed).jaxpr
        # As with `jit`, a later write to a NumPy array is not seen. Uncopied, it might be, and in mid-run.
        constants, lifted = (list(map(_unshared, values)) for values in (traced.constants, lifted))
        passed = [is_traced(value) or size_in_bytes(value) > _LARGEST_EMBEDDED_BYTES for value in constants]
        embedded = [None if large else value for value, large in zip(constants, passed, strict=True)]
        structure = jax.tree.structure(traced.shapes)
        self.shapes = traced.shapes
        self.chunk_length = 1  # for a loop's program: the steps that one call last had time for
        self.data = [on_device(value, mesh) for value, large in zip(constants, passed, strict=True) if large]
        self.data += [on_device(value, mesh) for value in lifted]

        def replay(data: list[jax.Array], argument: Tree) -> Tree:
            values = iter(data)
            constants = [next(values) if value is None else value for value in embedded]
            results = jax.core.eval_jaxpr(jaxpr, constants, *values, *jax.tree.leaves(argument))
            return jax.tree.unflatten(structure, results)

        self._nested = jax.jit(replay)  # only an outermost `jit` takes options
        self.jitted = jax.jit(replay, compiler_options=compiler_options())
        self.jitted_to_consume = jax.jit(
            lambda data, first, *rest: replay(data, (first, *rest)),
            donate_argnums=1,
            keep_unused=True,
            compiler_options=compiler_options(),
        )

    def __call__(self, argument: Tree) -> Tree:
        result = (self.jitted if is_eager() else self._nested)(self.data, argument)
        if self._callbacks.functions and is_traced(result):
            self._callbacks.keep_with_jaxpr()
        return result

    def consuming(self, argument: tuple[Tree, ...]) -> Tree:
        """The same call, which may reuse the memory of the argument's first entry, and so leaves that invalid."""
        return self.jitted_to_consume(self.data, *argument) if is_eager() else self(argument)


def compiler_options() -> dict[str, Any]:
    """Before jax 0.12, a CPU's YNNPACK can return wrong sums of large arrays, in silence. So it gets no reductions."""
    if hardware.platform() != "cpu" or jax.version.__version_info__ >= (0, 12):
        return {}
    kinds = ",".join(f"LIBRARY_FUSION_TYPE_INDIVIDUAL_{name}" for name in ("DOT", "CONVOLUTION"))
    return {"xla_cpu_experimental_ynn_fusion_type": kinds}


def _unshared(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, np.ndarray) else value


def compiled_bytes(function: Callable[[Tree], Tree], argument: Tree) -> int:
    """Of arguments, closed-over arrays, results and temporaries, on one device. It works inside a trace too."""
    traced = Traced(function, argument)
    types = jax.tree.map(jax.typeof, (jax.tree.leaves(argument), traced.constants))
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type), types)
    with jax.core.eval_context():
        use = jax.jit(traced).lower(*shapes).compile().memory_analysis()
    assert use is not None
    return use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes - use.alias_size_in_bytes


def on_device(value: Any, mesh: Mesh | None) -> Any:
    if is_traced(value) or (isinstance(value, jax.Array) and (mesh is None or len(value.sharding.device_set) > 1)):
        return value
    with jax.core.eval_context():
        if mesh is None or not mesh.is_multi_process:
            value = value if isinstance(value, jax.Array) else np.asarray(value)
            return jax.device_put(value, mesh and NamedSharding(mesh, PartitionSpec()))
        if is_key(value):
            data = on_device(jax.random.key_data(value), mesh)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
        return jax.make_array_from_process_local_data(
            NamedSharding(mesh, PartitionSpec()), np.asarray(value), value.shape
        )
