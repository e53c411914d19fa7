"""Learn features under which a ridge regression, fitted on one set of rows, predicts another.

The shallow hyper-representation experiment of Sow, Ji and Liang (NeurIPS 2022, appendices D, E.1 and E.2).
"""

import dataclasses
import functools
import itertools
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness

Layers = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Model:
    widths: tuple[int, ...]
    rows: int  # in each of the four sets
    ridge: float
    inner_steps: int
    smoothing: float
    rate: float  # of Adam, as published
    substeps: int = 1  # each inner step is cut into so many, which follow the same path and bear more curvature

    @property
    def inner_rate(self) -> float:
        return INNER_RATE / self.substeps

    @property
    def entries(self) -> int:
        return sum(rows * columns for rows, columns in itertools.pairwise(self.widths))


MODELS = {
    "linear-128": Model((64, 128), 500, ridge=0.1, inner_steps=20, smoothing=0.01, rate=0.05),
    "linear-256": Model((128, 256), 1000, ridge=0.1, inner_steps=20, smoothing=0.01, rate=0.05),
    "two-layer": Model((256, 512, 256), 5000, ridge=0.001, inner_steps=10, smoothing=0.1, rate=0.01),
}
MODELS["linear-256-substeps"] = dataclasses.replace(MODELS["linear-256"], substeps=4)
INNER_RATE = 1e-3
TARGET_NOISE = 0.1
PENALTY = 10.0
RATE_FACTORS = (1 / 3, 1, 3)
NEWTON_STEPS = 8
ORTHOGONAL_DIRECTIONS = 50
# The control variate learns a share Q/dim(x) a step, so on a larger x it would learn little in a whole run.
MOST_ORTHOGONAL_ENTRIES = 10_000
LABELS = {
    "pzobo": "PZOBO, Gaussian",
    "pzobo-unit": "PZOBO, unit norm",
    "pzobo-orthogonal": f"PZOBO, {ORTHOGONAL_DIRECTIONS} orthogonal",
    "pzobo-control": f"PZOBO, {ORTHOGONAL_DIRECTIONS} with control variate",
    "hozog": "HOZOG",
    "aid-cg": "AID-CG",
    "aid-fp": "AID-FP",
    "itd": "ITD",
    "aid-fd": "AID-FP, finite differences",
    "f2sa": "F2SA",
    "direct": "direct term",
    "aid-cg-solved": "AID-CG, solved inner",
    "f2sa-solved": "F2SA, solved inner",
    "direct-solved": "direct term, solved inner",
}


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(
        tuple(LABELS), "estimators", quick=("pzobo", "pzobo-unit", "itd", "direct")
    )
    models: tuple[str, ...] = harness.option(tuple(MODELS), "feature maps", quick=("linear-128",), swept=True)
    directions: tuple[int, ...] = harness.option((1, 3, 10), "PZOBO's Q, in its own sweep", quick=(1, 10), swept=True)
    seeds: int = harness.option(5, "runs of each method, from different starts", quick=2)
    steps: int = harness.option(100, "outer steps")
    tune: bool = harness.option(True, "also run each method at its own tuned rate", swept=True)

    def __post_init__(self) -> None:
        for model in self.models:
            if not any(suits(method, MODELS[model]) for method in self.methods):
                raise ValueError(
                    f"--methods has only orthogonal directions, for which {model} is too large; add another"
                )


def features(layers: Layers, inputs: jax.Array) -> jax.Array:
    if len(layers) == 1:
        return inputs @ layers[0]
    return functools.reduce(lambda hidden, weights: jax.nn.sigmoid(hidden @ weights), layers, inputs)


def random_layers(key: jax.Array, model: Model) -> Layers:
    shapes = list(itertools.pairwise(model.widths))
    return [
        jax.random.normal(part, shape) for part, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
    ]


