"""BSGD through a wide network, on enough samples to fill a GPU: about 130 billion operations a step."""

from pathlib import Path
from typing import Any

import jax
import optax

import jaxcso
from experiments.benchmark import contenders
from experiments.benchmark.timing import Contender, Workload

INPUTS, RATE = 256, 1e-3
OPTIMIZER = optax.sgd(RATE)


def score(weights: Any, rows: Any, relu: Any = jax.nn.relu) -> Any:
    return relu(relu(rows @ weights[0]) @ weights[1]) @ weights[2]


def loss(weights: Any, draws: Any, relu: Any = jax.nn.relu) -> Any:
    """The mean score of a point's noisy copies should be its first coordinate."""
    points, copies = draws
    return ((score(weights, copies, relu).mean(1) - points[:, 0]) ** 2).mean()


def contenders_for(width: int, samples: int, steps: int, with_torch: bool = True) -> list[Contender]:
    """There are `samples` outer points, each with as many inner draws."""

    def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise = jax.random.normal(key, (samples, 1 + samples, INPUTS))
        return noise[:, 0], noise[:, :1] + noise[:, 1:]

    problem = jaxcso.CSOProblem(
        sample_outer=lambda key: jax.random.normal(key, (INPUTS,)),
        sample_inner=lambda key, xi: xi + jax.random.normal(key, (INPUTS,)),
        inner=lambda weights, xi, eta: score(weights, eta),
        outer=lambda weights, xi, mean: (mean - xi[0]) ** 2,
    )
    shapes = [(INPUTS, width), (width, width), (width,)]
    x0 = [jax.random.normal(jax.random.key(seed), shape) / shape[0] ** 0.5 for seed, shape in enumerate(shapes)]
    points, copies = (part[:1] for part in draw(contenders.KEY))
    checked = jaxcso.bsgd(contenders.with_draws(problem, points[0], copies[0]), inner_samples=samples)
    timed = jaxcso.bsgd(problem, inner_samples=samples, outer_samples=samples)
    train = contenders.scan_trainer(jax.grad(loss), draw, OPTIMIZER, steps)
    return [
        contenders.library(timed, OPTIMIZER, x0, steps, checked),
        Contender(
            "hand-written scan", lambda: train(x0, contenders.KEY), steps, lambda: jax.grad(loss)(x0, (points, copies))
        ),
        *([in_pytorch(x0, (points, copies), samples, steps)] if with_torch else []),
    ]


def in_pytorch(x0: Any, shared: Any, samples: int, steps: int) -> Contender:
    import torch

    from experiments.benchmark import pytorch

    def draw_in_pytorch() -> tuple[Any, Any]:
        noise = torch.randn(samples, 1 + samples, INPUTS)
        return noise[:, 0], noise[:, :1] + noise[:, 1:]

    def gradient_in_pytorch(weights: Any, draws: Any) -> Any:
        return torch.autograd.grad(loss(weights, draws, torch.relu), weights)

    shared = pytorch.tensors(shared)
    return pytorch.contender(
        "PyTorch", gradient_in_pytorch, draw_in_pytorch, shared, lambda x: torch.optim.SGD(x, RATE), x0, steps
    )


def workloads(data_dir: Path | None) -> list[Workload]:
    return [
        Workload("BSGD, wide network", contenders_for(1024, 128, 1 if jax.default_backend() == "cpu" else 200), 1e-3)
    ]
