"""Meta-learn features on which a linear head tells new classes apart from a few images (Sow et al., 2022, E.4).

Omniglot is downloaded. The paper's miniImageNet needs --dataset mini-imagenet --data-dir FOLDER.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import augmentation, harness
from experiments.data.mini_imagenet import load_mini_imagenet
from experiments.data.omniglot import load_omniglot
from experiments.models import linear
from experiments.models.cnn4 import CNN4
from experiments.models.resnet12 import ResNet12
from experiments.optimizers import decaying_adam

COMPARED = {
    "pzobo-gaussian": "PZOBO, Gaussian",
    "pzobo-unit": "PZOBO, unit norm",
    "direct": "direct term",
    "aid-cg": "AID-CG",
    "anil": "ANIL",
    "maml": "MAML",
}
CLOSED_FORM = {"ridge-itd": "ridge head, ITD", "ridge-direct": "ridge head, direct term"}
METHODS = COMPARED | CLOSED_FORM
MODELS: dict[str, Callable[..., nn.Module]] = {"cnn4": CNN4, "resnet12": ResNet12}
LEARN_A_HEAD = ("anil", "maml")
MAML_LOOPS = {"omniglot": (0.4, 1), "mini-imagenet": (0.01, 5)}  # the rate and the steps of Finn et al., 2017
INNER_RATE, MOMENTUM, RIDGE, SMOOTHING, CG_STEPS = 0.01, 0.9, 0.01, 0.1, 5


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(
        tuple(COMPARED), "methods to compare", quick=("pzobo-unit", "direct"), choices=tuple(METHODS)
    )
    dataset: str = harness.option("omniglot", "the images", choices=tuple(MAML_LOOPS))
    model: str = harness.option("cnn4", "the network", choices=tuple(MODELS))
    width: int = harness.option(0, "channels of its first block; 0 for the published 32 or 64", or_zero=True)
    seeds: int = harness.option(3, "runs of each method", quick=1)
    steps: int = harness.option(1250, "outer steps", quick=50)
    tuning_steps: int = harness.option(200, "outer steps while tuning", swept=True)
    rates: tuple[float, ...] = harness.option((3e-3, 1e-2, 3e-2), "Adam's rates to try", quick=(1e-2,), swept=True)
    ways: int = harness.option(5, "classes in a task")
    shots: int = harness.option(5, "images of each class in the support set, and again in the query set")
    training_ways: int = harness.option(0, "classes in a training task; 0 for --ways", or_zero=True)
    training_shots: int = harness.option(0, "shots in a training task; 0 for --shots", or_zero=True)
    shift: int = harness.option(0, "pixels by which a training image may move", or_zero=True)
    rotate: bool = harness.option(False, "add each training class's quarter turns as three more classes")
    tasks: int = harness.option(16, "tasks in a step", quick=4)
    inner_steps: int = harness.option(30, "steps that fit a head")
    validation_tasks: int = harness.option(600, "tasks in a validation score", quick=20)
    test_tasks: int = harness.option(600, "tasks in the test score", quick=100)
    records: int = harness.option(10, "validation scores along a run", quick=2)

    def __post_init__(self) -> None:
        if self.training_ways not in (0, self.ways) and (learners := set(self.methods) & set(LEARN_A_HEAD)):
            raise ValueError(f"{min(learners)} learns a head for --ways classes, so leave out --training-ways")

    def network(self, *, second_order: bool = False) -> nn.Module:
        network = MODELS[self.model](self.width) if self.width else MODELS[self.model]()
        return network.clone(by_products=second_order) if isinstance(network, CNN4) else network

    def task_size(self, split: str) -> tuple[int, int]:
        """The ways and the shots."""
        if split == "train":
            return self.training_ways or self.ways, self.training_shots or self.shots
        return self.ways, self.shots


class Task(NamedTuple):
    support: jax.Array  # (shots, ways, height, width, channels)
    query: jax.Array


@functools.cache
def load(data_dir: Path | None, dataset: str, rotate: bool) -> dict[str, jax.Array]:
    """Images as (classes, examples, height, width, channels), and the training images' moments in each channel."""
    if dataset == "omniglot":
        background, evaluation = load_omniglot(data_dir)
        held_out = background.alphabets % 8 == 0  # whole alphabets, as the test set has
        splits: tuple[np.ndarray, ...] = background.images[~held_out], background.images[held_out], evaluation.images
    else:
        splits = load_mini_imagenet(data_dir)
    pixels = splits[0][:, :20].reshape(-1, splits[0].shape[-1])  # enough for two moments, and spares memory
    arrays = dict(zip(("train", "validation", "test"), splits, strict=True))
    if rotate:
        arrays["train"] = np.concatenate([np.rot90(arrays["train"], turns, axes=(2, 3)) for turns in range(4)])
    return jax.tree.map(jnp.asarray, arrays | {"mean": pixels.mean(axis=0), "deviation": pixels.std(axis=0)})


