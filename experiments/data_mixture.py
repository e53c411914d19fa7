"""Learn the weights of four domains of 20 Newsgroups during one training run of a byte-level transformer.

One domain's bytes are shuffled. The weights are tuned for the loss on clean held-out text, and compared with equal
weights and with dropping that domain by hand, at equal tokens and at equal time.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure

import jaxcso
from experiments import harness
from experiments.data.newsgroups import Texts, load_texts
from experiments.models.transformer import language_model

DOMAINS = {
    "computers": ("comp", "misc"),
    "science": ("sci",),
    "society": ("talk", "soc", "alt"),
    "recreation, shuffled": ("rec",),
}
METHODS = {"learned": "learned weights", "equal": "equal weights", "dropped": "bad domain dropped by hand"}
FIXED_WEIGHTS = {"equal": (1 / 4,) * 4, "dropped": (1 / 3, 1 / 3, 1 / 3, 0.0)}
LENGTH, ROWS = 64, 12  # of a batch
RECORDS = 5

Offer = tuple[Any, Any]  # a whole batch from each domain, and a uniform number to pick rows by


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    methods: tuple[str, ...] = harness.option(tuple(METHODS), "mixtures to compare", quick=("learned", "equal"))
    seeds: int = harness.option(3, "runs of each mixture", quick=1)
    steps: int = harness.option(800, "AdamW steps", quick=100)
    rates: tuple[float, ...] = harness.option(
        (0.003, 0.01, 0.03), "AdamW's peak rates to try", quick=(0.01,), swept=True
    )
    window: int = harness.option(20, "AdamW steps for each step of the weights", quick=10)
    truncate: int = harness.option(2, "the last steps of a window that are differentiated", quick=1)
    outer_rate: float = harness.option(0.1, "Adam's rate for the logits of the weights")
    width: int = harness.option(48, "the transformer's width, a multiple of 4", quick=32)
    blocks: int = harness.option(1, "the transformer's blocks")
    scored_rows: int = harness.option(2048, "rows of text in a final score", quick=256)

    def __post_init__(self) -> None:
        if self.width % 4:
            raise ValueError(f"--width is {self.width}; pass a multiple of 4, the number of heads")
        if self.steps % (RECORDS * self.window):
            raise ValueError(f"--steps is {self.steps}; pass a multiple of {RECORDS} windows, {RECORDS * self.window}")


class Corpus(NamedTuple):
    """Streams of bytes, no two of which share a message. Only the last domain is corrupted."""

    domains: list[np.ndarray]
    outer: np.ndarray  # for the weights' gradient
    validation: np.ndarray  # for choosing rates
    test: np.ndarray


@functools.cache
def load(data_dir: Path | None) -> Corpus:
    train, test = load_texts(data_dir, headers=False)
    random = np.random.default_rng(0)
    order = random.permutation(len(train.texts))
    outer, validation, rest = np.split(order, [len(order) // 10, len(order) // 5])
    domains = [
        stream(train, [index for index in rest if train.groups[index].split(".")[0] in prefixes])
        for prefixes in DOMAINS.values()
    ]
    domains[-1] = random.permutation(domains[-1])
    return Corpus(domains, stream(train, outer), stream(train, validation), stream(test, range(len(test.texts))))


def stream(messages: Texts, indices: Any) -> np.ndarray:
    return np.frombuffer("".join(messages.texts[index] for index in indices).encode("latin-1"), np.uint8)


def cut(text: np.ndarray, random: np.random.Generator, *shape: int) -> np.ndarray:
    """Rows from random places."""
    return text[random.integers(len(text) - LENGTH, size=shape)[..., None] + np.arange(LENGTH + 1)]


def offers(corpus: Corpus, seed: int) -> Iterator[Offer]:
    """Every mixture picks its batches from the same offers."""
    random = np.random.default_rng([seed, 0])
    while True:
        yield np.stack([cut(text, random, ROWS) for text in corpus.domains]), np.asarray(random.random())


def windows(corpus: Corpus, window: int, seed: int) -> Iterator[dict[str, Any]]:
    train, random = offers(corpus, seed), np.random.default_rng([seed, 1])
    while True:
        stacked = tuple(map(np.stack, zip(*itertools.islice(train, window), strict=True)))
        yield {"train": stacked, "outer": cut(corpus.outer, random, ROWS)}


def mixed_loss(losses: Callable[..., jax.Array], params: Any, weights: jax.Array, offer: Offer) -> jax.Array:
    """The mean loss of rows picked in proportion to the weights, so that a domain without weight costs no tokens.

    Each row's factor is 1, but has a derivative, which makes that of the loss unbiased for sum_d weight_d loss_d.
    """
    text, shift = offer
    fixed, rows = jax.lax.stop_gradient(weights), jnp.arange(ROWS)
    domains = jnp.sum((rows[:, None] + shift) / ROWS >= jnp.cumsum(fixed)[:-1], axis=1)
    return jnp.mean(weights[domains] / fixed[domains] * losses(params, text[domains, rows]))


@functools.cache
def model(width: int, blocks: int) -> tuple[Callable[..., Any], Callable[..., jax.Array], Callable[..., jax.Array]]:
    init, losses = language_model(width=width, blocks=blocks, length=LENGTH)
    score = jax.jit(lambda params, text: jax.lax.map(functools.partial(losses, params), text, batch_size=16).mean())
    return jax.jit(init), losses, score


def adamw(rate: float, steps: int) -> optax.GradientTransformation:
    share = optax.warmup_cosine_decay_schedule(0.0, 1.0, steps // 10, steps)
    return optax.adamw(lambda count: rate * share(count), b2=0.99, eps_root=1e-16, weight_decay=0.1)


@functools.cache
def fixed_mixture(
    settings: Settings, method: str, rate: float, steps: int
) -> tuple[Callable[..., jaxcso.Estimator], Any]:
    """Plain training, in which x is the model."""
    losses, weights = model(settings.width, settings.blocks)[1], jnp.array(FIXED_WEIGHTS[method])

    def make_estimator(offer: Offer) -> jaxcso.Estimator:
        def estimate(key: jax.Array, params: Any, state: Any) -> tuple[Any, Any, jaxcso.Info]:
            value, gradient = jax.value_and_grad(mixed_loss, 1)(losses, params, weights, offer)
            return gradient, state, jaxcso.Info(value, samples=1)

        return jaxcso.Estimator(lambda params: (), estimate)

    return make_estimator, adamw(rate, steps)


@functools.cache
def learned_mixture(settings: Settings) -> tuple[Callable[..., jaxcso.Estimator], Any]:
    """x is the weights' logits, and y the model. Items bring the rate and the start, so trials share one program."""
    losses = model(settings.width, settings.blocks)[1]

    def make_estimator(item: dict[str, Any]) -> jaxcso.Estimator:
        problem = jaxcso.BilevelProblem(
            inner_loss=lambda x, y, offer: mixed_loss(losses, y, jax.nn.softmax(x), offer),
            outer_loss=lambda x, y, batch: losses(y, batch).mean(),
            inner_init=lambda x: item["start"],
            sample_inner=jaxcso.Indexed(
                lambda key, step: tuple(part[step % settings.window] for part in item["train"])
            ),
            sample_outer=lambda key: item["outer"],
        )
        optimizer = adamw(item["rate"], settings.steps)
        inner = jaxcso.InnerLoop(optimizer, settings.window, warm_start=True, carry_state=True)
        return jaxcso.itd(problem, inner, truncate=settings.truncate)

    return make_estimator, optax.adam(settings.outer_rate)


