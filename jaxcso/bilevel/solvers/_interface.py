"""What the methods need of a solver, whatever its kind."""

from typing import Any, ClassVar, Protocol

import jax
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso.bilevel._batches import Batches
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._problem import (
    BilevelProblem,
    X,
    Y,
    can_be_stated,
    check_problem,
    is_constrained,
    refuse_state,
    states_inner,
)
from jaxcso.bilevel._warm_start import WarmStart


class Stepper(Protocol):
    """A solver's steps at one x, for unrolling. It is a dataclass with a field `differentiate`; an iterate has `y`."""

    def begin(self, y0: Y) -> Any: ...
    def step(self, iterate: Any, index: jax.Array) -> Any: ...
    def answer(self, iterate: Any) -> Y: ...
    def finish(self, iterate: Any) -> Solution: ...


class InnerSolver:
    """A solver overrides `run`, and whatever else it has. Nothing asks which class it is."""

    warm_start: bool
    steps: int | None = None
    tolerance: float | None = None
    carry_state: bool = False
    restart_every: int | None = None

    follows_inner_loss: ClassVar[bool] = False  # whether it works from `inner_loss`, and is not a user's function
    solves_as_stated: ClassVar[bool] = False  # whether it can head for no other point than the problem's solution
    meets_constraints: ClassVar[bool] = True  # whether it can, for `inner_equalities` and `inner_inequalities`
    on_host: ClassVar[bool] = False

    @property
    def needs_all_data(self) -> bool:
        """Whether it judges its progress, which one random batch cannot show."""
        return self.tolerance is not None

    @property
    def batches(self) -> Batches:
        return Batches("inner", self.steps or 1)

    @property
    def settings(self) -> dict[str, Any]:
        names = ("steps", "warm_start", "tolerance", "carry_state", "restart_every")
        return {f"inner_{name}": getattr(self, name) for name in names}

    def run(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        raise NotImplementedError

    def approach(self, inner: InnerProblem, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Solution:
        """`run`, for a caller that will finish and check the solution by Newton's method."""
        return self.run(inner, y0, batches, warm)

    def stepper(
        self, inner: InnerProblem, batches: LazyStack, warm: WarmStart | None = None, *, steady: bool = False
    ) -> Stepper | None:
        """`steady` steps are to be differentiated, so they must be stable in every direction."""
        return None

    def optimizer_at(self, losses: Losses, x: X) -> optax.GradientTransformation | None:
        return None

    def carried_state(self, losses: Losses, x: X, y: Y) -> Tree:
        """What a solve hands on beside y, before the first."""
        optimizer = self.optimizer_at(losses, x)
        return optimizer.init(losses.stepped(y)) if optimizer is not None and self.carry_state else None

    def check_unrollable(self, method: str) -> None:
        if self.tolerance is not None:
            raise ValueError(
                f"inner has a tolerance, and {method} cannot differentiate a loop of unknown length. "
                "Leave it out, or use aid."
            )

    def check_suits(self, problem: BilevelProblem) -> None:
        check_problem(problem, needs_inner_loss=self.follows_inner_loss)
        if self.needs_all_data or self.solves_as_stated:
            refuse_state(f"this {type(self).__name__}", problem)
        if is_constrained(problem) and not self.meets_constraints:
            raise TypeError(
                f"inner is of the kind {type(self).__name__}, which would ignore inner_equalities and "
                "inner_inequalities. Use aid or pzobo with jaxcso.Newton(), a Solver or a BlackBox; or state the set "
                "by its projection, as inner_prox."
            )
        if self.needs_all_data and not can_be_stated(problem):
            raise ValueError(
                f"inner is a {type(self).__name__} that measures its progress, which one random batch of sample_inner "
                "cannot show. Draw the batches with jaxcso.epochs, so that it can take whole passes; or pass an "
                "InnerLoop, or a ProximalGradient with a step_size, with steps and no tolerance. If the batch is all "
                "the data, wrap the sampler in jaxcso.deterministic."
            )

    def facing(self, inner: InnerProblem, batches: LazyStack) -> InnerProblem:
        return inner.as_stated(batches) if self.needs_all_data else inner


def check_solver(problem: Any, inner: Any, *, differentiated_by: str | None = None) -> None:
    """`differentiated_by` names a method that needs derivatives of the inner loss."""
    kinds = "jaxcso.InnerLoop(optimizer, steps), a Newton, a ProximalGradient, a Solver or a BlackBox"
    checks.instance("inner", inner, InnerSolver, kinds)
    if differentiated_by and isinstance(problem, BilevelProblem):
        refuse_state(differentiated_by, problem)
    inner.check_suits(problem)
    if differentiated_by and not states_inner(problem):
        raise TypeError(
            f"problem.inner_loss is None, and {differentiated_by} needs derivatives of it. Write the loss that the "
            "solver minimises, or use pzobo, hozog or direct, which need none."
        )
