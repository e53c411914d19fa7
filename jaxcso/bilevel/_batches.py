"""The batches of a step, by name."""

import dataclasses
import types
from typing import Any, TypeAlias

import chex

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import Draws, LazyStack
from jaxcso._core import checks
from jaxcso.bilevel._problem import BilevelProblem

NamedBatches: TypeAlias = types.SimpleNamespace


@dataclasses.dataclass(frozen=True)
class Batches:
    """Asks for batches from one of a bilevel problem's samplers, fresh at each step.

    Without that sampler each batch is ``None``, and none is drawn.

    Attributes:
        level: ``"inner"`` or ``"outer"``.
        count: ``None`` for one batch. A number gives a sequence, whose ``take(index)`` accepts a traced index.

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

    def draw(self, key: chex.PRNGKey) -> Draws | None:
        return None if self.sampler is None else batching.draw_many(self.sampler, key, self.count)

    def fresh(self, key: chex.PRNGKey) -> LazyStack:
        return self.read(self.draw(key))

    def read(self, draws: Draws | None) -> LazyStack:
        if draws is None:
            return LazyStack.given(None, self.count)
        batches = LazyStack.drawn(self.sampler, draws, self.count)
        return LazyStack.computed(lambda index: mesh.shard_rows(batches.take(index)), self.count)
