"""Attribution, distillation and the order of batches, on small generated stand-ins."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from matplotlib.figure import Figure

from experiments import attribution, distillation, language_model
from experiments.__main__ import main
from experiments.data.ijcnn1 import Rows
from experiments.data.mnist import Digits
from experiments.data.newsgroups import Texts
from experiments.data_cleaning import ijcnn1
from experiments.models.shallow_convnet import ShallowConvNet

KEY = jax.random.key(0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command, and return each cell with its first seed. Loaders cache by folder, so each test has its own."""
    monkeypatch.setattr(Figure, "savefig", lambda self, path, **options: path.touch())

    def run(command):
        name, *options = command.split()
        main([name, "--quick", "--workers", "1", "--data-dir", str(tmp_path), "--out", str(tmp_path), *options])
        return [r["cell"] | r["runs"][0] for r in json.loads((tmp_path / f"{name}.json").read_text())["results"]]

    return run


def noisy_digits(rows, flipped):
    """Each class is one pattern, with a share of its pixels flipped."""
    labels = np.arange(rows, dtype=np.int32) % 10
    patterns = np.random.default_rng(0).random((10, 28, 28)) < 0.2
    noise = np.random.default_rng(rows).random((rows, 28, 28)) < flipped
    return Digits(255 * (patterns[labels] ^ noise).astype(np.uint8), labels)


@pytest.mark.parametrize("name", ["attribution", "distillation", "batch-order"])
def test_a_missing_file_is_one_line(run, name):
    with pytest.raises(SystemExit, match=r"^error: \S+ is not in .* Get it from https://"):
        run(name)


def test_the_shallow_convnet_is_the_convolution_that_it_describes():
    image = np.random.default_rng(0).random((28, 28))
    features, parameters = jax.jit(ShallowConvNet(2).init_with_output)(KEY, image[None, ..., None])
    kernels = np.reshape(parameters["params"]["kernel"], (2, 3, 3, 2, 2)).transpose(0, 1, 3, 2, 4).reshape(2, 6, 6)
    maps = [scipy.signal.correlate2d(image, kernel - kernel.mean(), "valid")[::2, ::2] for kernel in kernels]
    pooled = np.maximum(maps, 0).reshape(2, 6, 2, 6, 2).mean(axis=(2, 4)).ravel()
    np.testing.assert_allclose(features[0], (pooled - pooled.mean()) / pooled.std() / np.sqrt(72), atol=1e-5)


def test_no_validation_image_is_trained_on(monkeypatch, tmp_path):
    numbered = Digits(np.zeros((600, 28, 28), np.uint8), np.arange(600))
    monkeypatch.setattr(distillation, "load_mnist", lambda _: (numbered, noisy_digits(50, 0)))
    splits = distillation.load(tmp_path)
    assert sorted(np.concatenate([splits["train"][1], splits["validation"][1]])) == list(range(600))


@pytest.mark.slow
def test_the_closed_form_head_is_stationary_and_fresh_training_moves_every_layer():
    body, (images, labels) = ShallowConvNet(4), noisy_digits(20, 0.1)
    small = distillation.real_set((jnp.asarray(images[..., None]), labels), 2, seed=0)
    start = distillation.draw_model(body, KEY)
    gradient = jax.grad(lambda model: distillation.squared_loss(body, small, model))
    assert np.abs(gradient(distillation.fit_head(body, small, start))["head"]).max() < 1e-6
    trained = distillation.train_afresh(body, small, KEY, "squared", 0.5, 20)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max() > 1e-3, trained, start)))


@pytest.mark.slow
def test_distilled_images_beat_real_ones(run, monkeypatch):
    monkeypatch.setattr(distillation, "load_mnist", lambda _: (noisy_digits(1200, 0.25), noisy_digits(200, 0.25)))
    distilled, real = run("distillation --steps 60 --batch-size 50 --width 8 --training-steps 50")
    assert distilled["convnet_accuracy"] > real["convnet_accuracy"] + 10


@pytest.mark.slow
def test_unrolled_scores_predict_retraining(run, monkeypatch):
    monkeypatch.setattr(attribution, "load_mnist", lambda _: (noisy_digits(600, 0.3), noisy_digits(20, 0.3)))
    monkeypatch.setattr(attribution, "WIDTHS", (784, 8, 10))
    for name, passes in {"gelu": 5, "dattri": 3}.items():
        monkeypatch.setitem(attribution.RECIPES, name, attribution.RECIPES[name]._replace(passes=passes))
    gelu, dattri = run("attribution --recipes gelu dattri")
    assert gelu["unrolled: 1% dropped"] > 0.9
    assert gelu["centred: half dropped"] > gelu["unrolled: half dropped"] > 0
    assert min(gelu["influence: 1% dropped"], gelu["dot-product: 1% dropped"], gelu["damping"]) > 0
    assert dattri["centred: half removed"] > 0


@pytest.mark.slow
def test_a_tiny_language_model_has_scores_that_predict_retraining(run, monkeypatch):
    words = np.random.default_rng(0).choice(["ab ", "cd ", "efg ", "h "], (200, 8))
    texts = Texts([f"Subject: {''.join(row)}\n\nbody" for row in words], [])
    monkeypatch.setattr(language_model, "load_texts", lambda _: (texts, texts))
    (result,) = run("language-model --rate 0.05")
    assert result["unrolled"] > 0.9
    assert result["loss: nothing"] < result["loss: pretrained"]
    assert result["found: the corrupted rows"] == 1


@pytest.mark.slow
def test_one_batch_of_epochs_is_the_whole_sum_and_an_independent_one_is_not(run, monkeypatch):
    """One feature of 1, positive in 90% of the inner rows and 70% of the outer: the best model predicts 70%."""

    def rows(positives):
        features = np.zeros((50, 22), np.float32)
        features[:, 0] = 1
        return Rows(features, np.where(np.arange(50) < positives, 1, -1).astype(np.float32))

    monkeypatch.setattr(ijcnn1, "load_ijcnn1", lambda _: (rows(45), rows(35)))
    independent, epochs = run("batch-order --rows 50 --step-sizes 1")
    assert epochs["validation_loss"] == pytest.approx(-0.7 * np.log(0.7) - 0.3 * np.log(0.3), abs=1e-4)
    assert epochs["hypergradient"] < 1e-12 < independent["hypergradient"]
