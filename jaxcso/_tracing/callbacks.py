"""Keeps jax's caches from holding a program's host callbacks.

Those caches hold a jaxpr for as long as its function lives, out of the garbage collector's sight. A callback that
refers back to the owner of the program, as a method given to `BlackBox` does, would keep all of them for ever.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


class _Borrowed:
    """Calls a callback that `Callbacks` owns."""

    def __init__(self, owner: "Callbacks", index: int) -> None:
        self._owner, self._index = weakref.ref(owner), index
        self.kept: Callbacks | None = None

    def __call__(self, *arguments: Any) -> Any:
        owner = self._owner()
        assert owner is not None
        return owner.functions[self._index](*arguments)


class Callbacks:
    """Owns the callbacks of a jaxpr, which only borrows them."""

    def __init__(self) -> None:
        self.functions: list[Callable[..., Any]] = []
        self._borrowed: list[_Borrowed] = []

    def take_from(self, jaxpr: Any) -> Any:
        return self._rewrite(jaxpr, {})

    def keep_with_jaxpr(self) -> None:
        """For a jaxpr that has become part of a user's own program, which may outlive this object."""
        for borrowed in self._borrowed:
            borrowed.kept = self

    def _rewrite(self, jaxpr: Any, done: dict[int, Any]) -> Any:
        if id(jaxpr) not in done:  # a body used twice must stay one object, to be lowered once
            if getattr(jaxpr, "jaxpr", jaxpr) is not jaxpr:
                done[id(jaxpr)] = jaxpr.replace(jaxpr=self._rewrite(jaxpr.jaxpr, done))
            else:
                done[id(jaxpr)] = jaxpr.replace(eqns=[self._rewrite_equation(old, done) for old in jaxpr.eqns])
        return done[id(jaxpr)]

    def _rewrite_equation(self, equation: Any, done: dict[int, Any]) -> Any:
        params = dict(equation.params)
        if equation.primitive.name in ("pure_callback", "io_callback"):
            self._borrowed.append(_Borrowed(self, len(self.functions)))
            self.functions.append(params["callback"])
            params["callback"] = self._borrowed[-1]
        for name, value in equation.params.items():
            if any(isinstance(leaf, _JAXPRS) for leaf in (value if isinstance(value, tuple) else [value])):
                params[name] = jax.tree.map(lambda body: self._rewrite(body, done), value)
        return equation.replace(params=params)
