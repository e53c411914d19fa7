"""Turns a bilevel method's step into an estimator: its batches, its state and its guards."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend.batching import Draws
from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import Doubts, Estimate, Estimator, Info, merge_extras
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches, NamedBatches, Stream
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses, Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._review import Assumptions, Review
from jaxcso.bilevel.solvers._solving import InnerSolver, solver_batches, solver_settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BilevelState:
    """The field names are in the checkpoint format."""

    step: jax.Array
    y_floats: Y
    y_rest: Skeleton
    memory: Tree  # what else the method carries

    @property
    def y(self) -> Y:
        """The inner solution of the latest step."""
        return self.y_rest.fill(self.y_floats)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BilevelEstimator(Estimator):
    _solver: InnerSolver | None  # `diagnose` asks whether it solves the problem as stated


@dataclasses.dataclass(frozen=True)
class Step:
    """What a bilevel method's ``step`` returns.

    Attributes:
        gradient: The estimate, a tree like x.
        y: The new y, or the whole result of ``oracle.solve``. For a bare y, the inner residual is measured anew.
        memory: What the next step receives, in the structure that ``init_memory`` gave.
        outer: The result of ``oracle.outer`` whose value and auxiliary dict to report. By default, the outer loss is
            evaluated at the new y.
        linear_residual: ``|Hv - f_y|/|f_y|``, if the method solves that system.
        linear_capped: Whether that solve ended above its tolerance, if it has one.
        extras: More values for ``info.extras``.
    """

    gradient: X
    y: Y | Solution
    memory: Tree = None
    _: dataclasses.KW_ONLY
    outer: Outer | None = None
    linear_residual: jax.Array | None = None
    linear_capped: jax.Array | None = None
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)


StepRule: TypeAlias = Callable[[BilevelOracle, NamedBatches, X, Y, Any], Step]
Drawn: TypeAlias = tuple[list[Draws | None], chex.PRNGKey]


def build_method(
    name: str,
    problem: BilevelProblem,
    step: StepRule,
    *,
    solver: InnerSolver | None = None,
    batches: Mapping[str, Batches] | None = None,
    settings: Mapping[str, Any] | None = None,
    guards: Sequence[_guards.Guard] = (),
    init_memory: Callable[[X, Y], Tree] | None = None,
    warm_start: bool = False,
    stateful: bool = False,
    differences: bool = False,
    shares_features: bool = False,
    assumes: Assumptions | None = None,
    deterministic: bool = False,
    handles_prox: bool = False,
) -> Estimator:
    """Every method has two streams of batches, `solve` or `inner`, then `outer`. Their order fixes their draws.

    A run is reviewed against `assumes`. `deterministic` says that, without samplers, the estimate is the gradient of
    the reported value.
    """
    if not handles_prox:
        _guards.refuse_prox(name, problem)
    first = {"inner": Batches("inner")} if solver is None else {"solve": solver_batches(solver)}
    wanted = {**first, "outer": Batches("outer"), **(batches or {})}
    streams = [Stream.of(problem, each) for each in wanted.values()]
    samples = float(sum(stream.samples for stream in streams))
    warm_start = warm_start or solver is None or solver.warm_start
    guards = [*([_guards.resolves_inner_loss] if differences else []), *guards, _guards.drops_nothing]

    def draw(key: chex.PRNGKey) -> Drawn:
        *keys, method_key = jax.random.split(key, len(streams) + 1)
        return [stream.draw(key) for stream, key in zip(streams, keys, strict=True)], method_key

    def prepare(drawn: Drawn, x: X, skeleton: Skeleton, state: BilevelState) -> _guards.Situation:
        draws, key = drawn
        x = trees.widen(x) if differences else x
        losses, y = Losses.at(problem, x, skeleton)
        warm_y = state.y_floats if warm_start else None
        y = y if warm_y is None else warm_y
        oracle = BilevelOracle(state.step, key, losses, solver, warm_y, differences, shares_features)
        stacks = [stream.read(each) for stream, each in zip(streams, draws, strict=True)]
        named = {
            label: stack.take(0) if each.count is None else stack
            for (label, each), stack in zip(wanted.items(), stacks, strict=True)
        }
        y = trees.widen(y) if differences else y
        return _guards.Situation(name, oracle, NamedBatches(**named), x, y, stacks[0], stacks[1])

    def init(x: X, skeleton: Skeleton) -> BilevelState:
        losses, y = Losses.at(problem, x, skeleton)
        state = BilevelState(jnp.zeros((), jnp.int32), y, losses.y_skeleton, None)

        def check(x: X, key: chex.PRNGKey) -> None:
            situation = prepare(draw(key), x, skeleton, state)
            for guard in guards:
                guard(situation)

        jax.eval_shape(check, x, jax.random.key(0))
        if init_memory is None:
            return state
        memory = init_memory(*(trees.widen((x, y)) if differences else (x, y)))
        return dataclasses.replace(state, memory=jax.tree.map(strongly_typed, memory))

    def apply(drawn: Drawn, x: X, skeleton: Skeleton, state: BilevelState) -> Estimate:
        with full_precision() if differences else contextlib.nullcontext():
            now = prepare(drawn, x, skeleton, state)
            made = step(now.oracle, now.batch, now.x, now.y, state.memory)
            _check_step(made, now, state.memory)
            solution = made.y if isinstance(made.y, Solution) else _measured(now, made.y)
            outer = made.outer or Outer(*now.oracle.losses.outer(now.x, solution.y, now.outer_batch))
        y_skeleton = dataclasses.replace(state.y_rest, arrays=now.oracle.losses.y_skeleton.arrays)
        y, memory = trees.cast_like(solution.y, state.y_floats), trees.keep_dtypes(made.memory, state.memory)
        info = Info(
            outer.value,
            samples,
            inner_residual=solution.residual,
            linear_residual=made.linear_residual,
            inner_capped=solution.capped,
            linear_capped=made.linear_capped,
            extras=merge_extras(made.extras, outer.extras),
        )
        return made.gradient, BilevelState(state.step + 1, y, y_skeleton, memory), info

    def review(
        key: chex.PRNGKey, x0: X, x: X, skeleton: Skeleton, state: BilevelState | None, history: dict[str, Any]
    ) -> Doubts:
        assert assumes is not None
        losses, y = Losses.at(problem, x, skeleton)[0], state and state.y_floats
        with full_precision() if differences else contextlib.nullcontext():
            return Review(assumes, solver, warm_start, differences).doubts(losses, key, x0, x, y, history)

    estimator = build_estimator(
        name,
        {**(settings or {}), **({} if solver is None else solver_settings(solver))},
        init=init,
        draw=draw,
        apply=apply,
        samples=samples,
        stateful=stateful or warm_start,
        deterministic=deterministic and samples == 0,
        review=None if assumes is None else review,
    )
    return BilevelEstimator(**vars(estimator), _solver=solver)


def zero_vector(x: X, y: Y) -> Y:
    """The first v."""
    return trees.zeros(trees.widen(y))


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """GPUs and TPUs round the inputs of matrix products, which drowns a difference. The user's own setting wins."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def _measured(now: _guards.Situation, y: Y) -> Solution:
    inner, y = InnerProblem(now.oracle.losses, now.x), trees.cast_like(y, now.y)
    if inner.losses.problem.inner_loss is None:
        return Solution(y, None, inner)
    return Solution(y, inner.residual(inner.objective(now.inner_batches.take(now.inner_batches.count - 1)), y), inner)


def _check_step(made: Step, now: _guards.Situation, memory: Tree) -> None:
    checks.instance("The result of step", made, Step, "jaxcso.extend.Step(gradient, y, memory)")
    y = made.y.y if isinstance(made.y, Solution) else made.y
    for name, new, old in [("gradient", made.gradient, now.x), ("y", y, now.y), ("memory", made.memory, memory)]:
        found, wanted = jax.tree.map(jnp.shape, new), jax.tree.map(jnp.shape, old)
        if found != wanted:
            raise ValueError(f"step returned a {name} of shapes {found}. Return the shapes {wanted}.")
