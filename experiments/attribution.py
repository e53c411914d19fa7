"""Predict how a network's loss on a test image changes when MNIST training rows are dropped, and check by retraining.

The linear datamodeling score is the rank correlation, over random subsets, between the retrained loss and minus the
summed scores of the dropped rows. It is averaged over the test images.
"""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy.stats import spearmanr

import jaxcso
from experiments import harness
from experiments.data.mnist import load_mnist
from experiments.models import linear

METHODS = {"unrolled": "unrolling", "influence": "influence function", "dot-product": "gradient dot product"}
# The share of the rows that is dropped, and whether the retrained loss is a mean over other seeds than the scored one.
PROTOCOLS = {"1% dropped": (0.01, False), "half dropped": (0.5, False), "half dropped, other seeds": (0.5, True)}
WIDTHS, RATE, MOMENTUM, BATCH_SIZE = (784, 128, 64, 10), 0.1, 0.9, 250
TOLERANCE = 0.01  # of CG; ranks need no more
MOST_DAMPING = 10.0
FIRST_OTHER_SEED = 2_000_000
RETRAINED_AT_ONCE = 4

Rows = tuple[jax.Array, jax.Array]  # flat images, and their labels
Network = list[linear.Linear]


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(tuple(METHODS), "scores to compare")
    seeds: int = harness.option(3, "networks to explain", quick=1)
    rows: int = harness.option(5000, "training images", quick=500)
    passes: int = harness.option(10, "over the training images")
    test_images: int = harness.option(16, "whose losses are explained", quick=4)
    subsets: int = harness.option(40, "retrained for each protocol", quick=12)
    other_seeds: int = harness.option(3, "over which the last protocol averages a subset's loss", quick=2)
    dampings: tuple[float, ...] = harness.option(
        (0.03, 0.1, 0.3, 1.0), "of the influence function, to try", quick=(0.3,), swept=True
    )
    split: str = harness.option("test", "where the explained images come from", choices=("test", "validation"))

    def __post_init__(self) -> None:
        if self.rows < BATCH_SIZE or self.subsets < 3:
            raise ValueError(f"pass --rows {BATCH_SIZE} or more, for one batch, and --subsets 3 or more, to rank them")


@functools.cache
def load(data_dir: Path | None, rows: int, test_images: int, split: str) -> tuple[Rows, Rows]:
    """The first training images, and those to explain. Validation images are the last of the training split."""
    train, test = load_mnist(data_dir)
    if rows + test_images > len(train.labels) or test_images > len(test.labels):
        raise harness.StudyError(f"MNIST has too few images for --rows {rows} and --test-images {test_images}")
    explained = [part[:test_images] for part in test] if split == "test" else [part[-test_images:] for part in train]

    def flat(images: np.ndarray, labels: np.ndarray) -> Rows:
        return jnp.asarray(images.reshape(len(images), -1) / 255, float), jnp.asarray(labels)

    return flat(*(part[:rows] for part in train)), flat(*explained)


def data_of(settings: Settings) -> tuple[Rows, Rows]:
    return load(settings.data_dir, settings.rows, settings.test_images, settings.split)


def initialise(seed: Any) -> Network:
    keys, draw = jax.random.split(jax.random.key(seed), len(WIDTHS) - 1), jax.nn.initializers.lecun_normal()
    shapes = itertools.pairwise(WIDTHS)
    return [linear.zeros(*shape) | {"weights": draw(key, shape)} for key, shape in zip(keys, shapes, strict=True)]


def loss(network: Network, rows: Rows) -> jax.Array:
    """Of one row, or of each of several."""
    hidden = rows[0]
    for layer in network[:-1]:
        hidden = jax.nn.gelu(linear.logits(layer, hidden))
    return linear.cross_entropies(linear.logits(network[-1], hidden), rows[1])


