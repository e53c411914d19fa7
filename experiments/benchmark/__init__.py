"""Time jaxcso against hand-written loops and other libraries, and against itself as the work grows."""

import argparse
import importlib
import sys
from pathlib import Path

import jax

from experiments import harness
from experiments.benchmark import memory, scaling, unrolling
from experiments.benchmark.timing import Row, compare
from experiments.harness import formats, provenance

WORKLOADS = ("logistic", "sine", "representation", "lasso", "lenet", "newsgroups", "convolution", "wide", "loader")
MEASUREMENTS = scaling.PARTS | memory.PARTS | unrolling.PARTS
PARTS = (*WORKLOADS, *MEASUREMENTS)
PEERS = ("equinox", "torch", "torchopt", "jaxopt", "optimistix")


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
    for part in options.parts or (WORKLOADS[:1] if options.quick else PARTS):
        # Accelerators round products by default, and each library in its own way.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            tables[part] = measure(part, options.data_dir, rounds=3 if options.quick else 7)
        shown = [{name: value for name, value in row.items() if name != "ratios"} for row in tables[part]]
        print(f"\n{part}\n{formats.format_table(shown)}", flush=True)
        peers = {name: getattr(sys.modules[name], "__version__", "") for name in PEERS if name in sys.modules}
        report = {"versions": provenance.versions() | peers, "hardware": provenance.hardware(), "tables": tables}
        formats.write_json(options.out / "benchmark.json", formats.plain(report, 4))
    if rows := [row for table in tables.values() for row in table if "ratios" in row]:
        plot(rows, options.out / "benchmark.png")


def measure(part: str, data_dir: Path | None, rounds: int) -> list[Row]:
    try:
        if part in MEASUREMENTS:
            return MEASUREMENTS[part](rounds)
        workloads = importlib.import_module(f"{__name__}.{part}").workloads(data_dir)
        return [row for workload in workloads for row in compare(workload, rounds)]
    except ModuleNotFoundError as error:
        if error.name not in PEERS:
            raise
        sys.exit(f"error: the {part} benchmark needs {error.name}; install it with: pip install '.[benchmarks]'")


def plot(rows: list[Row], path: Path) -> None:
    figure, axes = harness.panels(1, 1)
    figure.set_size_inches(8, 1.2 + 0.3 * len(rows))
    panel = axes[0, 0]
    for place, row in enumerate(rows):
        panel.plot(row["ratios"], [place] * len(row["ratios"]), "o", color=harness.colour(0), alpha=0.4)
    panel.axvline(1, color="black", linewidth=1)
    panel.set_yticks(range(len(rows)), [f"{row['workload']}: {row['contender']}" for row in rows])
    panel.set(xscale="log", xlabel="the peer's time over jaxcso's, a dot for each round", ylim=(len(rows) - 0.5, -0.5))
    panel.xaxis.set_major_formatter("{x:g}x")
    figure.savefig(path, dpi=110)
