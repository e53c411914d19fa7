"""The lasso's penalty tuned by cross-validation: L-BFGS on exact hypergradients, against LassoCV's grid.

Then one penalty for each feature, from the best single one. Test rows only score the final models.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Lasso, LassoCV
from sklearn.model_selection import KFold

import jaxcso
from experiments import harness

FOLDS = 5
GRID_SPAN = 1e-3  # LassoCV's default: from the least penalty that zeroes every weight, down to this share of it
CLOSE = 0.005  # a share of LassoCV's loss
DIABETES_ROWS = 350  # the other 92 are for testing
ROWS, TEST_ROWS, RELEVANT, CORRELATION, SIGNAL_TO_NOISE = 250, 2000, 20, 0.5, 2.0
METHODS = {"grid": "LassoCV", "single": "one penalty", "each": "one penalty a feature"}
MOST_STEPS, TOLERANCE = 20_000, 1e-8


@dataclasses.dataclass(frozen=True)
class Settings(harness.Settings):
    data: tuple[str, ...] = harness.option(("diabetes", "synthetic"), "data sets", quick=("synthetic",), swept=True)
    seeds: int = harness.option(10, "splits of diabetes, and draws of the synthetic data", quick=2)
    features: int = harness.option(1000, "features of the synthetic data", quick=100)
    solves: int = harness.option(20, "solves a fold for each stage of tuning", quick=10)

    def __post_init__(self) -> None:
        if self.features < RELEVANT or self.solves < 2:
            raise ValueError(f"--features must be {RELEVANT} or more, and --solves 2 or more")


class Rows(NamedTuple):
    features: Any
    targets: Any

    def take(self, indices: Any) -> "Rows":
        return Rows(self.features[indices], self.targets[indices])

    def centred_on(self, other: "Rows") -> "Rows":
        """Centring on the training rows stands for an intercept with no penalty."""
        return Rows(self.features - other.features.mean(axis=0), self.targets - other.targets.mean())

    def squared_error(self, weights: Any) -> Any:
        return ((self.features @ weights - self.targets) ** 2).mean()


class Fold(NamedTuple):
    train: Rows
    validation: Rows


def load(data: str, features: int, seed: int) -> tuple[Rows, Rows]:
    """Training and test rows, standardised by the training rows."""
    random = np.random.default_rng(seed)
    if data == "diabetes":
        rows = Rows(*load_diabetes(return_X_y=True))
        rows, count = rows.take(random.permutation(len(rows.targets))), DIABETES_ROWS
    else:
        rows, count = synthetic(random, features), ROWS
    train, test = rows.take(slice(count)), rows.take(slice(count, None))
    train, test = (
        Rows(part.features / train.features.std(axis=0), part.targets / train.targets.std())
        for part in (train.centred_on(train), test.centred_on(train))
    )
    return train, test


def synthetic(random: np.random.Generator, features: int) -> Rows:
    """Features i and j have the correlation `CORRELATION ** |i - j|`."""
    columns = random.standard_normal((features, ROWS + TEST_ROWS))
    for index in range(1, features):
        columns[index] = CORRELATION * columns[index - 1] + np.sqrt(1 - CORRELATION**2) * columns[index]
    signal = random.standard_normal(RELEVANT) @ columns[random.choice(features, RELEVANT, replace=False)]
    return Rows(columns.T, signal + signal.std() / SIGNAL_TO_NOISE * random.standard_normal(len(signal)))


def stacked_folds(rows: Rows) -> Fold:
    splits = [map(rows.take, indices) for indices in KFold(FOLDS).split(rows.features)]
    folds = [Fold(train.centred_on(train), validation.centred_on(train)) for train, validation in splits]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *folds)


def first_log_penalty(rows: Rows) -> float:
    """The middle of the grid."""
    return np.log(np.sqrt(GRID_SPAN) * np.abs(rows.targets @ rows.features).max() / len(rows.targets))


def lasso(fold: Fold) -> jaxcso.BilevelProblem:
    """x is the logarithm of one penalty, or of one for each feature."""
    return jaxcso.BilevelProblem(
        inner_loss=lambda x, weights, batch: fold.train.squared_error(weights) / 2,
        outer_loss=lambda x, weights, batch: fold.validation.squared_error(weights),
        inner_init=lambda x: jnp.zeros(fold.train.features.shape[1]),
        inner_prox=lambda x, weights, step: jaxcso.prox.l1(weights, step * jnp.exp(x)),
    )


def refit(rows: Rows, log_penalty: Any) -> np.ndarray:
    """scikit-learn fits every method's final model. Scaling a column down raises its penalty."""
    scales = np.exp(-np.asarray(log_penalty))
    model = Lasso(1.0, fit_intercept=False, tol=1e-8, max_iter=100_000)
    return model.fit(rows.features * scales, rows.targets).coef_ * scales


def exact_hypergradient(folds: Fold, log_penalty: float) -> float:
    """The closed form for one penalty, on the supports that scikit-learn finds."""
    slopes = []
    for index in range(FOLDS):
        train, validation = (rows.take(index) for rows in folds)
        weights = refit(train, log_penalty)
        used, residuals = weights != 0, validation.features @ weights - validation.targets
        hessian = train.features[:, used].T @ train.features[:, used] / len(train.targets)
        motion = -np.exp(log_penalty) * np.linalg.solve(hessian, np.sign(weights[used]))
        slopes.append(2 * residuals @ validation.features[:, used] @ motion / len(residuals))
    return float(np.mean(slopes))


