"""PZOBO, AID-CG and ITD on the linear representation problem.

All contenders get the same model code, in two forms. One computes the features once a solve. The other never forms
them, and so no large outer product for their gradient.
"""

import functools
import operator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jaxopt
import lineax
import numpy as np
import optax
import optimistix
import torch
import torchopt

import jaxcso
from experiments.benchmark import contenders, pytorch
from experiments.benchmark.timing import Contender, Workload

INPUTS, FEATURES, ROWS = 64, 128, 500
RIDGE, INNER_STEPS, INNER_RATE, LINEAR_STEPS, SMOOTHING, RATE = 0.1, 20, 1e-3, 10, 0.01, 0.05
STEPS = 300

_random = np.random.default_rng(0)
ROWS_BY_LEVEL, X0, Y0 = (
    _random.standard_normal(shape, np.float32) for shape in [(2, ROWS, INPUTS), (INPUTS, FEATURES), (FEATURES,)]
)
TARGETS = ROWS_BY_LEVEL @ _random.standard_normal(INPUTS, np.float32) * np.float32(FEATURES**0.5)
ADAM = optax.adam(RATE)


class Factors(NamedTuple):
    """Stands for rows @ x."""

    rows: Any
    x: Any

    def __matmul__(self, head: Any) -> Any:
        return self.rows @ (self.x @ head)


FORMS: dict[str, Any] = {"linear features": operator.matmul, "linear factors": Factors}


def inner_loss(head: Any, features: Any, targets: Any = TARGETS[0]) -> Any:
    return ((features @ head - targets) ** 2).mean() / 2 + RIDGE * (head @ head) / 2


def outer_loss(head: Any, features: Any, targets: Any = TARGETS[1]) -> Any:
    return ((features @ head - targets) ** 2).mean() / 2


def in_jax(name: str, form: Any, solve: Any) -> Contender:
    """solve(features) gives the head, with the library's own derivative."""
    gradient = jax.grad(lambda x, _: outer_loss(solve(form(ROWS_BY_LEVEL[0], x)), form(ROWS_BY_LEVEL[1], x)))
    return contenders.hand_written(name, gradient, lambda key: None, ADAM, jax.numpy.asarray(X0), STEPS)


def with_jaxopt(form: Any, implicit: bool) -> Contender:
    solver = jaxopt.GradientDescent(
        inner_loss,
        stepsize=INNER_RATE,
        maxiter=INNER_STEPS,
        tol=0.0,
        acceleration=False,
        implicit_diff=implicit,
        implicit_diff_solve=functools.partial(jaxopt.linear_solve.solve_cg, maxiter=LINEAR_STEPS, tol=0.0),
    )
    return in_jax("jaxopt", form, lambda features: solver.run(Y0, features).params)


def with_optimistix(form: Any, implicit: bool) -> Contender:
    adjoint = (
        optimistix.ImplicitAdjoint(lineax.CG(rtol=0.0, atol=0.0, max_steps=LINEAR_STEPS, stabilise_every=None))
        if implicit
        else optimistix.RecursiveCheckpointAdjoint(checkpoints=INNER_STEPS + 1)
    )
    solve = functools.partial(
        optimistix.minimise,
        inner_loss,
        optimistix.GradientDescent(INNER_RATE, rtol=0.0, atol=0.0),
        jax.numpy.asarray(Y0),
        max_steps=INNER_STEPS + 1,  # its first step only evaluates the start
        adjoint=adjoint,
        throw=False,
        tags=frozenset([lineax.positive_semidefinite_tag]),
    )
    return in_jax("optimistix", form, lambda features: solve(features).value)


def in_pytorch(form: Any) -> dict[str, list[Contender]]:
    rows, targets, y0 = pytorch.tensors([ROWS_BY_LEVEL, TARGETS, Y0])
    inner = functools.partial(inner_loss, targets=targets[0])

    def outer(x: Any, head: Any) -> Any:
        return outer_loss(head, form(rows[1], x), targets[1])

    def solve(features: Any) -> Any:
        return pytorch.descend(lambda y, _: inner(y[0], features), [y0], INNER_STEPS, INNER_RATE)

    def pzobo(x: Any, direction: Any) -> Any:
        estimate, _ = pytorch.pzobo(
            lambda x: solve(form(rows[0], x[0])), lambda x, y: outer(x[0], y[0]), x, direction, SMOOTHING
        )
        return estimate

    cg = torchopt.linear_solve.solve_cg(maxiter=LINEAR_STEPS, rtol=0.0, atol=0.0)

    @torchopt.diff.implicit.custom_root(torch.func.grad(inner), argnums=1, solve=cg)
    def implicit_head(head: Any, features: Any) -> Any:
        with torch.enable_grad():
            return solve(features.detach())[0].detach()

    def unrolled_head(head: Any, features: Any) -> Any:
        optimizer, head = torchopt.FuncOptimizer(torchopt.sgd(INNER_RATE)), head.clone().requires_grad_()
        for _ in range(INNER_STEPS):
            (head,) = optimizer.step(inner(head, features), (head,))
        return head

    def through(find_head: Any) -> Any:
        return lambda x, _: torch.autograd.grad(outer(x[0], find_head(y0, rows[0] @ x[0])), x)

    def build(name: str, gradient: Any, draw: Any = lambda: None, shared: Any = None) -> Contender:
        return pytorch.contender(name, gradient, draw, shared, lambda x: torch.optim.Adam(x, RATE, fused=True), X0, 50)

    direction = pytorch.tensors(contenders.first_direction(X0))
    peers = {"pzobo": [build("PyTorch", pzobo, lambda: [torch.randn(X0.shape)], direction)], "aid": [], "itd": []}
    if form is operator.matmul:  # TorchOpt is timed on features only
        peers["aid"].append(build("TorchOpt", through(implicit_head)))
        peers["itd"].append(build("TorchOpt", through(unrolled_head)))
    return peers


def workloads(data_dir: Path | None) -> list[Workload]:
    return [workload for name, form in FORMS.items() for workload in workloads_in(name, form)]


def workloads_in(name: str, form: Any) -> list[Workload]:
    problem = jaxcso.BilevelProblem(
        inner_loss=lambda features, head, _: inner_loss(head, features),
        outer_loss=lambda x, head, _: outer_loss(head, form(ROWS_BY_LEVEL[1], x)),
        inner_init=lambda x: Y0,
        inner_features=lambda x, _: form(ROWS_BY_LEVEL[0], x),
    )
    inner, eager = jaxcso.InnerLoop(optax.sgd(INNER_RATE), INNER_STEPS), in_pytorch(form)
    ours = functools.partial(contenders.library, optimizer=ADAM, x0=X0, steps=STEPS)
    pzobo = [ours(jaxcso.pzobo(problem, inner, smoothing=SMOOTHING))]
    aid = [
        ours(jaxcso.aid(problem, inner, steps=LINEAR_STEPS, inexact=True)),
        with_jaxopt(form, True),
        with_optimistix(form, True),
    ]
    itd = [ours(jaxcso.itd(problem, inner)), with_jaxopt(form, False), with_optimistix(form, False)]
    return [
        Workload(f"PZOBO, {name}", pzobo + eager["pzobo"], 1e-2),
        Workload(f"AID-CG, {name}", aid + eager["aid"], 1e-3),
        Workload(f"ITD, {name}", itd + eager["itd"]),
    ]
