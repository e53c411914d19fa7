"""What the eager PyTorch contenders share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from experiments.benchmark.timing import Contender, seconds
from experiments.harness.workers import usable_cores

Tensors = Sequence[torch.Tensor]

ON_A_CPU = jax.default_backend() == "cpu"
if not ON_A_CPU:
    if not torch.cuda.is_available():
        sys.exit(
            f"error: JAX runs on a {jax.default_backend()}, which this PyTorch cannot use, so a comparison would be "
            "unfair. Install PyTorch with CUDA, or set JAX_PLATFORMS=cpu."
        )
    torch.set_default_device("cuda")
    torch.backends.cudnn.allow_tf32 = False  # every contender multiplies in full float32


def tensors(tree: Any) -> list[torch.Tensor]:
    arrays = [np.array(leaf) for leaf in jax.tree.leaves(tree)]
    return [torch.as_tensor(array, dtype=torch.int64 if array.dtype.kind == "i" else None) for array in arrays]


def contender(
    name: str,
    gradient: Callable[[Tensors, Any], Tensors],
    draw: Callable[[], Any],
    shared_draws: Any,
    make_optimizer: Callable[[Tensors], Any],
    x0: Any,
    steps: int,
    reset: Callable[[], None] = lambda: None,
) -> Contender:
    """An eager loop over gradient(x, draw()), on one thread or on all, whichever is faster."""

    def start() -> Tensors:
        reset()
        return [tensor.requires_grad_() for tensor in tensors(x0)]

    def train(threads: int, steps: int) -> None:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        x = start()
        optimizer = make_optimizer(x)
        for _ in range(steps):
            for tensor, part in zip(x, gradient(x, draw()), strict=True):
                tensor.grad = part
            optimizer.step()
        if not ON_A_CPU:
            torch.cuda.synchronize()

    def trial(threads: int) -> float:
        return min(seconds(lambda: train(threads, max(1, steps // 5))) for _ in range(2))

    threads = min({1, len(usable_cores())}, key=trial)
    return Contender(
        name,
        lambda: train(threads, steps),
        steps,
        lambda: [part.detach().cpu().numpy() for part in gradient(start(), shared_draws)],
    )


def descend(
    loss: Callable[[Tensors, int], torch.Tensor], y0: Tensors, steps: int, rate: float, momentum: float = 0.0
) -> list[torch.Tensor]:
    """Heavy-ball steps on loss(y, step), in place and without a graph across steps."""
    y = [tensor.detach().clone().requires_grad_() for tensor in y0]
    velocity: Tensors = []
    for step in range(steps):
        gradient = torch.autograd.grad(loss(y, step), y)
        with torch.no_grad():
            if momentum and step:
                gradient = tuple(g.add_(v, alpha=momentum) for g, v in zip(gradient, velocity, strict=True))
            velocity = gradient
            for tensor, part in zip(y, velocity, strict=True):
                tensor.sub_(part, alpha=rate)
    return y


def pzobo(
    solve: Callable[[Tensors], Tensors],
    outer_loss: Callable[[Tensors, Tensors], torch.Tensor],
    x: Tensors,
    direction: Tensors,
    smoothing: float,
) -> tuple[Tensors, Tensors]:
    """The estimate with one direction, and the inner solution."""
    fixed = [tensor.detach() for tensor in x]
    y, moved = solve(fixed), solve([torch.add(a, u, alpha=smoothing) for a, u in zip(fixed, direction, strict=True)])
    gradients = torch.autograd.grad(outer_loss(x, y), [*x, *y], allow_unused=True)
    with torch.no_grad():
        slope = sum(
            torch.dot((b - a).ravel(), f_y.ravel()) for a, b, f_y in zip(y, moved, gradients[len(x) :], strict=True)
        )
        slope = float(slope) / smoothing
        direct = gradients[: len(x)]
        return [
            slope * u if f_x is None else f_x.add(u, alpha=slope) for f_x, u in zip(direct, direction, strict=True)
        ], y
