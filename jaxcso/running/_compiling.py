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
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxcso._backend import mesh, sharding
from jaxcso._core import hardware
from jaxcso._core.partition import Skeleton, Static, Tree, is_traced
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.program import Program, on_device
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
        """One whose results are on every device. `label` must tell `function` from the estimator's other ones."""
        return self._cached(label, lambda argument: sharding.replicated(function(argument), self.mesh), example)

    def _cached(self, label: Hashable, function: Callable[[Tree], Tree], example: Tree) -> Program:
        leaves, structure = jax.tree.flatten(example)
        # Methods of one class share their attributes, and so do a function and its wrapper.
        maker = self.loop.make_estimator
        kinds = tuple((jax.typeof(leaf), sharding.sharding_of(leaf)) for leaf in leaves)
        identity = (label, weakly(maker), self.mesh, mesh.free_axes(), hardware.platform(), structure, kinds)
        programs = self._programs
        if identity in programs:
            programs.move_to_end(identity)
            return programs[identity]
        with mesh.taking(sharding.axes_of(example)):
            program = Program(function, example, self.mesh)
        if not is_traced(program.data):  # a traced value must not outlive its transformation
            programs[identity] = program
            if len(programs) > _PROGRAMS_PER_ESTIMATOR:
                programs.popitem(last=False)
        return program

    def starter(self, example: tuple[Tree, Skeleton, Stack | None]) -> Program:
        def start(arguments: tuple[Tree, Skeleton, Stack | None]) -> Carry:
            with mesh.taking(mesh.free_axes()):  # or a state might come out split, and pass for a parameter
                return sharding.sharded_like(self.loop.start(*arguments), example[0])

        return self._cached(("start", self._parts()), start, example)

    def advancer(
        self, example: tuple[Carry, Skeleton, jax.Array, Span, Stack | None], rows: int | None, length: int | None
    ) -> Program:
        def advance(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            carry, chosen, *reports = self.loop.advance(*arguments, rows=rows, length=length)
            shardings = sharding.shardings_like((carry, chosen), (example[0], example[0].params))
            # Traced parameters may be sharded without saying so.
            rest = None if self.mesh is None or is_traced(example) else NamedSharding(self.mesh, PartitionSpec())
            return *sharding.constrained((carry, chosen), shardings, rest), *sharding.replicated(reports, self.mesh)

        return self._cached(("advance", self._parts(), self.loop.longest_block, rows, length), advance, example)

    def place(self, tree: Tree) -> Tree:
        return sharding.on_automatic_axes(jax.tree.map(lambda leaf: on_device(leaf, self.mesh), tree))

    @functools.cached_property
    def _programs(self) -> Programs:
        return programs_of(self.loop.make_estimator or self.loop.estimator)

    def _parts(self) -> Hashable:
        loop = self.loop
        return *map(weakly, (loop.optimizer.init, loop.optimizer.update, loop.weights, loop.evaluate)), loop.output


@contextlib.contextmanager
def using_mesh(given: Mesh | None, x: Tree) -> Iterator[Mesh | None]:
    """Makes the given mesh ambient, with automatic axes, or else that of x. Only an automatic one is yielded.

    On explicit axes the types keep the shardings, and the optimizer sees x as the user's code does.
    """
    chosen = sharding.mesh_of(x) if given is None else sharding.automatic(given)
    with contextlib.nullcontext() if chosen is None else mesh.entered(chosen), mesh.taking(sharding.axes_of(x)):
        yield chosen if isinstance(chosen, Mesh) and not sharding.is_explicit(chosen) else None


def weakly(function: Any) -> Hashable:
    """A function as a cache key, which does not keep alive the traced values that it may close over."""
    try:
        reference = weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        hash(reference)
    except TypeError:
        return Static(function)
    return reference
