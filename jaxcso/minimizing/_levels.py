"""A sampled value, by multilevel Monte Carlo (Giles, 2008) on the jackknife.

Level 0 is the estimate at a few inner draws, and each further one is its refinement at twice as many. Draws go where they
lower the error most, and a level is added while the bias that is left matters.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxcso.minimizing._groups import Drawer, Group, Pool, Tail, measure
from jaxcso.minimizing._sampled import BUDGET_FOR_TOLERANCE, DEFAULT_BUDGET, _together
from jaxcso.minimizing._search import Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, REFINEMENT, Sampler, Source

_STRATA = 2
_CHUNKS = 512  # in a budget, up to the default one
_FEWEST_GROUPS, _FEWEST_POINTS = 8, 8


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


class Levels:
    def __init__(self, source: Source, search: Search, key: jax.Array) -> None:
        self.source, self.search, self.drawer = source, search, Drawer(key)
        self.tolerance = None if search.tolerance is None else float(search.tolerance[0])
        self.budget = search.budget or (DEFAULT_BUDGET if self.tolerance is None else BUDGET_FOR_TOLERANCE)
        self.strata = min(_STRATA, source.largest_block)
        self.levels: list[_Level] = []
        if (least := 2 * self._price(self.strata)) > self.budget:
            raise ValueError(
                f"budget is {self.budget:,}, too few draws to measure an error. Pass budget={least:.0f} or more."
            )

    def evaluate(self) -> str:
        import scipy.special

        search = self.search
        self._add_level()
        while True:
            means, variances, freedoms, draws = np.transpose([level.statistics() for level in self.levels])
            freedom = variances.sum() ** 2 / ((variances**2 / freedoms).sum() or 1) or 1
            noise = scipy.special.stdtrit(freedom, 0.975) * math.sqrt(variances.sum())
            bias, is_seen, is_endless = self._bias()
            lasting = abs(Pool(self.levels[-1].groups).lasting_bias()[0])
            search.value = float(means.sum())
            search.value_error = float(_together(noise, bias + lasting)) + 4 * search.coordinates.epsilon * abs(
                search.value
            )
            left, is_seasoned = self.budget - search.samples, len(self.levels[0].groups) >= 2 * _FEWEST_GROUPS
            work = np.sqrt(variances * draws).sum() ** 2  # the variance times the draws, if they are shared best
            goal = self.tolerance or 2 * math.sqrt(work / self.budget)
            if self.levels[0].tail.is_heavy(surely=True):
                fail("heavy_tail")
            if self.tolerance is not None and is_seasoned and not is_endless:
                if search.value_error <= self.tolerance:
                    return self._finish("tolerance", False)
                if (needed := 6 * work / max(self.tolerance - lasting, 1e-150) ** 2) > 3 * self.budget:
                    self._give_up(needed, lasting)
            block = 2 * self.levels[-1].block
            if (
                is_seen
                and bias > goal / 6
                and 0 < block <= self.source.largest_block
                and 2 * self._price(block) <= left
            ):
                self._add_level()
                continue
            worth = variances / draws
            worth[-1] *= 1 + 4 * (bias > goal / 4)  # a bias that is only noise shrinks with more draws there
            order = [self.levels[index] for index in ([0] if not is_seasoned else []) + list(np.argsort(-worth))]
            if (level := next((each for each in order if each.sampler.cost <= left), None)) is None:
                return self._finish("budget", is_endless and bias > noise)
            used = sum(len(group.places) for group in level.groups)
            most = math.inf if self.tolerance else self.budget / 32 / level.sampler.cost
            self._draw(level, max(1, int(min(used / 10, most, left / level.sampler.cost))))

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

    def _bias(self) -> tuple[float, bool, bool]:
        """Of the top level; whether it stands out from noise; and whether the levels hardly fall at all."""
        estimates = []
        for age, level in enumerate(self.levels[:-3:-1]):
            pool = Pool(level.groups)
            refinements = pool.terms[:, REFINEMENT]
            factor = pool.bias_per_refinement(pool.terms[:, CORRECTION], refinements)
            signal, noise = pool.square(refinements)
            decay = (factor / (1 + factor)) ** age
            estimates.append((factor * decay * abs(pool.mean(refinements)[0]), signal > 3 * noise, factor > 8))
        if self.levels[-1].block == self.source.largest_block:
            estimates = estimates[:1]
        # A top level with few points may miss a bias that the one below shows.
        return max(estimates)

    def _give_up(self, needed: float, lasting: float) -> None:
        assert self.tolerance is not None
        state = f"After {self.search.samples:,.0f} draws the error is {self.search.value_error:.2g}, for a tolerance of {self.tolerance:.2g}."
        if lasting >= self.tolerance:
            fail(
                "budget",
                message=f"{state} The stored inner samples leave a bias above it, which no draw removes. Raise tolerance.",
            )
        fail(
            "budget",
            message=f"{state} That needs about {needed:.1e} draws, and the budget is {self.budget:,}. Pass budget={needed:.1e}, or raise tolerance.",
        )

    def _finish(self, ended: str, is_endless: bool) -> str:
        if is_endless or self.levels[0].tail.is_heavy():
            fail("heavy_tail")
        if self.tolerance is not None and self.search.value_error > self.tolerance:
            self._give_up(1.5 * self.budget * (self.search.value_error / self.tolerance) ** 2, 0.0)
        return ended