def build_data(model: Model) -> tuple[dict[str, tuple[jax.Array, jax.Array]], jax.Array]:
    """Four sets of rows, whose targets come from a random model of the same shape; and the head's fixed start."""
    keys = jax.random.split(jax.random.key(2022), 5)
    inputs = jax.random.normal(keys[0], (4, model.rows, model.widths[0]))
    true_head, start = (jax.random.normal(key, model.widths[-1:]) for key in keys[1:3])
    targets = features(random_layers(keys[3], model), inputs) @ true_head
    targets += TARGET_NOISE * jax.random.normal(keys[4], targets.shape)
    sets = dict(zip(("inner", "outer", "validation", "test"), zip(inputs, targets, strict=True), strict=True))
    return sets, start


@functools.cache
def build_problem(model: Model, solved: bool) -> tuple[jaxcso.BilevelProblem, jaxcso.InnerLoop, Callable]:
    """The problem, its inner loop and its scores. The published loop is short, and stops far from the solution."""
    sets, start = build_data(model)

    def inner_hessian(layers: Layers) -> jax.Array:
        hidden = features(layers, sets["inner"][0])
        return hidden.T @ hidden / model.rows + model.ridge * jnp.eye(model.widths[-1])

    def newton(layers: Layers) -> optax.GradientTransformation:
        """One step solves the inner problem. F2SA's penalised one has a slightly different Hessian, and needs more."""
        factor = jax.scipy.linalg.cho_factor(inner_hessian(layers))
        return optax.stateless(lambda gradient, head: -jax.scipy.linalg.cho_solve(factor, jnp.asarray(gradient)))

    def error(hidden: jax.Array, head: jax.Array, name: str) -> jax.Array:
        return optax.l2_loss(hidden @ head, sets[name][1]).mean()

    problem = jaxcso.BilevelProblem(
        inner_features=lambda layers, batch: features(layers, sets["inner"][0]),
        inner_loss=lambda hidden, head, batch: error(hidden, head, "inner") + model.ridge * head @ head / 2,
        outer_loss=lambda layers, head, batch: error(features(layers, sets["outer"][0]), head, "outer"),
        inner_init=lambda layers: start,
    )
    published = jaxcso.InnerLoop(optax.sgd(model.inner_rate), model.inner_steps * model.substeps)
    inner = jaxcso.InnerLoop(newton, NEWTON_STEPS) if solved else published

    @jax.jit
    def evaluate(layers: Layers, state: object) -> dict[str, jax.Array]:
        head = jaxcso.solve_inner(problem, inner, layers, jax.random.key(0))
        errors = {name: error(features(layers, sets[name][0]), head, name) for name in ("outer", "validation", "test")}
        return errors | {"curvature": jnp.linalg.eigvalsh(inner_hessian(layers))[-1]}

    return problem, inner, evaluate


@functools.cache
def build_estimator(model: Model, method: str, directions: int) -> jaxcso.Estimator:
    problem, inner, _ = build_problem(model, is_solved(method))
    pzobo = functools.partial(jaxcso.pzobo, problem, inner, directions=directions, smoothing=model.smoothing)
    orthogonal = functools.partial(pzobo, directions=ORTHOGONAL_DIRECTIONS, distribution="orthogonal")
    aid = functools.partial(jaxcso.aid, problem, inner, inexact=True)
    fixed_point = functools.partial(aid, solver="fixed_point", steps=inner.steps, step_size=model.inner_rate)
    builders: dict[str, Callable[[], jaxcso.Estimator]] = {
        "pzobo": pzobo,
        "pzobo-unit": lambda: pzobo(distribution="unit"),
        "pzobo-orthogonal": orthogonal,
        "pzobo-control": lambda: orthogonal(control_variate=True),
        "hozog": lambda: jaxcso.hozog(problem, inner, smoothing=model.smoothing),
        "aid-cg": lambda: (
            aid(steps=model.widths[-1], tolerance=1e-4) if is_solved(method) else aid(steps=model.inner_steps)
        ),
        "aid-fp": fixed_point,
        "itd": lambda: jaxcso.itd(problem, inner),
        "aid-fd": lambda: fixed_point(hessian="finite_difference"),
        "f2sa": lambda: jaxcso.f2sa(problem, inner, penalty=PENALTY),
        "direct": lambda: jaxcso.direct(problem, inner),
    }
    return builders[method.removesuffix("-solved")]()


