"""PZOBO-S on LeNet's features for MNIST."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import optax
import torch
from torch.nn import functional

import jaxcso
from experiments import deep_representation
from experiments.benchmark import contenders, pytorch
from experiments.benchmark.timing import Contender, Workload
from experiments.deep_representation import INNER_RATE, RIDGE, SMOOTHING

BATCH, INNER_STEPS, RATE, STEPS = 256, 10, 1e-3, 10


def torch_features(network: Any, images: Any) -> Any:
    """The leaves of the Flax parameters, in their sorted order."""
    bias_2, dense_2, bias_3, dense_3, bias_0, bias_1, kernel_0, kernel_1 = network
    maps = (images[..., None] / 255).permute(0, 3, 1, 2)  # channels last in memory, which oneDNN runs fastest
    for kernel, bias, padding in [(kernel_0, bias_0, 2), (kernel_1, bias_1, 0)]:
        weights = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        maps = functional.max_pool2d(functional.conv2d(maps, weights, bias, padding=padding), 2).relu()
    hidden = torch.addmm(bias_2, maps.permute(0, 2, 3, 1).flatten(1), dense_2).relu()
    return torch.addmm(bias_3, hidden, dense_3).tanh()


def in_pytorch(data: dict[str, Any], x0: Any) -> Contender:
    inner_set, outer_set = pytorch.tensors(data["inner"]), pytorch.tensors(data["outer"])
    head: list[Any] = []

    def reset() -> None:
        head[:] = [torch.zeros(10), torch.zeros(84, 10)]

    def loss(network: Any, head: Any, split: Any, rows: Any) -> Any:
        logits = torch.addmm(head[0], torch_features(network, split[0][rows]), head[1])
        return functional.cross_entropy(logits, split[1][rows].long())

    def gradient(x: Any, draws: Any) -> Any:
        rows, outer_rows, direction = draws

        def solve(network: Any) -> Any:
            def inner_loss(head: Any, step: int) -> Any:
                return loss(network, head, inner_set, rows[step]) + RIDGE / 2 * sum((part**2).sum() for part in head)

            return pytorch.descend(inner_loss, head, INNER_STEPS, INNER_RATE)

        estimate, head[:] = pytorch.pzobo(
            solve, lambda x, y: loss(x, y, outer_set, outer_rows), x, direction, SMOOTHING
        )
        return estimate

    def draw() -> Any:
        rows = torch.randint(len(inner_set[1]), (INNER_STEPS, BATCH)), torch.randint(len(outer_set[1]), (BATCH,))
        return *rows, [torch.randn(leaf.shape) for leaf in jax.tree.leaves(x0)]

    first = torch.arange(BATCH)
    shared = [first] * INNER_STEPS, first, pytorch.tensors(contenders.first_direction(x0))
    return pytorch.contender(
        "PyTorch", gradient, draw, shared, lambda x: torch.optim.Adam(x, RATE, fused=True), x0, STEPS, reset
    )


def workloads(data_dir: Path | None) -> list[Workload]:
    data, x0 = deep_representation.load(data_dir), deep_representation.initialise(contenders.KEY)
    problem = deep_representation.make_problem(data, BATCH)
    first_rows = jax.tree.map(lambda column: column[:BATCH], data)
    shared = dataclasses.replace(
        problem,
        sample_inner=jaxcso.deterministic(lambda key: first_rows["inner"]),
        sample_outer=jaxcso.deterministic(lambda key: first_rows["outer"]),
    )
    inner = jaxcso.InnerLoop(optax.sgd(INNER_RATE), INNER_STEPS, warm_start=True)
    timed, checked = (jaxcso.pzobo(each, inner, smoothing=SMOOTHING) for each in (problem, shared))
    ours = contenders.library(timed, optax.adam(RATE), x0, STEPS, checked)
    return [Workload("PZOBO-S, LeNet", [ours, in_pytorch(data, x0)], 1e-2)]
