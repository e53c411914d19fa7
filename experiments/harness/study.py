"""One invocation of an experiment, from its options to its files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from matplotlib.figure import Figure

from experiments import StudyError
from experiments.harness import formats, plots, provenance, workers
from experiments.harness.options import S, parse
from experiments.harness.results import Cell, Result
from experiments.harness.searches import Axis, Search
from experiments.harness.sweeps import Sweeper, Trial

FIRST_TUNING_SEED = 1_000_000  # far from the reported seeds, which count from 0
DIGITS = 4


class Study(Generic[S]):
    """Reads the command line, runs sweeps, and writes ``NAME.json`` and ``NAME.png`` in the output folder."""

    def __init__(
        self, name: str, settings_type: type[S], argv: Sequence[str], *, description: str | None = None
    ) -> None:
        workers.show_each_warning_once()
        self.name = name
        self.settings, options = parse(name, settings_type, argv, description)
        self.quick: bool = options.quick
        self.out: Path = options.out.expanduser()
        self._most_widenings: int = options.widenings
        self._commit = provenance.commit()  # now, as the checkout may move on during a long run
        trials = self.out / "trials" / name
        try:
            trials.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StudyError(f"cannot write to --out {self.out}: {error.strerror}; name another folder") from None
        self._sweeper = Sweeper(trials, options.workers, options.fresh)
        self._report: dict[str, list[Any]] = {"tuning": [], "tables": [], "results": []}
        self._plots: list[Path] = []

    def sweep(self, trial: Trial, cells: Sequence[Cell], *, seeds: int | None = None) -> list[Result]:
        """Run ``trial(settings, seed, **cell)`` for each cell, with ``settings.seeds`` seeds unless told otherwise."""
        results = self._sweeper.sweep(trial, self.settings, cells, range(seeds or self.settings.seeds), self.name)
        for result in results:
            self._note("results", {"cell": result.cell, "runs": formats.plain(result.runs, DIGITS)})
        return results

    def tune(
        self,
        trial: Trial,
        cells: Sequence[Cell],
        candidates: Sequence[Cell] | Callable[[Cell], Sequence[Cell]],
        *,
        score: str,
        maximise: bool = False,
        seeds: int = 1,
        widen: Mapping[str, Axis] | None = None,
        **changes: Any,
    ) -> list[Cell]:
        """Complete each cell with its best candidate, found by one rule for all, on seeds that no sweep reports.

        Args:
            candidates: The values to try, or a function from a cell to its own. Each cell starts with as many.
                A cell with only one has nothing to tune, and is not run.
            score: The record to minimise or maximise; it must come from validation data. Its last value counts,
                averaged over ``seeds`` runs. A candidate that diverges in any of them loses.
            widen: The open axes, by name. While a cell's winner is at the end of one, its grid grows there by one
                geometric step, at most ``--widenings`` times. A winner that is left at an edge is reported.
            changes: Settings that differ while tuning, such as fewer ``steps``.
        """
        offers = [list(candidates(cell) if callable(candidates) else candidates) for cell in cells]
        if len(counts := {len(offer) for offer in offers} - {1}) > 1 or 0 in counts:
            raise ValueError(f"candidates must be as many for every cell, and at least one; got {sorted(counts)}")
        searches = [Search(cell, offer, widen or {}, maximise) for cell, offer in zip(cells, offers, strict=True)]
        settings = dataclasses.replace(self.settings, **changes)
        tuning_seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + seeds)

        while tried := [search.cell | one for search in searches for one in search.untried()]:
            results = iter(self._sweeper.sweep(trial, settings, tried, tuning_seeds, f"{self.name}, tuning"))
            for search in searches:
                search.scores += [next(results).mean(score) for _ in search.untried()]
                if search.widenings < self._most_widenings:
                    search.widen()

        for search in searches:
            if search.scores:
                self._note_search(search, {"score": score, "seeds": seeds, "changes": changes})
        return [search.cell | search.winner() for search in searches]

    def table(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Print a table, and keep it for the JSON."""
        print(f"\n{title}\n\n{formats.format_table(rows)}", flush=True)
        self._report["tables"].append({"title": title, "rows": formats.plain([dict(row) for row in rows], DIGITS)})

    def plot(self, figure: Figure, suffix: str = "") -> None:
        """Save ``NAME.png``, or ``NAME-SUFFIX.png``."""
        self._plots.append(self.out / f"{self.name}{suffix and '-'}{suffix}.png")
        plots.tidy_ticks(figure)
        figure.savefig(self._plots[-1], dpi=100)

    def finish(self, **extras: Any) -> None:
        """Write the JSON, with any further entries, and say where everything is."""
        self._sweeper.close()
        header = {"experiment": self.name, "quick": self.quick, "settings": self.settings.public()}
        setting = {"commit": self._commit, "versions": provenance.versions(), "hardware": provenance.hardware()}
        path = self.out / f"{self.name}.json"
        formats.write_json(path, formats.plain(header | setting | self._report | extras))
        print("\nWrote", ", ".join(map(str, [path, *self._plots])))

    def _note_search(self, search: Search, protocol: dict[str, Any]) -> None:
        winner, edges = search.winner(), search.edges()
        trials = {"candidates": search.candidates, "scores": formats.plain(search.scores, DIGITS)}
        outcome = {"chosen": winner, "widenings": search.widenings, "at_edge": edges}
        self._note("tuning", {"cell": search.cell} | protocol | trials | outcome)
        if edges:
            ends = " and ".join(f"{side} end of {name}" for name, side in edges.items())
            print(f"{search.cell} chose {winner}, but may do better beyond the {ends}; raise --widenings", flush=True)

    def _note(self, section: str, entry: dict[str, Any]) -> None:
        if entry not in self._report[section]:  # sweeps may overlap
            self._report[section].append(entry)
