"""`run(data=...)` against a Python loop over a jitted step, both on the same list of NumPy batches."""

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
from experiments.models.transformer import language_model

Item = dict[str, np.ndarray]


def pair(make_estimator: Callable[[Item], jaxcso.Estimator], x0: Any, items: list[Item]) -> list[Contender]:
    """The loop keeps its step count on the device and never waits for a result, which is its fastest form."""
    optimizer = optax.adam(1e-3)

    @jax.jit
    def start(item: Item) -> tuple[Any, ...]:
        return jnp.int32(0), x0, make_estimator(item).init(x0), optimizer.init(x0)

    def step(carry: tuple[Any, ...], item: Item) -> tuple[Any, ...]:
        t, x, state, optimizer_state = carry
        gradient, state, _ = make_estimator(item).estimate(jax.random.fold_in(KEY, t), x, state)
        updates, optimizer_state = optimizer.update(gradient, optimizer_state)
        return t + 1, optax.apply_updates(x, updates), state, optimizer_state

    jitted_step = jax.jit(step, donate_argnums=0)

    def in_a_loop() -> Any:
        carry = start(items[0])
        for item in items:
            carry = jitted_step(carry, item)
        return carry[3][0].mu

    def with_run() -> Any:
        return jaxcso.run(make_estimator, optimizer, x0, key=KEY, data=items).optimizer_state[0].mu

    # They are compared by Adam's mean gradient at the end, which also shows that they saw the same items.
    trainers = {"jaxcso": with_run, "Python loop over a jitted step": in_a_loop}
    return [Contender(name, train, len(items), train) for name, train in trainers.items()]


def tiny(steps: int) -> list[Contender]:
    """SOBA tunes a ridge penalty for each of ten features."""

    def error(y: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.mean((rows[:, 1:] @ y - rows[:, 0]) ** 2)

    def make_estimator(item: Item) -> jaxcso.Estimator:
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, _: error(y, jnp.asarray(item["train"])) + jnp.exp(x) @ y**2,
            outer_loss=lambda x, y, _: error(y, jnp.asarray(item["held_out"])),
            inner_init=jnp.zeros_like,
        )
        return jaxcso.soba(problem, step_size=0.01)

    rows = np.random.default_rng(0).standard_normal((steps, 2, 16, 11), np.float32)
    rows[..., 0] += rows[..., 1:].sum(-1)
    return pair(make_estimator, jnp.zeros(10), [{"train": train, "held_out": held_out} for train, held_out in rows])


def transformer(steps: int) -> list[Contender]:
    """MAML with one inner step, on a transformer of 137,000 parameters and batches of 8 rows of 64 bytes."""
    init, losses = language_model()

    def make_estimator(item: Item) -> jaxcso.Estimator:
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, _: losses(y, jnp.asarray(item["train"])).mean(),
            outer_loss=lambda x, y, _: losses(y, jnp.asarray(item["held_out"])).mean(),
            inner_init=lambda x: x,
        )
        return jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(0.01), steps=1))

    text = np.random.default_rng(0).integers(97, 123, (steps, 2, 8, 65), np.uint8)
    return pair(
        make_estimator, jax.jit(init)(KEY), [{"train": train, "held_out": held_out} for train, held_out in text]
    )


def workloads(data_dir: Path | None) -> list[Workload]:
    return [
        Workload("SOBA from a loader, ten parameters", tiny(20_000)),
        Workload("MAML from a loader, transformer", transformer(16), tolerance=1e-3),
    ]
