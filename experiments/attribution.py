"""Predict how a network's loss on a test image changes when MNIST training rows are dropped, and check by retraining.

The linear datamodeling score is the rank correlation, over random subsets, between the retrained loss and minus the
summed scores of the dropped rows. It is averaged over the test images.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcso
from experiments import harness
from experiments.data.mnist import load_mnist
from experiments.models import linear

METHODS = {
    "unrolled": "unrolling",
    "centred": "unrolling at weights of a half",
    "influence": "influence function",
    "dot-product": "gradient dot product",
}
WIDTHS, MOMENTUM = (784, 128, 64, 10), 0.9
TOLERANCE = 0.01  # of CG; ranks need no more
FIRST_OTHER_SEED = 2_000_000
RETRAINED_AT_ONCE = 4

Rows = tuple[jax.Array, jax.Array]  # flat images, and their labels
Network = list[linear.Linear]


class Protocol(NamedTuple):
    share: float  # of the rows that is dropped
    other_seeds: bool = False  # whether the retrained loss is a mean over other seeds than the scored one
    removes: bool = False  # whether a dropped row leaves the batches, where otherwise it gets the weight zero


class Recipe(NamedTuple):
    activation: Callable[[jax.Array], jax.Array]
    dropout: float
    rates: tuple[float, float]  # at the start and at the end
    batch_size: int
    passes: int
    shuffle: bool
    protocols: dict[str, Protocol]


RECIPES = {
    "gelu": Recipe(
        *(jax.nn.gelu, 0.0, (0.1, 0.0), 250, 10, False),
        {"1% dropped": Protocol(0.01), "half dropped": Protocol(0.5), "half dropped, other seeds": Protocol(0.5, True)},
    ),
    "dattri": Recipe(jax.nn.relu, 0.1, (0.01, 0.01), 64, 50, True, {"half removed": Protocol(0.5, True, True)}),
}


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    scores: tuple[str, ...] = harness.option(tuple(METHODS), "to compare")
    recipes: tuple[str, ...] = harness.option(tuple(RECIPES), "ways to train", quick=("gelu",), swept=True)
    seeds: int = harness.option(3, "networks to explain", quick=1)
    rows: int = harness.option(5000, "training images", quick=500)
    test_images: int = harness.option(16, "whose losses are explained", quick=4)
    subsets: int = harness.option(40, "retrained for each protocol", quick=12)
    other_seeds: int = harness.option(3, "over which a protocol may average a subset's loss", quick=2)

    def __post_init__(self) -> None:
        if self.rows < 250 or self.subsets < 3:
            raise ValueError("pass --rows 250 or more, for one batch, and --subsets 3 or more, to rank them")


@functools.cache
def load(data_dir: Path | None, rows: int, test_images: int) -> tuple[Rows, Rows]:
    """The first training images, and the first test images."""
    train, test = load_mnist(data_dir)
    if rows > len(train.labels) or test_images > len(test.labels):
        raise harness.StudyError(f"MNIST has too few images for --rows {rows} and --test-images {test_images}")

    def flat(images: np.ndarray, labels: np.ndarray) -> Rows:
        return jnp.asarray(images.reshape(len(images), -1) / 255, float), jnp.asarray(labels)

    return flat(*(part[:rows] for part in train)), flat(*(part[:test_images] for part in test))


def data_of(settings: Settings) -> tuple[Rows, Rows]:
    return load(settings.data_dir, settings.rows, settings.test_images)


def initialise(key: jax.Array) -> Network:
    keys, draw = jax.random.split(key, len(WIDTHS) - 1), jax.nn.initializers.lecun_normal()
    shapes = itertools.pairwise(WIDTHS)
    return [linear.zeros(*shape) | {"weights": draw(key, shape)} for key, shape in zip(keys, shapes, strict=True)]


def loss(recipe: Recipe, network: Network, rows: Rows, key: jax.Array | None = None) -> jax.Array:
    """Of one row, or of each of several."""
    hidden = rows[0]
    for number, layer in enumerate(network[:-1]):
        hidden = recipe.activation(linear.logits(layer, hidden))
        if recipe.dropout and key is not None:
            kept = jax.random.bernoulli(jax.random.fold_in(key, number), 1 - recipe.dropout, hidden.shape)
            hidden = hidden * kept / (1 - recipe.dropout)
    return linear.cross_entropies(linear.logits(network[-1], hidden), rows[1])


def training(recipe: Recipe, train: Rows, test: Rows) -> tuple[Any, jaxcso.InnerLoop]:
    """A run's key draws its initial network, and any order and dropout."""
    problem = jaxcso.problems.example_weights(
        functools.partial(loss, recipe), initialise, train, test, batch_size=recipe.batch_size, shuffle=recipe.shuffle
    )
    steps = recipe.passes * -(-len(train[1]) // recipe.batch_size)
    return problem, jaxcso.InnerLoop(optax.sgd(optax.linear_schedule(*recipe.rates, steps), MOMENTUM), steps)


@functools.cache
def scored_run(settings: Settings, name: str) -> tuple[Any, jaxcso.InnerLoop]:
    """The problem keeps its compiled programs from seed to seed."""
    return training(RECIPES[name], *data_of(settings))


def scores(settings: Settings, name: str, method: str, key: jax.Array) -> tuple[jax.Array, harness.Run]:
    (problem, inner), (train, test) = scored_run(settings, name), data_of(settings)
    if method in ("unrolled", "centred"):
        at, max_states = 1.0 if method == "unrolled" else 0.5, 256 if inner.steps > 1000 else None
        return problem.unrolled_scores(inner, key, at=at, max_states=max_states), {}
    trained = jaxcso.solve_inner(problem, inner, jnp.ones(settings.rows), key)
    if method == "influence":
        found, info = problem.influence_scores(
            trained, damping="auto", tolerance=TOLERANCE, inexact=True, with_info=True
        )
        return found, {"damping": info.extras["damping"][0]}
    losses = functools.partial(loss, RECIPES[name])

    def dot_products(test_row: Rows) -> jax.Array:
        return jax.jvp(lambda network: losses(network, train), (trained,), (jax.grad(losses)(trained, test_row),))[1]

    return -jax.vmap(dot_products)(test), {}


@functools.partial(jax.jit, static_argnames=("name", "removed"))
def retrain(name: str, removed: int, train: Rows, test: Rows, seed: int, dropped: jax.Array) -> jax.Array:
    def without(dropped: jax.Array) -> jax.Array:
        kept = jnp.argsort(dropped)[: len(dropped) - removed] if removed else slice(None)
        problem, inner = training(RECIPES[name], (train[0][kept], train[1][kept]), test)
        return loss(RECIPES[name], jaxcso.solve_inner(problem, inner, 1.0 - dropped[kept], jax.random.key(seed)), test)

    return jax.lax.map(without, dropped, batch_size=None if removed else RETRAINED_AT_ONCE)


@functools.cache
def retrained(settings: Settings, name: str, protocol: Protocol, seeds: tuple[int, ...]) -> jaxcso.problems.ScoreCheck:
    """The subsets, and each explained image's loss without them, as a mean over the seeds."""
    count = round(protocol.share * settings.rows)
    first = np.tile(np.arange(settings.rows) < count, (settings.subsets, 1))
    dropped = np.random.default_rng(seeds[0]).permuted(first, axis=1)
    losses = [retrain(name, count * protocol.removes, *data_of(settings), seed, dropped) for seed in seeds]
    return jaxcso.problems.ScoreCheck(
        np.zeros((settings.test_images, settings.rows)), -1.0 * dropped, np.mean(losses, 0)
    )


def trial(settings: Settings, seed: int, *, recipe: str) -> harness.Run:
    """All the methods, since they share the retraining."""
    run: harness.Run = {}
    others = tuple(range(FIRST_OTHER_SEED, FIRST_OTHER_SEED + settings.other_seeds))
    for method in settings.scores:
        with harness.Stopwatch() as watch:
            scored, reports = jax.block_until_ready(scores(settings, recipe, method, jax.random.key(seed)))
        run |= reports | {f"{method}: cpu_seconds": watch.cpu_seconds}
        for name, protocol in RECIPES[recipe].protocols.items():
            each = (
                retrained(settings, recipe, protocol, others if protocol.other_seeds else (seed,))
                .of(scored)
                .correlation
            )
            run |= {f"{method}: {name}, each": each, f"{method}: {name}": each.mean()}
    return run


def spread(results: list[harness.Result], methods: tuple[str, ...]) -> Figure:
    panels = [(result, name) for result in results for name in RECIPES[result.cell["recipe"]].protocols]
    figure, axes = harness.panels(1, len(panels))
    for panel, (result, protocol) in zip(axes[0], panels, strict=True):
        for index, method in enumerate(methods):
            each = np.sort(result.curves(f"{method}: {protocol}, each").ravel())
            panel.plot(np.linspace(0, 100, len(each)), each, color=harness.colour(index), label=METHODS[method])
        title = f"{result.cell['recipe']}: {protocol}"
        panel.set(title=title, xlabel="percentile of test images", ylabel="rank correlation", ylim=(-0.5, 1))
    harness.legend(figure, axes[0, 0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("attribution", Settings, argv, description=__doc__)
    settings = study.settings
    data_of(settings)  # before any worker starts, so that a download happens once
    results = study.sweep(trial, harness.grid(recipe=settings.recipes))
    for result in results:
        rows = [
            {"method": METHODS[method]}
            | {name: result.summary(f"{method}: {name}", ".3f") for name in RECIPES[result.cell["recipe"]].protocols}
            | {"CPU seconds": result.mean(f"{method}: cpu_seconds")}
            for method in settings.scores
        ]
        size = f"{settings.test_images} images and {settings.subsets} subsets"
        study.table(f"Linear datamodeling score for {result.cell['recipe']}, over {size}", rows)
    study.plot(spread(results, settings.scores))
    study.finish()
