"""Finds a compiled program again for a later call."""

import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxcso._backend import mesh, sharding
from jaxcso._core import hardware
from jaxcso._core.partition import Skeleton, Tree, is_array, is_traced, split
from jaxcso._tracing.program import Program
from jaxcso._tracing.traced import is_eager

_MOST_PROGRAMS = 16  # of one owner: a sweep makes an optimizer for each run, and executables exhaust a process


@jax.tree_util.register_static
class _Signature:
    """Stands for the types of some arguments under jax's settings of the moment, until `jax.clear_caches`."""


@jax.jit
def _signature(arguments: Tree) -> _Signature:
    """`jit` decides when a function must be traced again, and only then does this give a new object."""
    return _Signature()


class Programs(dict[Hashable, Program]):
    def __reduce__(self) -> tuple[Any, ...]:
        return Programs, ()  # a pickled estimator leaves its programs behind

    def find(
        self, label: Hashable, function: Callable[[Tree], Tree], example: Tree, devices: Mesh | None = None
    ) -> Program:
        """`label` must tell `function` from the others here."""
        leaves = jax.tree.leaves(example)
        placing = devices, mesh.free_axes(), hardware.platform(), *map(sharding.sharding_of, leaves)
        # A call takes a fifth of the time of `eval_shape`, but it runs on the arguments' devices.
        can_run = not any(placing[:2] + placing[3:]) and is_eager() and all(map(is_array, leaves))
        key = label, *placing, (_signature if can_run else _signature.eval_shape)(example)
        with mesh.taking(sharding.axes_of(example)):
            program = self.pop(key, None) or Program(function, example, devices)
        if not is_traced(program.data):  # a traced value must not outlive its transformation
            self[key] = program
        for oldest in list(self)[:-_MOST_PROGRAMS]:
            self.pop(oldest, None)
        return program

    def call(self, label: Hashable, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """function(*arguments), compiled unless it is part of a larger program. The trees may have any leaves."""
        if not is_eager():
            return function(*arguments)

        def on_arrays(given: tuple[Tree, Skeleton]) -> tuple[Tree, Skeleton]:
            return split(function(*given[1].fill(given[0])))

        given = split(arguments)
        floats, skeleton = self.find(label, on_arrays, given)(given)
        return skeleton.fill(floats)


def programs_of(owner: Any) -> Programs:
    """They are kept on an estimator, its maker or a problem. As a static argument of `jit` it would never be freed."""
    owner = getattr(owner, "__func__", owner)
    is_ours = any(kind.__module__.startswith("jaxcso.") for kind in type(owner).__mro__)
    if not (is_ours or isinstance(owner, types.FunctionType | functools.partial)):
        return Programs()  # a new attribute could break an object of the user's, such as a module
    return vars(owner).setdefault("_programs", Programs())
