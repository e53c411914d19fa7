"""One timed run, scored along the way."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

import jaxcso
from experiments import StudyError
from experiments.harness.clock import Stopwatch
from experiments.harness.results import Run


def train(
    estimator: jaxcso.Estimator,
    optimizer: optax.GradientTransformation,
    x0: Any,
    *,
    key: jax.Array,
    evaluate: Callable[[Any, Any], Mapping[str, Any]],
    steps: int | None = None,
    budget: int | None = None,
    records: int | Sequence[int] = 20,
    conclude: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    **run_options: Any,
) -> Run:
    """Call ``jaxcso.run`` in equal stretches, and score its output between them, off the clock.

    Args:
        estimator, optimizer, x0, key, steps, budget, run_options: As for ``jaxcso.run``.
        evaluate: ``(x, estimator_state) -> dict`` of scalars, called at the start and at each record. It is not traced
            here, so compile what it calls.
        records: The number of stretches, each of which ends in a record. Or a list such as ``(1, 3, 10, 30, 100)``:
            100 stretches, with records after those named. Let it divide ``steps``, or two programs are compiled.
        conclude: Like ``evaluate``, but called only at the end, and free to return arrays.

    Returns:
        A list for each of "step", "samples", "wall_seconds", "cpu_seconds" and the scores; "compile_seconds";
        "diverged_at"; and what ``conclude`` returned. A diverged run stops, and its later records are NaN.
    """
    unit, total = ("budget", budget) if steps is None else ("steps", steps)
    if total is None or (steps is not None and budget is not None):
        raise ValueError(f"train needs either steps or budget, got steps={steps} and budget={budget}")
    if budget is not None:
        _check_budget(estimator, budget, records if isinstance(records, int) else max(records))
    recorded = range(1, min(records, total) + 1) if isinstance(records, int) else records
    stretches = max(recorded)
    watch = Stopwatch()
    run_options["record_every"] = total  # one row; the default spacing grows with the run, and would compile anew
    run_options["throw"] = False  # a divergence is reported in the table

    def record(x: Any, state: Any, step: Any, samples: Any) -> dict[str, float]:
        row = {"step": step, "samples": samples, "wall_seconds": watch.wall_seconds, "cpu_seconds": watch.cpu_seconds}
        return {name: float(value) for name, value in (row | dict(evaluate(x, state))).items()}

    rows = [record(x0, estimator.init(x0), 0, 0)]
    result: Any = None
    for stretch in range(1, stretches + 1):
        run_options[unit] = total * stretch // stretches
        with watch:
            result = jax.block_until_ready(jaxcso.run(estimator, optimizer, x0, key=key, resume=result, **run_options))
        if int(result.diverged_at) >= 0:
            break
        if stretch in recorded:
            samples = np.asarray(result.history["samples"])[-1]
            rows.append(record(result.params, result.estimator_state, result.steps, samples))

    padding = [np.nan] * (len(recorded) + 1 - len(rows))
    run: Run = {name: [row[name] for row in rows] + padding for name in rows[0]}
    run |= {"compile_seconds": watch.compile_seconds, "diverged_at": int(result.diverged_at)}
    for name, value in (conclude(result.params, result.estimator_state) if conclude else {}).items():
        run[name] = value if run["diverged_at"] < 0 else np.full(np.shape(value), np.nan)
    return run


def _check_budget(estimator: jaxcso.Estimator, budget: int, stretches: int) -> None:
    if estimator.mean_samples is None:  # run names that fault
        return
    least = stretches * math.ceil(np.max(estimator.mean_samples(np.arange(1))))
    if budget < least:
        raise StudyError(
            f"a budget of {budget} cannot pay for a step of {estimator.name or 'the estimator'} in each of a run's "
            f"{stretches} stretches; pass a budget of {least} or more"
        )
