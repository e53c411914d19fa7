"""The gradient of a transformer's validation loss in the weights of its training rows, through a run of Adam."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments.benchmark import timing
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Contender, Row, Workload

STEPS, ROWS, LENGTH = 32, 8, 64
ADAM = optax.adam(1e-3, eps_root=1e-10)


def problem_of(steps: int, rows: int, **sizes: int) -> jaxcso.BilevelProblem:
    """x has a weight for each row of a batch. The text is random, since only its shape matters here."""
    from experiments.models.transformer import BYTES, language_model  # Flax NNX does not import on every jax

    init, losses = language_model(**sizes)
    text = jnp.asarray(
        np.random.default_rng(0).integers(BYTES, size=(steps + 1, rows, sizes["length"] + 1), dtype="u1")
    )
    return jaxcso.BilevelProblem(
        lambda x, params, batch: x @ losses(params, batch),
        lambda x, params, batch: losses(params, text[-1]).mean(),
        lambda x: init(KEY),
        sample_inner=jaxcso.Indexed(lambda key, step: text[step]),
    )


def by_hand(problem: Any, scan: Callable[..., Any]) -> Callable[[jax.Array], jax.Array]:
    def validation_loss(x: jax.Array) -> jax.Array:
        def step(carry: Any, index: jax.Array) -> tuple[Any, None]:
            params, state = carry
            gradient = jax.grad(problem.inner_loss, 1)(x, params, problem.sample_inner.sample(KEY, index))
            updates, state = ADAM.update(gradient, state)
            return (optax.apply_updates(params, updates), state), None

        params = problem.inner_init(x)
        return problem.outer_loss(x, scan(step, (params, ADAM.init(params)), jnp.arange(STEPS))[0][0], None)

    return jax.grad(validation_loss)


def speed(rounds: int) -> list[Row]:
    import equinox.internal

    problem, x = problem_of(STEPS, ROWS, width=32, blocks=4, length=LENGTH), jnp.full(ROWS, 1 / ROWS)
    estimator = jaxcso.itd(problem, jaxcso.InnerLoop(ADAM, STEPS))
    gradients = {
        "jaxcso": lambda x: estimator.estimate(KEY, x, estimator.init(x))[0],
        "hand-written scan": by_hand(problem, jax.lax.scan),
        "rematerialised scan": by_hand(
            problem, lambda step, *rest: jax.lax.scan(jax.checkpoint(step, prevent_cse=False), *rest)
        ),
        "Equinox's checkpointed scan": by_hand(problem, functools.partial(equinox.internal.scan, kind="checkpointed")),
    }
    programs: dict[str, Any] = {name: jax.jit(gradient).lower(x).compile() for name, gradient in gradients.items()}
    calls = {name: functools.partial(program, x) for name, program in programs.items()}
    workload = Workload("ITD, transformer", [Contender(name, call, 1, call) for name, call in calls.items()], 1e-3)
    rows = timing.compare(workload, rounds)
    for row, program in zip(rows, programs.values(), strict=True):
        row["compiled MB"] = round(program.memory_analysis().temp_size_in_bytes / 1e6, 1)
    return rows


def large_model(rounds: int) -> list[Row]:
    """Compiled, and not run."""
    problem, x = problem_of(1000, 4, width=1024, blocks=8, heads=16, length=128), jnp.ones(4)
    assert problem.inner_init is not None
    inner = jaxcso.InnerLoop(optax.adamw(1e-3, eps_root=1e-10), 1000)
    parameters = optax.tree.size(jax.eval_shape(problem.inner_init, x))
    return [
        {"parameters": f"{parameters:,}", "max_states": str(max_states)}
        | {"GB": round(jaxcso.memory_needed(jaxcso.itd(problem, inner, max_states=max_states), x) / 1e9, 1)}
        for max_states in (8, None)
    ]


PARTS = {"unrolling": speed, "large-model": large_model}