def is_solved(method: str) -> bool:
    return method.endswith("-solved")


def suits(method: str, model: Model) -> bool:
    return method not in ("pzobo-orthogonal", "pzobo-control") or model.entries <= MOST_ORTHOGONAL_ENTRIES


@functools.cache
def adam(rate: float) -> optax.GradientTransformation:
    """Seeds share one compiled program. With the rate in the state, so do rates, given JAX's compilation cache."""
    return optax.inject_hyperparams(optax.adam)(rate)


def trial(settings: Settings, seed: int, *, model: str, method: str, rate: float, directions: int = 1) -> harness.Run:
    start_key, key = jax.random.split(jax.random.key(seed))
    return harness.train(
        build_estimator(MODELS[model], method, directions),
        adam(rate),
        random_layers(start_key, MODELS[model]),
        key=key,
        steps=settings.steps,
        records=10,
        evaluate=build_problem(MODELS[model], is_solved(method))[2],
    )


def compare_methods(study: harness.Study[Settings], model: str) -> list[harness.Result]:
    methods = [method for method in study.settings.methods if suits(method, MODELS[model])]
    cells, rate = harness.grid(model=[model], method=methods), MODELS[model].rate
    published = study.sweep(trial, [cell | {"rate": rate} for cell in cells])
    rows = [{"method": LABELS[result.cell["method"]]} | losses(result) for result in published]
    if study.settings.tune:
        candidates = harness.grid(rate=[rate * factor for factor in RATE_FACTORS])
        chosen = study.tune(trial, cells, candidates, score="validation", widen={"rate": harness.Axis()})
        tuned = study.sweep(trial, chosen)
        for row, result in zip(rows, tuned, strict=True):
            row |= {"tuned rate": result.cell["rate"], "test loss, tuned": result.summary("test")}
    study.table(f"{model}: half mean squared error after {study.settings.steps} steps, at rate {rate}", rows)
    return published


def compare_directions(study: harness.Study[Settings], model: str) -> None:
    cell = {"model": model, "method": "pzobo", "rate": MODELS[model].rate}
    # Q = 1 is the cell that has already run.
    results = study.sweep(trial, [cell | {"directions": q} if q > 1 else cell for q in study.settings.directions])
    rows = [{"Q": result.cell.get("directions", 1)} | losses(result) for result in results]
    study.table(f"{model}: PZOBO with more Gaussian directions", rows)


def losses(result: harness.Result) -> dict[str, str | float]:
    seconds = statistics.median(result.final(harness.time_axis()[0]))
    row = {"first test loss": result.summary("test", at=0), "outer loss": result.summary("outer")}
    return row | {"test loss": result.summary("test"), "step times curvature": instability(result), "seconds": seconds}


def instability(result: harness.Result) -> str:
    """The inner step times the largest curvature recorded in each seed. Gradient descent diverges above 2."""
    if is_solved(result.cell["method"]):
        return ""
    peaks = MODELS[result.cell["model"]].inner_rate * np.nanmax(result.curves("curvature"), axis=1)
    return " ".join(f"{peak:.2f}" for peak in peaks)


def main(argv: list[str]) -> None:
    study = harness.Study("shallow-representation", Settings, argv, description=__doc__)
    for index, model in enumerate(study.settings.models):
        curves = {LABELS[result.cell["method"]]: result for result in compare_methods(study, model)}
        scores = {"outer": "loss on the outer rows", "test": "loss on held-out rows"}
        figure = harness.progress_figure(curves, scores, title=f"{model}, with Adam at the published rate")
        study.plot(figure, model if index else "")
        if "pzobo" in study.settings.methods:
            compare_directions(study, model)
    study.finish()
