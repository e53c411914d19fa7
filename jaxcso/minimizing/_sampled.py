"""Minimises a sampled objective.

A pilot on a fixed sample gives x and a Hessian. Then each fresh group of draws is used once: its gradient joins a mean,
and x moves to where the model of that mean is least. The groups' scatter is the noise.
"""

import math

import jax
import numpy as np

from jaxcso.minimizing._descent import Unbounded
from jaxcso.minimizing._fit import Errors, Fit
from jaxcso.minimizing._groups import Drawer, Group, Tail, measure
from jaxcso.minimizing._pilot import PARTS, Model, Sample
from jaxcso.minimizing._search import DEFAULT_BUDGET, FLAT, Search, fail
from jaxcso.minimizing._sources import Place, Source

MOST_ENTRIES = 1000
_CHUNKS = 256  # in a budget, up to the default one
_FEWEST_GROUPS = 28  # of the largest size, in a budget
_FIRST_BLOCK = 4
_POINTS_PER_ENTRY = 10  # in the pilot
_RADIUS = 4  # of a step, in chords


class Sampled:
    def __init__(self, source: Source, search: Search, key: jax.Array) -> None:
        self.source, self.search, self.size, self.drawer = source, search, search.coordinates.size, Drawer(key)
        if self.size > MOST_ENTRIES:
            raise ValueError(
                f"x0 has {self.size:,} entries, and a sampled problem may have {MOST_ENTRIES:,}, since minimize forms "
                "its Hessian. Use jaxcso.run(estimator, optax.adam(rate), x0, key=key, steps=steps), with an estimator "
                "such as jaxcso.bsgd(problem, inner_samples=32)."
            )
        self.budget, self.fewest_points = search.sampling_budget(), max(_POINTS_PER_ENTRY * self.size, 8 * PARTS)
        block = min(_FIRST_BLOCK, source.largest_block)
        while block > 1 and 8 * self.fewest_points * source.cost(block) > self.budget:
            block //= 2
        if (least := 4 * self.fewest_points * source.cost(block)) > self.budget:
            raise ValueError(
                f"budget is {self.budget:,}, too few draws to measure an error in {self.size:,} entries. Pass "
                f"budget={least:.0f} or more."
            )
        self._use(block)
        self._least_block = 1  # one that has been left for a larger one is not tried again

    def minimise(self) -> str:
        search, radius, next_look, errors = self.search, _RADIUS, 0.0, None
        self._pilot()
        while True:
            if len(self.groups) >= PARTS:
                fit = Fit(self.groups, self.model, search.region, search.x)
                distance = self.model.distance(step := fit.target - search.x)
                x = search.x + step * min(1, radius / (distance or 1))
                search.x, search.value = search.coordinates.rounded(search.region.nearest(x)), fit.value(x)
                is_last, is_look = self._left() < self.sampler.cost, search.samples >= next_look
                if distance > radius:
                    radius, errors, search.error, search.value_error = 2 * radius, None, search.unknown(), np.inf
                elif errors is None or is_last or is_look or (search.tolerance is not None and self.size <= 32):
                    radius, errors = _RADIUS, fit.errors(search.coordinates.epsilon)
                    search.error, search.value_error = errors.total, errors.of_value
                search.record(fit.gradient(x))
                if is_last or (search.is_within_tolerance() and len(fit.pool.weights) >= 2 * PARTS):
                    return self._finish()
                if is_look:
                    next_look = 1.4 * search.samples
                    try:
                        self._look(fit, errors)
                    except Unbounded:
                        fail("unbounded")
            self._draw_group()

    def _left(self) -> float:
        return self.budget - self.search.samples

    def _use(self, block: int) -> None:
        """Begins the mean again, with this many inner draws in a block."""
        points = 2 ** round(math.log2(max(min(self.budget, DEFAULT_BUDGET) / _CHUNKS / self.source.cost(block), 1)))
        points = max(points, min(math.ceil(self.fewest_points / PARTS), 128))
        self.block, self.sampler = block, self.source.sampler(self.drawer.key, points, block)
        self.groups: list[Group] = []
        self.tail, self._fewest_chunks = Tail(), math.ceil(self.fewest_points / PARTS / points)

    def _blocks(self) -> list[int]:
        """The others for which the draws that are left pay."""
        if self._left() < min(self.budget, DEFAULT_BUDGET) / 8:
            return []
        blocks = (2**power for power in range(self.source.largest_block.bit_length()))
        blocks = (block for block in blocks if self._least_block <= block <= 16 * self.block)
        return [block for block in blocks if 3 * self.fewest_points * self.source.cost(block) <= self._left()]

    def _pilot(self) -> None:
        search, start = self.search, self.search.x
        while True:
            parts = [self.drawer.places(self.sampler, self._fewest_chunks) for _ in range(PARTS)]
            self.sample = Sample(self.sampler, parts, search)
            search.spend(self.sample.cost)
            try:
                self._start_from(self.sample.minimise(start))
                break
            except Unbounded:  # so may be the mean of a few inner draws, where the objective is not
                self._least_block = 2 * self.block
                if not (blocks := self._blocks()) or self.block > 16 * _FIRST_BLOCK:
                    fail("unbounded")
                self._use(blocks[-1])
        search.measure_hessian = lambda x: self.sample.hessian(x, self.model)

    def _draw_group(self) -> None:
        """Groups grow with the mean, since a larger Latin hypercube has less noise for each draw."""
        search, used, left = self.search, sum(len(group.places) for group in self.groups), self._left()
        most = math.inf if search.tolerance is not None else (used + left / self.sampler.cost) / _FEWEST_GROUPS
        chunks = max(1, int(min(max(used // 10, self._fewest_chunks), most, left / self.sampler.cost)))
        group = measure(self.sampler, self.drawer.places(self.sampler, chunks), search.x, self.tail)
        search.spend(chunks * self.sampler.cost)
        if group.doubts:  # x may have left the domain. To leave the draws out would be a bias.
            if not (again := measure(self.sampler, group.places, self.model.centre, self.tail)).doubts:
                search.x, group = self.model.centre, again
            else:
                fail(*group.doubts, first="The objective fails on some draws.")
        self.groups.append(group)

    def _look(self, fit: Fit, errors: Errors | None) -> None:
        """Now and then: give up early, measure the curvature anew, or change the inner draws."""
        search, points = self.search, fit.pool.chunks * self.sampler.points
        if self.tail.is_heavy(surely=True):
            fail("heavy_tail")
        if self._measure_curvature_anew(fit):
            fit = Fit(self.groups, self.model, search.region, search.x)
        needed = (
            None if errors is None or search.tolerance is None else self._draws_needed(fit, errors, search.tolerance)
        )
        left = min(self._left(), (needed or math.inf) - search.samples)
        blocks = self._blocks()
        if blocks and (block := fit.best_block(self.block, blocks, self.source.cost, points, left)) != self.block:
            self._least_block = block
            self._use(block)
        elif needed is not None and len(fit.pool.weights) >= 2 * PARTS:
            is_flat = math.isinf(search.furthest_from_tolerance()[0])
            if search.samples > min(self.budget / 4, 4 * DEFAULT_BUDGET) if is_flat else needed > 3 * self.budget:
                self._give_up(needed)

    def _measure_curvature_anew(self, fit: Fit) -> bool:
        """On the latest draws, if x has left the model. A hazy model is replaced by a pilot on all the draws."""
        search, model, places = self.search, self.model, [place for group in self.groups for place in group.places]
        drawn, is_cheap = (
            len(places) * self.sampler.cost,
            len(places) * self.sampler.cost * self.size <= 20 * self.budget,
        )
        is_due = drawn >= 3 * self.sample.cost or self.sample.sampler is not self.sampler
        if model.is_hazy and is_due and is_cheap:
            self.sample = Sample(self.sampler, _dealt(self.groups), search)
            self._start_from(self.sample.minimise(search.x, model))
            return True
        is_released = (model.held & ~search.region.held(search.x, fit.gradient(search.x))).any()
        if not (is_released or model.distance(search.x - model.centre) > 2):
            return False
        count = max(PARTS * self._fewest_chunks, round(self.sample.cost / self.sampler.cost))
        sample = Sample(self.sampler, [places[-count:][part::PARTS] for part in range(PARTS)], search)
        if is_sound := not sample.at(search.x).doubts:
            self.sample, self.model = sample, sample.model(search.x, model)
        return is_sound

    def _start_from(self, model: Model) -> None:
        """The pilot's draws count too, as groups at its minimiser."""
        self.model, self.search.x, self.tail = model, model.centre, Tail()
        self.groups = self.sample.groups(model.centre, self.tail)

    def _draws_needed(self, fit: Fit, errors: Errors, tolerance: np.ndarray) -> float:
        """If the noise goes on falling like the root of the draws."""
        if (errors.lasting * 2 >= tolerance).any():
            return math.inf
        ratio = (errors.noise / np.sqrt(tolerance**2 - 4 * errors.lasting**2)).max()
        return self.search.samples + fit.pool.chunks * self.sampler.cost * max(1.5 * ratio**2 - 1, 0.5)

    def _give_up(self, needed: float) -> None:
        ratio, state = self.search.furthest_from_tolerance()
        self.search.fail_for_budget(state, needed, FLAT if math.isinf(ratio) else "")

    def _finish(self) -> str:
        search = self.search
        if self.tail.is_heavy():
            fail("heavy_tail")
        if search.tolerance is not None and not search.is_within_tolerance():
            self._give_up(1.5 * self.budget * search.furthest_from_tolerance()[0] ** 2)
        return "budget" if search.tolerance is None else "tolerance"


def _dealt(groups: list[Group]) -> list[list[Place]]:
    """Whole groups, which are independent, in parts of about equal size."""
    parts: list[list[Place]] = [[] for _ in range(PARTS)]
    for group in sorted(groups, key=lambda group: -len(group.places)):
        min(parts, key=len).extend(group.places)
    return parts
