"""Attribute a pretrained language model's test losses to the texts that fine-tuned it, and select texts by that.

A frozen GPT-2 gets rank-4 LoRA on its attention layers, and makes one pass of Adam over the openings of 20 Newsgroups
messages. Scores are judged as in attribution, with 5% of the rows dropped. For the selection, a fifth of the rows get
their tokens shuffled, and each method drops the fifth that it ranks worst.
"""

import dataclasses
import functools
import re
import resource
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcso
from experiments import harness
from experiments.data.newsgroups import load_texts
from experiments.models.gpt2 import GPT2

METHODS = {"unrolled": "unrolling", "influence": "influence function"}
SHARE_DROPPED, SHARE_CORRUPTED = 0.05, 0.2
TOLERANCE = 0.1  # of CG. Each step is a pass over all the rows, for each test row


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    scores: tuple[str, ...] = harness.option(tuple(METHODS), "to compare", quick=("unrolled",))
    seeds: int = harness.option(3, "draws of the texts, their order and the adapter", quick=1)
    model: str = harness.option("distilbert/distilgpt2", "a GPT-2's name on the hub, a folder, or tiny", quick="tiny")
    rows: int = harness.option(256, "training texts", quick=64)
    test_rows: int = harness.option(8, "whose losses are explained", quick=4)
    held_out_rows: int = harness.option(128, "that guide the selection, and as many that judge it", quick=32)
    tokens: int = harness.option(8, "predicted in each text")
    batch_size: int = harness.option(16, "texts in a step")
    rate: float = harness.option(0.02, "of Adam at the start, from which it falls to zero")
    eps: float = harness.option(0.003, "of Adam. A tiny one makes its first steps jump with the weights")
    subsets: int = harness.option(16, "retrained to judge the scores", quick=8)


@functools.cache
def load(name: str, data_dir: Path | None) -> tuple[GPT2, Any]:
    return GPT2.tiny(blocks=1) if name == "tiny" else GPT2.pretrained(name), load_texts(data_dir)


def openings(model: GPT2, texts: list[str], count: int, tokens: int, random: np.random.Generator) -> np.ndarray:
    """Of random messages: the subject, and then the body."""
    rows = []
    for index in random.permutation(len(texts)):
        subject = re.search(r"^Subject: (.*)", texts[index], re.MULTILINE)
        ids = model.encode(f"{subject[1] if subject else ''}\n{texts[index].partition(chr(10) * 2)[2][:400]}")
        if len(ids) > tokens:
            rows.append(ids[: tokens + 1])
        if len(rows) == count:
            return np.array(rows, np.int32)
    raise harness.StudyError(f"there are fewer than {count} messages of {tokens + 1} tokens; pass fewer rows")


def trial(settings: Settings, seed: int) -> harness.Run:
    (model, (train_texts, test_texts)), random = load(settings.model, settings.data_dir), np.random.default_rng(seed)
    rows, held_out, key = settings.rows, settings.held_out_rows, jax.random.key(seed)
    train, guide = np.split(openings(model, train_texts.texts, rows + held_out, settings.tokens, random), [rows])
    test = openings(model, test_texts.texts, max(held_out, settings.test_rows), settings.tokens, random)
    steps = -(-rows // settings.batch_size)
    adam = jaxcso.InnerLoop(optax.adam(optax.linear_schedule(settings.rate, 0, steps), eps=settings.eps), steps)
    weighted = functools.partial(
        jaxcso.problems.example_weights, model.loss, model.draw_lora, batch_size=settings.batch_size
    )

    problem, scores = weighted(train, test[: settings.test_rows]), {}
    run: harness.Run = {}
    for method in settings.scores:
        with harness.Stopwatch() as watch:
            if method == "unrolled":
                scores[method] = np.asarray(problem.unrolled_scores(adam, key))
            else:
                trained = jaxcso.solve_inner(problem, adam, jnp.ones(rows), key)
                scores[method], info = problem.influence_scores(
                    trained, damping="auto", inexact=True, tolerance=TOLERANCE, with_info=True
                )
                run["damping"] = float(info.extras["damping"][0])
        run[f"{method} seconds"] = watch.wall_seconds
    check = problem.check_scores(scores[method], adam, key, share=SHARE_DROPPED, subsets=settings.subsets)
    for method, each in scores.items():
        run |= {f"{method}, each": check.of(each).correlation, method: check.of(each).correlation.mean()}
    del problem
    run |= select(model, weighted, adam, key, (train, guide, test[:held_out]), random)
    return run | {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def select(model: GPT2, weighted: Any, adam: jaxcso.InnerLoop, key: jax.Array, data: Any, random: Any) -> harness.Run:
    """The held-out loss after each way of dropping a fifth, and the share of the corrupted rows that it dropped."""
    train, guide, test = data
    rows, count = len(train), round(SHARE_CORRUPTED * len(train))
    is_corrupted = random.permutation(rows) < count
    train = np.where(is_corrupted[:, None], random.permuted(train, axis=1), train)
    problem, ones = weighted(train, guide), jnp.ones(rows)
    row_losses = jax.jit(
        lambda weights, lora, texts: jax.lax.map(_loss_with(model, weights, lora), texts, batch_size=16)
    )

    def losses(weights: Any, texts: np.ndarray) -> np.ndarray:
        return np.asarray(row_losses(model.weights, jaxcso.solve_inner(problem, adam, weights, key), texts))

    unrolling = jaxcso.itd(problem, adam)  # its gradient is the mean of the guiding rows' scores
    trained = losses(ones, np.concatenate([train, test]))
    harms = {
        "unrolled scores": np.asarray(unrolling.estimate(key, ones, unrolling.init(ones))[0]),
        "training loss": trained[:rows],
        "random": random.random(rows),
        "the corrupted rows": is_corrupted,
    }
    before = row_losses(model.weights, model.draw_lora(key), test)
    run: harness.Run = {"loss: pretrained": float(before.mean()), "loss: nothing": trained[rows:].mean()}
    for name, harm in harms.items():
        is_dropped = np.argsort(np.argsort(harm)) >= rows - count
        run[f"loss: {name}"] = losses(jnp.asarray(~is_dropped, float), test).mean()
        run[f"found: {name}"] = is_dropped[is_corrupted].mean()
    return run


def _loss_with(model: GPT2, weights: Any, lora: Any) -> Any:
    """The weights are arguments of `jit`, so that they are not compiled in."""
    return functools.partial(dataclasses.replace(model, weights=weights).loss, lora)


def main(argv: list[str]) -> None:
    study = harness.Study("language-model", Settings, ["--workers", "1", *argv], description=__doc__)
    settings = study.settings
    (result,) = study.sweep(trial, [{}])
    rows = [
        {"method": METHODS[method], "rank correlation": result.summary(method, ".3f")}
        | {"least of any test row": result.curves(f"{method}, each").min(), "seconds": result.mean(f"{method} seconds")}
        for method in settings.scores
    ]
    study.table(f"Scores against retraining, over {settings.test_rows} texts and {settings.subsets} subsets", rows)
    names = [name.removeprefix("loss: ") for name in result.runs[0] if name.startswith("loss: ")]
    rows = [
        {"dropped": name, "held-out loss": result.summary(f"loss: {name}", ".3f")}
        | {
            "corrupted rows found": result.summary(f"found: {name}", ".2f")
            if f"found: {name}" in result.runs[0]
            else ""
        }
        for name in names
    ]
    study.table("A fifth of the rows corrupted, and a fifth dropped", rows)
    study.finish(most_gigabytes=result.curves("gigabytes").max())
