"""The inner solution as a function that JAX can differentiate."""

import dataclasses
import functools
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from optax.tree import sub

from jaxcso._backend import batching, mesh
from jaxcso._backend.batching import LazyStack
from jaxcso._core import checks, trees
from jaxcso._core.doubts import spoiled_by, throw_if_any
from jaxcso._core.hardware import full_precision
from jaxcso._core.partition import Skeleton, is_float, is_traced, split_parameters
from jaxcso._core.protocol import Doubts
from jaxcso._core.trees import add_scaled, scale
from jaxcso._tracing.traced import Traced, without_derivative
from jaxcso.bilevel import _guards
from jaxcso.bilevel._ambiguity import Cotangent, moves, must_vanish, without_slope_at
from jaxcso.bilevel._batches import Batches, NamedBatches, Stream, start_key
from jaxcso.bilevel._checking import Checked, Minimum, checked_accuracy
from jaxcso.bilevel._constraints import space_of
from jaxcso.bilevel._inner_problem import InnerProblem, Solution
from jaxcso.bilevel._linear import Operator
from jaxcso.bilevel._linear_solver import LinearSolver, Preconditioner, SolveFunction
from jaxcso.bilevel._linear_system import LinearSystem, prox_step
from jaxcso.bilevel._losses import Losses
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y
from jaxcso.bilevel._vectors import Vector
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def argmin(
    problem: BilevelProblem,
    inner: InnerSolver,
    x: X,
    key: chex.PRNGKey | None = None,
    *,
    steps: int | None = None,
    accuracy: float | None = None,
    inexact: bool = False,
    solver: str | SolveFunction = "cg",
    step_size: float | None = None,
    tolerance: float | None = None,
    preconditioner: Preconditioner | None = None,
    damping: float = 0.0,
    product_batches: int = 1,
    y0: Y = None,
) -> Y:
    r"""The inner solution as a function of x, with implicit derivatives, for use inside any JAX program.

    .. math::

        y^*(x) = \arg\min_y\ g(x, y), \qquad
        \frac{d y^*}{d x} = -(H + \lambda I)^{-1} \frac{\partial g_y}{\partial x}

    :math:`g` is the inner loss, and :math:`g_y` and :math:`H` are its gradient and Hessian in :math:`y`. An
    ``inner_prox`` and constraints are handled as in :func:`aid`. For an ``inner_root`` it returns the root.

    Forward, reverse and higher derivatives all work, in x and in whatever the problem's functions close over, under
    ``jit`` and ``vmap``. Each costs a linear solve, and none passes through the solver. Inside another problem's inner
    loss, it gives three levels. ``outer_loss`` is not used, and may be ``None``.

    y and each derivative are checked as in :func:`aid`. If y is not within ``accuracy`` of a minimum, it raises
    :class:`Failed`, or is NaN under ``jit`` or ``vmap``. A derivative that is not within it is NaN.

    Args:
        problem: The problem.
        inner: Any inner solver, as for :func:`aid`.
        x: The outer variable.
        key: The key of the batches, if the problem has ``sample_inner``. With ``inexact``, a :class:`Solver` or
            :class:`BlackBox` is differentiated on its own batch, unless ``product_batches`` asks for more; a loop, on
            fresh ones.
        steps: The most steps of each linear solve. This and the next eight are as for :func:`aid`.
        accuracy: Of y and of each derivative.
        inexact: Whether to return the solver's y as it stands. A derivative is then NaN only if a solve ends above its
            tolerance, or CG meets non-positive curvature.
        solver: ``"cg"``, ``"fixed_point"`` or a function.
        step_size: For ``"fixed_point"``.
        tolerance: Of the linear solves.
        preconditioner: For the linear solves.
        damping: :math:`\lambda`, a number.
        product_batches: With ``inexact``, how many batches each derivative averages over.
        y0: The start, in place of ``inner_init(x)``. Pass an earlier solution for a warm start.

    Example:
        >>> def solution(x):
        ...     return jaxcso.argmin(bilevel_problem, jaxcso.Newton(), x)
        >>> [round(value, 3) for value in jnp.diag(jax.jit(jax.jacobian(solution))(jnp.ones(3))).tolist()]
        [1.0, 0.5, 0.25]
    """
    check_solver(problem, inner, differentiated_by="argmin")
    accuracy = checked_accuracy("argmin", problem, accuracy, inexact)
    linear = LinearSolver.of(solver, steps, step_size, tolerance, preconditioner, inexact)
    linear.check_suits(problem)
    if inexact:
        _guards.refuse_constraints("argmin with inexact=True", problem)
    if inexact and problem.inner_root is not None:
        raise ValueError(
            "problem has an inner_root, and argmin with inexact=True needs a symmetric Hessian. Leave inexact out, or "
            "use aid."
        )
    damping = checks.positive("damping", damping, or_zero=True)
    count = checks.count("product_batches", product_batches)
    if key is None and (problem.sample_inner is not None or (problem.sample_init is not None and y0 is None)):
        raise ValueError("key is None, but the problem has sample_inner or sample_init. Pass a JAX key for its draws.")
    key = jax.random.key(0) if key is None else checks.key_to_draw_with(key)
    floats, x_skeleton = split_parameters(x, "x")
    given, start = Losses.at(problem, floats, x_skeleton, start_key(jax.random.fold_in(key, 0)), y0)

    def on_floats(key: chex.PRNGKey, x: X, x_skeleton: Skeleton, start: Y, y_skeleton: Skeleton) -> tuple[Y, Doubts]:
        losses = Losses(problem, x_skeleton, y_skeleton)
        oracle = BilevelOracle(jnp.int32(0), key, losses, inner, None, differences=False, shares_features=False)
        solving = Stream.of(problem, inner.batches).fresh(jax.random.fold_in(key, 0))
        products = Stream.of(problem, Batches("inner", count)).fresh(jax.random.fold_in(key, 1))
        if problem.sample_inner is None or (count == 1 and not inner.follows_inner_loss):
            products = solving.section(0, 1)
        now = _guards.Situation("argmin", oracle, NamedBatches(), x, start, solving, solving)
        sampled = [_guards.sees_the_active_set] if count == 1 and solving.count > 1 else []
        for guard in [*_guards.IMPLICIT, *sampled] if inexact else _guards.CHECKED:
            guard(now)
        _guards.check_one_solve(losses, x, start)
        if inexact:
            return _InexactRoot(oracle, linear, damping, products).differentiable(x, start, solving), {}

        def check_at(x: X) -> Checked:
            stated = InnerProblem(losses, x, differentiable=True).as_stated(solving)
            return Checked(stated, space_of(stated, start), linear, accuracy, damping)

        return _checked_root(check_at, inner, x, start, solving)

    y, doubts = mesh.with_automatic_axes(
        on_floats, key, floats, x_skeleton, start, given.y_skeleton, like=(start, floats)
    )
    for wanted in (inner.batches, Batches("inner", count)):
        ended = Stream.of(problem, wanted).doubts()
        doubts |= {name: flag | doubts.get(name, False) for name, flag in ended.items()}
    throw_if_any(doubts, "argmin failed", given.y_skeleton.fill(y))
    return given.y_skeleton.fill(spoiled_by(doubts, y))