def sample_task(settings: Settings, data: dict[str, jax.Array], split: str, key: jax.Array) -> Task:
    def choose(key: jax.Array, among: int, count: int) -> jax.Array:
        return jax.lax.top_k(jax.random.uniform(key, (among,)), count)[1]  # without replacement

    images, (ways, shots) = data[split], settings.task_size(split)
    keys = jax.random.split(key, ways + 2)
    classes = choose(keys[0], len(images), ways)
    examples = jax.vmap(lambda key: choose(key, images.shape[1], 2 * shots), out_axes=1)(keys[1:-1])
    chosen = jax.lax.collapse(images[classes, examples], 0, 2)
    if split == "train":
        chosen = augmentation.shift(keys[-1], chosen, settings.shift)
    return Task(*((chosen - data["mean"]) / data["deviation"]).reshape(2, shots, ways, *images.shape[2:]))


def adaptation(
    settings: Settings, method: str, task: Task
) -> tuple[jaxcso.BilevelProblem, jaxcso.InnerLoop | jaxcso.Solver]:
    """One task's problem. x has the network's "body" and a "head" to start from, which only MAML and ANIL learn."""
    shots, ways = task.support.shape[:2]
    labels, network = jnp.tile(jnp.arange(ways), shots), settings.network(second_order=method == "maml")

    def features(body: Any, images: jax.Array) -> jax.Array:
        return jnp.asarray(network.apply(body, jax.lax.collapse(images, 0, 2)))

    def first_head(x: Any) -> linear.Linear:
        return x["head"] if method == "anil" else linear.zeros(len(x["head"]["weights"]), ways)

    def query_loss(body: Any, head: linear.Linear) -> tuple[jax.Array, dict[str, jax.Array]]:
        logits = linear.logits(head, features(body, task.query))
        return linear.cross_entropies(logits, labels).mean(), {"accuracy": linear.accuracy(logits, labels)}

    if method == "maml":
        rate, steps = MAML_LOOPS[settings.dataset]
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, _: linear.loss(y["head"], features(y["body"], task.support), labels),
            outer_loss=lambda x, y, _: query_loss(y["body"], y["head"]),
            inner_init=lambda x: x,
            has_aux=True,
        )
        return problem, jaxcso.InnerLoop(optax.sgd(rate), steps)
    problem = jaxcso.BilevelProblem(
        inner_features=lambda x, _: features(x["body"], task.support),
        inner_loss=lambda z, head, _: linear.loss(head, z, labels) + RIDGE / 2 * optax.tree.vdot(head, head),
        outer_loss=lambda x, head, _: query_loss(x["body"], head),
        inner_init=first_head,
        has_aux=True,
    )
    if method in CLOSED_FORM:
        return dataclasses.replace(problem, inner_loss=None, inner_features=None), jaxcso.Solver(
            lambda x, head, _: linear.fit_ridge(features(x["body"], task.support), labels, ways)
        )
    return problem, jaxcso.InnerLoop(optax.sgd(INNER_RATE, MOMENTUM), settings.inner_steps)


