"""Spends a budget on groups of draws, with as many inner draws for each point as the bias needs."""

import math
from collections.abc import Callable

import jax
import numpy as np

from jaxcso.minimizing._groups import FEWEST_DECIDING, Group, Pool, Tail, measure
from jaxcso.minimizing._search import DEFAULT_BUDGET, Search, fail
from jaxcso.minimizing._sources import CORRECTION, INNER_NOISE, REFINEMENT, Place, Source

PARTS = 8  # the fewest groups whose scatter is trusted at all
_CHUNKS = 256  # in a budget, up to the default one
_FEWEST_GROUPS = 28  # of the largest size, in a budget
_FIRST_BLOCK = 4
_MOST_FOR_RARE_CASES = 10**7  # draws, where no budget was given
_POINTS_PER_ENTRY = 10  # in the first groups together


class Stream:
    """`groups` are those drawn since the inner size last changed."""

    def __init__(self, source: Source, search: Search, key: jax.Array, entries: int) -> None:
        self._source, self._search, self._key, self._drawn = source, search, key, 0
        self._most_draws = search.budget or _MOST_FOR_RARE_CASES
        self.budget, self._fewest_points = search.sampling_budget(), max(_POINTS_PER_ENTRY * entries, 8 * PARTS)
        block, self._least_block = min(_FIRST_BLOCK, source.largest_block), 1
        while block > 1 and 8 * self._fewest_points * source.cost(block) > self.budget:
            block //= 2
        if (least := 4 * self._fewest_points * source.cost(block)) > self.budget:
            raise ValueError(f"budget is {self.budget:,}, too few draws for an error. Pass budget={least:.0f} or more.")
        self._use(block)

    @property
    def left(self) -> float:
        return self.budget - self._search.samples

    @property
    def is_spent(self) -> bool:
        return self.left < self.sampler.cost

    def is_enough(self, pool: Pool) -> bool:
        """To stop before the budget is spent."""
        return pool.is_seasoned and self.tail.deciding() >= 2 * FEWEST_DECIDING

    def check_tail(self) -> None:
        """At the end."""
        if self.tail.is_heavy():
            fail("heavy_tail")
        if self.tail.is_too_thin():
            needed = self.budget * max(3, 3 * FEWEST_DECIDING / self.tail.deciding())
            remedy = f"Pass budget={needed:.1e}, or draw such cases more often and weight them."
            self._search.fail_for_budget("a few rare cases decide the objective, too few for an error", needed, remedy)

    def places(self, chunks: int) -> list[Place]:
        """Of a new group, which is paid for."""
        self._drawn, points = self._drawn + 1, self.sampler.points
        self._search.spend(chunks * self.sampler.cost)
        numbers = ([self._drawn, number * points, chunks * points] for number in range(chunks))
        return [Place(self._key, *np.array(each, np.int32)) for each in numbers]

    def draw(self, x: np.ndarray, safe: np.ndarray | None = None) -> None:
        """Groups grow with the mean, since a larger Latin hypercube has less noise for each draw.

        If the draws fail at x they are tried at `safe`, since to leave them out would be a bias.
        """
        used, left = sum(len(group.places) for group in self.groups), self.left / self.sampler.cost
        most = left if self._search.tolerance is not None else min(left, (used + left) / _FEWEST_GROUPS)
        group = measure(
            self.sampler, self.places(max(1, int(min(max(used // 10, self.fewest_chunks), most)))), x, self.tail
        )
        if group.doubts and safe is not None:
            group = measure(self.sampler, group.places, safe, self.tail)
        if group.doubts:
            fail(*group.doubts, first="The objective fails on some draws.")
        self.groups.append(group)
        if self.is_spent and self.budget < self._most_draws and self.tail.is_too_thin() and not self.tail.is_heavy():
            self._search.budget = min(3 * self.budget, self._most_draws)
            self.budget = self._search.sampling_budget()

    def deepen(self) -> bool:
        """Far more inner draws, if they can be had."""
        self._least_block = 2 * self.block
        if can := bool(self._other_blocks()) and self.block <= 16 * _FIRST_BLOCK:
            self._use(self._other_blocks()[-1])
        return can

    def choose_block(
        self, pool: Pool, estimates: np.ndarray, scaled: Callable[[int], np.ndarray], needed: float
    ) -> bool:
        """Takes the one with the least squared error at the end, and says whether that is a new one.

        `estimates`, and the rows of any term from `scaled`, are in the units in which the error counts.
        """
        now, cost, points = self.block, self._source.cost, pool.chunks * self.sampler.points
        if self._search.samples > min(self.budget, DEFAULT_BUDGET) / 16:
            self._least_block = now  # or a rare large draw, which makes fewer look better, would be thrown away
        left = min(self.left, needed - self._search.samples)
        variance = pool.square(estimates)[1] * points
        inner = min(pool.square(scaled(INNER_NOISE))[1] * points, variance)
        refinement, doubt = pool.square(scaled(REFINEMENT))
        factor = pool.bias_per_refinement(scaled(CORRECTION), scaled(REFINEMENT))
        # More inner draws need a bias that is seen, and fewer need one that is ruled out.
        seen, possible = max(refinement - doubt * (1 + 4 / estimates.shape[1] ** 0.5), 0), refinement + 2 * doubt

        def squared_error(block: int) -> float:
            ratio, draws = block / now, left + (block == now) * points * cost(block)
            noise = (variance - inner + inner / ratio ** (1 if ratio >= 1 else 1.5)) * cost(block) / draws
            decay = min(factor / (1 + factor) + 0.05, 0.95) ** math.log2(ratio)
            bias = (seen if ratio >= 1 else possible) * (factor * decay) ** 2
            return (noise + 3 * bias) * (1 if block == now else 1.25)  # a change is compiled, so must gain clearly

        def sees_enough(block: int) -> bool:
            """A bias that a few rare events show is no reason to meet even fewer."""
            return min(self.tail.deciding(), self.tail.deciding(self.left / cost(block)) / 5) >= FEWEST_DECIDING

        others = [block for block in self._other_blocks() if block < now or sees_enough(block)]
        if not others or (best := min([now, *others], key=squared_error)) == now:
            return False
        self._least_block = best
        self._use(best)
        return True

    def draws_needed(self, pool: Pool, noise: np.ndarray, lasting: np.ndarray) -> float:
        """For the tolerance, if the noise goes on falling like the root of the draws."""
        if (tolerance := self._search.tolerance) is None or (2 * lasting >= tolerance).any():
            return math.inf
        ratio = (noise / np.sqrt(tolerance**2 - 4 * lasting**2)).max()
        return self._search.samples + pool.chunks * self.sampler.cost * max(1.5 * ratio**2 - 1, 0.5)

    def _use(self, block: int) -> None:
        share = min(self.budget, DEFAULT_BUDGET) / _CHUNKS / self._source.cost(block)
        points = max(2 ** round(math.log2(max(share, 1))), min(math.ceil(self._fewest_points / PARTS), 128))
        self.block, self.sampler = block, self._source.sampler(self._key, points, block)
        self.groups: list[Group] = []
        self.tail, self.fewest_chunks = Tail(), math.ceil(self._fewest_points / PARTS / points)

    def _other_blocks(self) -> list[int]:
        """Those for which the draws that are left pay."""
        if self.left < min(self.budget, DEFAULT_BUDGET) / 8:
            return []
        blocks = (2**power for power in range(self._source.largest_block.bit_length()))
        blocks = (block for block in blocks if self._least_block <= block <= 16 * self.block)
        return [block for block in blocks if 3 * self._fewest_points * self._source.cost(block) <= self.left]
