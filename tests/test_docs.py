"""The Python blocks of each page run, in order, in one namespace, and give the output and pictures that it shows."""

import os
import pathlib
import re
import shutil

import matplotlib.pyplot as plt
import pytest

from tests.support import import_with_nnx

ROOT = pathlib.Path(__file__).parents[1]
TEXTS = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_AND_OUTPUT = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
QUICK = {"README.md", "running.md", "long-runs.md", "extending.md", "devices.md"}
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] * (page not in QUICK))
    for page, text in TEXTS.items()
    if CODE_AND_OUTPUT.search(text)
]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for number, (block, shown) in enumerate(CODE_AND_OUTPUT.findall(TEXTS[page]), 1):
        if "import nnx" in block:
            import_with_nnx("flax.nnx")
        script = tmp_path / f"block_{number}.py"  # a file, since chex reads the source of what it wraps
        script.write_text(block, encoding="utf-8")
        exec(compile(block, script, "exec"), namespace)
        printed = capsys.readouterr().out
        assert not shown or printed == shown
    plt.close("all")
    for picture in re.findall(r"\]\(figures/(.+?)\)", TEXTS[page]):
        assert (tmp_path / picture).exists()
        if "UPDATE_FIGURES" in os.environ:
            shutil.copy(tmp_path / picture, ROOT / "docs/figures")


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", TEXTS["README.md"]))
    assert linked == TEXTS.keys() - {"README.md", "index.md"}
