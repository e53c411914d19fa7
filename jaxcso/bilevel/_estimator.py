"""Turns a bilevel method's step into an estimator: its batches, its state and its guards."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import chex
import jax
import jax.numpy as jnp

from jaxcso._backend.building import build_estimator
from jaxcso._backend.samplers import draws_at_random
from jaxcso._core import checks, trees
from jaxcso._core.doubts import spoiled_by
from jaxcso._core.hardware import full_precision, limits
from jaxcso._core.partition import Skeleton, Tree, strongly_typed
from jaxcso._core.protocol import Cued, Doubts, Estimate, Estimator, Info, check_like, merge_extras
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches, NamedBatches, Stream, start_key
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._losses import Losses, Outer
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, refuse_state
from jaxcso.bilevel._state import BilevelState
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._inner_loop import InnerLoop
from jaxcso.bilevel.solvers._interface import InnerSolver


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
        doubts: Flags by cause, each true if the step failed for that cause. The gradient is then NaN, and
            :func:`jaxcso.run` stops. A solve that missed its tolerance adds its own.
        error: The estimated relative error of the gradient, if the method measures it.
        extras: More values for ``info.extras``.
    """

    gradient: X
    y: Y | Solution
    memory: Tree = None
    _: dataclasses.KW_ONLY
    outer: Outer | None = None
    linear_residual: jax.Array | None = None
    linear_capped: jax.Array | None = None
    doubts: Doubts | None = None
    error: jax.Array | None = None
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)


StepRule: TypeAlias = Callable[[BilevelOracle, NamedBatches, X, Y, Any], Step]
Drawn: TypeAlias = tuple[dict[str, Any], chex.PRNGKey | None, chex.PRNGKey]  # batches, the start's key, the method's


