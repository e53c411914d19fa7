"""Minimises a sampled objective.

A pilot on a fixed sample gives x and a Hessian B. Then each fresh group of draws is used once. Its gradient, carried to
the current x by B, joins a mean, and x moves to where the model of that mean is least. The groups' scatter is the noise.
"""

import dataclasses
import math

import jax
import numpy as np

from jaxcso.minimizing._descent import Unbounded
from jaxcso.minimizing._groups import Drawer, Group, Pool, Tail, measure
from jaxcso.minimizing._pilot import PARTS, Model, Sample
from jaxcso.minimizing._search import Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, INNER_NOISE, REFINEMENT, Source

MOST_ENTRIES = 1000
DEFAULT_BUDGET, BUDGET_FOR_TOLERANCE = 10**6, 10**8
_CHUNKS = 256  # in a budget, up to the default one
_FIRST_BLOCK = 4
_POINTS_PER_ENTRY = 10  # in the pilot


@dataclasses.dataclass(frozen=True)
class _Fit:
    """What the groups say, in the model. Gradients are at the current x."""

    pool: Pool
    target: np.ndarray
    gradient: np.ndarray
    gradients: np.ndarray
    offsets: np.ndarray  # of the target from where each group was measured


class Sampled:
    def __init__(self, source: Source, search: Search, key: jax.Array) -> None:
        self.source, self.search, self.region, self.size = source, search, search.region, search.coordinates.size
        if self.size > MOST_ENTRIES:
            raise ValueError(
                f"x0 has {self.size:,} entries, and a sampled problem may have {MOST_ENTRIES:,}, since minimize forms its "
                "Hessian. Use jaxcso.run(estimator, optax.adam(rate), x0, key=key, steps=steps), with an estimator such as "
                "jaxcso.bsgd(problem, inner_samples=32)."
            )
        self.budget = search.budget or (DEFAULT_BUDGET if search.tolerance is None else BUDGET_FOR_TOLERANCE)
        self.drawer, self.scale = Drawer(key), min(self.budget, DEFAULT_BUDGET)
        self.fewest_points = max(_POINTS_PER_ENTRY * self.size, 4 * PARTS)
        self.groups: list[Group] = []
        block = min(_FIRST_BLOCK, source.largest_block)
        while block > 1 and 8 * self.fewest_points * source.cost(block) > self.budget:
            block //= 2
        if (least := 4 * self.fewest_points * source.cost(block)) > self.budget:
            raise ValueError(
                f"budget is {self.budget:,}, too few draws to measure an error in {self.size:,} entries. Pass budget={least:.0f} or more."
            )
        self._use(block)
        if search.bar is not None and search.tolerance is None:
            search.bar.reset(self.budget)

    def minimise(self) -> str:
        search = self.search
        self._pilot()
        radius, failures, next_look = 4.0, 0, 0.0
        while True:
            if len(self.groups) >= PARTS:
                fit = self._fit()
                distance = self.model.distance(fit.target - search.x)
                is_settled, is_last = distance <= radius, self._left() < self.sampler.cost
                step = (fit.target - search.x) * min(1, radius / (distance or 1))
                radius = 4.0 if is_settled else 2 * radius
                is_look = is_last or search.samples >= next_look
                self._report(
                    fit, step, with_errors=is_settled and (is_look or self.size <= 32 and search.tolerance is not None)
                )
                if search.is_within_tolerance() and self._is_seasoned(fit):
                    return self._finish("tolerance")
                if is_last:
                    return self._finish("budget")
                if is_look:
                    next_look = 1.4 * search.samples
                    self._look(fit, is_settled)
            used = sum(len(group.places) for group in self.groups)
            chunks = max(used // 10, math.ceil(self.fewest_points / PARTS / self.sampler.points))
            most = math.inf if search.tolerance is not None else (used + self._left() / self.sampler.cost) / 28
            chunks = max(1, int(min(chunks, most, self._left() / self.sampler.cost)))
            group = measure(self.sampler, self.drawer.places(self.sampler, chunks), search.x, self.tail)
            search.spend(chunks * self.sampler.cost)
            if not group.doubts:
                self.groups.append(group)
                continue
            # The step may have left the domain. If the draws fail where others did not, leaving them out would be a bias.
            failures += 1
            if failures > 2 or not self.groups or measure(self.sampler, group.places, self.model.centre, None).doubts:
                fail(*group.doubts, first="The objective fails on some draws.")
            search.x = (search.x + 3 * self.model.centre) / 4
            self.groups.append(measure(self.sampler, group.places, self.model.centre, self.tail))

    def _left(self) -> float:
        return self.budget - self.search.samples

    def _is_seasoned(self, fit: _Fit) -> bool:
        return len(fit.pool.weights) >= 2 * PARTS

    def _use(self, block: int) -> None:
        """Begins the mean again, with this many inner draws in a block."""
        points = 2 ** round(math.log2(max(self.scale / _CHUNKS / self.source.cost(block), 1)))
        self.block, self.sampler = block, self.source.sampler(self.drawer.key, points, block)
        self.groups, self.tail = [], Tail()

    def _pilot(self) -> None:
        search, start = self.search, self.search.x
        while True:
            chunks = math.ceil(self.fewest_points / PARTS / self.sampler.points)
            self.sample = Sample(self.sampler, [self.drawer.places(self.sampler, chunks) for _ in range(PARTS)], search)
            search.spend(PARTS * chunks * self.sampler.cost)
            try:
                search.x, self.model = self.sample.minimise(start)
                break
            except Unbounded:  # so may be the mean of a few inner draws, where the objective is not
                if (
                    not (larger := [block for block in self._blocks() if block > self.block])
                    or self.block > 16 * _FIRST_BLOCK
                ):
                    fail("unbounded")
                self._use(min(8 * self.block, larger[-1]))
        self.groups = self.sample.groups(search.x, self.tail)
        search.measure_hessian = self._hessian

    def _blocks(self) -> list[int]:
        """Those for which the draws that are left pay."""
        blocks = (2**power for power in range(self.source.largest_block.bit_length()))
        return [
            block
            for block in blocks
            if 3 * max(self.fewest_points, 8 * PARTS) * self.source.cost(block) <= self._left()
        ]

    def _fit(self) -> _Fit:
        """On the latest groups, leaving out those that were measured too far away for the model to carry."""
        x, metric, white = self.search.x, self.model.metric, self.model.whitening
        places = np.stack([group.x for group in self.groups])
        gradients = np.stack([group.terms[ESTIMATE, 1:] for group in self.groups]) + (x - places) @ metric.matrix
        pool = Pool(self.groups)
        target = self.region.least(x, pool.mean(gradients), metric)
        drifts = pool.weights * (((target - places) @ metric.matrix @ white) ** 2).sum(axis=1) * self._blur() ** 2
        shares, drifts = (np.cumsum(each[::-1])[::-1][: len(places) - PARTS + 1] for each in (pool.weights, drifts))
        noise = Pool(self.groups[-PARTS:]).square(gradients[-PARTS:] @ white)[1] * shares[-1]
        if first := int(np.argmin((4 * noise + drifts) / shares)):
            pool, places, gradients = Pool(self.groups[first:]), places[first:], gradients[first:]
            target = self.region.least(x, pool.mean(gradients), metric)
        return _Fit(pool, target, pool.mean(gradients), gradients, target - places)

    def _blur(self) -> float:
        return 0.15 + 1.5 * self.model.blur

    def _report(self, fit: _Fit, step: np.ndarray, with_errors: bool) -> None:
        search, pool, metric, white = self.search, fit.pool, self.model.metric, self.model.whitening
        gradient, offsets = fit.gradient + metric.times(step), fit.offsets + search.x + step - fit.target
        search.x = search.coordinates.rounded(self.region.nearest(search.x + step))
        rises = ((offsets @ metric.matrix) * offsets).sum(axis=1) / 2
        values = pool.terms[:, ESTIMATE, 0] + (pool.terms[:, ESTIMATE, 1:] * offsets).sum(axis=1) + rises
        scatter = pool.scatter(fit.gradients)
        gap = float(((scatter @ white) ** 2).sum()) / 2  # the expected one, and also how far the draws flatter x
        search.value = float(pool.mean(values)) + 2 * gap
        if with_errors:
            biases = np.stack([self._bias_factor(pool) * pool.mean(pool.terms[:, REFINEMENT]), pool.lasting_bias()])[
                :, 1:
            ]
            drifts = self._blur() * np.sqrt(pool.weights)[:, None] * fit.offsets @ metric.matrix
            pushes = np.concatenate([_fewer(np.concatenate([pool.quantile * scatter, drifts])), biases])
            moves = self.region.response(search.x, gradient, metric, pushes)
            self._noise, self._lasting = np.linalg.norm(moves[:-2], axis=0), moves[-1]
            error = _together(self._noise, moves[-2] + moves[-1]) + 4 * search.coordinates.epsilon * np.abs(search.x)
            is_open = self.model.survey.touched_by(self.model.flat, 0.1) & ~self._is_pinned(gradient)
            search.error = np.where(is_open, np.inf, error)
            bias = abs(pool.refinement_of_value()) + abs(pool.lasting_bias()[0]) + float(((biases @ white) ** 2).sum())
            noise = np.hypot(
                pool.quantile * np.linalg.norm(pool.scatter(values)), self._blur() * pool.mean(rises) + 2 * gap
            )
            search.value_error = float(_together(noise, bias)) + 4 * search.coordinates.epsilon * abs(search.value)
        search.record(gradient)

    def _is_pinned(self, gradient: np.ndarray) -> np.ndarray:
        """The entries that the region holds, however flat the objective is."""
        return self._noise <= 4 * self.search.coordinates.epsilon * np.abs(self.search.x).max() * (gradient != 0)

    def _bias_factor(self, pool: Pool) -> float:
        white = self.model.whitening
        return pool.bias_per_refinement(pool.terms[:, CORRECTION, 1:] @ white, pool.terms[:, REFINEMENT, 1:] @ white)

    def _look(self, fit: _Fit, is_settled: bool) -> None:
        """Now and then: give up early, change the inner draws, or measure the curvature anew."""
        search = self.search
        if self.tail.is_heavy(surely=True):
            fail("heavy_tail")
        if np.abs((search.x - search.coordinates.start) / search.coordinates.units()).max() > 1e15:
            fail("unbounded")
        is_released = (self.model.held & ~self.region.held(search.x, fit.gradient)).any()
        is_hazy = self.model.blur > 0.2 or self.model.flat.size > 0
        recent = [place for group in self.groups[::-1] for place in group.places]
        wanted = sum(map(len, self.sample.parts)) * (self.sample.sampler.points / self.sampler.points)
        can_grow = (
            is_hazy and len(recent) >= 4 * wanted and 8 * wanted * self.sampler.cost * self.size <= 50 * self.budget
        )
        if can_grow or (
            len(recent) >= wanted and (is_released or self.model.distance(search.x - self.model.centre) > 2)
        ):
            count = max(int(wanted * (4 if can_grow else 1)) // PARTS, 1)
            self.sample = Sample(
                self.sampler, [recent[part * count : (part + 1) * count] for part in range(PARTS)], search
            )
            if not self.sample.at(search.x).doubts:
                self.model = self.sample.model(
                    search.x,
                    np.diag(np.where(self.model.held, search.coordinates.units() / 20, self.model.survey.spans)),
                )
            return
        needed = self._draws_needed(fit) if is_settled else None
        if (block := self._best_block(fit, needed)) != self.block:
            self._use(block)
        elif needed is not None and self._is_seasoned(fit) and needed > 3 * self.budget:
            self._give_up(needed)

    def _draws_needed(self, fit: _Fit) -> float | None:
        """For the tolerance, if noise goes on falling like the root of the draws."""
        if (tolerance := self.search.tolerance) is None:
            return None
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(np.isinf(tolerance), 0, self._noise / np.maximum(tolerance - self._lasting / 2, 0))
        return self.search.samples + fit.pool.chunks * self.sampler.cost * max(1.5 * np.nanmax(ratios) ** 2 - 1, 0.5)

    def _give_up(self, needed: float) -> None:
        worst = self.search.furthest_from_tolerance()
        if math.isinf(worst[0]):
            remedy = "The objective is flat along it, as far as the draws can tell. Pass bounds, add a penalty, or give that entry an infinite tolerance."
        elif math.isinf(needed):
            remedy = "The stored inner samples leave a bias above it, which no draw removes. Raise tolerance."
        else:
            remedy = f"That needs about {needed:.1e} draws, and the budget is {self.budget:,}. Pass budget={needed:.1e}, or raise tolerance."
        fail("budget", message=f"After {self.search.samples:,.0f} draws, {worst[1]}. {remedy}")

    def _best_block(self, fit: _Fit, needed: float | None) -> int:
        """The one with the least expected gap at the end. A change forfeits the mean so far, so it must gain clearly."""
        pool, white, cost = fit.pool, self.model.whitening, self.source.cost
        left = min(self._left(), math.inf if needed is None else needed - self.search.samples)
        points = pool.chunks * self.sampler.points
        variance = pool.square(fit.gradients @ white)[1] * points
        inner = min(pool.square(pool.terms[:, INNER_NOISE, 1:] @ white)[1] * points, variance)
        (refinement, doubt), factor = pool.square(pool.terms[:, REFINEMENT, 1:] @ white), self._bias_factor(pool)
        # More draws need a bias that is seen, and fewer need one that is ruled out.
        seen, possible = max(refinement - doubt * (1 + 4 / self.size**0.5), 0), refinement + doubt

        def gap(block: int) -> float:
            ratio = block / self.block
            draws = left + (ratio == 1) * points * cost(block)
            noise = (variance - inner + inner / ratio ** (1 if ratio >= 1 else 1.5)) * cost(block) / draws
            decay = min(factor / (1 + factor) + 0.05, 0.95) ** math.log2(ratio)
            return (noise + 3 * (seen if ratio >= 1 else possible) * (factor * decay) ** 2) * (
                1 if ratio == 1 else 1.25
            )

        return min([self.block, *(block for block in self._blocks() if block <= 16 * self.block)], key=gap)

    def _finish(self, ended: str) -> str:
        if self.tail.is_heavy():
            fail("heavy_tail")
        if ended == "budget" and self.search.tolerance is not None and not self.search.is_within_tolerance():
            ratio = self.search.furthest_from_tolerance()[0]
            self._give_up(1.5 * self.budget * ratio**2)
        return ended

    def _hessian(self, x: np.ndarray) -> np.ndarray:
        steps = np.diag(np.where(self.model.held, self.search.coordinates.units() / 20, self.model.survey.spans))
        survey = self.sample.survey(x, steps, self.region.for_differences(), False, False)[0]
        return survey.in_entries(survey.matrix)


def _together(noise: np.ndarray, bias: np.ndarray | float) -> np.ndarray:
    """A 95% bound, from that of the noise and an estimate of the bias, which may be a third too small."""
    return np.maximum(np.hypot(noise, 2 * bias), 0.85 * noise + 1.5 * bias)


def _fewer(rows: np.ndarray) -> np.ndarray:
    """Rows with the same sum of outer products, and no more of them than columns."""
    return np.linalg.qr(rows, mode="r")
