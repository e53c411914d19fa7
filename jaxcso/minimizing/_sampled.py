"""Minimises a sampled objective, or evaluates it.

A pilot on a fixed sample gives x and a Hessian. Then each fresh group of draws is used once: its gradient joins a mean,
and x moves to where the model of that mean is least. The groups' scatter is the noise.
"""

import math

import jax
import numpy as np

from jaxcso.bilevel.solvers._settled import ROUNDING_UNITS
from jaxcso.minimizing._descent import Unbounded
from jaxcso.minimizing._fit import Errors, Fit
from jaxcso.minimizing._groups import FEWEST_DECIDING, Group, Pool, Tail, bound
from jaxcso.minimizing._pilot import Model, Sample
from jaxcso.minimizing._search import DEFAULT_BUDGET, FLAT, Search, fail
from jaxcso.minimizing._sources import CORRECTION, ESTIMATE, REFINEMENT, Place, Source
from jaxcso.minimizing._stream import PARTS, Stream

MOST_ENTRIES = 1000
_RADIUS = 4  # of a step, in chords
_LOOKS = 1.4  # the growth of the draws from one look to the next
_ENDLESS = 8  # times the last refinement, for a bias that hardly falls as the inner draws double


class Sampled:
    def __init__(self, source: Source, search: Search, key: jax.Array) -> None:
        self.search, self.size = search, search.coordinates.size
        if self.size > MOST_ENTRIES:
            raise ValueError(
                f"x0 has {self.size:,} entries, and a sampled problem may have {MOST_ENTRIES:,}, since minimize forms "
                "its Hessian. Use jaxcso.run(estimator, optax.adam(rate), x0, key=key, steps=steps), with an estimator "
                "such as jaxcso.bsgd(problem, inner_samples=32)."
            )
        self.stream = Stream(source, search, key, self.size)

    def minimise(self) -> str:
        search, stream, radius, next_look, errors = self.search, self.stream, _RADIUS, 0.0, None
        self._pilot()
        while True:
            if len(stream.groups) >= PARTS:
                fit = Fit(stream.groups, self.model, search.region, search.x)
                distance = self.model.distance(step := fit.target - search.x)
                x = search.x + step * min(1, radius / (distance or 1))
                search.x, search.value = search.coordinates.rounded(search.region.nearest(x)), fit.value(x)
                is_look, is_watched = search.samples >= next_look, search.tolerance is not None and self.size <= 32
                if distance > radius:
                    radius, errors, search.error, search.value_error = 2 * radius, None, search.unknown(), np.inf
                elif errors is None or is_look or is_watched or stream.is_spent:
                    radius, errors = _RADIUS, fit.errors(search.coordinates.epsilon)
                    search.error, search.value_error = errors.total, errors.of_value
                search.record(fit.gradient(x))
                if stream.is_spent or (search.is_within_tolerance() and stream.is_enough(fit.pool)):
                    return self._finish()
                if is_look:
                    next_look = _LOOKS * search.samples
                    self._look(fit, errors)
                    continue
            stream.draw(search.x, self.model.centre)

    def _pilot(self) -> None:
        search, stream, start = self.search, self.stream, self.search.x
        while True:
            self.sample = Sample(stream.sampler, [stream.places(stream.fewest_chunks) for _ in range(PARTS)], search)
            try:
                return self._start_from(self.sample.minimise(start))
            except Unbounded:  # so may be the mean of a few inner draws, where the objective is not
                if not stream.deepen():
                    raise

    def _start_from(self, model: Model) -> None:
        """The pilot's draws count too, as groups at its minimiser."""
        self.model, self.search.x, self.stream.tail = model, model.centre, Tail()
        self.stream.groups = self.sample.groups(model.centre, self.stream.tail)
        self.search.measure_hessian = lambda x: self.sample.hessian(x, self.model)

    def _look(self, fit: Fit, errors: Errors | None) -> None:
        """Now and then: give up early, change the inner draws, or measure the curvature anew."""
        search, stream = self.search, self.stream
        if stream.tail.is_heavy(surely=True):
            fail("heavy_tail")
        needed = math.inf if errors is None else stream.draws_needed(fit.pool, errors.noise, errors.lasting)
        if stream.choose_block(fit.pool, fit.whitened_gradients, fit.whitened, needed):
            return
        if errors is not None and search.tolerance is not None and fit.pool.is_seasoned:
            is_flat = math.isinf(search.furthest_from_tolerance()[0])
            if search.samples > min(stream.budget / 4, 4 * DEFAULT_BUDGET) if is_flat else needed > 3 * stream.budget:
                self._give_up(needed)
        self._measure_curvature_anew(fit)

    def _measure_curvature_anew(self, fit: Fit) -> None:
        """On the latest draws, if x has left the model. A hazy model is replaced by a pilot on all the draws."""
        search, stream, model, sampler = self.search, self.stream, self.model, self.stream.sampler
        places = [place for group in stream.groups for place in group.places]
        is_due = len(places) * sampler.cost >= 3 * self.sample.cost or self.sample.sampler is not sampler
        is_released = (model.held & ~search.region.held(search.x, fit.gradient(search.x))).any()
        is_hazy = model.is_hazy or stream.tail.deciding(self.sample.points) < FEWEST_DECIDING
        if is_hazy and is_due and len(places) * sampler.cost * self.size <= 20 * min(stream.budget, 10**7):
            self.sample = Sample(sampler, _dealt(stream.groups), search)
            self._start_from(self.sample.minimise(search.x, model))
        elif is_released or model.distance(search.x - model.centre) > 2:
            count = max(PARTS * stream.fewest_chunks, round(self.sample.cost / sampler.cost))
            sample = Sample(sampler, [places[-count:][part::PARTS] for part in range(PARTS)], search)
            if not sample.at(search.x).doubts:
                self.sample, self.model = sample, sample.model(search.x, model)

    def _give_up(self, needed: float) -> None:
        ratio, state = self.search.furthest_from_tolerance()
        self.search.fail_for_budget(state, needed, FLAT if math.isinf(ratio) else "")

    def _finish(self) -> str:
        search = self.search
        self.stream.check_tail()
        if search.tolerance is not None and not search.is_within_tolerance():
            self._give_up(1.5 * self.stream.budget * search.furthest_from_tolerance()[0] ** 2)
        return "budget" if search.tolerance is None else "tolerance"