def build_method(
    name: str,
    problem: BilevelProblem,
    step: StepRule,
    *,
    solver: InnerSolver | None = None,
    batches: Mapping[str, Batches] | None = None,
    settings: Mapping[str, Any] | None = None,
    guards: Sequence[_guards.Guard] = (),
    init_memory: Callable[[BilevelOracle, X, Y], Tree] | None = None,
    optimizer: Any = None,
    warm_start: bool = False,
    stateful: bool = False,
    differences: bool = False,
    shares_features: bool = False,
    follows_start: bool = False,
    deterministic: bool = False,
    handles_prox: bool = False,
    handles_root: bool = False,
    handles_constraints: bool = False,
    handles_state: bool = False,
    own_residual: bool = False,
    checked: bool = False,
    inexact: bool = False,
) -> Estimator:
    """An estimator from a method's step. `bilevel_estimator` describes the arguments that it has too.

    Every method has two streams of batches, `solve` or `inner`, then `outer`. Their order fixes their draws.

    Args:
        optimizer: That of `oracle.descend`, for a method without a solver.
        shares_features: Whether `oracle.solve` keeps the features for products at its solution.
        follows_start: Whether a warm-started run begins in its first step, and not in `init`, so that the method can
            differentiate the start.
        deterministic: Whether, without samplers, the estimate is the gradient of the reported value.
        handles_prox: Whether the method is right with an `inner_prox`.
        handles_root: The same for an `inner_root`.
        handles_constraints: The same for `inner_equalities` and `inner_inequalities`.
        handles_state: The same for an `inner_state`. y is then the pair (y, state).
        own_residual: Whether its solves are of another loss than the inner one.
        checked: Whether the step measures its own error, on all the inner data. Its state then only saves work.
        inexact: Whether a solve may miss its tolerance.
    """
    if problem.outer_loss is None:
        raise ValueError(f"problem.outer_loss is None, and {name} minimises it. Give it one; only argmin needs none.")
    if not handles_state:
        refuse_state(name, problem)
    if not handles_prox:
        _guards.refuse_prox(name, problem)
    if not handles_root:
        _guards.refuse_root(name, problem)
    if not handles_constraints:
        _guards.refuse_constraints(f"{name} with inexact=True" if inexact else name, problem)
    first_label, first = ("inner", Batches("inner")) if solver is None else ("solve", solver.batches)
    wanted = {first_label: first, "outer": Batches("outer"), **(batches or {})}
    streams = {label: Stream.of(problem, each) for label, each in wanted.items()}
    samples = float(sum(stream.samples for stream in streams.values()))
    settings = {**(settings or {}), **({} if solver is None else solver.settings)}
    if optimizer is not None:
        solver = InnerLoop(optimizer, 1, warm_start=True, carry_state=True)
    restart_every = None if solver is None else solver.restart_every
    warm_start = warm_start or solver is None or solver.warm_start
    can_start_anew = follows_start or restart_every is not None or problem.sample_init is not None
    lasting = [label for label, stream in streams.items() if stream.is_indexed and (warm_start or label == "outer")]
    guards = [*([_guards.resolves_inner_loss] if differences else []), *guards, _guards.drops_nothing]

    def precise(tree: Tree) -> Tree:
        return trees.widen(tree) if differences else tree

    def draw(key: chex.PRNGKey) -> Cued:
        *keys, method_key = (jax.random.fold_in(key, n) for n in range(len(streams) + 1))  # as `solve_inner` does
        draws = {label: stream.draw(key) for (label, stream), key in zip(streams.items(), keys, strict=True)}
        return Cued((draws, None if problem.sample_init is None else start_key(keys[0]), method_key))

    def prepare(drawn: Drawn, x: X, skeleton: Skeleton, state: BilevelState) -> tuple[_guards.Situation, BilevelState]:
        """What the method faces, and the state with the seeds and the memory that hold in this step."""
        (draws, init_key, key), x, age = drawn, precise(x), state.age(restart_every)
        losses, y = Losses.at(problem, x, skeleton, init_key)
        warm = WarmStart(state.y_floats, state.optimizer_state, age == 0 if can_start_anew else None)
        oracle = BilevelOracle(
            state.step, key, losses, solver, warm if warm_start else None, differences, shares_features
        )
        y = oracle.start(x) if warm_start else precise(y)

        ages = {label: state.step if label == "outer" else age for label in lasting}
        seeds = {label: jnp.where(ages[label] == 0, draws[label], seed) for label, seed in (state.seeds or {}).items()}
        stacks = {label: stream.read((draws | seeds)[label], ages.get(label, 0)) for label, stream in streams.items()}
        named = {label: stack.take(0) if wanted[label].count is None else stack for label, stack in stacks.items()}

        memory = state.memory
        if init_memory is not None and warm_start:
            memory = warm.unless_new(memory, lambda: jax.tree.map(strongly_typed, init_memory(oracle, x, y)))
        now = _guards.Situation(name, oracle, NamedBatches(**named), x, y, *list(stacks.values())[:2])
        return now, dataclasses.replace(state, seeds=seeds or None, memory=memory)

    def doubts_of_batches(state: BilevelState) -> Doubts:
        ages = {label: state.step if label == "outer" else state.age(restart_every) for label in lasting}
        found = [stream.doubts(ages.get(label, 0), lasts=label in lasting) for label, stream in streams.items()]
        return jax.tree.map(lambda *flags: jnp.stack(flags).any(), *filter(None, found)) if any(found) else {}

    def init(x: X, skeleton: Skeleton) -> BilevelState:
        losses, y = Losses.at(problem, x, skeleton)
        oracle = BilevelOracle(jnp.int32(0), jax.random.key(0), losses, solver, None, differences, shares_features)
        memory = None if init_memory is None else init_memory(oracle, precise(x), precise(y))
        carried = solver and solver.carried_state(losses, precise(x), precise(y))
        state = BilevelState(
            jnp.zeros((), jnp.int32),
            y,
            losses.y_skeleton,
            jax.tree.map(strongly_typed, memory),
            jax.tree.map(strongly_typed, carried),
            seeds={label: jnp.zeros(2, jnp.uint32) for label in lasting} or None,
            head_start=None if restart_every is None else jnp.zeros((), jnp.float32),
        )

        def check(x: X, key: chex.PRNGKey) -> None:
            now, _ = prepare(draw(key).draws, x, skeleton, state)
            for guard in guards:
                guard(now)

        jax.eval_shape(check, x, jax.random.key(0))
        jax.eval_shape(doubts_of_batches, state)
        return state

    def apply(drawn: Cued, x: X, skeleton: Skeleton, state: BilevelState) -> Estimate:
        with full_precision(differences or checked):
            now, state = prepare(drawn.draws, x, skeleton, state)
            made = step(now.oracle, now.batch, now.x, now.y, state.memory)
            _check_step(made, now, state)
            solution = made.y if isinstance(made.y, Solution) else _measured(now, made.y)
            residual = solution.residual if own_residual or checked else _residual_if(drawn.report, now, solution)
            outer = made.outer or Outer(*now.oracle.losses.outer(now.x, solution.y, now.outer_batch))
        ended = doubts_of_batches(state)
        state = dataclasses.replace(
            state,
            step=state.step + 1,
            y_floats=trees.cast_like(solution.y, state.y_floats),
            y_rest=dataclasses.replace(state.y_rest, arrays=now.oracle.losses.y_skeleton.arrays),
            memory=trees.keep_dtypes(made.memory, state.memory),
            optimizer_state=trees.keep_dtypes(solution.optimizer_state, state.optimizer_state),
        )
        doubts = {**({} if checked or inexact else solution.failures), **(made.doubts or {}), **ended}
        info = Info(
            outer.value,
            samples,
            inner_residual=residual,
            linear_residual=made.linear_residual,
            inner_capped=solution.capped,
            linear_capped=made.linear_capped,
            error=made.error,
            doubts=doubts or None,
            extras=merge_extras(made.extras, outer.extras),
        )
        return spoiled_by(doubts, made.gradient), state, info

    sources_of_noise = (None if checked else problem.sample_inner, problem.sample_outer, problem.sample_init)
    estimator = build_estimator(
        name,
        settings,
        init=init,
        draw=draw,
        apply=apply,
        samples=samples,
        stateful=(stateful or warm_start) and not checked,
        deterministic=deterministic and not any(map(draws_at_random, sources_of_noise)),
    )
    return BilevelEstimator(**vars(estimator), _solver=solver)


