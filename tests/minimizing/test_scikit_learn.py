"""On raw data and from a start of zero, `minimize` does as well as scikit-learn's grids on the same folds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import datasets, linear_model, model_selection

import jaxcso

pytestmark = pytest.mark.slow


def tuned(rows, loss, start, *, smooth=lambda x, weights: 0.0, prox=None):
    """The inner loss is the mean over a fold's training rows."""
    splits = list(model_selection.KFold(5, shuffle=True, random_state=0).split(rows))
    held_out = np.stack([np.isin(np.arange(len(rows)), test) for _, test in splits]).astype(np.float32)

    def on_fold(mask):
        problem = jaxcso.BilevelProblem(
            lambda x, y, batch: (1 - mask) @ loss(rows @ y[0] + y[1]) / (1 - mask).sum() + smooth(x, y[0]),
            lambda x, y, batch: mask @ loss(rows @ y[0] + y[1]) / mask.sum(),
            lambda x: (jnp.zeros(rows.shape[1]), 0.0),
            inner_prox=prox and (lambda x, y, step: (prox(x, y[0], step), y[1])),
        )
        return jaxcso.aid(problem)

    return jaxcso.minimize(jaxcso.over_tasks(on_fold, batch=held_out, carry_state=True), start), splits


@pytest.mark.parametrize(("name", "count"), [("lasso", 442), ("lasso", 80), ("elastic net", 442)])
def test_diabetes(name, count):
    """On 80 rows the first valley ends in a kink, and a lower one lies behind the start."""
    rows, targets = (part[:count] for part in datasets.load_diabetes(return_X_y=True, scaled=False))

    def prox(x, weights, step):
        return jaxcso.prox.l1(weights, step * jnp.exp(x[0])) / (1 + step * jnp.exp(x[1:]).sum())

    result, splits = tuned(rows, lambda fit: (fit - targets) ** 2 / 2, jnp.zeros(1 + (name != "lasso")), prox=prox)
    options = {"cv": splits, "max_iter": 100_000, "tol": 1e-8}
    grid = linear_model.LassoCV(**options)
    if name != "lasso":
        grid = linear_model.ElasticNetCV(l1_ratio=[0.1, 0.5, 0.7, 0.9, 0.95, 0.99, 1], **options)
    assert 2 * result.value <= grid.fit(rows, targets).mse_path_.mean(axis=-1).min()
    # scikit-learn agrees with the value at the penalties found.
    l1, l2 = np.exp(float(result.params[0])), np.exp(np.asarray(result.params[1:], float)).sum()
    model = linear_model.ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), max_iter=1_000_000, tol=1e-9)
    scores = model_selection.cross_val_score(model, rows, targets, cv=splits, scoring="neg_mean_squared_error")
    assert -scores.mean() == pytest.approx(2 * result.value, rel=1e-5)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_breast_cancer():
    """The loss has two valleys, and the first from this start is the worse."""
    rows, labels = datasets.load_breast_cancer(return_X_y=True)
    result, splits = tuned(
        rows, lambda fit: jax.nn.softplus((1 - 2 * labels) * fit), 0.0, smooth=lambda x, w: jnp.exp(x) * w @ w / 2
    )
    grid = linear_model.LogisticRegressionCV(cv=splits, scoring="neg_log_loss", solver="newton-cholesky", tol=1e-8)
    assert result.value + result.value_error <= -grid.fit(rows, labels).scores_[1].mean(axis=0).max()
    assert result.error < 0.01
