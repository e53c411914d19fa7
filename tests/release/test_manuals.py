"""The examples of a release's manual run today, with no change but the changelog's upgrade steps.

The files in `manuals/` stand for users' programs, so never edit them. What they print may change with the draws.
"""

import pathlib
import re
from typing import NamedTuple

import pytest

from tests.pages import BLOCKS, ROOT, run_blocks


class Upgrade(NamedTuple):
    entry: str  # words of its bullet under "Upgrade steps" in CHANGELOG.md
    page: str  # such as "0.2.0/solvers.md"
    old: str
    new: str


INEXACT = "For the given steps on the given batches, as before, pass `inexact=True`"
UPGRADES: list[Upgrade] = [  # in the order in which they apply
    Upgrade(INEXACT, "0.2.0/attribution.md", "damping=0.05)", "damping=0.05, inexact=True)"),
    Upgrade(INEXACT, "0.2.0/meta-learning.md", "steps=30), steps=5)", "steps=30), steps=5, inexact=True)"),
]


def released_pages():
    pages = {}
    for manual in sorted(pathlib.Path(__file__).with_name("manuals").iterdir()):
        _, *parts = re.split(r"^# %% (\S+)\n", manual.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for page, block in zip(parts[::2], parts[1::2], strict=True):
            pages.setdefault(f"{manual.stem}/{page}", []).append(block)
    return pages


RELEASED = released_pages()


def upgraded(page, upgrades=UPGRADES):
    blocks = RELEASED[page]
    for upgrade in upgrades:
        if upgrade.page == page:
            blocks = [block.replace(upgrade.old, upgrade.new) for block in blocks]
    return blocks


def is_run_as_todays(page):
    """Whether today's page starts with the same blocks. The README is run anyway, so that this file is always tried."""
    name, blocks = page.split("/")[1], upgraded(page)
    return name != "README.md" and BLOCKS.get(name, [])[: len(blocks)] == blocks


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in RELEASED if not is_run_as_todays(page)])
def test_a_released_page_runs_after_the_upgrade_steps(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert not re.search(r"\bnan\b", "".join(run_blocks(upgraded(page), tmp_path, capsys)))


def test_each_upgrade_is_in_the_changelog_and_changes_its_page():
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    sections = re.findall(r"^### Upgrade steps\n(.*?)(?=^#|\Z)", changelog, re.DOTALL | re.MULTILINE)
    assert sections
    for number, upgrade in enumerate(UPGRADES):
        assert upgrade.entry in " ".join("".join(sections).split())
        assert any(upgrade.old in block for block in upgraded(upgrade.page, UPGRADES[:number]))
