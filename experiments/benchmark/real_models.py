"""A contrastive step from a loader, and unrolled scores of distilgpt2, each against the same job in plain JAX."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Contender, Workload
from experiments.models.gpt2 import GPT2

PAIRS, BATCH, WIDTHS, TEMPERATURE, RATE = 50_000, 128, (256, 512, 512, 128), 0.1, 0.9
ADAM = optax.adam(1e-3)


def embed(weights: list[jax.Array], rows: jax.Array) -> jax.Array:
    return jax.nn.relu(jax.nn.relu(rows @ weights[0]) @ weights[1]) @ weights[2]


@functools.partial(jax.jit, donate_argnums=0)
def sogclr_step(carry: tuple[Any, ...], batch: dict[str, jax.Array]) -> tuple[Any, ...]:
    weights, state, table = carry

    def surrogate(weights: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        left, right = (each / jnp.linalg.norm(each, axis=1, keepdims=True) for each in embed(weights, batch["views"]))
        cosines, others = left @ right.T, (1 - np.eye(BATCH, dtype=np.float32)) / (BATCH - 1)
        ratios = [jnp.exp((each - jnp.diag(cosines)[:, None]) / TEMPERATURE) for each in (cosines, cosines.T)]
        fresh = jnp.stack([(each * others).sum(1) for each in ratios], 1)
        tracked = (1 - RATE) * jnp.where(table[batch["row"]] > 0, table[batch["row"]], fresh) + RATE * fresh
        return TEMPERATURE * (fresh / jax.lax.stop_gradient(tracked)).mean(), tracked

    gradient, means = jax.grad(surrogate, has_aux=True)(weights)
    updates, state = ADAM.update(gradient, state)
    return optax.apply_updates(weights, updates), state, table.at[batch["row"]].set(means)


def contrastive(steps: int) -> Workload:
    random = np.random.default_rng(0)
    start = [random.standard_normal(shape, np.float32) / 16 for shape in itertools.pairwise(WIDTHS)]
    views = random.standard_normal((steps, 2, BATCH, WIDTHS[0]), np.float32)
    loader = [{"views": each, "row": random.choice(PAIRS, BATCH, replace=False)} for each in views]

    def make_estimator(batch: dict[str, jax.Array]) -> jaxcso.Estimator:
        problem = jaxcso.problems.contrastive(embed, *batch["views"], temperature=TEMPERATURE)
        return jaxcso.sox(problem, rows=batch["row"], table_size=PAIRS, rate=RATE)

    def ours(items: list[Any]) -> Any:
        return jaxcso.run(make_estimator, ADAM, start, key=KEY, data=items).optimizer_state[0].mu

    def by_hand(items: list[Any]) -> Any:
        first = jax.tree.map(jnp.array, (start, ADAM.init(start), np.zeros((PAIRS, 2), np.float32)))
        return functools.reduce(sogclr_step, items, first)[1][0].mu

    contenders = [
        Contender(name, functools.partial(train, loader), steps, functools.partial(train, loader[:1] * 2))
        for name, train in {"jaxcso": ours, "a jitted step by hand": by_hand}.items()
    ]
    return Workload("SogCLR from a loader", contenders, 1e-3)


def scores(model: GPT2, steps: int = 12, rows: int = 32) -> Workload:
    """For one test row, through steps of 4 rows of 16 tokens. The text is random, since only its shape matters."""
    text, lora = np.random.default_rng(0).integers(256, size=(rows + 1, 17)), model.draw_lora(KEY)
    adam = optax.adam(1e-3, eps=1e-3, eps_root=1e-12)  # without eps_root, plain JAX gives NaN
    problem = jaxcso.problems.example_weights(model.loss, lora, text[:-1], text[-1:], batch_size=4, shuffle=False)
    inner = jaxcso.InnerLoop(adam, steps)

    @jax.jit
    @jax.grad
    def by_hand(x: jax.Array, weights: Any) -> jax.Array:
        loss = dataclasses.replace(model, weights=weights).loss

        def step(carry: Any, places: jax.Array) -> tuple[Any, None]:
            batch = jnp.asarray(text)[places]
            gradient = jax.grad(lambda lora: (x[places] * jax.vmap(loss, (None, 0))(lora, batch)).mean())(carry[0])
            updates, state = adam.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        order = np.arange(4 * steps).reshape(steps, 4) % rows
        return loss(
            jax.lax.scan(jax.checkpoint(step, prevent_cse=False), (lora, adam.init(lora)), order)[0][0], text[-1]
        )

    calls = {
        "jaxcso": lambda: problem.unrolled_scores(inner, KEY),
        "jax.grad through a checkpointed scan": lambda: by_hand(jnp.ones(rows), model.weights),
    }
    return Workload(
        "Unrolled scores, distilgpt2", [Contender(name, call, 1, call) for name, call in calls.items()], 1e-3
    )


def workloads(data_dir: Path | None) -> list[Workload]:
    return [contrastive(200), scores(GPT2.pretrained("distilbert/distilgpt2"))]
