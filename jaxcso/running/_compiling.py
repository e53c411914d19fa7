"""Compiles the parts of a loop."""

import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcso._backend import mesh, sharding
from jaxcso._backend.programs import programs_of
from jaxcso._core.partition import Skeleton, Static, Tree, is_traced
from jaxcso._tracing.program import Program, on_device
from jaxcso.running._items import Stack
from jaxcso.running._state import RunState
from jaxcso.running._step import Advanced, Chunk, Loop


@dataclasses.dataclass(frozen=True)
class Compiler:
    loop: Loop
    mesh: Mesh | None

    def starter(self, example: tuple[Tree, Skeleton, Stack | None]) -> Program:
        def start(arguments: tuple[Tree, Skeleton, Stack | None]) -> RunState:
            with mesh.taking(mesh.free_axes()):  # or a state might come out split, and pass for a parameter
                return sharding.sharded_like(self.loop.start(*arguments), example[0])

        return self.program("start", start, example)

    def advancer(
        self, example: tuple[RunState, Skeleton, jax.Array, Chunk], rows: int | None, length: int | None
    ) -> Program:
        def advance(arguments: tuple[Any, ...]) -> Advanced:
            state, *others = arguments
            # Inside `jit` the ambient mesh is abstract. This names its devices, whichever results the user keeps.
            state = dataclasses.replace(state, diverged_at=sharding.replicated(state.diverged_at, self.mesh))
            state, *reports = self.loop.advance(state, *others, rows=rows, length=length)
            # Traced parameters may be sharded without saying so.
            rest = None if self.mesh is None or is_traced(example) else NamedSharding(self.mesh, PartitionSpec())
            state = sharding.constrained(state, sharding.shardings_like(state, example[0]), rest)
            return Advanced(state, *sharding.replicated(reports, self.mesh))

        return self.program(("advance", self.loop.longest_block, rows, length), advance, example)

    def program(self, label: Hashable, function: Callable[[Tree], Tree], example: Tree) -> Program:
        """`label` must tell `function` from the loop's other ones."""
        loop, programs = self.loop, programs_of(self.loop.make_estimator or self.loop.estimator)
        # The maker is among them since methods of one class share their attributes, as a function and its wrapper do.
        functions = loop.make_estimator, loop.optimizer.init, loop.optimizer.update, loop.weights, loop.evaluate
        return programs.find((label, loop.output, *map(_weakly, functions)), function, example, self.mesh)

    def place(self, tree: Tree) -> Tree:
        return sharding.on_automatic_axes(jax.tree.map(lambda leaf: on_device(leaf, self.mesh), tree))


@contextlib.contextmanager
def using_mesh(given: Mesh | None, x: Tree) -> Iterator[Mesh | None]:
    """Makes the given mesh ambient, with automatic axes, or else that of x. Only an automatic one is yielded.

    On explicit axes the types keep the shardings, and the optimizer sees x as the user's code does.
    """
    chosen = sharding.mesh_of(x) if given is None else sharding.automatic(given)
    with contextlib.nullcontext() if chosen is None else mesh.entered(chosen), mesh.taking(sharding.axes_of(x)):
        yield chosen if isinstance(chosen, Mesh) and not sharding.is_explicit(chosen) else None


def _weakly(function: Any) -> Hashable:
    """A function as a key, which does not keep alive the traced values that it may close over."""
    try:
        reference = weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        hash(reference)
    except TypeError:
        return Static(function)
    return reference