def _checked_root(
    check_at: Callable[[X], Checked], solver: InnerSolver, x: X, start: Y, batches: LazyStack
) -> tuple[Y, Doubts]:
    """y as the root of F, in the notation of `_landscape`."""
    with full_precision():
        at = without_derivative(lambda pair: check_at(pair[0]).minimum(solver, pair[1], batches), (x, start))
        check = check_at(x)

    def imbalance_and_gradient(y: Vector) -> tuple[Vector, Vector]:
        with full_precision():
            landscape = check_at(x).landscape(at.anchor, at.damping)
            gradient = jax.grad(landscape.value)(y)
            return at.end.units.imbalance(landscape, x, y, gradient), gradient

    is_symmetric = check.landscape().is_symmetric
    both = imbalance_and_gradient if is_symmetric else _without_false_slopes(imbalance_and_gradient, check_at, x, at)

    def solve(transposed: bool, _: Operator, b: Vector) -> Vector:
        with full_precision():  # JAX calls this only when it takes the derivative
            v, doubts = check_at(x).solve(at, b, transposed)
        return spoiled_by(doubts, v)

    def invert(jacobian: Operator, b: Vector) -> Vector:
        return jax.lax.custom_linear_solve(jacobian, b, functools.partial(solve, False), functools.partial(solve, True))

    y = jax.lax.custom_root(lambda y: both(y)[0], at.end.y, lambda _, y: y, invert)
    return trees.cast_like(check.space.tree(y), start), check.doubts_of_y(at)


