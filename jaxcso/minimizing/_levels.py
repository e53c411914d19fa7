"""A sampled value, by multilevel Monte Carlo (Giles, 2008) on the jackknife.

Level 0 is the estimate at a few inner draws, and each further one is its refinement at twice as many. Draws go where
they lower the error most, and a level is added while the bias that is left matters.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxcso.minimizing._groups import Drawer, Group, Pool, Tail, bound, measure, quantile
from jaxcso.minimizing._search import DEFAULT_BUDGET, Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, REFINEMENT, Sampler, Source

_STRATA = 2
_CHUNKS = 512  # in a budget, up to the default one
_FEWEST_GROUPS, _FEWEST_POINTS = 8, 8
_ENDLESS = 8  # times the last refinement, for a bias that hardly falls from level to level


class _Bias(NamedTuple):
    size: float
    is_seen: bool  # above the noise
    is_endless: bool


@dataclasses.dataclass
class _Level:
    block: int
    term: int
    sampler: Sampler
    groups: list[Group] = dataclasses.field(default_factory=list)
    tail: Tail = dataclasses.field(default_factory=Tail)

    def statistics(self) -> tuple[float, float, float, float]:
        """The mean, its variance, the degrees of freedom of that, and the draws."""
        pool = Pool(self.groups)
        rows = pool.terms[:, self.term]
        return pool.mean(rows)[0], pool.square(rows)[1], pool.freedom, pool.chunks * self.sampler.cost

    def bias(self, levels_above: int) -> _Bias:
        """That is left when there are so many."""
        pool = Pool(self.groups)
        refinements = pool.terms[:, REFINEMENT]
        factor, (signal, noise) = (
            pool.bias_per_refinement(pool.terms[:, CORRECTION], refinements),
            pool.square(refinements),
        )
        size = factor * (factor / (1 + factor)) ** levels_above * abs(pool.mean(refinements)[0])
        return _Bias(size, signal > 3 * noise, factor > _ENDLESS)


class Levels:
    def __init__(self, source: Source, search: Search, key: jax.Array) -> None:
        self.source, self.search, self.drawer, self.budget = source, search, Drawer(key), search.sampling_budget()
        self.tolerance = None if search.tolerance is None else float(search.tolerance[0])
        self.strata = min(_STRATA, source.largest_block)
        self.levels: list[_Level] = []
        if (least := 2 * self._price(self.strata)) > self.budget:
            raise ValueError(f"budget is {self.budget:,}, too few draws for an error. Pass budget={least:.0f} or more.")

    def evaluate(self) -> None:
        search, tolerance = self.search, self.tolerance
        self._add_level()
        while True:
            means, variances, freedoms, draws = np.transpose([level.statistics() for level in self.levels])
            freedom = 1 / ((variances / (variances.sum() or 1)) ** 2 / freedoms).sum() if variances.any() else 1
            noise, bias = quantile(freedom) * math.sqrt(variances.sum()), self._bias()
            lasting, left = abs(Pool(self.levels[-1].groups).lasting_bias()[0]), self.budget - search.samples
            search.value = float(means.sum())
            search.value_error = float(
                bound(noise, bias.size + lasting) + 4 * search.coordinates.epsilon * abs(means[0])
            )
            work = np.sqrt(variances * draws).sum() ** 2  # the variance times the draws, if they are shared best
            goal = tolerance or 2 * math.sqrt(work / self.budget)
            is_seasoned, block = len(self.levels[0].groups) >= 2 * _FEWEST_GROUPS, 2 * self.levels[-1].block
            if self.levels[0].tail.is_heavy(surely=True):
                fail("heavy_tail")
            if tolerance is not None and is_seasoned and not bias.is_endless:
                if search.value_error <= tolerance:
                    break
                needed = 6 * work / (tolerance**2 - 4 * lasting**2) if 2 * lasting < tolerance else math.inf
                if needed > 3 * self.budget:
                    self._give_up(needed)
            can_deepen = 0 < block <= self.source.largest_block and 2 * self._price(block) <= left
            if bias.is_seen and bias.size > goal / 6 and can_deepen:
                self._add_level()
                continue
            if bias.is_endless and bias.size > max(goal, noise) and not can_deepen:
                fail("heavy_tail")
            worth = variances / draws
            worth[-1] *= 1 + 4 * (bias.size > goal / 4)  # a bias that is only noise shrinks with more draws there
            order = [self.levels[index] for index in [0] * (not is_seasoned) + list(np.argsort(-worth))]
            if (level := next((each for each in order if each.sampler.cost <= left), None)) is None:
                break
            used, cost = sum(len(group.places) for group in level.groups), level.sampler.cost
            self._draw(level, max(1, int(min(used / 10, (left if tolerance else min(left, self.budget / 32)) / cost))))
        if self.levels[0].tail.is_heavy():
            fail("heavy_tail")
        if tolerance is not None and search.value_error > tolerance:
            self._give_up(1.5 * self.budget * (search.value_error / tolerance) ** 2)

    def _bias(self) -> _Bias:
        """A top level with few points may miss a bias that the one below shows."""
        return max(level.bias(above) for above, level in enumerate(self.levels[:-3:-1]))

    def _points(self, block: int) -> int:
        share = min(self.budget, DEFAULT_BUDGET) / _CHUNKS / self.source.cost(block)
        return 2 ** int(math.log2(max(share, _FEWEST_POINTS if block else 1)))

    def _price(self, block: int) -> float:
        return _FEWEST_GROUPS * self._points(block) * self.source.cost(block)

    def _add_level(self) -> None:
        block = 2 * self.levels[-1].block if self.levels else self.strata
        sampler = self.source.sampler(self.drawer.key, self._points(block), block, self.strata)
        self.levels.append(_Level(block, REFINEMENT if self.levels else ESTIMATE, sampler))
        for _ in range(_FEWEST_GROUPS):
            self._draw(self.levels[-1], 1)

    def _draw(self, level: _Level, chunks: int) -> None:
        group = measure(level.sampler, self.drawer.places(level.sampler, chunks), self.search.x, level.tail)
        self.search.spend(chunks * level.sampler.cost)
        if group.doubts:
            fail(*group.doubts, first="The objective fails at x.")
        level.groups.append(group)

    def _give_up(self, needed: float) -> None:
        state = f"the value has an error of {self.search.value_error:.2g}, for a tolerance of {self.tolerance:.2g}"
        self.search.fail_for_budget(state, needed)
