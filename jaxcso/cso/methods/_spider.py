"""The SPIDER recursion."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcso._backend.building import build_estimator
from jaxcso._core import checks, trees
from jaxcso._core.hardware import full_precision
from jaxcso._core.partition import Skeleton, Tree
from jaxcso._core.protocol import Estimate, Estimator, Info, check_estimator, halves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SpiderState:
    step: jax.Array
    previous: Tree
    gradient: Tree


def spider(refresh: Estimator, update: Estimator, *, period: int) -> Estimator:
    r"""Variance reduction around any two estimators of the same gradient.

    At step :math:`t`, counted from 0, the estimate is

    .. math::

        v_t = \begin{cases}
            R(x_t) & \text{if } q \text{ divides } t, \\
            v_{t-1} + U(x_t) - U(x_{t-1}) & \text{otherwise.}
        \end{cases}

    :math:`U` uses the same draws at both points. ``info`` is that of the estimator used at :math:`x_t`, so shared draws
    count once.

    Args:
        refresh: :math:`R`, an estimator with a large batch. Neither may be ``stateful``.
        update: :math:`U`, the same method with a small batch.
        period: :math:`q`, the steps from one refresh to the next.

    Example:
        Extrapolated BSpiderBoost.

        >>> refresh, update = (jaxcso.jackknife(nested_problem, inner_samples=4, outer_samples=n) for n in (100, 20))
        >>> estimator = jaxcso.spider(refresh, update, period=10)

    References:
        Fang, Li, Lin and Zhang, `SPIDER: Near-Optimal Non-Convex Optimization via Stochastic Path-Integrated
        Differential Estimator
        <https://papers.nips.cc/paper/2018/hash/1543843a4723ed2ab08e18053ae6dc5b-Abstract.html>`__, NeurIPS 2018.
    """
    period = checks.count("period", period)
    parts = {"refresh": _stateless("refresh", refresh), "update": _stateless("update", update)}
    (draw_update, apply_update), large, small = halves(update), refresh.mean_samples, update.mean_samples

    def init(x: Tree, skeleton: Skeleton) -> SpiderState:
        for part in parts.values():
            part.init(skeleton.fill(x))  # for its checks
        return SpiderState(jnp.zeros((), jnp.int32), x, trees.zeros(trees.widen(x)))

    def step(draws: Tree, x: Tree, skeleton: Skeleton, state: SpiderState) -> Estimate:
        key, shared = draws

        def floats_of(estimate: Estimate) -> tuple[Tree, Info]:
            return trees.widen((skeleton.select(estimate[0]), estimate[2]))

        def restart() -> tuple[Tree, Info]:
            whole = skeleton.fill(x)
            return floats_of(refresh.estimate(key, whole, refresh.init(whole)))

        def recurse() -> tuple[Tree, Info]:
            (now, info), (before, _) = (
                floats_of(apply_update(shared, at, update.init(at))) for at in map(skeleton.fill, (x, state.previous))
            )
            return optax.tree.add(state.gradient, optax.tree.sub(now, before)), info

        with full_precision():
            v, info = jax.lax.cond(state.step % period == 0, restart, recurse)
        return v, SpiderState(state.step + 1, x, v), info

    def mean_samples(counts: np.ndarray) -> Any:
        assert large is not None and small is not None
        return np.where(counts % period == 0, large(counts), small(counts))

    inherited = {
        f"{role}_{setting}": value
        for role, part in parts.items()
        for setting, value in {"method": part.name, **part.settings}.items()
    }
    return build_estimator(
        "spider",
        {"period": period, **inherited},
        init=init,
        draw=lambda key: (key, draw_update(key)),  # a step uses one or the other, so they can share the key
        apply=step,
        samples=None if large is None or small is None else mean_samples,
        stateful=True,
    )


def _stateless(name: str, estimator: Estimator) -> Estimator:
    check_estimator(name, estimator)
    if estimator.stateful:
        raise ValueError(
            f"{name} is {estimator!r}, which is stateful, and the recursion cannot carry its state. "
            "Pass a method without a warm start or a schedule, such as bsgd with a fixed inner_samples."
        )
    return estimator
