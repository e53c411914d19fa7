"""The SPIDER recursion, and BSpiderBoost."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimate, Estimator, Info, check_estimator, halves
from jaxcso.cso._bsgd import bsgd
from jaxcso.cso._problem import CSOProblem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpiderState:
    step: jax.Array
    previous: Tree
    gradient: Tree


def spider(refresh: Estimator, update: Estimator, *, period: int) -> Estimator:
    """Variance reduction around any two estimators of the same gradient.

    Every ``period`` steps, ``v = refresh(x_t)``. In between, ``v += update(x_t) - update(x_{t-1})``, with the same
    draws at both points. ``info`` is that of the estimator used at ``x_t``, so shared draws count once.

    Args:
        refresh: An estimator with a large batch. Neither may be ``stateful``.
        update: The same method with a small batch.
        period: The steps from one refresh to the next.

    Example:
        Extrapolated BSpiderBoost.

        >>> refresh, update = (jaxcso.jackknife(nested_problem, inner_samples=4, outer_samples=n) for n in (100, 20))
        >>> estimator = jaxcso.spider(refresh, update, period=10)

    References:
        Fang, Li, Lin and Zhang, SPIDER, NeurIPS 2018.
    """
    period = checks.count("period", period)
    for name, estimator in {"refresh": refresh, "update": update}.items():
        check_estimator(name, estimator)
        if estimator.stateful:
            raise ValueError(
                f"{name} is {estimator!r}, which is stateful, and the recursion cannot carry its state. "
                "Pass a method without a warm start or a schedule, such as bsgd with a fixed inner_samples."
            )
    draw_update, apply_update = halves(update)

    def init(x: Tree, skeleton: Skeleton) -> SpiderState:
        return SpiderState(jnp.zeros((), jnp.int32), x, trees.zeros(trees.widen(x)))

    def apply(draws: tuple[jax.Array, Tree], x: Tree, skeleton: Skeleton, state: SpiderState) -> Estimate:
        key, shared = draws

        def floats(estimate: Estimate) -> tuple[Tree, Info]:
            return trees.widen((skeleton.select(estimate[0]), estimate[2]))

        def restart() -> tuple[Tree, Info]:
            return floats(refresh.estimate(key, skeleton.fill(x), refresh.init(skeleton.fill(x))))

        def recurse() -> tuple[Tree, Info]:
            (now, info), (before, _) = (
                floats(apply_update(shared, point, update.init(point)))
                for point in (skeleton.fill(x), skeleton.fill(state.previous))
            )
            return optax.tree.add(state.gradient, optax.tree.sub(now, before)), info

        gradient, info = jax.lax.cond(state.step % period == 0, restart, recurse)
        return gradient, SpiderState(state.step + 1, x, gradient), info

    large, small = refresh.mean_samples, update.mean_samples

    def mean_samples(counts: np.ndarray) -> Any:
        assert large is not None and small is not None
        return np.where(counts % period == 0, large(counts), small(counts))

    return build_estimator(
        "spider",
        {"period": period}
        | {f"refresh_{name}": value for name, value in _identity(refresh).items()}
        | {f"update_{name}": value for name, value in _identity(update).items()},
        init=init,
        draw=lambda key: (key, draw_update(key)),  # a step uses one or the other, so they can share the key
        apply=apply,
        samples=None if large is None or small is None else mean_samples,
        stateful=True,
    )


def _identity(estimator: Estimator) -> dict[str, Any]:
    return {"method": estimator.name, **estimator.settings}


def bspiderboost(
    problem: CSOProblem,
    *,
    inner_samples: int,
    refresh_samples: int,
    outer_samples: int,
    period: int,
    chunk_size: int | None = None,
) -> Estimator:
    """BSGD's estimate inside the :func:`spider` recursion: the same bias, and less variance for smooth objectives.

    Args:
        problem: The problem.
        inner_samples: m.
        refresh_samples: N1, the outer points of a refresh.
        outer_samples: N2, the outer points of the other steps.
        period: q. Steps 0, q, 2q, ... refresh.
        chunk_size: As for :func:`bsgd`.

    Example:
        >>> estimator = jaxcso.bspiderboost(
        ...     nested_problem, inner_samples=4, refresh_samples=400, outer_samples=40, period=20
        ... )

    References:
        Hu, Zhang, Chen and He, NeurIPS 2020, appendix B.4.
    """
    m, refresh_samples = (
        checks.count("inner_samples", inner_samples),
        checks.count("refresh_samples", refresh_samples),
    )
    refresh, update = (
        bsgd(problem, inner_samples=m, outer_samples=n, chunk_size=chunk_size) for n in (refresh_samples, outer_samples)
    )
    estimator = spider(refresh, update, period=period)
    settings = {**update.settings, "refresh_samples": refresh_samples, "period": estimator.settings["period"]}
    return dataclasses.replace(estimator, name="bspiderboost", settings=settings)
