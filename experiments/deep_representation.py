"""Learn LeNet's features on MNIST for a linear head that is fitted in the inner problem (Sow et al., 2022, E.3)."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import augmentation, harness
from experiments.data.mnist import load_mnist
from experiments.models import linear
from experiments.models.lenet import LeNet
from experiments.optimizers import decaying_adam

COMPARED = {
    "pzobo-gaussian": "PZOBO-S, Gaussian",
    "pzobo-sphere": "PZOBO-S, sphere",
    "pzobo-unit": "PZOBO-S, unit norm",
    "direct": "direct term",
    "stocbio": "stocBiO",
    "aid-cg": "AID-CG-S",
    "aid-fp": "AID-FP-S",
    "aid-fd": "AID-CG-S, finite differences",
}
CLOSED_FORM = {"ridge-itd": "ridge head, ITD", "ridge-direct": "ridge head, direct term"}
METHODS = COMPARED | CLOSED_FORM
INNER_RATE, RIDGE, SMOOTHING = 0.03, 0.01, 0.01
ERROR_TICKS = (1, 2, 5, 10, 20, 50, 100)

Batch = tuple[jax.Array, jax.Array]  # images and labels


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(
        tuple(COMPARED), "estimators to compare", quick=("pzobo-gaussian", "direct"), choices=tuple(METHODS)
    )
    seeds: int = harness.option(5, "runs of each method", quick=1)
    steps: int = harness.option(1000, "outer steps", quick=60)
    tuning_steps: int = harness.option(300, "outer steps while tuning", swept=True)
    rates: tuple[float, ...] = harness.option((3e-3, 1e-2, 3e-2), "Adam's rates to try", quick=(1e-2,), swept=True)
    batch_size: int = harness.option(256, "images in a batch", quick=64)
    inner_steps: int = harness.option(10, "steps of the inner loop", quick=5)
    linear_steps: int = harness.option(10, "steps of the implicit methods' linear solver", quick=5)
    shift: int = harness.option(0, "pixels by which a training image may move", or_zero=True)
    records: int = harness.option(10, "validation scores along a run", quick=4)
    test: bool = harness.option(True, "score the result on the test images")


@functools.cache
def load(data_dir: Path | None) -> dict[str, Batch]:
    """A twelfth of the training images is kept for validation, and the rest is halved between the levels."""
    train, test = load_mnist(data_dir)
    validation, rest = np.split(np.random.default_rng(0).permutation(len(train.labels)), [len(train.labels) // 12])
    rows = {"inner": rest[::2], "outer": rest[1::2], "validation": validation}
    splits = {name: (train.images[index], train.labels[index]) for name, index in rows.items()}
    return jax.tree.map(jnp.asarray, splits | {"test": tuple(test)})


def features(network: Any, images: jax.Array) -> jax.Array:
    return jnp.asarray(LeNet().apply(network, images[..., None] / 255))


def make_problem(data: dict[str, Batch], batch_size: int, shift: int = 0) -> jaxcso.BilevelProblem:
    def sample(split: Batch, key: jax.Array) -> Batch:
        rows = jax.random.randint(key, (batch_size,), 0, len(split[1]))
        return augmentation.shift(jax.random.fold_in(key, 1), split[0][rows], shift), split[1][rows]

    return jaxcso.BilevelProblem(
        inner_features=lambda network, batch: features(network, batch[0]),
        inner_loss=lambda z, head, batch: linear.loss(head, z, batch[1]) + RIDGE / 2 * optax.tree.vdot(head, head),
        outer_loss=lambda network, head, batch: linear.loss(head, features(network, batch[0]), batch[1]),
        inner_init=lambda network: linear.zeros(84, 10),
        sample_inner=lambda key: sample(data["inner"], key),
        sample_outer=lambda key: sample(data["outer"], key),
    )


@functools.cache
def build(settings: Settings, method: str, rate: float) -> tuple[jaxcso.Estimator, optax.GradientTransformation]:
    problem = make_problem(load(settings.data_dir), settings.batch_size, settings.shift)
    inner: jaxcso.InnerLoop | jaxcso.Solver
    if method in CLOSED_FORM:
        problem = dataclasses.replace(problem, inner_loss=None, inner_features=None)
        inner = jaxcso.Solver(lambda network, _, batch: linear.fit_ridge(features(network, batch[0]), batch[1], 10))
    else:
        inner = jaxcso.InnerLoop(optax.sgd(INNER_RATE), settings.inner_steps, warm_start=True)
    steps = settings.linear_steps
    match method:
        case "ridge-itd":
            estimator = jaxcso.itd(problem, inner)
        case "direct" | "ridge-direct":
            estimator = jaxcso.direct(problem, inner)
        case "stocbio":
            estimator = jaxcso.stocbio(problem, inner, steps=steps, step_size=INNER_RATE)
        case "aid-cg":
            estimator = jaxcso.aid(problem, inner, steps=steps, inexact=True)
        case "aid-fp":
            estimator = jaxcso.aid(
                problem, inner, solver="fixed_point", steps=steps, step_size=INNER_RATE, inexact=True
            )
        case "aid-fd":
            estimator = jaxcso.aid(problem, inner, steps=steps, hessian="finite_difference", inexact=True)
        case _:
            estimator = jaxcso.pzobo(problem, inner, smoothing=SMOOTHING, distribution=method.removeprefix("pzobo-"))
    return estimator, decaying_adam(rate, settings.steps)


@jax.jit
def initialise(key: jax.Array) -> Any:
    return LeNet().init(key, jnp.zeros((1, 28, 28, 1)))


def features_in_chunks(network: Any, images: jax.Array) -> jax.Array:
    chunks = images.reshape(-1, np.gcd(len(images), 250), 28, 28)
    return jax.lax.map(lambda chunk: features(network, chunk), chunks).reshape(-1, 84)


@jax.jit
def fit_to_split(network: Any, split: Batch) -> linear.Linear:
    return linear.fit_ridge(features_in_chunks(network, split[0]), split[1], 10)


@jax.jit
def score(network: Any, head: linear.Linear, split: Batch) -> tuple[jax.Array, jax.Array]:
    logits = linear.logits(head, features_in_chunks(network, split[0]))
    return linear.cross_entropies(logits, split[1]).mean(), linear.accuracy(logits, split[1])


def trial(settings: Settings, seed: int, *, method: str, rate: float) -> harness.Run:
    data = load(settings.data_dir)

    def score_on(split: str, network: Any, state: Any) -> tuple[jax.Array, jax.Array]:
        # A closed form remembers nothing of earlier batches, so it is fitted to all the inner images.
        head = fit_to_split(network, data["inner"]) if method in CLOSED_FORM else state.y
        return score(network, head, data[split])

    def evaluate(network: Any, state: Any) -> dict[str, jax.Array]:
        loss, accuracy = score_on("validation", network, state)
        return {"validation_loss": loss, "validation_error": 100 - accuracy}

    start_key, key = jax.random.split(jax.random.key(seed))
    return harness.train(
        *build(settings, method, rate),
        initialise(start_key),
        key=key,
        steps=settings.steps,
        records=settings.records,
        evaluate=evaluate,
        conclude=lambda network, state: {
            "test_accuracy": score_on("test", network, state)[1] if settings.test else np.nan
        },
    )


def main(argv: list[str]) -> None:
    study = harness.Study("deep-representation", Settings, argv, description=__doc__)
    settings = study.settings
    load(settings.data_dir)  # before any worker starts, so that a download happens once
    cells = study.tune(
        trial,
        harness.grid(method=settings.methods),
        harness.grid(rate=settings.rates),
        score="validation_loss",
        widen={"rate": harness.Axis()},
        steps=min(settings.steps, settings.tuning_steps),
        records=1,
        test=False,
    )
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
    rows = [
        {
            "method": name,
            "rate": result.cell["rate"],
            "validation loss": result.summary("validation_loss"),
            "validation error, %": result.summary("validation_error", ".2f"),
            "test accuracy, %": result.summary("test_accuracy", ".2f") if settings.test else "not scored",
            "seconds": result.mean(harness.time_axis()[0]),
        }
        for name, result in results.items()
    ]
    study.table(f"LeNet on MNIST after {settings.steps} steps", rows)
    figure = harness.progress_figure(results, {"validation_error": "validation error, %"}, title="LeNet on MNIST")
    figure.axes[0].set_yticks(ERROR_TICKS, map(str, ERROR_TICKS))
    study.plot(figure)
    study.finish()
