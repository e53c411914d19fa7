"""Implicit derivatives that measure their own error. `aid`, `argmin`, the influence scores and `diagnose` share them.

Newton's method takes y as far as the dtype allows. The linear system is then solved, and refined once. The error is how
far the result still moves: in further refinements, and in a last one at y plus its Newton correction.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from optax.tree import sub

from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Doubts
from jaxcso.bilevel._ambiguity import Cotangent, moves, must_vanish
from jaxcso.bilevel._constraints import SpaceWithMultipliers, landscape_of
from jaxcso.bilevel._damping import least_damping
from jaxcso.bilevel._false_derivatives import derivatives_lie
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._jacobian import linearised, row_sizes
from jaxcso.bilevel._landscape import MOST_CG_STEPS, Landscape, Linearised
from jaxcso.bilevel._linear_solver import LinearSolver
from jaxcso.bilevel._losses import OuterGradients
from jaxcso.bilevel._problem import BilevelProblem, X, Y, can_be_stated, refuse_state
from jaxcso.bilevel._vectors import Space, Vector, generic
from jaxcso.bilevel._warm_start import WarmStart
from jaxcso.bilevel.solvers._interface import InnerSolver
from jaxcso.bilevel.solvers._newton import settle
from jaxcso.bilevel.solvers._settled import MOST_STEPS, ROUNDING_UNITS, Settled, default_accuracy, first_cause

_NEARLY_STATIONARY = 0.01  # the share of y by which a user's solver may be corrected
_POLISHING_STEPS = 20  # for a large y. More would only help to name the cause of a failure
_REFINEMENT = 0.01  # the accuracy of a correction to v
_FLAT_MODE = 0.01  # a change of a log determinant over the last correction, which only a vanishing curvature gives


def checked_accuracy(method: str, problem: BilevelProblem, accuracy: Any, inexact: Any) -> Any:
    checks.instance("inexact", inexact, bool, "True or False")
    if inexact and accuracy is not None:
        raise ValueError("accuracy was given, but with inexact=True no error is measured. Leave one of them out.")
    if isinstance(problem, BilevelProblem):
        refuse_state(method, problem)
    if not inexact and isinstance(problem, BilevelProblem) and not can_be_stated(problem):
        raise ValueError(
            f"sample_inner draws at random, so {method} cannot check its result, and the inverse of one batch's "
            "Hessian is biased. Draw the batches with jaxcso.epochs, so that it can take whole passes; or pass "
            "inexact=True, or use stocbio or soba. If the batch is all the data, wrap the sampler in "
            "jaxcso.deterministic."
        )
    return None if accuracy is None else checks.positive("accuracy", accuracy, at_most=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Minimum:
    """An inner solution, with what is known of it before any derivative is asked for."""

    end: Settled
    anchor: Vector  # of the damping
    damping: chex.Numeric
    faults: Doubts
    capped: jax.Array | None  # these two are the solver's
    optimizer_state: Tree

    @property
    def has_failed(self) -> jax.Array:
        return jnp.stack(list(self.faults.values())).any()

    @property
    def linear_steps(self) -> jax.Array:
        """The most that are worth taking. Where no root was found, GMRES would spend them all."""
        return jnp.where(self.has_failed, 0, MOST_CG_STEPS)


class Hypergradient(NamedTuple):
    gradient: X
    outer: OuterGradients
    v: Y
    error: jax.Array
    residual: jax.Array
    capped: jax.Array  # whether the first solve was
    doubts: Doubts


class _Round(NamedTuple):
    """One solve or refinement. `b` and `product` are in scaled units."""

    v: Vector
    b: Vector
    product: Vector  # of the matrix with the v that this round began from
    before: Any  # the result for that v
    result: Any
    capped: jax.Array
    curvature: jax.Array
    flat_pull: jax.Array


@dataclasses.dataclass(frozen=True)
class Checked:
    """The checked solves at one x. `inner` has no sampler."""

    inner: InnerProblem
    space: Space
    linear: LinearSolver
    accuracy: Any
    damping: chex.Numeric | None = 0.0  # None for near the least that is positive definite
    differences: bool = False

    def landscape(self, anchor: Vector | None = None, damping: chex.Numeric = 0.0) -> Landscape:
        return landscape_of(self.inner, self.space, self.differences, damping, anchor)

    def linearised(self, at: Minimum) -> Linearised:
        return linearised(self.landscape(at.anchor, at.damping), at.end.y).use(at.end.units, at.end.z)

    def multipliers(self, at: Minimum) -> dict[str, Tree]:
        return self.space.reported(at.end.y) if isinstance(self.space, SpaceWithMultipliers) else {}

    @property
    def goal(self) -> Any:
        if isinstance(self.accuracy, jax.Array):
            return self.accuracy.astype(self.space.dtype)
        return default_accuracy(self.landscape().epsilon) if self.accuracy is None else self.accuracy

    def minimum(self, solver: InnerSolver, y0: Y, batches: LazyStack, warm: WarmStart | None = None) -> Minimum:
        """Goes on from the solver's y. With damping, that of a user's solver is judged by the damped problem."""
        solution = solver.approach(self.inner, y0, batches, warm)
        given, trusted = self.space.vector(solution.y), solver.solves_as_stated
        damping = None if trusted else self._damping_at(given)
        landscape = self.landscape() if damping is None else self.landscape(given, damping)
        steps = max(MOST_STEPS, solver.steps or 0) if trusted else MOST_STEPS
        end = settle(landscape, given, steps if trusted or self.space.is_small else _POLISHING_STEPS)
        faults = end.faults | {"derivatives": derivatives_lie(landscape, end)}
        if "no_root" in faults:  # the search may have ended where F is too flat for a difference
            faults["derivatives"] &= ~faults["no_root"]
        faults["inner_solution"] = jnp.array(False) if trusted else self._is_far(solution, y0, end)
        anchor, damping = (end.y, self._damping_at(end.y)) if damping is None else (given, damping)
        return Minimum(end, anchor, damping, faults, solution.capped, solution.optimizer_state)

    def _damping_at(self, y: Vector) -> chex.Numeric:
        if self.damping is not None:
            return self.damping
        return least_damping(Linearised(self.landscape(), y).H, y, self.landscape().product_error)

    def hypergradient(
        self, at: Minimum, outer: Callable[[Y], OuterGradients], start: Y | None = None, count: chex.Numeric = 0
    ) -> Hypergradient:
        """f_x - F_x' v, where F_y' v = f_y. Its error is relative to its terms, which do not vanish at an optimum."""
        space, end = self.space, at.end

        def system(y: Vector) -> tuple[Vector, Callable[[X], Any]]:
            f = outer(space.tree(y))
            return space.vector(f.grad_y), lambda Jv: (sub(f.grad_x, Jv), f.value, f.extras, f.grad_x)

        rounds = self._rounds(at, system, True, None if start is None else space.vector(start), count)
        kept, again, moved = (trees.row(rounds, number) for number in (1, 2, rounds.capped.size - 1))
        gradient, value, extras, f_x = kept.result
        here = self.linearised(at)
        # The terms of F_x' v, with generic weights that undo any cancellation, and no entry of v small by chance.
        sizes = self._sizes(here, kept.v, transposed=True)
        terms = jax.lax.map(lambda seed: trees.norm(here.pull(sizes * generic(sizes, seed))[0]), jnp.arange(3))
        size = jnp.append(terms, jnp.stack([trees.norm(gradient), trees.norm(f_x)])).max() + here.landscape.tiny

        def change(other: Any) -> jax.Array:
            return (trees.norm(sub(other[0], gradient)) / size).astype(space.dtype)

        # f_y and the cross term have terms of their own. Where those cancel, they move by a larger share than y and the
        # matrix do, and show by how much the size is understated.
        cause = jnp.maximum(end.correction, _share(moved.product - again.product, again.product))
        effect = jnp.maximum(_share(moved.b - kept.b, kept.b), change(moved.before))
        understatement = jnp.where(end.at_rounding, jnp.maximum(effect / (cause + here.landscape.epsilon), 1), 1)
        changes = jax.vmap(change)(rounds.result)
        # At a perfect fit those terms cancel exactly, and all that moves is their rounding.
        changes = jnp.where(end.at_rounding & (kept.b.norm() == 0), changes.at[-1].set(0), changes)
        faults = self._ambiguities(here, at, kept.v)
        if self.inner.losses.problem._needs_curvature:
            faults["not_positive_definite"] = ~(jnp.abs(moved.result[1] - value) <= _FLAT_MODE + self.goal * abs(value))
        error, doubts = self._verdict(at, rounds, True, changes[2:-1].max(), changes[-1] / understatement, faults)
        residual = _share((again.product - again.b) * end.units.root, again.b * end.units.root)
        f = OuterGradients(value, extras, f_x, None)
        return Hypergradient(gradient, f, space.tree(kept.v), error, residual, rounds.capped[0], doubts)

    def solve(self, at: Minimum, b: Vector, transposed: bool) -> tuple[Vector, Doubts]:
        """The v with F_y v = b, or F_y' v = b."""
        rounds = self._rounds(at, lambda y: (b, lambda _: None), transposed, None, 0)
        v, root = trees.row(rounds.v, 1), at.end.units.of_system(transposed)[0]
        changes = jax.vmap(lambda other: _share((other - v) * root, v * root))(rounds.v)
        if not self.landscape().is_symmetric:
            sizes = self._sizes(self.linearised(at), v, transposed).map(trees.nonzero) * self.space.size**0.5
            changes = jnp.maximum(changes, jax.vmap(lambda other: ((other - v) / sizes).norm())(rounds.v))
        errors = changes[2:-1].max(), jnp.maximum(changes[-1], at.end.correction)
        return v, self._verdict(at, rounds, transposed, *errors, {})[1]

    def doubts_of_y(self, at: Minimum) -> Doubts:
        return first_cause(at.faults | {"rounding": at.end.correction > self.goal})

    def _sizes(self, here: Linearised, v: Vector, transposed: bool) -> Vector:
        """Of v's entries, such that none is small by chance."""
        of_v, of_b = here.units.of_system(transposed)
        typical: Any = (v * of_v).norm() / self.space.size**0.5
        if not here.landscape.is_symmetric:  # its units compare only entries that share an equation
            neighbours = row_sizes(lambda u: here.matrix(u * v, transposed), v) / of_b
            typical = neighbours + typical * (ROUNDING_UNITS * here.landscape.epsilon / self.goal)
        return (abs(v * of_v) + typical) / of_v

    def _ambiguities(self, here: Linearised, at: Minimum, v: Vector) -> Doubts:
        if here.landscape.is_symmetric:
            return {}
        end = at.end

        def pull_back(cotangent: Cotangent) -> X:
            in_x = here.pull(cotangent.of_imbalance)[0]
            return in_x if end.is_weak is None else optax.tree.add(in_x, here.products(cotangent.of_gradient)[0])

        entries = jax.tree.leaves(
            moves(must_vanish(here, end, at.linear_steps, v), pull_back, end, here.landscape.epsilon)
        )
        found = jnp.stack([leaf.any(range(1, leaf.ndim)) for leaf in entries]).any(0)
        if end.is_weak is None:
            return {"singular_jacobian": found[0]}
        return {"dependent_constraints": found[0], "weakly_active": found[1]}

    def _rounds(
        self, at: Minimum, system: Callable[[Vector], Any], transposed: bool, start: Vector | None, count: chex.Numeric
    ) -> _Round:
        """`system(y)` gives b, and the function of F_x' v that is wanted. The rounds come stacked."""
        end, linear, space = at.end, self.linear, self.space
        last = 6 if space.is_small else 3  # where they are cheap, more rounds leave less to chance
        full_solves = 1 if linear.steps is linear.tolerance is None else 2  # the user's limits may cut the first short
        # If only rounding decides whether a prox holds an entry, x is at a kink, and either side's derivative is right.
        is_exact = end.at_rounding & (end.correction <= self.goal)
        root, on_trees = end.units.of_system(transposed)[1], linear.precondition(self.inner, space.tree(end.y))
        most = MOST_CG_STEPS if self.landscape().is_symmetric else at.linear_steps
        precondition = on_trees and (lambda v: space.vector(on_trees(space.tree(v))))

        def one_round(v: Vector, number: jax.Array) -> tuple[Vector, _Round]:
            y, is_first = optax.tree.where(number == last, end.corrected, end.y), number == 0
            here = linearised(self.landscape(at.anchor, at.damping), y, jnp.where(number < 2, 1, 0.5))
            here.use(end.units, optax.tree.where((number < last) | is_exact, end.z, end.units.z(y, here.gradient)))
            b, read = system(y)
            # A v that is rounded anew has new errors in its product.
            v += v * generic(v, number) * jnp.where(number < 2, 0, 4 * here.landscape.epsilon)
            Jv, product = here.pull(v) if transposed else (None, here.push(v))
            if start is not None:  # it must be better than none
                is_bad = is_first & ~(((b - product) / root).norm() < (b / root).norm())
                v, product = optax.tree.where(is_bad, trees.zeros((v, product)), (v, product))

            def invert(b: Vector) -> tuple[Vector, Any]:
                own = None
                if linear.solver != "cg":
                    own = jax.lax.cond(is_first, lambda: self._own_solve(here, b, transposed, count), lambda: b * 0)
                return here.invert(
                    b,
                    jnp.where(number < full_solves, self.goal, _REFINEMENT),
                    transposed=transposed,
                    start=own,
                    steps=jnp.where(is_first, linear.steps or most, most),
                    tolerance=linear.tolerance and jnp.where(is_first, linear.tolerance, 0),
                    precondition=precondition,
                )

            correction, (capped, obstacle) = here.solve(b - product, invert, transposed=transposed)
            v += correction
            results = read(Jv), read(here.pull(v)[0])
            return v, _Round(v, b / root, product / root, *results, capped, obstacle.curvature, obstacle.pull)

        first = end.y.map(jnp.zeros_like) if start is None else start
        return jax.lax.scan(one_round, first, jnp.arange(last + 1))[1]

    def _own_solve(self, here: Linearised, b: Vector, transposed: bool, count: chex.Numeric) -> Vector:
        """By the user's choice of solver, to start from."""
        space = self.space

        def operator(tree: Y) -> Y:
            return space.tree(here.matrix(space.vector(tree), transposed))

        return space.vector(self.linear.solve_plainly(operator, space.tree(b), self.inner, space.tree(here.y), count))

    def _verdict(
        self, at: Minimum, rounds: _Round, transposed: bool, linear_error: Any, inner_error: Any, others: Doubts
    ) -> tuple[jax.Array, Doubts]:
        landscape, units = self.landscape(), at.end.units
        of_v = units.of_system(transposed)[0]
        kept, moved = trees.row(rounds, 1), trees.row(rounds, rounds.capped.size - 1)
        # Some rounding hides from a difference: that of an entry whose step is short for its curvature, and that of a
        # curvature which the dtype can hardly tell from none.
        coarseness = 1 if units.ladder is None else 1 / (units.ladder.steps * units.root * units.of_imbalance).min()
        hidden = jnp.maximum(coarseness, 2) + 16 * landscape.epsilon * _share(kept.v * of_v, kept.b) ** 2
        # For the luck of fewer samples of rounding. A prox has rounding of its own.
        margin = 2 if self.space.is_small else 3 if units.ladder is None else 6
        error = margin * (linear_error + inner_error) + hidden * landscape.epsilon
        is_off = error > self.goal
        noise = 32 * landscape.product_error * (kept.b.norm() + (kept.v * of_v).norm())
        noise += 8 * (moved.b - kept.b).norm() + landscape.tiny

        faults, has_loss = dict(at.faults), self.inner.losses.problem.inner_root is None
        found = {"singular" if has_loss else "singular_jacobian": rounds.flat_pull[1:-1].max() > noise}
        if landscape.is_symmetric:
            found["negative_curvature"] = rounds.curvature[:-1].min() < -(landscape.product_error**0.5)
        for name, flag in [*found.items(), *others.items()]:
            faults[name] = faults[name] | flag if name in faults else flag
        if "not_positive_definite" in faults:  # Newton's method also ends at a saddle, if it starts there
            faults["not_positive_definite"] |= faults.pop("negative_curvature")
        faults |= {"outer_not_finite": ~jnp.isfinite(error)}
        faults |= {"linear_capped": rounds.capped[2], "finite_difference" if self.differences else "rounding": is_off}
        causes = first_cause(faults)
        causes["not_finite"] |= causes.pop("outer_not_finite")
        return error, causes

    def _is_far(self, solution: Solution, y0: Y, end: Settled) -> jax.Array:
        """Whether a user's solver may be solving another problem. One that met its tolerance is not."""
        y = self.space.vector(self.space.tree(end.y))  # without any multipliers
        distance, travel, own = (
            (vector * end.units.root).norm()
            for vector in (self.space.vector(solution.y) - y, self.space.vector(y0) - y, y)
        )
        is_far = distance > _NEARLY_STATIONARY * (own + (travel + end.size) / 32)
        return is_far if solution.capped is None else is_far & solution.capped


def _share(part: Vector, whole: Vector) -> jax.Array:
    return part.norm() / trees.nonzero(whole.norm())