def validation_loss(folds: Fold, log_penalty: Any) -> float:
    weights = [refit(folds.train.take(index), log_penalty) for index in range(FOLDS)]
    return float(np.mean([folds.validation.take(index).squared_error(weights[index]) for index in range(FOLDS)]))


@functools.partial(jax.jit, static_argnames="steps")
def descend(folds: Fold, start: jax.Array, steps: int) -> dict[str, Any]:
    inner = jaxcso.ProximalGradient(MOST_STEPS, tolerance=TOLERANCE, warm_start=True)
    estimator = jaxcso.over_tasks(
        lambda fold: jaxcso.aid(lasso(fold), inner, steps=MOST_STEPS, tolerance=1e-6, warm_start=True, inexact=True),
        batch=folds,
        chunk_size=1,
        carry_state=True,
    )
    options: dict[str, Any] = {"key": jax.random.key(0), "record_every": 1, "evaluate": lambda x, state: {"x": x}}
    return jaxcso.run(estimator, optax.lbfgs(), start, steps=steps, **options).history


def tune(folds: Fold, start: Any, solves: int) -> tuple[np.ndarray, int]:
    """The point held after each of 1, 2, ... `solves` solves a fold, and how many were made by the last.

    Every trial of the line search counts, and a point is held only once its search has ended.
    """
    with jax.enable_x64(True):
        history = jax.tree.map(np.asarray, descend(folds, np.asarray(start), solves))
    if history["inner_capped"].any() or history["linear_capped"].any():  # inexact solves are not judged
        raise harness.StudyError(f"a solve missed its tolerance in {MOST_STEPS} steps; try fewer --solves")
    spent = np.cumsum(history["estimates"])
    points = np.concatenate([[start], history["x"]])
    return points[np.searchsorted(spent, np.arange(1, solves + 1), side="right")], min(int(spent[-1]), solves)


def trial(settings: Settings, seed: int, *, data: str) -> harness.Run:
    train, test = load(data, settings.features, seed)
    folds = stacked_folds(train)
    grid = LassoCV(eps=GRID_SPAN, cv=KFold(FOLDS), max_iter=100_000).fit(*train)
    single, single_solves = tune(folds, first_log_penalty(train), settings.solves)
    each, each_solves = tune(folds, np.full(train.features.shape[1], single[-1]), settings.solves)

    run: harness.Run = {}
    chosen = [
        (np.log(grid.alpha_), len(grid.alphas_)),
        (single[-1], single_solves),
        (each[-1], single_solves + each_solves),
    ]
    for method, (log_penalty, solves) in zip(METHODS, chosen, strict=True):
        weights = refit(train, log_penalty)
        run |= {
            f"{method}_solves": solves,
            f"{method}_validation": validation_loss(folds, log_penalty),
            f"{method}_test": test.squared_error(weights),
            f"{method}_weights": np.count_nonzero(weights),
        }
    losses = {point: validation_loss(folds, point) for point in set(single)}
    return run | {"excess": [losses[point] / run["grid_validation"] - 1 for point in single]}


def method_row(result: harness.Result, method: str) -> dict[str, Any]:
    wins = np.sum(result.final(f"{method}_test") < result.final("grid_test"))
    return {
        "data": result.cell["data"],
        "method": METHODS[method],
        "solves a fold": result.summary(f"{method}_solves", ".0f"),
        "validation loss": result.summary(f"{method}_validation", ".4f"),
        "test loss": result.summary(f"{method}_test", ".4f"),
        "beats LassoCV on test rows": "" if method == "grid" else f"{wins} of {len(result.runs)}",
        "non-zero weights": result.summary(f"{method}_weights", ".0f"),
    }


def closeness_row(result: harness.Result) -> dict[str, Any]:
    excess = result.curves("excess")
    needed = [1 + int(np.argmax(curve <= CLOSE)) for curve in excess if curve[-1] <= CLOSE]
    return {
        "data": result.cell["data"],
        "seeds within it": f"{len(needed)} of {len(excess)}",
        "solves to get there": f"{np.median(needed):g} ({min(needed)} to {max(needed)})" if needed else "",
        "final excess": f"{np.median(excess[:, -1]):.2%} ({excess[:, -1].min():.2%} to {excess[:, -1].max():.2%})",
    }


def main(argv: Sequence[str]) -> None:
    study = harness.Study("sparse-regression", Settings, argv, description=__doc__)
    results = study.sweep(trial, harness.grid(data=study.settings.data))
    study.table("Mean squared errors", [method_row(result, method) for result in results for method in METHODS])
    study.table(f"One penalty, within {CLOSE:.1%} of LassoCV's validation loss", [*map(closeness_row, results)])
    figure, axes = harness.panels(1, len(results))
    for panel, result in zip(axes[0], results, strict=True):
        excess = 100 * result.curves("excess")
        panel.plot(1 + np.arange(excess.shape[1]), excess.T, color=harness.colour(0), alpha=0.5, drawstyle="steps-post")
        panel.axhline(100 * CLOSE, color="black", linestyle=":")
        panel.set(title=result.cell["data"], xlabel="solves a fold", ylabel="% above LassoCV's validation loss")
        panel.set_yscale("symlog", linthresh=1)
        panel.set_yticks([0, 0.5, 1, 3, 10, 30], ["0", "0.5", "1", "3", "10", "30"])
        panel.set_ylim(min(-0.1, 1.2 * excess.min()), max(1, 1.2 * excess.max()))
        panel.xaxis.get_major_locator().set_params(integer=True)
    study.plot(figure)
    study.finish()
