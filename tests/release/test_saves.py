"""A checkpoint written by a release opens whole, and its run goes on."""

import functools
import json
import tarfile
import zlib

import jax
import numpy as np
import pytest

import jaxcso
from tests.release.runs import ARCHIVES, COLD, LATER, RUNS, SAMPLED, SAVED, arrays, written_by

RELEASES = sorted(path.name.removesuffix(".tar.xz") for path in ARCHIVES.iterdir())
QUICK = ("average", "odd-leaves", "data")


def saved_by(name):
    return [version for version in RELEASES if name in written_by(version)]


def unpack(version, name, folder):
    """A copy of the checkpoint, and the arrays that the release returned."""
    with tarfile.open(ARCHIVES / f"{version}.tar.xz") as archive:
        members = [member for member in archive if member.name.split("/")[0] == name]
        archive.extractall(folder / version, members, filter="data")
        return folder / version / name, json.load(archive.extractfile(f"{name}.json"))


def assert_holds(found, released):
    """The history may have gained columns, of which the old rows know nothing."""
    np.testing.assert_equal({path: found.get(path) for path in released}, released)
    for path in found.keys() - released.keys():
        assert path.startswith("history")
        assert np.isnan(found[path]["values"]).all(), path


def assert_close(found, wanted, tolerance):
    for path, array in wanted.items():
        assert found[path]["type"] == array["type"], path
        np.testing.assert_allclose(found[path]["values"], array["values"], tolerance, tolerance, err_msg=path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RUNS if saved_by(name)]
)
def test_a_released_save_opens_whole_and_goes_on(name, tmp_path):
    assert_opens_and_goes_on(name, saved_by(name), tmp_path)


def assert_opens_and_goes_on(name, versions, tmp_path):
    run = RUNS[name]
    with jax.enable_x64(run.x64):
        arguments = run.arguments()  # shared by all the calls, so that they compile once

        def call(**options):
            loader = {"data": run.options()["data"]} if "data" in arguments else {}
            return jaxcso.run(**arguments | loader | options)

        for version in versions:
            folder, released = unpack(version, name, tmp_path)
            opened = call(steps=SAVED, checkpoint=folder)
            assert opened.steps == SAVED
            assert_holds(arrays(opened), released["saved"])

            later = call(steps=LATER, checkpoint=folder)
            assert later.steps == later.history["step"][-1] == LATER
            assert np.isfinite(later.history["value"]).all()
            assert later.last_params["b"] != opened.last_params["b"]
            assert_close(arrays(later), arrays(call(steps=LATER, resume=opened)), 1e-6)
            if run.repeats:  # this shows what a result keeps to itself, such as the sums behind an average
                paths = ("params", "last_params", "history['step']", "history['samples']", "history['value']")
                wanted = {path: array for path, array in released["later"].items() if path.startswith(paths)}
                assert_close(arrays(later), wanted, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["aid-warm", "product-batches", "tolerances", "line-search-aid"])
def test_only_a_save_from_before_the_check_also_goes_on_unchecked(name, tmp_path, monkeypatch):
    monkeypatch.setattr(jaxcso, "aid", functools.partial(jaxcso.aid, inexact=True))
    assert_opens_and_goes_on(name, [version for version in saved_by(name) if version in ("0.1.0", "0.2.0")], tmp_path)
    with pytest.raises(ValueError, match="inexact is False there and True here"):
        assert_opens_and_goes_on(name, ["0.3.0"], tmp_path)


def test_a_released_save_restores_a_loader_without_reading_past_its_items(tmp_path):
    arguments = RUNS["data-with-state"].arguments()
    jaxcso.run(**arguments, steps=LATER, checkpoint=unpack("0.2.0", "data-with-state", tmp_path)[0])
    assert SAVED in arguments["data"].given
    assert SAVED - 1 not in arguments["data"].given


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
def test_a_released_save_with_the_default_smoothing_opens(version, tmp_path):
    """The released runs state a smoothing, so the manifest is given the one that those releases recorded by default."""
    folder, released = unpack(version, "pzobo", tmp_path)
    arguments = RUNS["pzobo"].arguments()

    def call(**smoothing):
        estimator = jaxcso.pzobo(SAMPLED, COLD, directions=2, **smoothing)
        return jaxcso.run(**arguments | {"estimator": estimator}, steps=SAVED, checkpoint=folder)

    with pytest.raises(ValueError, match="smoothing"):
        call()
    for path in folder.glob("*/manifest.json"):
        content = json.loads(path.read_bytes())["content"]
        content["settings"]["smoothing"] = 0.01
        path.write_text(json.dumps({"content": content, "crc32": zlib.crc32(json.dumps(content).encode())}))
    for smoothing in ({}, {"smoothing": 0.01}):
        assert_holds(arrays(call(**smoothing)), released["saved"])
