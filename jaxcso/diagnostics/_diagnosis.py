"""What every report of `diagnose` has, and its text."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcso.diagnostics._compare import Comparison
from jaxcso.diagnostics._statistics import Measurement, Norm


class Printable:
    """Shows its text at a prompt and in a notebook too."""

    def __repr__(self) -> str:
        return str(self)


class Diagnosis(Printable):
    """The outcome of :func:`diagnose`. It prints as a table.

    A problem that can have a recommendation gets a :class:`NestedDiagnosis` or a :class:`BilevelDiagnosis`. Their
    ``levels``, ``stratified`` and ``steps`` are ``None`` in any other report.

    Each measurement has a ``value`` and its standard ``error``. A norm, such as a bias, also has ``detected`` (whether
    it differs from zero, at the 1% level), an upper ``bound``, and ``squared``, an unbiased measurement of its square.
    What could not be measured is NaN.

    Attributes:
        estimators: By name, the measurements ``bias``, ``variance`` (summed over the entries), ``cosine`` (of one
            estimate with the reference, on average), and the ``samples`` and ``seconds`` of one estimate.
        reference_norm: The norm of the reference gradient.
        warnings: Reasons for caution, as sentences.
    """

    levels: Any = None
    stratified: Any = None
    steps: Any = None

    def __init__(self, estimators: dict[str, Comparison], reference_norm: Norm, warnings: Sequence[str]) -> None:
        self.estimators, self.reference_norm, self.warnings = estimators, reference_norm, tuple(warnings)

    def recommend(self, budget: float | None = None, *, error: float | None = None) -> Any:
        """Chooses an estimator: for a nested problem by ``budget``, and for a bilevel problem by ``error``."""
        if (budget is None) == (error is None):
            raise TypeError(
                f"recommend got budget={budget} and error={error}. Pass budget for a CSO problem, or error= for a "
                "bilevel one."
            )
        if error is not None:
            raise ValueError(
                "error needs a BilevelProblem with an inner_loss, no constraints and no samplers. Pass diagnose one "
                "on the full data or on a fixed batch. For a CSOProblem, pass budget."
            )
        raise ValueError(
            "budget needs the levels of a CSOProblem. Pass diagnose one, with sample_outer. For a bilevel problem, "
            "pass error=."
        )

    def plot(self) -> Any:
        """Draws the tables, with bars of two standard errors, and returns the Matplotlib figure."""
        try:
            from jaxcso.diagnostics._plot import draw
        except ModuleNotFoundError as error:
            if (error.name or "").partition(".")[0] != "matplotlib":
                raise
            raise ModuleNotFoundError("plot needs Matplotlib. Install it with: pip install matplotlib") from error
        return draw(self.estimators, self.reference_norm, self._curves())

    def __str__(self) -> str:
        paragraphs = list(self._paragraphs())
        if any("< " in paragraph for paragraph in paragraphs):
            paragraphs.append('"< b" marks a norm that cannot be told from zero, and is below b.')
        return with_warnings(paragraphs, self.warnings)

    def _curves(self) -> Any:
        """What was measured of the problem itself, to be drawn under the estimators."""
        return None

    def _paragraphs(self) -> Iterator[str]:
        yield f"Norm of the reference gradient: {self.reference_norm}"
        if self.estimators:
            rows = [
                [name, row.bias, row.variance, row.cosine, row.samples, _in_milliseconds(row.seconds)]
                for name, row in self.estimators.items()
            ]
            yield table(["estimator", "bias", "variance", "cosine", "draws", "ms"], rows)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def with_warnings(paragraphs: Sequence[str], warnings: Sequence[str]) -> str:
    wrapped = [textwrap.fill(f"Warning: {warning}", 100, subsequent_indent="  ") for warning in warnings]
    return "\n\n".join([*paragraphs, *wrapped])


def _in_milliseconds(seconds: Measurement) -> Measurement:
    return Measurement(1e3 * seconds.value, 1e3 * seconds.error)
