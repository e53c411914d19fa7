"""Answers questions about a user's function from its jaxpr, before anything is compiled."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxcso._core import hardware, trees
from jaxcso._core.partition import Tree, is_key, is_traced

_CALLS = ("jit", "pjit", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")

Sources = frozenset[int]


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation, with the leaves of the traced function's argument that each of its inputs depends on."""

    equation: Any
    sources: list[Sources]

    @property
    def name(self) -> str:
        return self.equation.primitive.name


class Traced:
    """A function of one pytree, traced once. Calling it replays the trace, and its constants stay visible to `run`."""

    def __init__(self, function: Callable[[Tree], Tree], example: Tree) -> None:
        self.closed, self.shapes = jax.make_jaxpr(function, return_shape=True)(example)
        self.constants = list(self.closed.consts)

    def __call__(self, argument: Tree, constants: Sequence[Any] | None = None) -> Tree:
        constants = self.constants if constants is None else constants
        outputs = jax.core.eval_jaxpr(self.closed.jaxpr, constants, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(self.shapes), outputs)

    def dependencies(self, barriers: tuple[str, ...] = ("stop_gradient",)) -> list[Sources]:
        """For each output leaf, the argument's leaves that it depends on other than through the named primitives."""
        return _follow(self.closed.jaxpr, self._roots(), [], barriers)

    def operations(self, barriers: tuple[str, ...] = ()) -> list[Operation]:
        """Every operation that depends on the argument other than through the named primitives, in loops too."""
        operations: list[Operation] = []
        _follow(self.closed.jaxpr, self._roots(), operations, barriers)
        return operations

    def footprint(self) -> int:
        """The bytes of all values that depend on the argument: a generous bound on one more lane of a `vmap`."""
        values = [output.aval for operation in self.operations() for output in operation.equation.outvars]
        return max(1, trees.size_in_bytes(values), trees.size_in_bytes(self.shapes))

    def widest(self) -> int:
        """The bytes of the largest result of one operation."""
        results = ([output.aval for output in operation.equation.outvars] for operation in self.operations())
        return max(map(trees.size_in_bytes, results), default=0)

    def applies(self, *primitives: str) -> bool:
        """Whether any of these acts on something computed from the argument."""
        return any(operation.name in primitives for operation in self.operations())

    def equations(self) -> Iterator[Any]:
        """Every equation, those inside calls, loops and branches included."""
        return equations_in(self.closed.jaxpr)

    def calls_host(self) -> bool:
        return any(
            "callback" in name or name == "debug_print" for name in (each.primitive.name for each in self.equations())
        )

    def has_varying_kernel(self) -> bool:
        """Whether `vmap` would turn a convolution into a grouped one."""
        return any(operation.name == "conv_general_dilated" and operation.sources[1] for operation in self.operations())

    def narrows(self) -> bool:
        """Whether something computed from the argument is rounded to less than float32."""
        return any(
            operation.name == "convert_element_type"
            and jnp.issubdtype(dtype := operation.equation.params["new_dtype"], jnp.floating)
            and jnp.finfo(dtype).bits < 32
            for operation in self.operations()
        )

    def _roots(self) -> list[Sources]:
        return [frozenset([index]) for index in range(len(self.closed.jaxpr.invars))]


def _follow(jaxpr: Any, roots: Sequence[Sources], found: list[Operation], barriers: tuple[str, ...]) -> list[Sources]:
    known = dict(zip(jaxpr.invars, roots, strict=True))

    def sources_of(atom: Any) -> Sources:
        return frozenset() if isinstance(atom, core.Literal) else known.get(atom, frozenset())

    for equation in jaxpr.eqns:
        sources = [sources_of(atom) for atom in equation.invars]
        merged = frozenset[int]().union(*sources)
        if not merged or equation.primitive.name in barriers:
            continue
        bodies = list(core.jaxprs_in_params(equation.params))
        if equation.primitive.name in _CALLS and len(bodies) == 1 and len(bodies[0].invars) == len(sources):
            known.update(zip(equation.outvars, _follow(bodies[0], sources, found, barriers), strict=True))
            continue
        found.append(Operation(equation, sources))
        for body in bodies:  # a loop may carry anything anywhere, except into its constants
            fixed = sources[_fixed_inputs(equation, body)]
            _follow(body, fixed + [merged] * (len(body.invars) - len(fixed)), found, barriers)
        known.update(dict.fromkeys(equation.outvars, merged))
    return [sources_of(atom) for atom in jaxpr.outvars]


def _fixed_inputs(equation: Any, body: Any) -> slice:
    """The inputs of an equation that reach the first inputs of this body unchanged."""
    name, params = equation.primitive.name, equation.params
    if name == "scan":  # jax 0.11 put a tree of (constants, carry, rows) in place of the count
        return slice(params["num_consts"] if "num_consts" in params else len(params["ft_in"].unpack()[0]))
    if name == "while":
        first = params["cond_nconsts"]
        return slice(first) if body is params["cond_jaxpr"].jaxpr else slice(first, first + params["body_nconsts"])
    return slice(1, None) if name == "cond" else slice(0)


def equations_in(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for body in core.jaxprs_in_params(equation.params):
            yield from equations_in(body)


def unfused(function: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """function(argument), finished before any use of it. On a CPU, only a branch reliably stops XLA's fusion."""
    if hardware.platform() != "cpu":  # a GPU asks the host which branch to take
        return function(argument)
    traced = Traced(function, argument)
    always = jax.lax.optimization_barrier(jnp.array(True))
    return jax.lax.cond(always, traced, lambda _: trees.zeros(traced.shapes), argument)


def read_apart(read: Callable[[Tree], Tree], table: Tree) -> Tree:
    """read(table), on any device. Fused into a kernel that runs after a write, it would make XLA copy the table."""
    return unfused(read, table) if hardware.platform() == "cpu" else jax.lax.optimization_barrier(read(table))


def without_derivative(function: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """function(argument) as a constant, also in what it closes over. So it may hold a host call or a while loop."""
    traced = Traced(function, argument)
    return traced(*jax.lax.stop_gradient((argument, traced.constants)))


def evaluate_with_ones(function: Callable[[Tree], Tree], like: Tree) -> Tree:
    """Runs a small probe now, even under jit, with ones for its argument and for any traced value that it closes over.

    The result is None if the probe cannot be run so.
    """

    def ones(leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.ones((), leaf.dtype), leaf.shape)

    argument = jax.tree.map(ones, like)
    try:
        traced = Traced(function, argument)
    except (TypeError, ValueError):  # it needs other shapes
        return None
    if traced.calls_host() or any(is_traced(constant) and is_key(constant) for constant in traced.constants):
        return None
    constants = [ones(constant) if is_traced(constant) else constant for constant in traced.constants]
    with jax.core.eval_context(), jax.transfer_guard("allow"):
        return jax.device_get(jax.jit(traced)(argument, constants))


def is_eager() -> bool:
    """Whether a call made now is outside `jit`, `vmap`, `grad` and the like, and may be compiled."""
    now = core.get_opaque_trace_state()
    with jax.core.eval_context():
        return now == core.get_opaque_trace_state() and not jax.config.jax_disable_jit  # type: ignore[attr-defined]
