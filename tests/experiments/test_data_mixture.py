import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from experiments.__main__ import main
from experiments.data.newsgroups import Texts
from tests.support import import_with_nnx

data_mixture = import_with_nnx("experiments.data_mixture")


@pytest.mark.parametrize("weights", [(0.1, 0.2, 0.65, 0.05), data_mixture.FIXED_WEIGHTS["dropped"]])
def test_picked_rows_give_the_weighted_loss_and_its_derivative_on_average(weights):
    domain_losses = np.array([1.0, 2.0, 4.0, 8.0])
    text = jnp.asarray(domain_losses[:, None].repeat(data_mixture.ROWS, 1))

    def mean_loss(weights):
        shifts = (jnp.arange(100) + 0.5) / 100
        return jax.vmap(lambda shift: data_mixture.mixed_loss(lambda _, rows: rows, None, weights, (text, shift)))(
            shifts
        ).mean()

    value, gradient = jax.jit(jax.value_and_grad(mean_loss))(jnp.array(weights))
    np.testing.assert_allclose(value, domain_losses @ weights, rtol=1e-5)
    np.testing.assert_allclose(gradient, domain_losses * (np.array(weights) > 0), rtol=1e-5)


@pytest.mark.slow
def test_the_shuffled_domain_loses_its_weight(tmp_path, monkeypatch):
    messages = Texts(["abcdefgh" * 20] * 40, ["comp.a", "sci.b", "talk.c", "rec.d"] * 10)
    monkeypatch.setattr(data_mixture, "load_texts", lambda data_dir, headers: (messages, messages))
    folders = ["--data-dir", str(tmp_path), "--out", str(tmp_path)]
    main(["data-mixture", "--quick", "--workers", "1", "--width", "8", "--outer-rate", "0.3", *folders])
    learned, equal, _ = (
        each["runs"][0] for each in json.loads((tmp_path / "data-mixture.json").read_text())["results"]
    )
    assert learned["recreation, shuffled"][-1] < 0.1
    assert learned["loss"] < equal["loss"]
