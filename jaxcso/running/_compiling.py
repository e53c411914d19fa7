"""Compiles a loop once for each kind of call."""

import collections
import contextlib
import dataclasses
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from jaxcso._backend.program import Program, on_device
from jaxcso._core.partition import Skeleton, Static, Tree, is_traced
from jaxcso._core.protocol import Estimator
from jaxcso.running._loop import Carry, Loop, Span

_PROGRAMS_PER_ESTIMATOR = 16

_cache: weakref.WeakKeyDictionary[Estimator, collections.OrderedDict[Hashable, Program]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Compiler:
    loop: Loop
    mesh: Mesh | None

    def _program(self, label: Hashable, function: Callable[[Tree], Tree], example: Tree) -> Program:
        """`label` must tell `function` from every other one made of this loop."""
        loop = self.loop
        leaves, structure = jax.tree.flatten(example)
        settings = (
            jax.enable_x64.value,
            jax.default_matmul_precision.value,
            jax.sharding.get_abstract_mesh(),
        )
        parts = (*map(_weakly, (*loop.optimizer, loop.weights, loop.evaluate)), loop.output, self.mesh)
        identity = (label, parts, settings, structure, tuple(map(jax.typeof, leaves)))
        programs = _cache.setdefault(loop.estimator, collections.OrderedDict())
        if identity in programs:
            programs.move_to_end(identity)
            return programs[identity]
        program = Program(function, example, self.mesh)
        if not is_traced(program.data):  # a traced value must not outlive its transformation
            programs[identity] = program
            if len(programs) > _PROGRAMS_PER_ESTIMATOR:
                programs.popitem(last=False)
        return program

    def starter(self, x: Tree, skeleton: Skeleton) -> Program:
        return self._program("start", lambda arguments: self.loop.start(*arguments), (x, skeleton))

    def advancer(self, example: tuple[Carry, Skeleton, jax.Array, Span], rows: int, length: int | None) -> Program:
        return self._program(
            ("advance", rows, length),
            lambda arguments: self.loop.advance(*arguments, rows=rows, length=length),
            example,
        )

    def place(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: on_device(leaf, self.mesh), tree)


@contextlib.contextmanager
def using_mesh(mesh: Mesh | None) -> Iterator[Mesh | None]:
    """Makes the mesh ambient, with automatic axes, inside `jit` or outside it."""
    if mesh is None:
        yield None
        return
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(jax.set_mesh(mesh))
        except ValueError:  # under a transformation
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        yield mesh


def _weakly(function: Any) -> Hashable:
    """A function as a cache key, which does not keep alive the traced values that it may close over."""
    try:
        reference = weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        hash(reference)
    except TypeError:
        return Static(function)
    return reference
