"""The Python blocks of each page run, in order, in one namespace."""

import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
QUICK = {"README.md", "running.md", "long-runs.md", "extending.md", "devices.md"}
PAGES = [
    pytest.param(page, marks=[pytest.mark.slow] * (page not in QUICK)) for page, blocks in BLOCKS.items() if blocks
]


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    for number, block in enumerate(BLOCKS[page], 1):
        script = tmp_path / f"block_{number}.py"  # a file, since chex reads the source of what it wraps
        script.write_text(block, encoding="utf-8")
        exec(compile(block, script, "exec"), namespace)


def test_the_readme_links_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text(encoding="utf-8")))
    assert linked == BLOCKS.keys() - {"README.md", "index.md"}