def _without_false_slopes(
    conditions: Callable[[Vector], tuple[Vector, Vector]], check_at: Callable[[X], Checked], x: X, at: Minimum
) -> Callable[[Vector], tuple[Vector, Vector]]:
    """The conditions, with a derivative of NaN in each value that they close over and in which the root has none."""
    traced = Traced(conditions, at.end.y)
    inputs = {index: value for index, value in enumerate(traced.constants) if is_traced(value) and is_float(value)}

    def given(inputs: dict[int, jax.Array], y: Vector) -> tuple[Vector, Vector]:
        return traced(y, [inputs.get(index, value) for index, value in enumerate(traced.constants)])

    def find_masks(arguments: tuple[X, dict[int, jax.Array]]) -> dict[int, jax.Array]:
        here = check_at(arguments[0]).linearised(at)
        pullback = jax.vjp(lambda inputs: Cotangent(*given(inputs, at.end.y)), arguments[1])[1]
        cotangents = must_vanish(here, at.end, at.linear_steps)
        masks = moves(cotangents, lambda each: pullback(each)[0], at.end, here.landscape.epsilon)
        return {index: mask.any(0) for index, mask in masks.items()}

    if not inputs:
        return conditions
    with full_precision():
        masks = without_derivative(find_masks, (x, inputs))
    return functools.partial(given, jax.tree.map(without_slope_at, inputs, masks))


@dataclasses.dataclass(frozen=True)
class _InexactRoot:
    """y as the root of g_y, or with a prox of y - T(x, y), in the notation of `_linear_system`."""

    oracle: BilevelOracle
    linear: LinearSolver
    damping: chex.Numeric
    batches: LazyStack

    def differentiable(self, x: X, start: Y, solver_batches: LazyStack) -> Y:
        losses = self.oracle.losses

        def solve_plainly(x: X) -> tuple[Y, jax.Array | None, jax.Array | None]:
            solution = self.oracle.solve(x, start, solver_batches)
            if losses.problem.inner_prox is None:
                return solution.y, solution.capped, None
            return solution.y, solution.capped, prox_step(InnerProblem(losses, x), solution.y, self.batches.take(0))

        solution, capped, a = without_derivative(solve_plainly, x)

        def condition(y: Y) -> Y:
            inner, narrow = InnerProblem(losses, x), trees.cast_like(y, solution)
            g_y = batching.mean(lambda batch: jax.grad(inner.objective(batch))(narrow), self.batches, 1)
            g_y = add_scaled(g_y, self.damping, sub(y, trees.widen(solution)))
            return g_y if a is None else sub(y, inner.proximal_step(y, g_y, a))

        def invert(jacobian: Operator, b: Y) -> Y:
            at = functools.partial(self._invert, x, solution, capped)
            return jax.lax.custom_linear_solve(jacobian, b, lambda _, b: at(b, False), lambda _, b: at(b, True))

        return trees.cast_like(jax.lax.custom_root(condition, trees.widen(solution), lambda _, y: y, invert), solution)

    def _invert(self, x: X, y: Y, capped: jax.Array | None, b: Y, transposed: bool) -> Y:
        """The product of b with the inverse of the condition's Jacobian in y, or with its transpose."""
        solution = Solution(y, None, InnerProblem(self.oracle.losses, x, differentiable=True))
        repeats = 1 if self.linear.step_size_at is None or self.linear.steps is None else self.linear.steps
        count = self.batches.count
        same_batches = LazyStack.computed(lambda index: self.batches.take(index % count), repeats * count)
        system = LinearSystem(
            self.oracle, solution, b, NamedBatches(hessian=same_batches, cross_term=self.batches), self.damping
        )
        if system.prox is not None and not transposed:
            system = system.with_f_y(add_scaled(b, -system.prox.step, system.smooth_hessian(b)))
        solved = self.linear.solve(system, solution, None, 0)
        if system.prox is None:
            result = solved.v
        elif transposed:
            result = system.adjoint(solved.v)
        else:
            result = add_scaled(b, 1 / system.prox.step, system.prox.in_y(solved.v))
        failures = jax.tree.leaves([capped, solved.capped, solved.extras])
        return scale(jnp.where(jnp.array(failures, bool).any(), jnp.nan, 1), result)
