"""The builder that a bilevel method written outside the library uses."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jaxcso._core import checks
from jaxcso._core.partition import Tree
from jaxcso._core.protocol import Estimator
from jaxcso._tracing.traced import Traced
from jaxcso.bilevel import _guards
from jaxcso.bilevel._batches import Batches, NamedBatches
from jaxcso.bilevel._estimator import Step, StepRule, build_method
from jaxcso.bilevel._oracle import BilevelOracle
from jaxcso.bilevel._problem import BilevelProblem, X, Y, check_problem
from jaxcso.bilevel.solvers._interface import InnerSolver, check_solver


def bilevel_estimator(
    name: str,
    problem: BilevelProblem,
    step: StepRule,
    *,
    inner: InnerSolver | None = None,
    batches: Mapping[str, Batches] | None = None,
    init_memory: Callable[[X, Y], Tree] | None = None,
    settings: Mapping[str, Any] | None = None,
    warm_start: bool = False,
    differences: bool = False,
    through_solver: bool = False,
) -> Estimator:
    """An estimator from the equations of one step.

    It takes any pytree, applies features and auxiliary values, reports the inner residual, refuses problems on which
    the method would be wrong, and works with meshes and checkpoints.

    Args:
        name: The method's name, for messages and checkpoints.
        problem: The problem.
        step: ``step(oracle, batch, x, y, memory) -> Step``, with a :class:`BilevelOracle`. y is where the inner solve
            starts, as a constant; ``oracle.start(x)`` follows x. ``batch.outer`` is an outer batch. ``batch.solve``
            has the batches of ``oracle.solve``; without ``inner``, ``batch.inner`` is an inner batch.
        inner: The solver behind ``oracle.solve``. Without one, the method moves y itself, and y is carried.
        batches: More :class:`Batches` by name, which become attributes of ``batch``.
        init_memory: ``init_memory(x, y)``: the first value of what else the method carries from step to step.
        settings: Numbers and strings that identify the variant. A checkpoint refuses a change in them. A function
            among them counts as a schedule, and makes the estimator ``stateful``.
        warm_start: Whether to carry y even if ``inner`` has no warm start.
        differences: Set it if the method takes a finite difference. x and y then arrive in float32 or wider, matrix
            products run at full precision, and ``products`` needs no second derivatives.
        through_solver: Set it if the method differentiates or perturbs ``oracle.solve(x, oracle.start(x), ...)``.
            Otherwise it is taken to need a stationary y. It then refuses constraints, a prox, a root, an
            ``inner_state``, frozen leaves and an x that enters only through the start.

    Example:
        This takes the identity for the inverse Hessian.

        >>> def step(oracle, batch, x, y, memory):
        ...     solution = oracle.solve(x, y, batch.solve)
        ...     f = oracle.outer(x, solution.y, batch.outer)
        ...     Jv, _ = oracle.inner(x, solution.y, batch.cross_term).products(f.grad_y)
        ...     return jaxcso.extend.Step(optax.tree.sub(f.grad_x, Jv), solution, outer=f)
        >>> estimator = jaxcso.extend.bilevel_estimator(
        ...     "identity", bilevel_problem, step,
        ...     inner=jaxcso.InnerLoop(optax.sgd(0.2), 100), batches={"cross_term": jaxcso.extend.Batches("inner")},
        ... )
        >>> gradient, _, _ = estimator.estimate(jax.random.key(0), jnp.ones(3), estimator.init(jnp.ones(3)))
        >>> [round(value, 4) for value in gradient.tolist()]
        [1.0, 0.5, 0.25]
    """
    checks.instance("name", name, str, "the method's name, as a string")
    checks.function("step", step, "oracle", "batch", "x", "y", "memory")
    checks.function("init_memory", init_memory, "x", "y", optional=True)
    if inner is not None:
        check_solver(problem, inner)
    if inner is None or not through_solver:
        check_problem(problem)
    for label, wanted in (batches or {}).items():
        checks.instance(f"batches[{label!r}]", wanted, Batches, 'jaxcso.extend.Batches("inner") or the like')
    if inner is not None and "solve" in (batches or {}):
        raise ValueError("batches has the name 'solve', which the inner solver's batches take. Pass another name.")
    return build_method(
        name,
        problem,
        _watching_the_start(name, step) if through_solver else step,
        solver=inner,
        batches=batches,
        settings=settings,
        guards=[_guards.warm_start_keeps_start] if through_solver else _guards.IMPLICIT,
        init_memory=None if init_memory is None else lambda oracle, x, y: init_memory(x, y),
        warm_start=warm_start,
        stateful=init_memory is not None or any(map(callable, (settings or {}).values())),
        differences=differences,
        handles_prox=through_solver,
        handles_root=through_solver,
        handles_constraints=through_solver,
        handles_state=through_solver,
    )


@dataclasses.dataclass(frozen=True)
class _WatchedOracle(BilevelOracle):
    starts: list[None] = dataclasses.field(default_factory=list)

    def start(self, x: X) -> Y:
        self.starts.append(None)
        return super().start(x)


def _watching_the_start(name: str, step: StepRule) -> StepRule:
    def watched(oracle: BilevelOracle, batch: NamedBatches, x: X, y: Y, memory: Tree) -> Step:
        watcher = _WatchedOracle(**vars(oracle))
        made = step(watcher, batch, x, y, memory)
        if not watcher.starts and any(Traced(oracle.start, x).dependencies()):
            raise ValueError(
                f"inner_init uses x, and the step of {name} never calls oracle.start. The y that it receives is a "
                "constant, so the gradient through the start is lost. Solve from oracle.start(x)."
            )
        return made

    return watched
