"""Refuses, before compiling, the problems on which a method would return a wrong gradient in silence."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxcso._backend.batching import LazyStack
from jaxcso._backend.samplers import draws_at_random, require_fresh_draws
from jaxcso._core import trees
from jaxcso._core.optimizers import LINE_SEARCHES, ProjectState, contains, updates_of
from jaxcso._core.partition import Tree, is_traced
from jaxcso._tracing.questions import looks_up
from jaxcso._tracing.traced import Traced, evaluate_with_ones
from jaxcso.bilevel._batches import NamedBatches, by_key_alone
from jaxcso.bilevel._inner_problem import RESOLUTION, generic_like
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import Batch, BilevelProblem, X, Y, is_constrained, states_inner


@dataclasses.dataclass(frozen=True)
class Situation:
    """What a method faces in one step."""

    method: str
    oracle: BilevelOracle
    batch: NamedBatches
    x: X
    y: Y  # where the inner solve starts
    inner_batches: LazyStack
    outer_batches: LazyStack

    @property
    def losses(self) -> Losses:
        return self.oracle.losses

    @property
    def stepped(self) -> Y:
        """The part of y that the inner optimizer sees."""
        return self.losses.stepped(self.y)

    @property
    def inner_batch(self) -> Batch:
        return self.inner_batches.take(0)

    @property
    def outer_batch(self) -> Batch:
        return self.outer_batches.take(0)

    def optimizer_at(self, x: X) -> optax.GradientTransformation | None:
        return None if self.oracle.solver is None else self.oracle.solver.optimizer_at(self.losses, x)

    @property
    def optimizer(self) -> optax.GradientTransformation | None:
        return self.optimizer_at(self.x)

    def optimizer_holds(self, *kinds: type) -> bool:
        return self.optimizer is not None and contains(self.optimizer.init(self.stepped), kinds)

    def clamps(self) -> bool:
        """Whether a step without a gradient sends two far points to one place. Weight decay does not."""

        def merges(x: X) -> jax.Array:
            far = jax.tree.map(lambda _: jnp.array([-2e3, -1e3, 1e3, 2e3], jnp.float32), self.y)
            update = dataclasses.replace(self, y=far).inner_step(x, trees.zeros(far))
            gaps = jnp.abs(jnp.diff(jnp.stack(jax.tree.leaves(optax.tree.add(far, update)))))
            return ((gaps[:, ::2].min(axis=1) < 1e-3) & (gaps[:, 1] > 1e-2)).any()

        if self.optimizer is None or self.optimizer_holds(*LINE_SEARCHES):
            return False
        step = Traced(lambda y: dataclasses.replace(self, y=y).inner_step(self.x, self.y), self.y)
        return step.applies("max", "min", "clamp", "select_n") and bool(evaluate_with_ones(merges, self.x))

    def inner_step(self, x: X, gradient: Y, state: Tree = None) -> Y | None:
        """The first update of the inner optimizer, if there is one."""
        optimizer = self.optimizer_at(x)
        if optimizer is None:
            return None
        y = self.stepped
        extras = {"value": trees.dot(y, y), "grad": gradient, "value_fn": lambda y: trees.dot(y, y)}
        return updates_of(optimizer, gradient, optimizer.init(y) if state is None else state, y, **extras)[0]

    def step_in_x(self) -> Traced:
        return Traced(lambda x: self.inner_step(x, self.stepped), self.x)


Guard: TypeAlias = Callable[[Situation], None]


def refuse_prox(method: str, problem: BilevelProblem) -> None:
    if problem.inner_prox is not None:
        raise ValueError(
            f"problem has an inner_prox, which {method} would ignore. Use aid, amigo, itd or pzobo, with "
            "jaxcso.ProximalGradient or a solver of your own."
        )


def refuse_root(method: str, problem: BilevelProblem) -> None:
    if problem.inner_root is not None:
        raise ValueError(
            f"problem has an inner_root, and {method} is for the minimum of an inner_loss. Use aid, or else itd, rtho, "
            "soba, stocbio, amigo, pzobo or hozog."
        )


def refuse_constraints(method: str, problem: BilevelProblem) -> None:
    if is_constrained(problem):
        raise ValueError(
            f"problem has inner_equalities or inner_inequalities, which {method} would ignore. Use aid or argmin "
            "without inexact, or pzobo; or state the set by its projection, as inner_prox."
        )


def sees_the_active_set(now: Situation) -> None:
    if now.losses.problem.inner_prox is not None and draws_at_random(now.losses.problem.sample_inner):
        raise ValueError(
            f"{now.method} would read which entries inner_prox holds still from the inner gradient of one batch, and "
            "noise there frees the wrong ones. Use aid with jaxcso.epochs, which takes whole passes, or use itd. "
            "If the batch is all the data, wrap the sampler in jaxcso.deterministic."
        )


def keeps_start(now: Situation) -> None:
    """For a method that is blind to x in `inner_init`."""
    _refuse_lost_route(now, now.method, "inner_init", Traced(now.losses.start, now.x))


def truncation_keeps_start(now: Situation) -> None:
    _refuse_lost_route(now, f"{now.method} with truncation", "inner_init", Traced(now.losses.start, now.x))


def warm_start_keeps_start(now: Situation) -> None:
    if now.oracle.warm is None:
        return
    if now.oracle.solver is None or now.oracle.solver.follows_inner_loss:
        _refuse_lost_route(now, f"{now.method} with a warm start", "inner_init", Traced(now.losses.start, now.x))
    elif used := _leaves_used(now.losses.start, now.x):  # only the user knows what their solver does
        raise ValueError(
            f"inner_init uses {_names('x', now.x, used)}, and a warm start loses the gradient through the start. If "
            "the solution depends on it, drop the warm start or use itd. If not, wrap it in jax.lax.stop_gradient."
        )


def keeps_optimizer(now: Situation) -> None:
    """For a method that is blind to x in the inner optimizer."""
    _refuse_lost_route(now, now.method, "the inner optimizer", now.step_in_x())


def is_unconstrained(now: Situation) -> None:
    if now.optimizer_holds(ProjectState) or now.clamps():
        raise ValueError(
            f"The inner optimizer projects, and {now.method}'s formula is wrong where a constraint is active. "
            "Use itd, pzobo or f2sa, or state it as inner_prox and use aid."
        )


def has_a_fixed_set(now: Situation) -> None:
    if now.optimizer_holds(ProjectState) and any(now.step_in_x().dependencies()):
        raise ValueError(
            f"The inner optimizer projects and depends on x, and {now.method} is right only for a fixed set. "
            "Use itd or pzobo, or state the set as inner_prox and use aid."
        )


def solves_for_every_leaf(now: Situation) -> None:
    sources = Traced(functools.partial(now.inner_step, now.x), now.y).dependencies()
    if frozen := [index for index, used in enumerate(sources) if index not in used]:
        raise ValueError(
            f"The inner optimizer freezes {_names('y', now.y, frozen)}, and {now.method} would treat that as solved "
            "for. Leave frozen parts out of y and read them from x, or use itd."
        )


# A checked method measures whether y is stationary. No measurement shows a gradient that is lost by construction.
CHECKED = (keeps_start, keeps_optimizer)
IMPLICIT = (*CHECKED, is_unconstrained, solves_for_every_leaf)
STATIONARY_IN_A_FIXED_SET = (*CHECKED, has_a_fixed_set, solves_for_every_leaf)


def drops_nothing(now: Situation) -> None:
    """For every method: refuses what the problem asks for, and would not get."""
    check_one_solve(now.losses, now.x, now.y)
    require_fresh_draws("sample_outer", by_key_alone(now.losses.problem.sample_outer))


def check_one_solve(losses: Losses, x: X, y: Y) -> None:
    """Refuses what goes wrong within a single solve."""
    require_fresh_draws("sample_inner", by_key_alone(losses.problem.sample_inner))
    if states_inner(losses.problem) and (found := _statistics_in(losses.stepped(losses.y_skeleton.fill(y)))):
        raise ValueError(
            f"y{found} holds running statistics, which would be stepped like weights and never updated. Keep them out "
            "of y, and pass them as inner_state (state, for example_weights). To hold them fixed, close over them."
        )
    if (sample_init := losses.problem.sample_init) is not None:
        require_fresh_draws("sample_init", lambda key: sample_init(key, losses.x_skeleton.fill(trees.zeros(x))))
    if losses.problem.inner_prox is not None and _prox_lacks_its_step(losses, x, y):
        raise ValueError(
            "inner_prox does not use step, and is no projection, since applying it twice moves y further. The penalty "
            "then changes with the solver's step size. Multiply its weight by step: jaxcso.prox.l1(y, step * weight)."
        )


def can_unroll(now: Situation) -> None:
    if now.optimizer_holds(*LINE_SEARCHES, optax.ScaleByLBFGSState):
        raise ValueError(
            f"The inner optimizer is L-BFGS or has a line search, which {now.method} cannot differentiate. "
            f"Use aid with it, or give {now.method} an optimizer such as optax.sgd."
        )


def first_order_reaches_x(now: Situation) -> None:
    def still_followed(x: X) -> Tree:
        prox = now.losses.prox(x, now.y, jnp.ones(()))
        return now.oracle.start(x), prox, now.oracle.outer_loss(x, now.y, now.outer_batch)

    reached = _leaves_used(still_followed, now.x).union(*now.step_in_x().dependencies())
    if lost := _leaves_used(lambda x: now.losses.inner(x, now.y, now.inner_batch), now.x) - reached:
        raise ValueError(
            f"{_names('x', now.x, lost)} acts only through the inner gradient, which first_order holds constant, "
            "so its gradient would be zero. Leave first_order out. If no such gradient is wanted, wrap that use in "
            "jax.lax.stop_gradient."
        )


def truncation_keeps_schedule(now: Situation) -> None:
    if now.optimizer is None:
        return
    step = Traced(lambda pair: now.inner_step(pair[0], now.stepped, pair[1]), (now.x, now.optimizer.init(now.stepped)))
    if looks_up(step, len(jax.tree.leaves(now.x))):
        raise ValueError(
            "The inner optimizer's schedule comes from x, and truncate gives the rates of the earlier steps a gradient "
            "of zero, so they are never learnt. Leave truncate out; checkpoint=True saves memory too."
        )


def resolves_inner_loss(now: Situation) -> None:
    _refuse_rounding(now, "inner_init", lambda x, y: now.losses.start(x))
    _refuse_rounding(now, "inner_prox", lambda x, y: now.losses.prox(x, y, jnp.ones(())))
    if states_inner(now.losses.problem):
        name = "inner_loss" if now.losses.problem.inner_root is None else "inner_root"
        _refuse_rounding(now, name, functools.partial(now.losses.inner, batch=now.inner_batch))


def resolves_outer_loss(now: Situation) -> None:
    _refuse_rounding(now, "outer_loss", functools.partial(now.oracle.outer_loss, batch=now.outer_batch))


def resolves_step(name: str, value: Any, step: Any, tree: Tree, remedy: Callable[[float], str]) -> None:
    least = RESOLUTION * trees.epsilon(tree)
    if not is_traced(step) and step < least:
        raise ValueError(
            f"{name} is {value}, and this dtype cannot resolve so small a difference. "
            f"{remedy(least)}, or use float64 for x and y."
        )


def _statistics_in(y: Y) -> str:
    """The path of a BatchStat of NNX, a State of Equinox or Linen's batch_stats, if there is one."""
    kinds = tuple(
        getattr(sys.modules[module], name)
        for module, name in [("flax.nnx", "BatchStat"), ("equinox.nn", "State")]
        if module in sys.modules
    )
    for path, node in jax.tree.leaves_with_path(y, is_leaf=lambda node: isinstance(node, kinds)):
        if jax.tree.leaves(node) and (isinstance(node, kinds) or jax.tree_util.DictKey("batch_stats") in path):
            return jax.tree_util.keystr(path) or " itself"
    return ""


