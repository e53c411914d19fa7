"""How many copies of large parameters a run holds, on one device and on each of several."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Row, peak_megabytes

MEGABYTES, STEPS = 200, 4
ADAM = optax.adam(1e-3)


def peak_copies(rounds: int) -> list[Row]:
    """The rise in resident memory from before the start is made, in a call that compiles nothing."""
    problem = jaxcso.CSOProblem(
        sample_outer=jax.random.normal,
        sample_inner=lambda key, xi: xi + jax.random.normal(key),
        inner=lambda x, xi, eta: eta,
        outer=lambda x, xi, mean: jnp.sum((x - mean) ** 2) / 2,
    )
    estimator = jaxcso.bsgd(problem, inner_samples=4)

    @functools.partial(jax.jit, donate_argnums=0)
    def scan(carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        def step(carry: tuple[jax.Array, Any], key: jax.Array) -> tuple[tuple[jax.Array, Any], None]:
            updates, state = ADAM.update(carry[0] - jax.random.normal(key), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None  # type: ignore[return-value]

        return jax.lax.scan(step, carry, jax.random.split(KEY, STEPS))[0]

    loops: dict[str, Callable[[jax.Array], Any]] = {
        "a scan that donates the start": lambda x0: scan((x0, ADAM.init(x0))),
        "run": lambda x0: jaxcso.run(estimator, ADAM, x0, key=KEY, steps=STEPS),
        "run, with progress": lambda x0: jaxcso.run(estimator, ADAM, x0, key=KEY, steps=STEPS, progress=True),
    }
    rows = []
    for name, loop in loops.items():
        peaks = [peak_megabytes(lambda loop=loop: loop(jnp.ones(MEGABYTES * 2**18))) for _ in range(2)]  # type: ignore[misc]
        copies = peaks[1] if peaks[1] == "unknown" else f"{float(peaks[1]) / MEGABYTES:.2f}"
        rows.append({"loop": name, f"peak copies of {MEGABYTES} MB": copies})
    return rows


def sharding(rounds: int) -> list[Row]:
    """Compiled and not run. For four devices on a CPU, set JAX_NUM_CPU_DEVICES=4."""
    width, devices = 4096, jax.device_count()

    def loss(weights: list[jax.Array], rows: jax.Array) -> jax.Array:
        return jnp.mean((jnp.tanh(rows @ weights[0]) @ weights[1] - rows) ** 2)

    def sample(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (16, width))

    problem = jaxcso.BilevelProblem(
        inner_loss=lambda x, y, rows: loss(y, rows) + optax.tree.norm(optax.tree.sub(y, x), squared=True) / 2,
        outer_loss=lambda x, y, rows: loss(y, rows),
        inner_init=optax.tree.zeros_like,
        sample_inner=sample,
        sample_outer=sample,
    )
    inner = jaxcso.InnerLoop(optax.adam(1e-3), 5, warm_start=True, carry_state=True)
    estimator = jaxcso.aid(problem, inner, steps=5, warm_start=True, inexact=True)
    train = jax.jit(lambda x0: jaxcso.run(estimator, ADAM, x0, key=KEY, steps=100, output="average"))
    mesh = jax.make_mesh((devices,), ("model",))
    sizes = []
    for specs in ([None, None], [jax.P(None, "model"), jax.P("model", None)]):
        shardings = [spec and jax.NamedSharding(mesh, spec) for spec in specs]
        x0 = [jax.ShapeDtypeStruct((width, width), jnp.float32, sharding=each) for each in shardings]
        use: Any = train.lower(x0).compile().memory_analysis()
        sizes.append(use.argument_size_in_bytes + use.output_size_in_bytes + use.temp_size_in_bytes)
    return [
        {"devices": count, "MB on each": f"{size / 2**20:,.0f}", "smaller by": f"{sizes[0] / size:.2f}x"}
        for count, size in zip((1, devices), sizes, strict=True)
    ]


PARTS = {"memory": peak_copies, "sharding": sharding}