def zero_vector(oracle: BilevelOracle, x: X, y: Y) -> Y:
    """The first v."""
    return trees.zeros(trees.widen(y))


def _measured(now: _guards.Situation, y: Y) -> Solution:
    last_batch = now.inner_batches.take(now.inner_batches.count - 1)
    return Solution.measured(InnerProblem(now.losses, now.x), trees.cast_like(y, now.y), last_batch)


def _residual_if(report: jax.Array | None, now: _guards.Situation, solution: Solution) -> jax.Array | None:
    """Where the residual is a costly gradient that nothing else needs, only a step that reports takes it."""
    problem = now.losses.problem
    is_shared = solution.capped is not None or problem.inner_prox or problem.inner_features
    if report is None or solution.residual is None or is_shared:
        return solution.residual
    measure = Traced(lambda y: _measured(now, y).residual, solution.y)
    if measure.footprint() < limits().branch_bytes:
        return solution.residual
    return jax.lax.cond(report, measure, lambda _: trees.zeros(measure.shapes), solution.y)


def _check_step(made: Step, now: _guards.Situation, state: BilevelState) -> None:
    checks.instance("The result of step", made, Step, "jaxcso.extend.Step(gradient, y, memory)")
    if state.optimizer_state is not None and not isinstance(made.y, Solution):
        raise ValueError(
            f"inner has carry_state, but {now.method} moves y itself, so the optimizer's run does not go on. Leave "
            "carry_state out. In a method of your own, return the result of oracle.solve as the Step's y."
        )
    y = made.y.y if isinstance(made.y, Solution) else made.y
    for name, new, old in [("gradient", made.gradient, now.x), ("y", y, now.y), ("memory", made.memory, state.memory)]:
        check_like(f"step returned a {name}", new, old, "Return the shapes that step was given.", dtypes=False)
