"""`run(data=...)` against a Python loop over a jitted step, both on the same list of NumPy batches."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Contender, Workload

Item = dict[str, Any]
Maker = Callable[[Item], jaxcso.Estimator]
RATE = 1e-3


def with_run(make_estimator: Maker, x0: Any, items: list[Item]) -> Callable[[], Any]:
    optimizer = optax.adam(RATE)
    options: dict[str, Any] = {"key": KEY, "data": items, "record_every": max(10, len(items) // 1000)}
    return lambda: jaxcso.run(make_estimator, optimizer, x0, **options).optimizer_state[0].mu


def in_a_loop(make_estimator: Maker, x0: Any, items: list[Item], *, donate: bool) -> Callable[[], Any]:
    """The loop keeps its step count on the device, reports nothing and never waits, which is its fastest form."""
    optimizer = optax.adam(RATE)

    @jax.jit
    def start(x: Any, item: Item) -> tuple[Any, ...]:
        return jnp.int32(0), x, make_estimator(item).init(x), optimizer.init(x)

    @functools.partial(jax.jit, donate_argnums=(0,) if donate else ())
    def step(carry: tuple[Any, ...], item: Item) -> tuple[Any, ...]:
        t, x, state, optimizer_state = carry
        gradient, state, _ = make_estimator(item).estimate(jax.random.fold_in(KEY, t), x, state)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return t + 1, optax.apply_updates(x, updates), state, optimizer_state

    def train() -> Any:
        carry = start(x0, items[0])
        for item in items:
            carry = step(carry, item)
        return carry[3][0].mu

    return train


def contenders(make_estimator: Maker, x0: Any, items: list[Item]) -> list[Contender]:
    """They are compared by Adam's mean gradient after a few items, in programs apart from the timed ones."""
    trainers: dict[str, Callable[..., Callable[[], Any]]] = {
        "jaxcso": with_run,
        "Python loop": functools.partial(in_a_loop, donate=False),
        "Python loop, donating its state": functools.partial(in_a_loop, donate=True),
    }
    return [
        Contender(name, trainer(make_estimator, x0, items), len(items), trainer(make_estimator, x0, items[:3]))
        for name, trainer in trainers.items()
    ]


def tiny(steps: int) -> list[Contender]:
    """SOBA tunes a ridge penalty for each of ten features."""

    def error(y: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.mean((rows[:, 1:] @ y - rows[:, 0]) ** 2)

    def make_estimator(item: Item) -> jaxcso.Estimator:
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, _: error(y, item["train"]) + jnp.exp(x) @ y**2,
            outer_loss=lambda x, y, _: error(y, item["held_out"]),
            inner_init=jnp.zeros_like,
        )
        return jaxcso.soba(problem, step_size=0.01)

    rows = np.random.default_rng(0).standard_normal((steps, 2, 16, 11), np.float32)
    rows[..., 0] += rows[..., 1:].sum(-1)
    return contenders(
        make_estimator, jnp.zeros(10), [{"train": train, "held_out": held_out} for train, held_out in rows]
    )


def transformer(steps: int) -> list[Contender]:
    """MAML with one inner step, on a transformer of 136,000 parameters and batches of 8 rows of 64 bytes."""
    from experiments.models.transformer import language_model  # Flax NNX does not import on every jax

    init, losses = language_model()

    def make_estimator(item: Item) -> jaxcso.Estimator:
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, _: losses(y, item["train"]).mean(),
            outer_loss=lambda x, y, _: losses(y, item["held_out"]).mean(),
            inner_init=lambda x: x,
        )
        return jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.01), steps=1))

    text = np.random.default_rng(0).integers(97, 123, (steps, 2, 8, 65), np.uint8)
    return contenders(
        make_estimator, jax.jit(init)(KEY), [{"train": train, "held_out": held_out} for train, held_out in text]
    )


def workloads(data_dir: Path | None) -> list[Workload]:
    return [
        Workload("SOBA from a loader, ten parameters", tiny(10_000)),
        Workload("MAML from a loader, transformer", transformer(20), tolerance=1e-3),
    ]
