"""Tells a deterministic objective from a sampled one, and chooses its estimator."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxcso._backend.programs import programs_of
from jaxcso._backend.samplers import draws_at_random
from jaxcso._core import checks
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel._indexed import Epochs, Indexed
from jaxcso.bilevel._problem import BilevelProblem, can_be_stated
from jaxcso.bilevel.methods._aid import aid
from jaxcso.cso._problem import CSOProblem
from jaxcso.minimizing._coordinates import Coordinates
from jaxcso.minimizing._exact import Exact
from jaxcso.minimizing._sources import Nested, Repeated, Source

_OUTER_BATCHES = 64  # that share one solve


def objective_of(problem: Any, coordinates: Coordinates, *, gradients: bool) -> Exact | Source:
    kinds = CSOProblem | BilevelProblem | Estimator
    checks.instance(
        "problem", problem, kinds, "a CSOProblem, a BilevelProblem, or an estimator such as over_tasks(...)"
    )
    if isinstance(problem, Estimator) and problem.stateful:
        raise ValueError(
            f"problem is {problem!r}, which is stateful: its estimate is right only along a run. Pass the problem "
            "itself, or a method without a warm start or a schedule; or use jaxcso.run."
        )
    if isinstance(problem, Estimator) and problem._problem is not None:
        problem = problem._problem
    if isinstance(problem, CSOProblem):
        return Nested(problem, coordinates, gradients)
    if isinstance(problem, BilevelProblem):
        stated = _as_stated(problem)
        if not (draws_at_random(stated.sample_outer) or draws_at_random(stated.sample_init)):
            return Exact(lambda accuracy: aid(stated, accuracy=accuracy), programs_of(problem), stated)
        problem = aid(stated, product_batches=_OUTER_BATCHES if draws_at_random(stated.sample_outer) else 1)
    if problem.deterministic or not _uses_key(problem, coordinates):
        return Exact(lambda accuracy: problem, programs_of(problem))
    if "inner_samples" in problem.settings:
        raise ValueError(
            f"problem is {problem!r}, whose bias from so few inner samples cannot be measured from outside. Pass one "
            "CSOProblem, with any task drawn in its sample_outer; or use jaxcso.run."
        )
    return Repeated(problem, coordinates, gradients)


def _as_stated(problem: BilevelProblem) -> BilevelProblem:
    """With the outer loss of `epochs` over a whole pass."""
    if problem.inner_state is not None:
        raise ValueError(
            "problem has an inner_state, which only a training run defines. State the run, and pass "
            "jaxcso.itd(problem, jaxcso.InnerLoop(optimizer, steps)) in the problem's place."
        )
    if not can_be_stated(problem):
        raise ValueError(
            "sample_inner draws at random, so the inner problem cannot be solved exactly. Draw its batches with "
            "jaxcso.epochs, which allows whole passes; or use jaxcso.run(jaxcso.soba(problem, step_size=...), "
            "optimizer, x0, key=key, steps=steps)."
        )
    sampler = problem.sample_outer
    if isinstance(sampler, Epochs) and problem.outer_loss is not None:

        def over_a_pass(x: Any, y: Any, _: None) -> jax.Array:
            return sampler.mean(
                lambda batch: checks.scalar_and_extras("outer_loss", problem.outer_loss(x, y, batch), problem.has_aux)[
                    0
                ]
            )

        return dataclasses.replace(problem, outer_loss=over_a_pass, sample_outer=None, has_aux=False)
    if isinstance(sampler, Indexed):
        raise ValueError(
            "sample_outer is an Indexed, whose batches have no known mean. Draw them with jaxcso.epochs or from the "
            "key alone; or use jaxcso.run(jaxcso.aid(problem), optimizer, x0, key=key, steps=steps)."
        )
    return problem


def _uses_key(estimator: Estimator, coordinates: Coordinates) -> bool:
    """An unrolled run over batches in a fixed order does not."""
    x, states = coordinates.as_tree(coordinates.start), []

    def estimate(key: jax.Array) -> Any:
        states.append(estimator.init(x))
        gradient, _, info = estimator.estimate(key, x, states[0])
        return coordinates.skeleton.select(gradient), info.value

    is_used = bool(np.any([bool(each) for each in Traced(estimate, jax.random.key(0)).dependencies(barriers=())]))
    if not is_used and "outer" in (getattr(states[0], "seeds", None) or {}):
        raise ValueError(
            "sample_outer is an Indexed in a fixed order, so only its first batch would count. Let outer_loss close "
            "over all its rows, or use jaxcso.run."
        )
    return is_used
