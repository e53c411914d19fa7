"""The experiments on real data, run from end to end on small generated stand-ins whose answer is known."""

import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from matplotlib.figure import Figure
from PIL import Image

from experiments import (
    augmentation,
    data_cleaning,
    deep_representation,
    few_shot,
    newsgroups_darts,
    newsgroups_regularisation,
)
from experiments.__main__ import main
from experiments.data.ijcnn1 import Rows
from experiments.data.mnist import Digits
from experiments.data.newsgroups import Messages
from experiments.data.omniglot import Characters
from experiments.models.resnet12 import ResNet12


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command, and return the first seed of each method. Loaders cache by folder, so each test has its own."""
    monkeypatch.setattr(Figure, "savefig", lambda self, path, **options: path.touch())  # drawing is the slow part

    def run(command):
        name, *options = command.split()
        main([name, "--quick", "--workers", "1", "--data-dir", str(tmp_path), "--out", str(tmp_path), *options])
        assert list(tmp_path.glob(f"{name}*.png"))
        results = json.loads((tmp_path / f"{name}.json").read_text())["results"]
        return {result["cell"]["method"]: result["runs"][0] for result in results}

    return run


def digits(rows):
    """Each class is one fixed pattern."""
    labels = np.arange(rows, dtype=np.int32) % 10
    return Digits(255 * (np.random.default_rng(0).random((10, 28, 28)) < 0.2).astype(np.uint8)[labels], labels)


def messages(rows):
    """Each group has a word of its own."""
    labels = np.arange(rows, dtype=np.int32) % 20
    return Messages(scipy.sparse.csr_matrix(0.3 * np.eye(20, dtype=np.float32)[labels]), labels)


@pytest.mark.parametrize(
    "name", ["deep-representation", "few-shot", "newsgroups-regularisation", "newsgroups-darts", "data-cleaning"]
)
def test_a_missing_file_is_one_line(run, name):
    with pytest.raises(SystemExit, match=r"^error: \S+ is not in .* Get it from https://"):
        run(name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Data has no positive values")  # a ridge head makes no error, even at the start
@pytest.mark.parametrize("method", ["direct", "ridge-itd"])
def test_deep_representation(run, monkeypatch, method):
    monkeypatch.setattr(deep_representation, "load_mnist", lambda _: (digits(240), digits(20)))
    stand_in = nn.Sequential([lambda images: images.reshape(len(images), -1), nn.Dense(84), nn.tanh])
    monkeypatch.setattr(deep_representation, "LeNet", lambda: stand_in)  # LeNet compiles slowly, and has its own test
    assert run(f"deep-representation --methods {method} --steps 8 --batch-size 20")[method]["test_accuracy"] == 100


def test_no_image_is_in_two_splits(monkeypatch, tmp_path):
    numbered = Digits(np.zeros((1200, 28, 28), np.uint8), np.arange(1200))
    for module in (deep_representation, data_cleaning.mnist):
        monkeypatch.setattr(module, "load_mnist", lambda _: (numbered, digits(50)))
    for module, sizes in [(deep_representation, [550, 550, 100]), (data_cleaning.mnist, [400, 100, 200])]:
        splits = [np.ravel(module.load(tmp_path)[name][1]) for name in ("inner", "outer", "validation")]
        assert list(map(len, splits)) == sizes
        assert len(set(np.concatenate(splits))) == sum(sizes)


def test_a_task_repeats_no_image_and_keeps_its_labels():
    numbered = {"train": jnp.arange(60).reshape(6, 10, 1, 1, 1), "mean": 0, "deviation": 1}
    task = jax.jit(lambda key: few_shot.sample_task(few_shot.Settings(), numbered, "train", key))(jax.random.key(0))
    images = np.reshape(task, (10, 5))  # a column for each label
    assert len(np.unique(images)) == 50
    assert (images // 10 == images[0] // 10).all()


def test_only_training_tasks_take_the_training_size():
    data = dict.fromkeys(("train", "test"), jax.ShapeDtypeStruct((9, 10, 4, 4, 1), np.uint8)) | {
        "mean": 0,
        "deviation": 1,
    }
    settings = few_shot.Settings(methods=("ridge-itd",), training_ways=8, training_shots=2, shift=1)
    for split, size in [("train", (2, 8)), ("test", (5, 5))]:
        sample = functools.partial(few_shot.sample_task, settings, split=split)
        assert jax.eval_shape(sample, data, key=jax.random.key(0)).query.shape == (*size, 4, 4, 1)
    with pytest.raises(ValueError, match="anil learns a head for --ways classes"):
        few_shot.Settings(training_ways=8)


def test_a_shift_reaches_every_offset_and_no_other():
    images = np.zeros((200, 5, 5, 1), np.uint8)
    images[:, 2, 2] = 1
    shifted = np.asarray(jax.jit(augmentation.shift, static_argnums=2)(jax.random.key(0), images, 1))[..., 0]
    assert (shifted.sum(axis=(1, 2)) == 1).all()
    np.testing.assert_array_equal(shifted.any(axis=0), np.pad(np.ones((3, 3), bool), 1))


def test_a_task_larger_than_the_data_is_refused(run, monkeypatch):
    characters = Characters(np.zeros((16, 20, 28, 28, 1), np.uint8), np.arange(16))
    monkeypatch.setattr(few_shot, "load_omniglot", lambda _: (characters, characters))
    with pytest.raises(SystemExit, match="validation split has 2 classes of 20 images, which allows at most --ways 2"):
        run("few-shot")


@pytest.mark.slow
def test_few_shot_with_resnet12_on_a_mini_imagenet_folder(run, monkeypatch, tmp_path):
    monkeypatch.setitem(
        few_shot.MODELS, "resnet12", functools.partial(ResNet12, growth=(1,))
    )  # one block compiles sooner
    monkeypatch.setattr("experiments.data.mini_imagenet.SIZE", 4)
    for split in ("train", "val", "test"):
        for label, colour in enumerate([(200, 0, 50), (0, 200, 100)]):
            (folder := tmp_path / split / str(label)).mkdir(parents=True)
            for index in range(2):
                Image.new("RGB", (84, 84), colour).save(folder / f"{index}.jpg")
    task = "--ways 2 --shots 1 --tasks 1 --validation-tasks 2 --test-tasks 2"
    results = run(f"few-shot --dataset mini-imagenet --model resnet12 --width 8 --methods direct --steps 2 {task}")
    assert results["direct"]["test_accuracy"] == 100


@pytest.mark.slow
def test_newsgroups_regularisation(run, monkeypatch):
    monkeypatch.setattr(newsgroups_regularisation, "load", lambda _, tfidf: (messages(400), messages(20)))
    result = run("newsgroups-regularisation --methods aid-cg --steps 10 --refit-steps 5")["aid-cg"]
    assert result["validation_loss"][0] == pytest.approx(np.log(20), rel=1e-3)
    assert result["test_accuracy"][-1] == result["refitted_test_accuracy"] == 100


@pytest.mark.slow
def test_newsgroups_darts(run, monkeypatch):
    monkeypatch.setattr(newsgroups_darts, "load_newsgroups", lambda _, headers: (messages(400), messages(20)))
    assert run("newsgroups-darts --methods darts")["darts"]["test_accuracy"][-1] == 100


@pytest.mark.slow
def test_data_cleaning(run, monkeypatch):
    monkeypatch.setattr(data_cleaning.mnist, "load_mnist", lambda _: (digits(600), digits(50)))
    results = run("data-cleaning --parts mnist --methods soba --corruptions 0.9 --mnist-budget 1000")
    assert results["soba"]["test_error"] == 0  # with equal weights, many classes would have a wrong majority


@pytest.mark.slow
def test_ijcnn1_reaches_the_exact_penalty(run, monkeypatch):
    """One feature of 1, positive in 90% of the inner rows and 70% of the outer: the best model predicts 70%."""

    def rows(positives):
        features = np.zeros((50, 22), np.float32)
        features[:, 0] = 1
        return Rows(features, np.where(np.arange(50) < positives, 1, -1).astype(np.float32))

    monkeypatch.setattr(data_cleaning.ijcnn1, "load_ijcnn1", lambda _: (rows(45), rows(35)))
    result = run("data-cleaning --parts ijcnn1 --methods soba --ijcnn1-budget 10000")["soba"]
    assert result["validation_loss"][-1] == pytest.approx(-0.7 * np.log(0.7) - 0.3 * np.log(0.3), abs=1e-4)
    assert result["hypergradient"][-1] < 1e-10


def test_penalties_that_zero_the_weights_cannot_win_the_tuning():
    rows = np.random.default_rng(0).normal(0.3, size=(100, 3))
    scores = data_cleaning.ijcnn1.exact_scores(np.full(3, 20.0), rows, rows)
    assert scores["hypergradient"] < 1e-15
    assert np.isnan(scores["tuning_score"])


def test_the_exact_hypergradient_is_the_derivative_of_the_exact_loss():
    inner, outer = np.random.default_rng(0).normal(0.3, size=(2, 100, 3))

    def scores(x):
        return data_cleaning.ijcnn1.exact_scores(x, inner, outer)

    slopes = [(scores(step)["validation_loss"] - scores(-step)["validation_loss"]) / 2e-4 for step in 1e-4 * np.eye(3)]
    assert scores(np.zeros(3))["hypergradient"] == pytest.approx(np.dot(slopes, slopes), rel=1e-5)