def training(settings: Settings, data: tuple[Rows, Rows], seed: Any) -> tuple[Any, jaxcso.InnerLoop, jax.Array]:
    """The seed draws the initial network. The batches come in the stored order."""
    problem = jaxcso.problems.example_weights(loss, initialise(seed), *data, batch_size=BATCH_SIZE, shuffle=False)
    steps = settings.passes * -(-settings.rows // BATCH_SIZE)
    optimizer = optax.sgd(optax.linear_schedule(RATE, 0, steps), MOMENTUM)
    return problem, jaxcso.InnerLoop(optimizer, steps), jax.random.key(seed)


@functools.partial(jax.jit, static_argnames=("settings", "method"))
def scores(settings: Settings, method: str, data: tuple[Rows, Rows], seed: int, damping: float) -> jax.Array:
    problem, inner, key = training(settings, data, seed)
    if method == "unrolled":
        return problem.unrolled_scores(inner, key)
    trained = jaxcso.solve_inner(problem, inner, jnp.ones(settings.rows), key)
    if method == "influence":
        return problem.influence_scores(trained, damping=damping, tolerance=TOLERANCE, inexact=True)

    def dot_products(test_row: Rows) -> jax.Array:
        return jax.jvp(lambda network: loss(network, data[0]), (trained,), (jax.grad(loss)(trained, test_row),))[1]

    return -jax.vmap(dot_products)(data[1])


@functools.partial(jax.jit, static_argnames="settings")
def retrain(settings: Settings, data: tuple[Rows, Rows], seed: int, weights: jax.Array) -> jax.Array:
    problem, inner, key = training(settings, data, seed)
    return jax.lax.map(
        lambda x: loss(jaxcso.solve_inner(problem, inner, x, key), data[1]), weights, batch_size=RETRAINED_AT_ONCE
    )


@functools.cache
def retrained(settings: Settings, share: float, subset_seed: int, seeds: tuple[int, ...]) -> tuple[Any, Any]:
    """Which rows each subset drops, and each explained image's loss without them, as a mean over the seeds."""
    first = np.tile(np.arange(settings.rows) < round(share * settings.rows), (settings.subsets, 1))
    dropped = np.random.default_rng(subset_seed).permuted(first, axis=1)
    return dropped, np.mean([retrain(settings, data_of(settings), seed, 1.0 - dropped) for seed in seeds], axis=0)


def datamodeling_scores(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """For each explained image. Both arrays have a row for each subset."""
    return np.array([spearmanr(*pair).statistic for pair in zip(predicted.T, actual.T, strict=True)])


def trial(settings: Settings, seed: int, *, method: str, damping: float) -> harness.Run:
    data = data_of(settings)
    run: harness.Run = {}
    with harness.Stopwatch() as watch:
        scored = np.asarray(scores(settings, method, data, seed, damping))
        # A damping that suits one network can leave another's Hessian indefinite, and a user would then raise it.
        while np.isnan(scored).any() and 0 < damping < MOST_DAMPING:
            damping = run["raised_damping"] = 2 * damping
            scored = np.asarray(scores(settings, method, data, seed, damping))
    run |= {"wall_seconds": watch.wall_seconds, "cpu_seconds": watch.cpu_seconds}
    others = tuple(range(FIRST_OTHER_SEED, FIRST_OTHER_SEED + settings.other_seeds))
    for name, (share, averaged) in PROTOCOLS.items():
        dropped, actual = retrained(settings, share, *((others[0], others) if averaged else (seed, (seed,))))
        predicted = -(dropped @ scored.T)
        run[f"{name}, each"] = datamodeling_scores(predicted, actual)
        run[name] = run[f"{name}, each"].mean()
    return run | {"mean": np.mean([run[name] for name in PROTOCOLS])}


def spread(results: dict[str, harness.Result]) -> Figure:
    figure, axes = harness.panels(1, len(PROTOCOLS))
    for panel, protocol in zip(axes[0], PROTOCOLS, strict=True):
        for index, (name, result) in enumerate(results.items()):
            each = np.sort(result.curves(f"{protocol}, each").ravel())
            panel.plot(np.linspace(0, 100, len(each)), each, color=harness.colour(index), label=name)
        panel.set(title=protocol, xlabel="percentile of test images", ylabel="rank correlation", ylim=(-0.5, 1))
    harness.legend(figure, axes[0, 0])
    return figure


def main(argv: list[str]) -> None:
    study = harness.Study("attribution", Settings, argv, description=__doc__)
    settings = study.settings
    data_of(settings)  # before any worker starts, so that a download happens once
    cells = study.tune(
        trial,
        harness.grid(method=settings.methods),
        lambda cell: harness.grid(damping=settings.dampings if cell["method"] == "influence" else [0.0]),
        score="mean",
        maximise=True,
        widen={"damping": harness.Axis(most=MOST_DAMPING, safer="high")},
        split="validation",
        test_images=min(settings.test_images, 8),
        subsets=min(settings.subsets, 20),
        other_seeds=1,
    )
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
    rows = [
        {"method": name, "damping": result.cell["damping"] or ""}
        | {protocol: result.summary(protocol, ".3f") for protocol in PROTOCOLS}
        | {"seconds": result.mean(harness.time_axis()[0])}
        for name, result in results.items()
    ]
    study.table(f"Linear datamodeling score, over {settings.test_images} images and {settings.subsets} subsets", rows)
    study.plot(spread(results))
    study.finish()