def _prox_lacks_its_step(losses: Losses, x: X, y: Y) -> bool:
    def moves_again(x: X) -> jax.Array:
        def at_size(size: jax.Array) -> jax.Array:
            once = losses.prox(x, trees.scale(size, trees.widen(generic_like(y))), jnp.ones(()))
            change = trees.largest(optax.tree.sub(losses.prox(x, once, jnp.ones(())), once))
            return change > 1e-3 * jnp.maximum(size, trees.largest(once))

        return jax.lax.map(at_size, jnp.logspace(-3, 3, 7, dtype=jnp.float32)).any()

    uses_step = _leaves_used(lambda step: losses.prox(x, y, step), jnp.ones(()))
    return not uses_step and bool(evaluate_with_ones(moves_again, x))


def _refuse_rounding(now: Situation, name: str, function: Callable[[X, Y], Any]) -> None:
    """x and y have been widened for a finite difference; the problem must not round them again."""
    try:
        traced = Traced(lambda pair: function(*pair), (now.x, now.y))
    except TypeError as error:
        error.add_note(f"{now.method} takes finite differences, so it calls {name} with x and y in float32 or wider.")
        raise
    if traced.narrows():
        raise ValueError(
            f"{name} rounds x or y to less than float32, which cannot resolve {now.method}'s finite difference. "
            "Let it compute in the dtype of its arguments, or use itd or aid with the exact Hessian."
        )


def _refuse_lost_route(now: Situation, method: str, route: str, traced: Traced) -> None:
    lost, batch = frozenset[int]().union(*traced.dependencies()), now.inner_batch

    def inner_problem(x: X) -> Tree:
        gradient = jax.grad(now.losses.inner, 1)(x, now.y, batch)
        return gradient, now.losses.prox(x, now.y, jnp.ones(())), now.losses.constraints(x, now.y)

    if lost and (lost := lost - _leaves_used(inner_problem, now.x)):
        raise ValueError(
            f"{_names('x', now.x, lost)} reaches the inner problem only through {route}, and {method} loses that "
            "gradient by construction. Use itd (or pzobo) without a warm start or truncation. If no such gradient "
            "is wanted, wrap that use in jax.lax.stop_gradient."
        )


def _leaves_used(function: Callable[[Tree], Tree], x: Tree) -> frozenset[int]:
    return frozenset[int]().union(*Traced(function, x).dependencies())


def _names(root: str, tree: Tree, indices: Iterable[int]) -> str:
    paths = [root + jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]
    names = [paths[index] for index in sorted(indices)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
