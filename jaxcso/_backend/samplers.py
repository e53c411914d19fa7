"""Finds samplers whose draws do not come from their key. Once compiled, they repeat one draw for ever."""

import contextvars
import functools
import numbers
from collections.abc import Callable
from typing import Any, ParamSpec

import chex
import jax

from jaxcso._core import checks
from jaxcso._core.partition import Tree, is_array
from jaxcso._tracing.questions import can_vary, have_same_constants
from jaxcso._tracing.traced import Traced

_Arguments = ParamSpec("_Arguments")
_MARK = "_jaxcso_deterministic"

# Set by a call, not kept as an attribute, so that it is seen through any function that wraps the sampler.
_constant_is_meant = contextvars.ContextVar("constant_is_meant", default=False)


def deterministic(sampler: Callable[_Arguments, Tree]) -> Callable[_Arguments, Tree]:
    """Marks a sampler that ignores its key on purpose, so that estimators do not refuse it.

    A sampler is traced, not called at each step. So NumPy's generator or ``next(loader)`` inside one gives the same
    draw for ever, and an estimator's ``init`` refuses any sampler whose result comes neither from its key nor
    from a traced value, such as an item of ``run(..., data=loader)``.

    A bilevel problem whose samplers are all marked counts as deterministic, so a line search can minimise it. That is
    the way to hand a task's data to a :class:`BlackBox`.

    Args:
        sampler: Any sampler of a problem, or of a builder in :mod:`jaxcso.problems`. Apply this outside ``jax.jit``.

    Example:
        With one outer point, the problem is a plain composition.

        >>> problem = jaxcso.CSOProblem(
        ...     sample_outer=jaxcso.deterministic(lambda key: jnp.ones(5)),
        ...     sample_inner=lambda key, xi: xi + jax.random.normal(key, (5,)),
        ...     inner=lambda x, xi, eta: eta @ x,
        ...     outer=lambda x, xi, mean: (mean - 1) ** 2,
        ... )
    """
    checks.instance("sampler", sampler, Callable, "a function whose first argument is a key")

    @functools.wraps(sampler)
    def marked(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Tree:
        _constant_is_meant.set(True)
        return sampler(*arguments, **options)

    marked.__dict__[_MARK] = True
    return marked


def draws_at_random(sampler: Any) -> bool:
    """Whether a sampler is given, and is not marked as deterministic."""
    return sampler is not None and not getattr(sampler, _MARK, False)


def require_fresh_draws(name: str, sample: Callable[[chex.PRNGKey], Tree] | None) -> None:
    """Refuses a sampler all or part of whose result would be frozen by compiling. It only traces."""
    if sample is not None and (cause := _frozen_part(sample)):
        raise ValueError(
            f"{name} {cause}, so every step would get the same draw. A sampler is traced once, and NumPy's generator "
            "or next(loader) inside it is not called again. Pass a loader as run(make_estimator, ..., data=loader), "
            "or draw with jax.random from the key, indexing an array if the data is stored. If a constant is meant, "
            "wrap the sampler in jaxcso.deterministic."
        )


def _frozen_part(sample: Callable[[chex.PRNGKey], Tree]) -> str | None:
    def trace() -> Traced:
        def arrays(key: chex.PRNGKey) -> list[Any]:  # a new function each time, or JAX would reuse the first trace
            return [leaf for leaf in jax.tree.leaves(sample(key)) if is_array(leaf) or isinstance(leaf, numbers.Number)]

        return Traced(arrays, jax.eval_shape(jax.random.key, 0))

    token = _constant_is_meant.set(False)
    try:
        first = trace()
        if _constant_is_meant.get() or first.calls_host() or not any(leaf.size for leaf in first.shapes):
            return None
        if not can_vary(first):
            return "returns a value that does not depend on its key"
        repeats = have_same_constants(first, trace())
    except jax.errors.JAXTypeError:  # it reads its key on the host, which works outside jit and is refused inside
        return None
    finally:
        _constant_is_meant.reset(token)
    if repeats:
        return None
    return "takes part of its result from something other than its key, which changes from call to call"
