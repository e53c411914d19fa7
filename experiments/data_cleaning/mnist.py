"""Learn a weight for each MNIST row, so that a linear classifier ignores the corrupted labels."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness
from experiments.data.mnist import load_mnist
from experiments.data_cleaning.methods import METHODS, PROBING, in_batches, make_estimator, minimise, scaled_rate
from experiments.data_cleaning.settings import Settings
from experiments.models import linear
from experiments.optimizers import sgd

STEP_SIZE = 0.1
FIRST_LOGIT = -2.0  # of each row's weight
PENALTIES, RATES = (2e-5, 2e-4), (300.0, 30.0)
UNTUNED_PENALTIES = (2e-4, 2e-5, 2e-3, 2e-2)  # with no rate to choose, its trials all go to the penalty


class Split(NamedTuple):
    pixels: jax.Array  # (batches, rows, 784)
    labels: jax.Array


@functools.cache
def load(data_dir: Path | None) -> dict[str, Split]:
    """Of the 60,000 training images, 20,000 are inner, 5,000 outer and 10,000 for validation. Labels are still true."""
    train, test = load_mnist(data_dir)
    order = np.random.default_rng(0).permutation(len(train.labels))
    inner, outer, validation, _ = np.split(order, len(order) * np.array([4, 5, 7]) // 12)
    rows = {"inner": inner, "outer": outer, "validation": validation}
    parts = {name: (train.images[index], train.labels[index]) for name, index in rows.items()} | {"test": test}
    centre = train.images[inner].mean(axis=0, dtype=np.float32)
    return {
        name: Split(in_batches((images - centre).reshape(len(images), -1) / 255), in_batches(labels))
        for name, (images, labels) in parts.items()
    }


def corrupted(labels: jax.Array, chance: float) -> jax.Array:
    rng = np.random.default_rng(1)
    return jnp.where(rng.random(labels.shape) < chance, rng.integers(0, 10, labels.shape), labels)


@functools.cache
def build(
    data_dir: Path | None, method: str, corruption: float, penalty: float, rate: float
) -> tuple[jaxcso.Estimator, optax.GradientTransformation]:
    inner, outer = (load(data_dir)[name] for name in ("inner", "outer"))
    labels = corrupted(inner.labels, corruption)
    penalties = jnp.full(len(labels), penalty)  # as data, so that one compiled program serves every penalty

    def inner_loss(x: jax.Array, model: linear.Linear, batch: jax.Array) -> jax.Array:
        losses = linear.cross_entropies(linear.logits(model, inner.pixels[batch]), labels[batch])
        return jnp.mean(jax.nn.sigmoid(x[batch]) * losses) + penalties[batch] * optax.tree.vdot(model, model)

    def outer_loss(x: jax.Array, model: linear.Linear, batch: jax.Array) -> jax.Array:
        return linear.loss(model, outer.pixels[batch], outer.labels[batch])

    batches = len(inner.labels), len(outer.labels)
    return make_estimator(method, inner_loss, outer_loss, linear.zeros(784, 10), batches, STEP_SIZE), sgd(rate)


@jax.jit
def error(model: linear.Linear, split: Split) -> jax.Array:
    return 100 - linear.accuracy(linear.logits(model, split.pixels), split.labels)


def clean(
    settings: Settings, seed: int, *, method: str, corruption: float, penalty: float, rate: float = 0.0
) -> harness.Run:
    data = load(settings.data_dir)
    return harness.train(
        *build(settings.data_dir, method, corruption, penalty, rate),
        jnp.full(data["inner"].labels.shape, FIRST_LOGIT),
        key=jax.random.key(seed),
        budget=settings.mnist_budget,
        records=settings.records,
        evaluate=lambda x, state: {"validation_error": error(state.y, data["validation"])},
        conclude=lambda x, state: {"test_error": error(state.y, data["test"])},
    )


def untuned(settings: Settings, seed: int, *, method: str, corruption: float, penalty: float) -> harness.Run:
    data = load(settings.data_dir)
    inner, outer = (data[name].pixels.reshape(-1, 784) for name in ("inner", "outer"))
    labels, clean_labels = corrupted(data["inner"].labels, corruption).ravel(), data["outer"].labels.ravel()

    def inner_loss(x: jax.Array, model: linear.Linear, batch: None) -> jax.Array:
        losses = linear.cross_entropies(linear.logits(model, inner), labels)
        return jnp.mean(jax.nn.sigmoid(x) * losses) + penalty * optax.tree.vdot(model, model)

    run, result = minimise(
        jaxcso.BilevelProblem(
            inner_loss, lambda x, model, batch: linear.loss(model, outer, clean_labels), lambda x: linear.zeros(784, 10)
        ),
        jnp.full(len(labels), FIRST_LOGIT),
        batches=len(data["inner"].labels) + len(data["outer"].labels),
        gradients=settings.mnist_gradients,
        evaluate=lambda result: {"validation_error": error(result.y, data["validation"])},
    )
    return run | {"test_error": error(result.y, data["test"])}


def compare(study: harness.Study[Settings]) -> None:
    settings = study.settings

    def candidates(cell: harness.Cell) -> list[harness.Cell]:
        grid = harness.grid(penalty=PENALTIES, rate=[scaled_rate(cell["method"], rate) for rate in RATES])
        grid = harness.grid(penalty=UNTUNED_PENALTIES) if cell["method"] == "untuned" else grid
        return grid if settings.tune else grid[:1]

    if not (methods := [method for method in settings.methods if method not in PROBING]):
        raise harness.StudyError("PZOBO-S cannot probe a weight for each MNIST row; pass --parts ijcnn1")
    tuning = harness.grid(
        method=[method for method in methods if method != "minimize"], corruption=settings.corruptions[:1]
    )  # the first chooses for all
    widen = {"penalty": harness.Axis(), "rate": harness.Axis()}
    tuned = study.tune(clean, tuning, candidates, score="validation_error", widen=widen)
    for corruption in settings.corruptions:
        cells = [cell | {"corruption": corruption} for cell in tuned]
        results = {METHODS[result.cell["method"]]: result for result in study.sweep(clean, cells)}
        if "minimize" in methods:  # it draws nothing, so one seed is all
            cell = {"method": "minimize", "corruption": corruption, "penalty": UNTUNED_PENALTIES[0]}
            (results[METHODS["minimize"]],) = study.sweep(untuned, [cell], seeds=1)
        rows = [
            {
                "method": name,
                "penalty": result.cell["penalty"],
                "rate": format(result.cell.get("rate", 0), "g"),
                "test error, %": result.summary("test_error", ".2f"),
                "seconds": result.mean(harness.time_axis()[0]),
            }
            for name, result in results.items()
        ]
        title = f"MNIST with {corruption:.0%} of the labels redrawn"
        study.table(f"{title}, after {settings.mnist_budget:,} batches", rows)
        scores = {"validation_error": "validation error, %"}
        figure = harness.progress_figure(results, scores, x="samples", log_x=True, linear=list(scores), title=title)
        study.plot(figure, "" if corruption == settings.corruptions[0] else f"{100 * corruption:g}")
