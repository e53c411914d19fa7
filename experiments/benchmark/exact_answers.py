"""Every method against its exact answer, and every table against being copied, on the default device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Row

CURVATURE, REPEATS = np.array([1.0, 2.0, 4.0], np.float32), 20_000
HYPERGRADIENT = 1 / CURVATURE**2  # at x = 1, like all the answers here
# Products with a matrix, since an accelerator rounds those unless it is told not to.
QUADRATIC = jaxcso.BilevelProblem(
    lambda x, y, _: y @ np.diag(CURVATURE) @ y / 2 - x @ y, lambda x, y, _: y @ y / 2, jnp.zeros_like
)
# With m inner draws, the mean gradient is 1/m.
NESTED = jaxcso.CSOProblem(
    lambda key: None,
    lambda key, xi: 1 + jax.random.normal(key, (3,)),
    lambda x, xi, eta: eta * x,
    lambda x, xi, u: jnp.sum(u**2 / 2 - u),
)
COLD, WARM = (jaxcso.InnerLoop(optax.sgd(0.2), 100, warm_start=warm) for warm in (False, True))
PROBES: dict[str, Any] = {"directions": 3, "distribution": "orthogonal", "central": True, "smoothing": 0.1}


def sample_average(key: jax.Array, x: jax.Array, state: Any) -> Any:
    value, gradient = jax.value_and_grad(jaxcso.saa(NESTED, key, inner_samples=2, outer_samples=1))(x)
    return gradient, state, jaxcso.Info(value, 3)


def tables(rows: int) -> dict[str, Callable[[], jaxcso.Estimator]]:
    options: dict[str, Any] = {"inner_samples": 1, "outer_samples": 1, "rate": 0.5}
    return {
        "sox": lambda: jaxcso.sox(NESTED, jnp.zeros(rows), **options),
        "msvr": lambda: jaxcso.msvr(NESTED, jnp.zeros(rows), **options),
        "saba": lambda: jaxcso.saba(QUADRATIC, jnp.zeros(rows), jnp.zeros(2), step_size=0.05),
    }


# The estimator, its answer, and the steps after which it gives that.
SAMPLED: dict[str, tuple[Callable[[], jaxcso.Estimator], Any, int]] = {
    "bsgd": (lambda: jaxcso.bsgd(NESTED, inner_samples=2), 1 / 2, 1),
    "bspiderboost": (
        lambda: jaxcso.bspiderboost(NESTED, inner_samples=2, outer_samples=1, refresh_samples=2, period=2),
        1 / 2,
        2,
    ),
    "jackknife": (lambda: jaxcso.jackknife(NESTED, inner_samples=2), 0, 1),
    "mlmc": (lambda: jaxcso.mlmc(NESTED, inner_samples=1, levels=2, outer_samples=2), 1 / 4, 1),
    "saa": (lambda: jaxcso.Estimator(lambda x: (), sample_average), 1 / 2, 1),
    "sox": (tables(2)["sox"], 0, 3),
    "msvr": (tables(2)["msvr"], 0, 3),
}
EXACT: dict[str, tuple[Callable[[], jaxcso.Estimator], Any, int]] = {
    "aid": (lambda: jaxcso.aid(QUADRATIC), HYPERGRADIENT, 1),
    "aid, inexact": (lambda: jaxcso.aid(QUADRATIC, COLD, steps=5, inexact=True), HYPERGRADIENT, 1),
    "itd": (lambda: jaxcso.itd(QUADRATIC, COLD), HYPERGRADIENT, 1),
    "rtho": (lambda: jaxcso.rtho(QUADRATIC, WARM), HYPERGRADIENT, 2),
    "pzobo": (lambda: jaxcso.pzobo(QUADRATIC, COLD, **PROBES), HYPERGRADIENT, 1),
    "hozog": (lambda: jaxcso.hozog(QUADRATIC, COLD, **PROBES), HYPERGRADIENT, 1),
    "stocbio": (lambda: jaxcso.stocbio(QUADRATIC, COLD, steps=100, step_size=0.2), HYPERGRADIENT, 1),
    "amigo": (lambda: jaxcso.amigo(QUADRATIC, WARM, steps=50, step_size=0.2), HYPERGRADIENT, 2),
    "soba": (lambda: jaxcso.soba(QUADRATIC, step_size=0.2), HYPERGRADIENT, 200),
    "saba": (tables(2)["saba"], HYPERGRADIENT, 1000),
    "f2sa": (lambda: jaxcso.f2sa(QUADRATIC, COLD, penalty=10), 1 / CURVATURE / (CURVATURE + 0.1), 1),
    "darts": (lambda: jaxcso.darts(QUADRATIC, step_size=0.2), 0.2 / CURVATURE, 200),
    # From y = 0, the barrier's multiplier is eta, and the gradient of the gap in x is y* - y.
    "bome": (lambda: jaxcso.bome(QUADRATIC, COLD, step_size=0.1), 0.5 / CURVATURE, 1),
    "direct": (lambda: jaxcso.direct(QUADRATIC, COLD), 0, 1),
}


def after(estimator: jaxcso.Estimator, steps: int, key: jax.Array, state: Any) -> tuple[Any, jax.Array]:
    def step(state: Any, t: jax.Array) -> tuple[Any, jax.Array]:
        return estimator.estimate(jax.random.fold_in(key, t), jnp.ones(3), state)[1::-1]

    state, gradients = jax.lax.scan(step, state, jnp.arange(steps))
    return state, gradients[-1]


def check_methods() -> list[Row]:
    """A sampled method may miss by 4.5 standard errors. The others may miss by what an accelerator's products round."""
    rows = []
    for name, (build, answer, steps) in (SAMPLED | EXACT).items():
        estimator, keys = build(), jax.random.split(KEY, REPEATS if name in SAMPLED else 1)
        gradients = jax.jit(jax.vmap(functools.partial(after, estimator, steps), (0, None)))(
            keys, estimator.init(jnp.ones(3))
        )[1]
        allowed = (
            4.5 * float(gradients.std(0).max()) / REPEATS**0.5 if name in SAMPLED else 1e-3 if name == "aid" else 5e-3
        )
        miss = float(np.abs(gradients.mean(0) - answer).max())
        rows.append({"check": name, "off by": miss, "allowed": allowed, "passed": miss <= allowed})
    found = jaxcso.minimize(NESTED, jnp.zeros(3))
    miss, allowed = float(np.abs(found.params - 1).max()), 2 * float(np.max(found.error))
    return [*rows, {"check": "minimize", "off by": miss, "allowed": allowed, "passed": miss <= allowed < 0.1}]


def check_tables(size: int = 100_000) -> list[Row]:
    """A step that copied its table would need temporary memory for that."""
    rows = []
    for name, build in tables(size).items():
        estimator = build()
        steps = jax.jit(functools.partial(after, estimator, 10), donate_argnums=1)
        use: Any = steps.lower(KEY, estimator.init(jnp.ones(3))).compile().memory_analysis()
        share = use.temp_size_in_bytes / use.alias_size_in_bytes
        rows.append(
            {"check": f"{name}'s table is not copied", "off by": share, "allowed": 0.05, "passed": share <= 0.05}
        )
    return rows
