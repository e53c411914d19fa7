"""The report on a bilevel problem: how `aid`'s error falls with its inner and its linear steps, and the fewest."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from optax.tree import sub

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimator
from jaxcso.bilevel._estimator import BilevelEstimator
from jaxcso.bilevel._inner_problem import InnerProblem
from jaxcso.bilevel._linear import conjugate_gradient
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import BilevelProblem
from jaxcso.bilevel.methods._aid import aid
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._proximal_gradient import ProximalGradient
from jaxcso.bilevel.solvers._solver import Solver
from jaxcso.diagnostics._compare import Comparison, flatten, precise_program
from jaxcso.diagnostics._diagnosis import Diagnosis, Printable, table, with_warnings
from jaxcso.diagnostics._statistics import Norm

_MOST_INNER_STEPS, _MOST_LINEAR_STEPS = 4096, 512
_ROUNDING_UNITS = 4  # a smaller change, over a third more steps, is the end of a solve
_REMEDIES = {
    "inner": "The inner solve was still moving after {} steps: diagnose an aid with a faster or longer one.",
    "linear": "CG was still moving after {} steps: give aid a preconditioner and a tolerance.",
}
_AT_REST = (
    "More steps change nothing, so the limit is rounding, the reference, or a solver that does not minimise "
    "inner_loss. Ask for a larger error, or use float64."
)


@dataclasses.dataclass(frozen=True, repr=False)
class StepErrors(Printable):
    """Relative errors by the number of steps of one solve, with the other solve run to its end."""

    solver: str
    inner: dict[int, float]  # empty for a solver that has no steps
    linear: dict[int, float]
    unfinished: tuple[str, ...]  # of "inner" and "linear", the solves still moving at their last count

    def __str__(self) -> str:
        curves = {name: curve for name, curve in [("inner solve", self.inner), ("linear solve", self.linear)] if curve}
        ends = {max(curve) for curve in curves.values()}
        counts = [count for count in max(curves.values(), key=len) if count.bit_count() == 1 or count in ends]
        rows = [[count, *(f"{one[count]:.1e}" if count in one else "" for one in curves.values())] for count in counts]
        title = f"Relative error of aid's hypergradient with {self.solver}, when one solve is cut short:"
        return f"{title}\n\n{table(['steps', *curves], rows)}"


@dataclasses.dataclass(frozen=True, repr=False)
class StepRecommendation(Printable):
    estimator: Estimator
    inner_steps: int | None
    linear_steps: int
    error: float
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        inner = "" if self.inner_steps is None else f", after {self.inner_steps:,} steps of the inner solver"
        advice = f"Use aid with steps={self.linear_steps}{inner}. Its relative error here is {self.error:.1e}."
        return with_warnings([advice], self.warnings)


@dataclasses.dataclass(frozen=True)
class Method:
    """`aid` with CG and this inner solver, at any counts, from a cold start."""

    problem: BilevelProblem
    solver: InnerSolver
    hessian: str

    @classmethod
    def like(cls, problem: BilevelProblem, estimators: Iterable[Estimator]) -> "Method":
        """Takes the solver of the first implicit estimator, which has passed the same guards."""
        for one in estimators:
            if isinstance(one, BilevelEstimator) and one._solver is not None and "hessian" in one.settings:
                return cls(problem, one._solver, one.settings["hessian"])
        return cls(problem, ProximalGradient(1), "exact")

    def solver_with(self, steps: int | None) -> InnerSolver:
        solver: Any = self.solver
        changes = {"steps": steps, "tolerance": None, "carry_state": False, "restart_every": None} if steps else {}
        return dataclasses.replace(
            solver, warm_start=False, **{name: changes[name] for name in changes.keys() & vars(solver)}
        )

    def estimator(self, inner_steps: int | None, linear_steps: int) -> Estimator:
        return aid(self.problem, self.solver_with(inner_steps), steps=linear_steps, hessian=self.hessian, inexact=True)


class BilevelDiagnosis(Diagnosis):
    """The :class:`Diagnosis` of a :class:`BilevelProblem` that has an ``inner_loss`` and no samplers."""

    def __init__(
        self,
        estimators: dict[str, Comparison],
        reference_norm: Norm,
        warnings: Sequence[str],
        study: Callable[[], "StepStudy"],
        reference_warnings: Sequence[str],
        study_now: bool,
    ) -> None:
        super().__init__(estimators, reference_norm, warnings)
        self._make_study, self._reference_warnings = study, tuple(reference_warnings)
        self._study = study() if study_now and reference_norm.value > 0 else None

    @functools.cached_property
    def steps(self) -> StepErrors:
        """The error of :func:`aid` by its steps.

        ``inner`` and ``linear`` map a number of steps to the relative error of the hypergradient, with the other solve
        run to its end. The inner solver is that of the first implicit estimator given, or else
        :class:`ProximalGradient`. If :func:`diagnose` got both ``reference`` and ``estimators``, it is measured on
        first use, and is not printed or plotted before that.
        """
        return self._studied().errors

    def recommend(self, budget: float | None = None, *, error: float | None = None) -> StepRecommendation:
        """Chooses the fewest inner plus CG steps of :func:`aid`, from a cold start.

        It tries 1, 2, 3, 4, 6, 8, 12 and so on, and raises a ``ValueError`` with the reason if none are enough.

        Args:
            budget: Is for a nested problem.
            error: The largest distance from the reference gradient, as a share of its norm.

        Returns:
            A printable object with the ``estimator``, its ``warnings``, its ``inner_steps`` and ``linear_steps``, and
            the ``error`` measured with them.
        """
        if error is None or budget is not None:
            return super().recommend(budget, error=error)
        error = checks.positive("error", error)
        return _recommend(self._studied(), error, self._reference_warnings)

    def _studied(self) -> "StepStudy":
        if not self.reference_norm.value > 0:
            raise ValueError(
                "The reference gradient is zero or not finite, so there is no relative error. Diagnose another x."
            )
        self._study = self._study or self._make_study()
        return self._study

    def _curves(self) -> StepErrors | None:
        return None if self._study is None else self._study.errors

    def _paragraphs(self) -> Iterator[str]:
        yield from super()._paragraphs()
        if self._study is not None:
            yield str(self._study.errors)


class StepStudy:
    """The counts are traced, so that every pair of them shares two compiled programs."""

    def __init__(self, method: Method, x: Tree, skeleton: Skeleton, reference: np.ndarray) -> None:
        self.method, self._x, self._reference = method, x, reference
        self._size = np.linalg.norm(reference)
        self._losses, start = Losses.at(method.problem, x, skeleton)
        self._solutions, inner_ended = self._solve(start)
        self._program = precise_program(self._hypergradient, (x, start, np.int32(0)))

        last = [*self._solutions][-1]
        gradients, linear_ended = _until_still(
            (steps, self._gradient(last, steps)) for steps in _counts(_MOST_LINEAR_STEPS)
        )
        self.errors = StepErrors(
            type(method.solver).__name__,
            {steps: self.error(steps, max(gradients)) for steps in self._solutions if steps is not None},
            {steps: self._distance(gradient) for steps, gradient in gradients.items()},
            tuple(name for name, ended in [("inner", inner_ended), ("linear", linear_ended)] if not ended),
        )

    def error(self, inner_steps: int | None, linear_steps: int) -> float:
        return self._distance(self._gradient(inner_steps, linear_steps))

    def _distance(self, gradient: jax.Array) -> float:
        """Infinite for a gradient that is not finite, so that it compares as the worst."""
        with np.errstate(invalid="ignore", over="ignore"):
            distance = float(np.linalg.norm((np.asarray(gradient, float) - self._reference) / self._size))
        return distance if math.isfinite(distance) else math.inf

    def _gradient(self, inner_steps: int | None, linear_steps: int) -> jax.Array:
        return self._program((self._x, self._solutions[inner_steps], np.int32(linear_steps)))

    def _hypergradient(self, arguments: tuple[Tree, Tree, Any]) -> jax.Array:
        (x, y, steps), skeleton = arguments, self._losses.x_skeleton
        estimator = aid(
            self.method.problem,
            Solver(lambda x, y0, batch: self._losses.y_skeleton.fill(y)),
            solver=lambda operator, b, start: conjugate_gradient(operator, b, steps).v,
            hessian=self.method.hessian,
            inexact=True,
        )
        whole = skeleton.fill(x)
        return flatten(skeleton.select(estimator.estimate(jax.random.key(0), whole, estimator.init(whole))[0]))

    def _solve(self, start: Tree) -> tuple[dict[Any, Tree], bool]:
        """y after each number of steps, and whether it came to rest. The number is `None` for a solver with none."""
        most = max(_MOST_INNER_STEPS, 2 * (self.method.solver.steps or 0))
        solver, losses, x = self.method.solver_with(most), self._losses, self._x
        batches = LazyStack.given(None, most)

        def descent() -> Any:
            return solver.stepper(InnerProblem(losses, x), batches)

        if descent() is None:
            solve = precise_program(lambda y: solver.run(InnerProblem(losses, x), y, batches).y, start)
            return {None: solve(start)}, True

        def stretch(arguments: tuple[Any, jax.Array]) -> Any:
            (iterate, (first, stop)), step = arguments, descent().step
            return jax.lax.fori_loop(first, stop, lambda index, iterate: step(iterate, index), iterate)

        def solutions() -> Iterator[tuple[int, Tree]]:
            iterate, done = precise_program(lambda y: descent().begin(y), start)(start), 0
            advance = precise_program(stretch, (iterate, np.zeros(2, np.int32)))
            for count in _counts(most):
                iterate, done = advance((iterate, np.array([done, count], np.int32))), count
                yield count, iterate.y

        return _until_still(solutions())


def _recommend(study: StepStudy, error: float, warnings: tuple[str, ...]) -> StepRecommendation:
    errors = study.errors
    inner_counts: list[int | None] = [*_staying_within(errors.inner, error)] if errors.inner else [None]
    pairs = itertools.product(inner_counts, _staying_within(errors.linear, error))
    for inner, linear in sorted(pairs, key=lambda pair: (pair[0] or 0) + pair[1]):
        if (measured := study.error(inner, linear)) <= error:
            return StepRecommendation(study.method.estimator(inner, linear), inner, linear, measured, warnings)
    least = errors.linear[max(errors.linear)]
    if math.isinf(least):
        raise ValueError(f"The hypergradient with {errors.solver} is not finite. Lower the inner solver's step size.")
    remedies = [_REMEDIES[name].format(max(getattr(errors, name))) for name in errors.unfinished] or [_AT_REST]
    verdict = f"error={error:g} is out of reach: the longest solves leave {least:.1e}."
    raise ValueError(" ".join([verdict, *warnings, *remedies]))


def _staying_within(curve: Mapping[int, float], error: float) -> list[int]:
    """The counts from which the error stays so small. A dip before that is luck, which another x would not have."""
    return [*itertools.takewhile(lambda count: curve[count] <= error, reversed([*curve]))]


def _counts(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    return sorted({count for power in range(most.bit_length()) for count in (2**power, 3 * 2**power) if count <= most})


def _until_still(results: Iterable[tuple[int, Tree]]) -> tuple[dict[int, Tree], bool]:
    """The results until two in a row repeat the one before, and whether that happened. One can, as a warm-up starts."""
    kept: dict[int, Tree] = {}
    last, repeats = None, 0
    for count, result in results:
        rounding = _ROUNDING_UNITS * trees.epsilon(result) * trees.largest(result)
        repeats = repeats + 1 if kept and not trees.largest(sub(result, last)) > rounding else 0
        if repeats == 2:
            return kept, True
        kept[count] = last = result
    return kept, False
