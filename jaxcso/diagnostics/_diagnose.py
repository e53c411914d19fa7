"""`diagnose`: how good each gradient estimate is at a point."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcso._backend.stratified import explaining_refusals
from jaxcso._core import checks
from jaxcso._core.partition import Skeleton, Tree, is_traced, split_parameters
from jaxcso._core.protocol import Estimator, check_estimator
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.cso._problem import CSOProblem
from jaxcso.cso._sampling import NestedSampler
from jaxcso.diagnostics._bilevel import BilevelDiagnosis, Method, StepStudy
from jaxcso.diagnostics._compare import Repeats, compare, estimator_warnings, repeat
from jaxcso.diagnostics._diagnosis import Diagnosis
from jaxcso.diagnostics._ladder import ladder_measurer
from jaxcso.diagnostics._levels import StratifiedLevels, level_warnings, read_ladder, read_stratified
from jaxcso.diagnostics._nested import NestedDiagnosis
from jaxcso.diagnostics._reference import SolvedProblem, given_gradient, has_steps_to_study
from jaxcso.diagnostics._statistics import GROUPS, Norm

_FEWEST_GROUPS = 10  # with fewer, a sign-flip test can hardly reach its level
_STEP_POINTS = 32  # the outer points that are stratified together, if a group has so many
_ANOTHER_PROBLEM = (
    "its inner loop does not settle at the minimiser of inner_loss, on which the reference rests, so it has no bias or "
    "cosine. Its optimizer projects, freezes or decays y. Pass a reference of your own."
)


def diagnose(
    problem: CSOProblem | BilevelProblem | None,
    x: Tree,
    estimators: Mapping[str, Estimator] | Sequence[Estimator] = (),
    *,
    key: jax.Array,
    reference: Tree | Estimator | None = None,
    repeats: int = 1024,
    warmup: int = 200,
    inner_samples: int = 128,
    outer_samples: int = 8192,
    stratified: bool = False,
) -> Diagnosis:
    """Measures gradient estimators at a point: bias, variance, cosine with a reference, draws and time.

    For a :class:`CSOProblem` it also measures bias and variance against m, from which a :class:`NestedDiagnosis`
    recommends an estimator. For a :class:`BilevelProblem` without samplers, a :class:`BilevelDiagnosis` chooses the
    steps of :func:`aid`. Standard errors come from up to 32 independent groups of draws, and include the noise of the
    reference. It runs on the host, outside ``jit``.

    Args:
        problem: The problem. Pass ``None`` with a ``reference`` to measure the estimators alone.
        x: The point. Bias changes with it, and matters most near the solution.
        estimators: A dict of them by name, or a list. A problem that can have a recommendation needs none.
        key: A JAX key.
        reference: The true gradient at x, or an estimator whose mean stands for it. By default, a CSO problem uses the
            limit of its levels, and a bilevel problem without samplers uses :func:`aid` with long solves.
        repeats: The estimates to take from each estimator, at least 10; rounded up to fill the groups.
        warmup: The steps that a stateful estimator makes at x, in each group, before its estimates count. x stays
            still, so the lag of a state behind a moving x is not measured.
        inner_samples: The largest m to measure for a CSO problem: a power of two. At 2 the levels have no known
            limit, so the estimators' biases are NaN unless there is a ``reference``.
        outer_samples: The outer points for that, each with ``inner_samples`` draws.
        stratified: Also measures BSGD and the jackknife with ``stratified=True``, so that they can be recommended.
            That takes as many draws again for each m up to a quarter of ``inner_samples``.

    Example:
        At x = 1 the true gradient is zero, and BSGD's bias is ``2 sqrt(5)/m``.

        >>> estimators = {"BSGD": jaxcso.bsgd(nested_problem, inner_samples=2, outer_samples=8)}
        >>> report = jaxcso.diagnose(nested_problem, jnp.ones(5), estimators, key=jax.random.key(0), inner_samples=8)
        >>> round(report.estimators["BSGD"].bias.value)
        2
        >>> report.recommend(budget=1e6).estimator.name
        'jackknife'
    """
    checks.instance("problem", problem, CSOProblem | BilevelProblem | None, "a CSOProblem, a BilevelProblem or None")
    named, key, (x, skeleton) = _by_name(estimators), checks.key_to_draw_with(key), split_parameters(x, "x")
    repeats, warmup = checks.count("repeats", repeats, least=_FEWEST_GROUPS), checks.count("warmup", warmup, least=0)
    if is_traced((x, key)):
        raise TypeError("x or key is traced, but diagnose times its work on the host. Call it outside jit and vmap.")
    has_levels = isinstance(problem, CSOProblem) and problem.sample_outer is not None
    checks.instance("stratified", stratified, bool, "True or False")
    if stratified and not (has_levels and _top_level(inner_samples) >= 2):
        raise ValueError(
            "stratified=True needs a CSOProblem with sample_outer, and inner_samples of 4 or more. Pass those, or list "
            "stratified estimators in estimators."
        )
    has_steps = isinstance(problem, BilevelProblem) and has_steps_to_study(problem)
    if not named and not has_levels and not has_steps:
        raise ValueError(
            "estimators is empty, and only a CSOProblem with sample_outer, or a BilevelProblem with an inner_loss, no "
            "constraints and no samplers, needs none. Pass some."
        )
    if reference is None and not has_levels and not isinstance(problem, BilevelProblem):
        raise ValueError("reference is None, and without a problem to sample there is no default. Pass a gradient.")
    truth = None if reference is None or isinstance(reference, Estimator) else given_gradient(reference, x, skeleton)
    groups = min(GROUPS, repeats)
    ladder_key, reference_key, stratified_key, *keys = jax.random.split(key, 3 + len(named))

    def repeats_of(estimator: Estimator, key: jax.Array) -> Repeats:
        return repeat(estimator, x, skeleton, key, groups, -(-repeats // groups), warmup)

    levels, stratified_levels, solved, warnings = None, None, None, []
    with np.errstate(invalid="ignore", over="ignore"):  # what is not finite gets a warning in the report
        if has_levels:
            assert isinstance(problem, CSOProblem)
            points = -(-checks.count("outer_samples", outer_samples, least=2 * GROUPS) // groups)
            top = _top_level(inner_samples)
            NestedSampler(problem, points, 2**top).check()
            levels, limit = read_ladder(ladder_measurer(problem, x, skeleton, ladder_key, groups, points, top)(0))
            if stratified:
                stratified_levels = _measure_stratified(problem, x, skeleton, stratified_key, groups, points, top)
            warnings, truth = list(level_warnings(levels)), limit if reference is None else truth
        elif reference is None:
            assert isinstance(problem, BilevelProblem)
            solved = SolvedProblem.at(problem, x, skeleton)
            truth, warnings = solved.gradient, list(solved.warnings)
        if truth is None:
            assert isinstance(reference, Estimator)
            truth = repeats_of(reference, reference_key).measured.gradient
        truth = np.broadcast_to(truth, (groups, truth.shape[-1]))
        if not np.isfinite(truth).all() and not (has_levels and reference is None):  # the levels say why
            warnings.append("The reference gradient is not finite, so there are no biases or cosines. Pass another.")

        size, rows = Norm.of_mean(truth), {}
        for (name, estimator), own_key in zip(named.items(), keys, strict=True):
            repeated = repeats_of(estimator, own_key)
            is_other_problem = solved is not None and solved.is_missed_by(estimator)
            rows[name] = compare(repeated, np.full_like(truth, np.nan) if is_other_problem else truth)
            if is_other_problem:
                warnings.append(f"{name}: {_ANOTHER_PROBLEM}")
            warnings.extend(estimator_warnings(name, repeated, rows[name].bias, size))
    if levels is not None:
        assert isinstance(problem, CSOProblem)
        return NestedDiagnosis(rows, size, warnings, problem, levels, stratified_levels)
    if has_steps:
        assert isinstance(problem, BilevelProblem)
        study = functools.partial(StepStudy, Method.like(problem, named.values()), x, skeleton, truth.mean(axis=0))
        # A reference may have been given because the long solves cost too much, or cannot be differentiated.
        study_now = reference is None or not named
        return BilevelDiagnosis(rows, size, warnings, study, () if solved is None else solved.warnings, study_now)
    return Diagnosis(rows, size, warnings)


def _measure_stratified(
    problem: CSOProblem, x: Tree, skeleton: Skeleton, key: jax.Array, groups: int, points: int, top: int
) -> StratifiedLevels:
    step_points = min(_STEP_POINTS, points)
    with explaining_refusals():
        measure = ladder_measurer(problem, x, skeleton, key, groups, points - points % step_points, top, step_points)
    return read_stratified(measure, top, step_points, problem.sample_inner_batch is not None)


def _by_name(estimators: Any) -> dict[str, Estimator]:
    checks.instance("estimators", estimators, Mapping | list | tuple, "a dict of Estimators by name, or a list")
    pairs = estimators.items() if isinstance(estimators, Mapping) else [(repr(one), one) for one in estimators]
    named: dict[str, Estimator] = {}
    for name, estimator in pairs:
        check_estimator("An entry of estimators", estimator)
        if str(name) in named:
            raise ValueError(f"Two estimators are both called {name}. Pass a dict, with a name for each.")
        named[str(name)] = estimator
    return named


def _top_level(inner_samples: int) -> int:
    size = checks.count("inner_samples", inner_samples, least=2)
    level = size.bit_length() - 1
    if size != 2**level:
        raise ValueError(
            f"inner_samples must be a power of two, since levels halve it, but got {size}. Pass {2**level}."
        )
    return level
