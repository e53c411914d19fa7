"""Checks every method on the default device, then times three paths at sizes that fill a GPU. It downloads nothing."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments.benchmark import exact_answers, wide
from experiments.benchmark.contenders import KEY
from experiments.benchmark.timing import Contender, Row, Workload, compare

RATE, PENALTY, NEWTON_STEPS = 0.05, -4.0, 6


def sampled(width: int, samples: int, steps: int, with_torch: bool) -> Workload:
    return Workload("bsgd, wide network", wide.contenders_for(width, samples, steps, with_torch), 1e-3)


def checked(rows: int, columns: int) -> Workload:
    """One gradient in a penalty for each column of a logistic regression. The peers take Newton-CG steps, unchecked."""
    train, held_out = jax.random.normal(KEY, (2, rows, columns)) / columns**0.5 - 1 / columns
    x = jnp.full(columns, PENALTY - np.log(columns))

    def inner(x: jax.Array, y: jax.Array, rows: jax.Array) -> jax.Array:
        return jax.nn.softplus(rows @ y).mean() + jnp.exp(x) @ y**2 / 2

    @jax.jit
    def by_hand(x: jax.Array, train: jax.Array, held_out: jax.Array) -> jax.Array:
        def solve(y: jax.Array, b: Any, tolerance: float) -> jax.Array:
            gradient, product = jax.linearize(lambda y: jax.grad(inner, 1)(x, y, train), y)
            return jax.scipy.sparse.linalg.cg(product, gradient if b is None else b, tol=tolerance)[0]

        y = jax.lax.fori_loop(0, NEWTON_STEPS, lambda _, y: y - solve(y, None, 0.01), jnp.zeros(columns))
        return -jnp.exp(x) * y * solve(y, jax.grad(lambda y: jax.nn.softplus(held_out @ y).mean())(y), 1e-4)

    estimator = jaxcso.aid(
        jaxcso.BilevelProblem(
            lambda x, y, _: inner(x, y, train), lambda x, y, _: jax.nn.softplus(held_out @ y).mean(), jnp.zeros_like
        )
    )
    state = estimator.init(x)
    calls = {"jaxcso": lambda: estimator.estimate(KEY, x, state)[0], "by hand": lambda: by_hand(x, train, held_out)}
    return Workload("aid, logistic", [Contender(name, call, 1, call) for name, call in calls.items()], 1e-3)


def unrolled(width: int, rows: int, steps: int, with_torch: bool) -> Workload:
    """The gradient in a weight for each row of a batch, through SGD on a network."""
    start = list(jax.random.normal(KEY, (2, width, width)) / width**0.5)
    data, x = jax.random.normal(jax.random.key(1), (steps + 1, rows, width)), jnp.full(rows, 1 / rows)

    def losses(weights: Any, rows: Any, tanh: Any = jnp.tanh) -> Any:
        return ((tanh(rows @ weights[0]) @ weights[1] - rows) ** 2).mean(1)

    @jax.jit
    @jax.grad
    def by_hand(x: jax.Array, weights: Any, data: jax.Array) -> jax.Array:
        def step(weights: Any, rows: jax.Array) -> tuple[Any, None]:
            return optax.tree.add_scale(weights, -RATE, jax.grad(lambda at: x @ losses(at, rows))(weights)), None

        return losses(jax.lax.scan(step, weights, data[:-1])[0], data[-1]).mean()

    problem = jaxcso.BilevelProblem(
        lambda x, weights, rows: x @ losses(weights, rows),
        lambda x, weights, _: losses(weights, data[-1]).mean(),
        lambda x: start,
        sample_inner=jaxcso.Indexed(lambda key, step: data[step % steps]),
    )
    estimator = jaxcso.itd(problem, jaxcso.InnerLoop(optax.sgd(RATE), steps))
    state = estimator.init(x)
    calls = {
        "jaxcso": lambda: estimator.estimate(KEY, x, state)[0],
        "hand-written scan": lambda: by_hand(x, start, data),
    }
    if with_torch:
        import torch

        from experiments.benchmark import pytorch

        *leaves, batches = pytorch.tensors([x, start, data])

        def in_pytorch() -> np.ndarray:
            x, *weights = (leaf.clone().requires_grad_() for leaf in leaves)
            for rows in batches[:-1]:
                slopes = torch.autograd.grad(x @ losses(weights, rows, torch.tanh), weights, create_graph=True)
                weights = [each - RATE * slope for each, slope in zip(weights, slopes, strict=True)]
            return torch.autograd.grad(losses(weights, batches[-1], torch.tanh).mean(), x)[0].cpu().numpy()

        calls["PyTorch"] = in_pytorch
    return Workload("itd, network", [Contender(name, call, 1, call) for name, call in calls.items()], 1e-3)


def has_pytorch() -> bool:
    """And can use the same kind of device."""
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return jax.default_backend() == "cpu" or torch.cuda.is_available()


def tables(rounds: int) -> Iterator[tuple[str, list[Row]]]:
    """The checks are made at the device's default precision, and the timings at the full one, which all can match."""
    yield "exact answers", exact_answers.check_methods() + exact_answers.check_tables()
    with_torch, is_small = has_pytorch(), jax.default_backend() == "cpu"
    sizes = (
        [(64, 16, 20), (1000, 300), (64, 64, 8)] if is_small else [(1024, 128, 200), (100_000, 4096), (2048, 4096, 32)]
    )
    builders: dict[str, Callable[..., Workload]] = {
        "sampled": functools.partial(sampled, with_torch=with_torch),
        "checked": checked,
        "unrolled": functools.partial(unrolled, with_torch=with_torch),
    }
    for (name, build), size in zip(builders.items(), sizes, strict=True):
        with jax.default_matmul_precision("highest"):
            rows = compare(build(*size), rounds)
        yield name, rows
