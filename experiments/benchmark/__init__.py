"""Time jaxcso against hand-written loops and other libraries, and against itself as the work grows."""

import argparse
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path

import jax

from experiments import harness
from experiments.benchmark import accelerator, checked, memory, scaling, unrolling
from experiments.benchmark.timing import Row, compare, race
from experiments.harness import formats, provenance

WORKLOADS = (
    "logistic",
    "sine",
    "representation",
    "lasso",
    "lenet",
    "newsgroups",
    "convolution",
    "wide",
    "loader",
    "raw-columns",
    "real-models",
)
MEASUREMENTS = scaling.PARTS | checked.PARTS | memory.PARTS | unrolling.PARTS
PARTS = ("answers", *WORKLOADS, *MEASUREMENTS, "accelerator")
PEERS = (
    "equinox",
    "torch",
    "torchopt",
    "jaxopt",
    "optimistix",
    "pyblp",
    "huggingface_hub",
    "safetensors",
    "tokenizers",
)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments benchmark", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, and by default only logistic")
    parser.add_argument("--data-dir", type=Path, help="a folder with MNIST and 20 Newsgroups, in place of downloads")
    parser.add_argument("--out", type=Path, default=Path("results"), help="where to write the JSON and the plot")
    options = parser.parse_args(argv)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}; choose from {', '.join(PARTS)}")
    options.out.mkdir(parents=True, exist_ok=True)

    tables: dict[str, list[Row]] = {}
    commit = provenance.commit()
    parts = options.parts or (WORKLOADS[:1] if options.quick else PARTS)
    for name, table in (each for part in parts for each in measure(part, options.data_dir, 3 if options.quick else 7)):
        tables[name] = table
        shown = [{name: value for name, value in row.items() if name != "ratios"} for row in table]
        print(f"\n{name}\n{formats.format_table(shown)}", flush=True)
        peers = {name: getattr(sys.modules[name], "__version__", "") for name in PEERS if name in sys.modules}
        report = {"commit": commit, "versions": provenance.versions() | peers, "hardware": provenance.hardware()}
        formats.write_json(options.out / "benchmark.json", formats.plain(report | {"tables": tables}, 4))
    every_row = [row for table in tables.values() for row in table]
    if rows := [row for row in every_row if "ratios" in row]:
        plot(rows, options.out / "benchmark.png")
    if failed := [row["check"] for row in every_row if not row.get("passed", True)]:
        sys.exit(f"error: these checks failed on this device: {'; '.join(failed)}")


def measure(part: str, data_dir: Path | None, rounds: int) -> Iterator[tuple[str, list[Row]]]:
    if part == "accelerator":
        yield from accelerator.tables(rounds)
        return
    try:
        # Accelerators round products by default, and each library in its own way.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            if part in MEASUREMENTS:
                rows = MEASUREMENTS[part](rounds)
            else:
                workloads = importlib.import_module(f"{__name__}.{part.replace('-', '_')}").workloads(data_dir)
                rows = [row for each in workloads for row in (race if part == "answers" else compare)(each, rounds)]
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        sys.exit(f"error: the {part} benchmark needs {error.name}; install it with: pip install '.[benchmarks]'")
    yield part, rows


def plot(rows: list[Row], path: Path) -> None:
    figure, axes = harness.panels(1, 1)
    figure.set_size_inches(8, 1.2 + 0.3 * len(rows))
    panel = axes[0, 0]
    for place, row in enumerate(rows):
        panel.plot(row["ratios"], [place] * len(row["ratios"]), "o", color=harness.colour(0), alpha=0.4)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_yticks(range(len(rows)), [f"{row['workload']}: {row['contender']}" for row in rows])
    panel.set(xscale="log", xlabel="the peer's time over jaxcso's,\nin each round", ylim=(len(rows) - 0.5, -0.5))
    panel.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, dpi=110)
