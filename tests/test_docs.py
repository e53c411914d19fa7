"""The Python blocks of each page run, in order, in one namespace, and give the output and pictures that it shows."""

import os
import re
import shutil
import warnings

import pytest

from tests.pages import BLOCKS, CODE_AND_OUTPUT, ROOT, TEXTS, run_blocks

QUICK = {"README.md", "long-runs.md", "extending.md"}


def require_the_hub():
    from huggingface_hub import errors, hf_hub_download

    try:
        with warnings.catch_warnings(action="ignore"):
            for file in ("tokenizer.json", "model.safetensors"):
                hf_hub_download("distilbert/distilgpt2", file)
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page not in QUICK)) for page in BLOCKS]
)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if page == "language-models.md":
        require_the_hub()
    outputs = run_blocks(BLOCKS[page], tmp_path, capsys)
    for printed, (_, shown) in zip(outputs, CODE_AND_OUTPUT.findall(TEXTS[page]), strict=True):
        assert not shown or printed == shown
    for picture in re.findall(r"\]\(figures/(.+?)\)", TEXTS[page]):
        assert (tmp_path / picture).exists()
        if "UPDATE_FIGURES" in os.environ:
            shutil.copy(tmp_path / picture, ROOT / "docs/figures")


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", TEXTS["README.md"]))
    assert linked == TEXTS.keys() - {"README.md", "index.md"}