def _dealt(groups: list[Group]) -> list[list[Place]]:
    """Whole groups, which are independent, in parts of about equal size."""
    parts: list[list[Place]] = [[] for _ in range(PARTS)]
    for group in sorted(groups, key=lambda group: -len(group.places)):
        min(parts, key=len).extend(group.places)
    return parts


def evaluate_by_sampling(source: Source, search: Search, key: jax.Array) -> None:
    stream, next_look, tolerance = Stream(source, search, key, 1), 0.0, (search.tolerance or np.zeros(1))[0]

    def give_up(needed: float) -> None:
        state = f"the value has an error of {search.value_error:.2g}, for a tolerance of {tolerance:.2g}"
        search.fail_for_budget(state, needed)

    while True:
        stream.draw(search.x)
        if len(stream.groups) < PARTS:
            continue
        pool = Pool(stream.groups)
        values, (bias, lasting) = pool.column(ESTIMATE), pool.bias_of_value()
        noise, search.value = np.linalg.norm(pool.margins(values), axis=0), pool.mean(values).item()
        search.value_error = bound(noise, bias).item() + 4 * search.coordinates.epsilon * abs(search.value)
        if stream.is_spent or (search.value_error <= tolerance and stream.is_enough(pool)):
            break
        if search.samples >= next_look:
            next_look, needed = _LOOKS * search.samples, stream.draws_needed(pool, noise, np.array(lasting))
            if stream.tail.is_heavy(surely=True):
                fail("heavy_tail")
            is_settled = not stream.choose_block(pool, values, pool.column, needed) and pool.is_seasoned
            if tolerance and is_settled and needed > 3 * stream.budget:
                give_up(needed)
    stream.check_tail()
    # Rounding leaves a bias too, which more inner draws do not lower.
    refinements, rounding = pool.column(REFINEMENT), ROUNDING_UNITS * search.coordinates.epsilon * abs(search.value)
    matters = abs(pool.mean(refinements)) > noise / 100 + rounding
    if matters and pool.bias_per_refinement(pool.column(CORRECTION), refinements) > _ENDLESS:
        fail("heavy_tail")
    if search.value_error > tolerance > 0:
        give_up(1.5 * stream.budget * (search.value_error / tolerance) ** 2)
