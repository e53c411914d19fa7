"""What `diagnose` returns."""

import dataclasses
from collections.abc import Iterator
from typing import Any, overload

from jaxcso._core import checks
from jaxcso.diagnostics._comparison import Comparison
from jaxcso.diagnostics._levels import Levels, level_warnings
from jaxcso.diagnostics._recommendation import Recommendation, recommend
from jaxcso.diagnostics._statistics import Measurement, Norm
from jaxcso.diagnostics._step_errors import StepErrors, StepPlan
from jaxcso.diagnostics._step_recommendation import StepRecommendation, recommend_steps
from jaxcso.diagnostics._stratified_levels import StratifiedLevels
from jaxcso.diagnostics._text import Printable, table, with_warnings


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Printable):
    """The outcome of :func:`diagnose`. It prints as a table.

    Each measurement has a ``value`` and its standard ``error``. A norm, such as a bias, also has ``detected`` (whether
    it differs from zero, at the 1% level), an upper ``bound``, and ``squared``, an unbiased measurement of its square.

    Attributes:
        estimators: By name, the measurements ``bias``, ``variance`` (summed over the entries), ``cosine`` (of one
            estimate with the reference, on average), and the ``samples`` and ``seconds`` of one estimate.
        reference_norm: The norm of the reference gradient.
        levels: For a :class:`CSOProblem`, else ``None``. Its ``bsgd_bias``, ``bsgd_variance``, ``jackknife_bias``,
            ``jackknife_variance`` and ``level_variance`` map m to a measurement for one outer point. ``bias_rate`` and
            ``variance_rate`` are r in ``m**-r``, for BSGD's bias and the level variance; NaN if there is none to see.
        warnings: Reasons for caution, as sentences.
        stratified: With ``stratified=True``, else ``None``. Its ``bsgd`` and ``jackknife`` each map m to a ``bias``, to
            the ``variance`` of one outer point in a step of ``step_points``, and to its ``lone_variance``.
    """

    estimators: dict[str, Comparison]
    reference_norm: Norm
    levels: Levels | None
    warnings: tuple[str, ...]
    _problem: Any
    _step_plan: StepPlan | None = None
    _: dataclasses.KW_ONLY
    stratified: StratifiedLevels | None = None

    @property
    def steps(self) -> StepErrors | None:
        """For a :class:`BilevelProblem` without samplers, the error of :func:`aid` by its steps; else ``None``.

        ``inner`` and ``linear`` map a number of steps to the relative error of the hypergradient, with the other solve
        run to its end. The inner solver is that of the first implicit estimator given, or else
        :class:`ProximalGradient`. It is measured on first use.
        """
        return None if self._step_plan is None else self._step_plan.study.errors

    @overload
    def recommend(self, budget: float) -> Recommendation: ...

    @overload
    def recommend(self, *, error: float) -> StepRecommendation: ...

    def recommend(
        self, budget: float | None = None, *, error: float | None = None
    ) -> Recommendation | StepRecommendation:
        """Chooses an estimator: for a CSO problem by ``budget``, and for a bilevel problem by ``error``.

        With a budget, it chooses among :func:`bsgd`, :func:`jackknife` and :func:`mlmc`, and draws nothing. The choice
        has the least squared bias plus variance of the mean gradient over the budget. That sum sets the gap that
        averaged SGD reaches, so diagnose a point near the solution. After ``diagnose(..., stratified=True)``,
        stratified BSGD and the stratified jackknife compete too.

        With an error, it chooses the fewest inner plus CG steps of :func:`aid`, from a cold start, among 1, 2, 3, 4, 6,
        8, 12 and so on. It raises a ``ValueError`` with the reason if none are enough.

        Args:
            budget: The draws of the whole run, as for :func:`run`.
            error: The largest distance from the reference gradient, as a share of its norm.

        Returns:
            A printable object with the ``estimator`` and its ``warnings``. For a budget it has ``candidates``: the best
            ``estimator`` of each method, best first, with its ``steps``, ``squared_bias`` and ``variance``. For an
            error it has ``inner_steps``, ``linear_steps`` and the ``error`` measured with them.
        """
        if (budget is None) == (error is None):
            raise TypeError(
                f"recommend got budget={budget} and error={error}. Pass budget for a CSO problem, or error= for a "
                "bilevel one."
            )
        if error is not None:
            if self._step_plan is None:
                raise ValueError(
                    "error needs a BilevelProblem with an inner_loss and no samplers. Pass diagnose one on the full "
                    "data or on a fixed batch. For a CSOProblem, pass budget."
                )
            error = checks.positive("error", error)
            return recommend_steps(self._step_plan.study, error, self._step_plan.warnings)
        if self.levels is None:
            raise ValueError(
                "budget needs the levels of a CSOProblem. Pass diagnose one, with sample_outer. For a bilevel "
                "problem, pass error=."
            )
        budget = checks.positive("budget", budget)
        return recommend(self._problem, self.levels, self.stratified, budget, tuple(level_warnings(self.levels)))

    def plot(self) -> Any:
        """Draws the tables, with bars of two standard errors, and returns the Matplotlib figure."""
        try:
            from jaxcso.diagnostics._plot import draw
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "matplotlib":
                raise
            raise ModuleNotFoundError("plot needs Matplotlib. Install it with: pip install matplotlib") from error
        return draw(self.estimators, self.reference_norm, self.levels, self._shown_steps())

    def __str__(self) -> str:
        paragraphs = list(self._paragraphs())
        if any("< " in paragraph for paragraph in paragraphs):
            paragraphs.append('"< b" marks a norm that cannot be told from zero, and is below b.')
        return with_warnings(paragraphs, self.warnings)

    def _shown_steps(self) -> StepErrors | None:
        plan = self._step_plan
        return self.steps if plan is not None and plan.shown and plan.is_possible else None

    def _paragraphs(self) -> Iterator[str]:
        yield f"Norm of the reference gradient: {self.reference_norm}"
        if self.estimators:
            rows = [
                [name, row.bias, row.variance, row.cosine, row.samples, _in_milliseconds(row.seconds)]
                for name, row in self.estimators.items()
            ]
            yield table(["estimator", "bias", "variance", "cosine", "draws", "ms"], rows)
        if (steps := self._shown_steps()) is not None:
            yield str(steps)
        if (levels := self.levels) is not None:
            columns: dict[str, dict[int, Any]] = {
                "BSGD bias": levels.bsgd_bias,
                "BSGD variance": levels.bsgd_variance,
                "jackknife bias": levels.jackknife_bias,
                "jackknife variance": levels.jackknife_variance,
                "level variance": levels.level_variance,
            }
            yield _against_m(columns)
            yield (
                f"BSGD's bias falls like m^-r, with r = {levels.bias_rate} (1 is usual)\n"
                f"The level variance falls like m^-r, with r = {levels.variance_rate} (2 if smooth)"
            )
        if (stratified := self.stratified) is not None:
            columns = {
                "BSGD bias": stratified.bsgd.bias,
                "BSGD variance": stratified.bsgd.variance,
                "jackknife bias": stratified.jackknife.bias,
                "jackknife variance": stratified.jackknife.variance,
            }
            yield f"With stratified=True, in steps of {stratified.step_points} outer points:"
            yield _against_m(columns)


def _against_m(columns: dict[str, dict[int, Any]]) -> str:
    sizes = sorted(set().union(*columns.values()))
    return table(["m", *columns], [[m, *(column.get(m, "") for column in columns.values())] for m in sizes])


def _in_milliseconds(seconds: Measurement) -> Measurement:
    return Measurement(1e3 * seconds.value, 1e3 * seconds.error)