@functools.cache
def build(settings: Settings, method: str, rate: float) -> tuple[jaxcso.Estimator, optax.GradientTransformation]:
    def for_task(task: Task) -> jaxcso.Estimator:
        problem, inner = adaptation(settings, method, task)
        match method:
            case "direct" | "ridge-direct":
                return jaxcso.direct(problem, inner)
            case "aid-cg":
                return jaxcso.aid(problem, inner, steps=CG_STEPS, inexact=True)
            case "anil" | "maml" | "ridge-itd":
                return jaxcso.itd(problem, inner)
        return jaxcso.pzobo(problem, inner, smoothing=SMOOTHING, distribution=method.removeprefix("pzobo-"))

    data = load(settings.data_dir, settings.dataset, settings.rotate)
    estimator = jaxcso.over_tasks(for_task, lambda key: sample_task(settings, data, "train", key), tasks=settings.tasks)
    return estimator, decaying_adam(rate, settings.steps)


@functools.partial(jax.jit, static_argnums=0)
def initialise(settings: Settings, images: jax.Array, key: jax.Array) -> dict[str, Any]:
    features, body = settings.network().init_with_output(key, jnp.zeros(images.shape))
    return {"body": body, "head": linear.zeros(features.shape[-1], settings.ways)}


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def score(settings: Settings, method: str, split: str, tasks: int, data: Any, x: Any) -> dict[str, jax.Array]:
    """The mean query loss and accuracy after adaptation. Every method and seed meets the same tasks."""

    def adapt(key: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        task_key, solve_key = jax.random.split(key)
        problem, inner = adaptation(settings, method, sample_task(settings, data, split, task_key))
        return problem.outer_loss(x, jaxcso.solve_inner(problem, inner, x, solve_key), None)

    losses, extras = jax.lax.map(adapt, jax.random.split(jax.random.key(0), tasks))
    return {f"{split}_loss": losses.mean(), f"{split}_accuracy": extras["accuracy"].mean()}


def trial(settings: Settings, seed: int, *, method: str, rate: float) -> harness.Run:
    data = load(settings.data_dir, settings.dataset, settings.rotate)
    start_key, key = jax.random.split(jax.random.key(seed))
    # Methods that adapt alike share one compiled score.
    adapts_like = method if method in LEARN_A_HEAD else "ridge-direct" if method in CLOSED_FORM else "direct"

    def score_on(split: str, tasks: int, x: Any) -> dict[str, jax.Array]:
        return score(settings, adapts_like, split, tasks, data, x) if tasks else {}

    return harness.train(
        *build(settings, method, rate),
        initialise(settings, data["train"][0, :1], start_key),
        key=key,
        steps=settings.steps,
        records=settings.records,
        evaluate=lambda x, _: score_on("validation", settings.validation_tasks, x),
        conclude=lambda x, _: score_on("test", settings.test_tasks, x),
    )


def check_task_size(settings: Settings) -> None:
    for split in ("train", "validation", "test"):
        classes, examples = load(settings.data_dir, settings.dataset, settings.rotate)[split].shape[:2]
        ways, shots = settings.task_size(split)
        if ways > classes or 2 * shots > examples:
            raise harness.StudyError(
                f"the {split} split has {classes} classes of {examples} images, which allows at most --ways {classes} "
                f"and --shots {examples // 2}; got {ways} and {shots}"
            )


def main(argv: list[str]) -> None:
    study = harness.Study("few-shot", Settings, argv, description=__doc__)
    settings = study.settings
    check_task_size(settings)
    cells = study.tune(
        trial,
        harness.grid(method=settings.methods),
        harness.grid(rate=settings.rates),
        score="validation_loss",
        widen={"rate": harness.Axis()},
        steps=min(settings.steps, settings.tuning_steps),
        records=1,
        test_tasks=0,
    )
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
    rows = [
        {
            "method": name,
            "rate": result.cell["rate"],
            "validation loss": result.summary("validation_loss"),
            "validation accuracy, %": result.summary("validation_accuracy", ".1f"),
            "test accuracy, %": result.summary("test_accuracy", ".2f"),
            "seconds": result.mean(harness.time_axis()[0]),
        }
        for name, result in results.items()
    ]
    title = f"{settings.ways}-way {settings.shots}-shot {settings.dataset}, {settings.model}"
    study.table(f"{title}, after {settings.steps} steps", rows)
    study.plot(
        harness.progress_figure(
            results, {"validation_accuracy": "validation accuracy, %"}, linear=["validation_accuracy"], title=title
        )
    )
    study.finish()