def trial(settings: Settings, seed: int, *, method: str, rate: float, steps: int, scored_on: str) -> harness.Run:
    corpus, (init, _, score) = load(settings.data_dir), model(settings.width, settings.blocks)
    scored = cut(getattr(corpus, scored_on), np.random.default_rng(0), settings.scored_rows)
    key, is_learned = jax.random.key(seed), method == "learned"
    start = init(key)
    data: Iterator[Any]
    if is_learned:
        parts = (*learned_mixture(settings), jnp.zeros(len(DOMAINS)))
        shared, window = {"start": jax.device_get(start), "rate": rate}, settings.window
        data = (item | shared for item in windows(corpus, window, seed))
    else:
        parts = (*fixed_mixture(settings, method, rate, steps), start)
        data, window = offers(corpus, seed), 1

    watch, result, rows = harness.Stopwatch(), None, []
    for record in range(1, RECORDS + 1):
        stop = steps // window * record // RECORDS
        with watch:
            result = jaxcso.run(*parts, key=key, data=data, steps=stop, record_every=steps, resume=result)
            jax.block_until_ready(result)
        params = result.estimator_state.y if is_learned else result.params
        row = {"step": stop * window, "cpu_seconds": watch.cpu_seconds, "wall_seconds": watch.wall_seconds}
        row["curve"] = float(score(params, scored[:256]))
        rows.append(
            row | (dict(zip(DOMAINS, jax.nn.softmax(result.params).tolist(), strict=True)) if is_learned else {})
        )
    return {name: [row[name] for row in rows] for name in rows[0]} | {"loss": float(score(params, scored))}


