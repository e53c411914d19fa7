"""The Python blocks of the manual's pages. `python -m tests.pages` prints them as `release/manuals` stores them."""

import pathlib
import re

import matplotlib.pyplot as plt

from tests.support import import_with_nnx

ROOT = pathlib.Path(__file__).parents[1]
TEXTS = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE_AND_OUTPUT = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
BLOCKS = {page: [code for code, _ in found] for page, text in TEXTS.items() if (found := CODE_AND_OUTPUT.findall(text))}


def run_blocks(blocks, folder, capsys):
    """Runs them in order, in one namespace, and returns what each printed."""
    namespace, printed = {"__name__": __name__}, []
    for number, block in enumerate(blocks, 1):
        if "import nnx" in block:
            import_with_nnx("flax.nnx")
        script = folder / f"block_{number}.py"  # a file, since chex reads the source of what it wraps
        script.write_text(block, encoding="utf-8")
        exec(compile(block, script, "exec"), namespace)
        printed.append(capsys.readouterr().out)
    plt.close("all")
    return printed


if __name__ == "__main__":
    print("".join(f"# %% {page}\n{block}" for page, blocks in BLOCKS.items() for block in blocks), end="")
