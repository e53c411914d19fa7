"""Compiles a loop once for each kind of call."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.sharding import AxisType, Mesh

from jaxcso._backend.program import Program, on_device
from jaxcso._core.partition import Skeleton, Static, Tree, is_traced
from jaxcso._core.protocol import Estimator
from jaxcso.running._items import Stack
from jaxcso.running._loop import Carry, Loop, Span

_PROGRAMS_PER_ESTIMATOR = 16

Programs = collections.OrderedDict[Hashable, Program]


@jax.tree_util.register_static
class _Settings:
    """Stands for all of jax's settings, and lives until `jax.clear_caches`."""


@jax.jit
def _current_settings() -> _Settings:
    """`jit` traces this again exactly when it would trace anything again, and so gives a new object."""
    return _Settings()


class _Cache(weakref.WeakKeyDictionary[_Settings, Programs]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Cache, ()  # a pickled estimator leaves its programs behind


def programs_of(owner: Estimator | Callable[[Tree], Estimator]) -> Programs:
    """They are kept on the estimator or its maker, so that it can be freed even if they refer back to it."""
    owner = getattr(owner, "__func__", owner)
    if not isinstance(owner, Estimator | types.FunctionType | functools.partial):
        return Programs()  # a new attribute could break an object of the user's, such as a module
    cache = vars(owner).setdefault("_programs", _Cache())
    return cache.setdefault(_current_settings.eval_shape(), Programs())


@dataclasses.dataclass(frozen=True)
class Compiler:
    loop: Loop
    mesh: Mesh | None

    def program(self, label: Hashable, function: Callable[[Tree], Tree], example: Tree) -> Program:
        """`label` must tell `function` from every other one made of the same estimator."""
        leaves, structure = jax.tree.flatten(example)
        # Methods of one class share their attributes, and so do a function and its wrapper.
        maker = self.loop.make_estimator
        identity = (label, weakly(maker), self.mesh, structure, tuple(map(jax.typeof, leaves)))
        programs = self._programs
        if identity in programs:
            programs.move_to_end(identity)
            return programs[identity]
        program = Program(function, example, self.mesh)
        if not is_traced(program.data):  # a traced value must not outlive its transformation
            programs[identity] = program
            if len(programs) > _PROGRAMS_PER_ESTIMATOR:
                programs.popitem(last=False)
        return program

    def starter(self, example: tuple[Tree, Skeleton, Stack | None]) -> Program:
        return self.program(("start", self._parts()), lambda arguments: self.loop.start(*arguments), example)

    def advancer(
        self, example: tuple[Carry, Skeleton, jax.Array, Span, Stack | None], rows: int, length: int | None
    ) -> Program:
        return self.program(
            ("advance", self._parts(), self.loop.longest_block, rows, length),
            lambda arguments: self.loop.advance(*arguments, rows=rows, length=length),
            example,
        )

    def place(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda leaf: on_device(leaf, self.mesh), tree)

    @functools.cached_property
    def _programs(self) -> Programs:
        return programs_of(self.loop.make_estimator or self.loop.estimator)

    def _parts(self) -> Hashable:
        loop = self.loop
        return *map(weakly, (loop.optimizer.init, loop.optimizer.update, loop.weights, loop.evaluate)), loop.output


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


def weakly(function: Any) -> Hashable:
    """A function as a cache key, which does not keep alive the traced values that it may close over."""
    try:
        reference = weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        hash(reference)
    except TypeError:
        return Static(function)
    return reference
