"""Run each trial once, and keep it on disk so that an interrupted sweep goes on where it stopped."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from tqdm import tqdm

from experiments import StudyError
from experiments.harness import formats, provenance, vectorising, workers
from experiments.harness.options import Settings
from experiments.harness.results import Cell, Result, Run

Trial = Callable[..., Any]

# A CPU program takes hundreds of memory maps. Linux allows a process 65,530, and XLA crashes at that limit.
MOST_PROGRAMS = 16
_programs_held: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Job:
    trial: Trial
    settings: Settings
    cell: Cell
    seed: int
    path: Path

    @property
    def program(self) -> str:
        """Jobs of one sweep that agree in this share a compiled program."""
        plan = vectorising.PLANS.get(self.trial)
        return repr(plan.fixed(self.cell) if plan else self.cell)

    def save(self, run: Run) -> Run:
        """Return the run as a later sweep will read it."""
        saved = formats.plain({"seed": self.seed, **run})
        formats.write_json(self.path, saved)
        return saved


class Sweeper:
    """Owns a folder of saved trials, and the workers that fill it."""

    def __init__(self, folder: Path, worker_count: int | None, fresh: bool) -> None:
        self.folder = folder
        self.worker_count = worker_count or workers.available()
        self.fresh = fresh
        self._finished: set[Path] = set()
        self._code_digest = functools.cache(provenance.code_digest)  # an edit during the run changes no loaded code
        self._pool: concurrent.futures.Executor | None = None

    def sweep(
        self, trial: Trial, settings: Settings, cells: Sequence[Cell], seeds: Sequence[int], title: str
    ) -> list[Result]:
        jobs = [[self._job(trial, settings, cell, seed) for seed in seeds] for cell in cells]
        distinct = {job.path: job for row in jobs for job in row}
        runs = {path: run for path in distinct if (run := self._reuse(path))}
        pending = [job for path, job in distinct.items() if path not in runs]
        total, left = len(distinct), len(pending)
        if inherited := total - left - len(self._finished & distinct.keys()):
            print(f"{title}: {inherited} of {total} trials were already saved (--fresh runs them again)", flush=True)
        if left:
            with tqdm(desc=title, total=total, initial=total - left, unit="trial", smoothing=0) as bar:
                runs |= self._run(pending, bar)
        self._finished.update(distinct)
        return [Result(row[0].cell, [runs[job.path] for job in row]) for row in jobs]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _job(self, trial: Trial, settings: Settings, cell: Cell, seed: int) -> Job:
        platform = [
            provenance.versions(),
            provenance.processor(),
            jax.local_devices()[0].device_kind,
            jax.enable_x64.value,
        ]
        code = [trial.__name__, self._code_digest(trial.__module__)]
        identity = json.dumps([code, settings.deciding(), cell, platform], sort_keys=True)
        digest = hashlib.sha256(identity.encode()).hexdigest()[:20]
        return Job(trial, settings, cell, seed, self.folder / f"{digest}-{seed}.json")

    def _reuse(self, path: Path) -> Run | None:
        if (not self.fresh or path in self._finished) and isinstance(run := formats.read_json(path), dict):
            return run
        path.unlink(missing_ok=True)
        return None

    def _run(self, jobs: list[Job], bar: tqdm) -> dict[Path, Run]:
        programs, counted = _calls_by_program(jobs), 0
        runs: dict[Path, Run] = {}
        if self.worker_count == 1 or sum(map(len, programs)) == 1:
            for call in itertools.chain(*programs):
                runs |= _run_calls([call])
                bar.update(len(call))
            return runs
        # The pool outlives the sweep, as its workers hold loaded data and compiled programs.
        self._pool = self._pool or workers.start(self.worker_count)
        # Each worker compiles anew, so a program's calls are parted only when there are too few programs to go round.
        parts = -(-self.worker_count // len(programs))
        batches = [calls[part::parts] for calls in programs for part in range(min(parts, len(calls)))]
        try:
            running = {self._pool.submit(_run_calls, batch) for batch in batches}
            while running:
                done, running = concurrent.futures.wait(running, 0.5, concurrent.futures.FIRST_EXCEPTION)
                for future in done:
                    runs |= future.result()
                if news := sum(job.path.exists() for job in jobs) - counted:
                    bar.update(news)
                    counted += news
        except concurrent.futures.BrokenExecutor:
            raise StudyError("a worker died, perhaps out of memory; run again with fewer --workers") from None
        except BaseException:
            self.close()
            raise
        return runs


def _calls_by_program(jobs: list[Job]) -> list[list[list[Job]]]:
    """Group the jobs by the program that they compile, and within it by the call that runs them together."""
    plan = vectorising.PLANS.get(jobs[0].trial)
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.program, []).append(job)
    lanes = plan.lanes if plan else 1
    return [[group[first : first + lanes] for first in range(0, len(group), lanes)] for group in groups.values()]


def _make_room_for(job: Job) -> None:
    if job.program not in _programs_held and len(_programs_held) >= MOST_PROGRAMS and jax.default_backend() == "cpu":
        jax.clear_caches()
        _programs_held.clear()
    _programs_held.add(job.program)


def _run_calls(calls: list[list[Job]]) -> dict[Path, Run]:
    saved = {}
    for jobs in calls:
        first = jobs[0]
        _make_room_for(first)
        if first.trial in vectorising.PLANS:
            seeds, cells = [job.seed for job in jobs], [job.cell for job in jobs]
            runs = vectorising.run_together(first.trial, first.settings, seeds, cells)
        else:
            runs = [first.trial(first.settings, first.seed, **first.cell)]
        for job, run in zip(jobs, runs, strict=True):
            saved[job.path] = job.save(run)
    return saved
