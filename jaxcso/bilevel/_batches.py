"""The batches of a step, by name."""

import dataclasses
import functools
import types
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._core import checks
from jaxcso._core.protocol import Doubts
from jaxcso.bilevel._indexed import Indexed, require_step, runs_out
from jaxcso.bilevel._problem import Batch, BilevelProblem


class NamedBatches(types.SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"This step's batches are {', '.join(vars(self))}, and none is called {name}. "
            f'Ask for it with batches={{"{name}": Batches("inner")}}, or "outer".'
        )


@dataclasses.dataclass(frozen=True)
class Batches:
    """Asks for batches from one of a bilevel problem's samplers, fresh at each step.

    Without that sampler each batch is ``None``, and none is drawn.

    Attributes:
        level: ``"inner"`` or ``"outer"``.
        count: ``None`` for one batch. A number gives a sequence, whose ``take(index)`` accepts a traced index, which
            you must keep below ``count``. ``info.samples`` counts all of them, taken or not.

    Example:
        >>> batches = {"hessian": jaxcso.extend.Batches("inner", 10), "cross_term": jaxcso.extend.Batches("inner")}
    """

    level: str
    count: int | None = None

    def __post_init__(self) -> None:
        checks.choice("level", self.level, ("inner", "outer"))
        object.__setattr__(self, "count", checks.optional_count("count", self.count))


@dataclasses.dataclass(frozen=True)
class Stream:
    """One named use of a sampler."""

    sampler: Any
    wanted: Batches

    @classmethod
    def of(cls, problem: BilevelProblem, wanted: Batches) -> "Stream":
        return cls(problem.sample_inner if wanted.level == "inner" else problem.sample_outer, wanted)

    @property
    def count(self) -> int:
        return self.wanted.count or 1

    @property
    def samples(self) -> int:
        return 0 if self.sampler is None else self.count

    @property
    def is_indexed(self) -> bool:
        return isinstance(self.sampler, Indexed)

    def draw(self, key: chex.PRNGKey) -> Draws | jax.Array | None:
        """An indexed sampler's batches wait for the state, so its draw is only the seed of a sequence."""
        if self.is_indexed:
            return jax.random.bits(key, (2,), jnp.uint32)
        return None if self.sampler is None else batching.draw_many(self.sampler, key, self.count)

    def doubts(self, age: chex.Numeric = 0, *, lasts: bool = False) -> Doubts:
        """Whether an indexed sequence has run out. One that would never move on is refused."""
        if not self.is_indexed:
            return {}
        if lasts or self.count > 1:
            require_step(f"sample_{self.wanted.level}", self.sampler)
        ended = runs_out(self.sampler, (age + 1) * self.count - 1)
        return {} if ended is None else {"batches_ended": ended}

    def fresh(self, key: chex.PRNGKey) -> LazyStack:
        return self.read(self.draw(key))

    def read(self, draws: Draws | jax.Array | None, age: chex.Numeric = 0) -> LazyStack:
        """`age` is the number of outer steps that an indexed sequence has served."""
        if draws is None:
            batches = LazyStack.given(None, self.count)
        elif isinstance(draws, Draws):
            batches = LazyStack.drawn(self.sampler, draws, self.count)
        else:
            sample = functools.partial(self.sampler.sample, jax.random.wrap_key_data(draws, impl="threefry2x32"))
            batches = LazyStack.computed(lambda i: sample(jnp.asarray(age * self.count + i, jnp.int32)), self.count)
        return LazyStack.computed(lambda index: mesh.shard_rows(batches.take(self._checked(index))), self.count)

    def _checked(self, index: Any) -> Any:
        if isinstance(index, int | np.integer) and not 0 <= index < self.count:
            raise IndexError(
                f"take got the index {index}, and the sequence has {self.count} batches. "
                f"Pass 0 to {self.count - 1}, or ask Batches for a larger count."
            )
        return index


def start_key(first_stream_key: chex.PRNGKey) -> chex.PRNGKey:
    """The key of `sample_init`. No batch has this number."""
    return jax.random.fold_in(first_stream_key, np.uint32(2**32 - 1))


def by_key_alone(sampler: Any) -> Any:
    """Any sampler as a function of a key, to look at typical batches."""
    if not isinstance(sampler, Indexed):
        return sampler

    def sample(key: chex.PRNGKey) -> Batch:
        sequence_key, step_key = jax.random.split(key)
        return sampler.sample(sequence_key, jax.random.randint(step_key, (), 0, 64, jnp.int32))

    return sample