def figure(results: dict[str, harness.Result]) -> Figure:
    plot, axes = harness.panels(1, 2)
    time, time_label = harness.time_axis()
    axes[0, 0].set(xlabel=time_label, ylabel="test loss, nats a byte")
    axes[0, 1].set(xlabel="AdamW steps", ylabel="learned weight")
    for label, result in results.items():
        method = result.cell["method"]
        style = {"color": harness.colour(list(METHODS).index(method)), "linestyle": "--" if "time" in label else "-"}
        harness.draw_band(axes[0, 0], result.curves(time), result.curves("curve"), label=label, **style)
        for index, domain in enumerate(DOMAINS if method == "learned" else ()):
            steps, weights = (
                np.insert(result.curves(name), 0, first, 1) for name, first in [("step", 0), (domain, 1 / len(DOMAINS))]
            )
            harness.draw_band(axes[0, 1], steps, weights, label=domain, color=harness.colour(3 + index))
    if axes[0, 1].lines:
        axes[0, 1].legend(frameon=False)
    harness.legend(plot, axes[0, 0])
    return plot


def main(argv: list[str]) -> None:
    study = harness.Study("data-mixture", Settings, argv, description=__doc__)
    settings, time = study.settings, harness.time_axis()[0]
    load(settings.data_dir)  # before any worker starts, so that a download happens once
    cells = harness.grid(method=settings.methods, steps=[settings.steps], scored_on=["validation"])
    tuned = study.tune(trial, cells, harness.grid(rate=settings.rates), score="loss", widen={"rate": harness.Axis()})
    cells = [cell | {"scored_on": "test"} for cell in tuned]
    results = {METHODS[result.cell["method"]]: result for result in study.sweep(trial, cells)}
    if learned := results.get(METHODS["learned"]):
        # Each fixed mixture runs again, with its schedule stretched to the time that learning took.
        longer = [
            result.cell | {"steps": max(RECORDS, round(settings.steps * learned.mean(time) / result.mean(time)))}
            for result in results.values()
            if result is not learned
        ]
        results |= {f"{METHODS[each.cell['method']]}, equal time": each for each in study.sweep(trial, longer)}
    rows = [
        {
            "mixture": name,
            "rate": result.cell["rate"],
            "steps": result.cell["steps"],
            "seconds": result.summary(time),
            "test loss, nats a byte": result.summary("loss", ".3f"),
        }
        for name, result in results.items()
    ]
    study.table("20 Newsgroups with one corrupted domain", rows)
    if learned:
        study.table("Final weights", [{"domain": name, "weight": learned.summary(name, ".3f")} for name in DOMAINS])
    study.plot(figure(results))
    study.finish()
