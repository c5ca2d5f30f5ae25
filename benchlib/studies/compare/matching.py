"""Finds stored runs, and matches their cases."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchlib.errors import InputError
from benchlib.results.diff import (
    CaseKey,
    StoredCase,
    Sweep,
    case_key,
    load_sweep,
    stored_cases,
)
from benchlib.results.records import Trial
from benchlib.results.run_data import RunData
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import costs
from benchlib.results.store import MANIFEST
from benchlib.spec.cases import Case

MAX_RUNS = 400  # more than a year of nightly runs; all of them are held in memory
PASSES = ("forward", "backward")


@dataclass
class SourceTime:
    """One case's time in one source, which is a stored run or a published machine."""

    axes: Case
    source: str
    created: str | None  # None for a published machine
    total_s: float
    low_s: float | None = None
    high_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None


def is_published(sweep: Sweep) -> bool:
    """Return whether the sweep was created by `benchlib import`."""
    return any("imported_from" in run.manifest for run in sweep.values())


def load_sweeps(folders: list[Path]) -> dict[Path, Sweep]:
    """Load the runs in these folders.

    If the only folder is a parent of runs, return those that share a case with its newest run, the
    oldest first.
    """
    is_parent = len(folders) == 1 and not (folders[0] / MANIFEST).exists()
    if is_parent:
        parent = folders[0]
        # A child is either one run, or a sweep, whose runs are two levels further down.
        manifests = [*parent.glob(f"*/{MANIFEST}"), *parent.glob(f"*/*/*/{MANIFEST}")]
        folders = sorted({parent / path.relative_to(parent).parts[0] for path in manifests})
    if len(folders) > MAX_RUNS:
        raise InputError(f"There are {len(folders):,} runs; the limit is {MAX_RUNS}.")
    sweeps = {folder: load_sweep(folder) for folder in folders}
    if not (is_parent and sweeps):
        return sweeps
    by_age = sorted(sweeps, key=lambda folder: _created(sweeps[folder]))
    newest_cases = set(_case_keys(sweeps[by_age[-1]]))
    return {f: sweeps[f] for f in by_age if not newest_cases.isdisjoint(_case_keys(sweeps[f]))}


def _created(sweep: Sweep) -> str:
    return min(run.manifest["created"] for run in sweep.values())


def _case_keys(sweep: Sweep) -> list[CaseKey]:
    return [key for run in sweep.values() for key in stored_cases(run)]


def matched_times(sources: dict[str, Sweep]) -> list[SourceTime]:
    """Return the times of cases that two or more sources have timed.

    If the user's own runs have any times, one of those sources must be such a run.
    """
    with_published = any(map(is_published, sources.values()))
    # Two configs of one sweep may have the same cases, say on two devices. The name of the report
    # then tells them apart.
    all_keys = map(_case_keys, sources.values())
    has_repeats = any(len(set(keys)) < len(keys) for keys in all_keys)
    times: dict[tuple[CaseKey, str], SourceTime] = {}
    for name, sweep in sources.items():
        for report, run in sweep.items():
            for time in _times_of(name, run, with_published):
                if has_repeats and not with_published:
                    time.axes = {"report": report} | time.axes
                times.setdefault((case_key(time.axes), time.source), time)
    source_counts = Counter(case for case, _ in times)
    wanted = {case for case, count in source_counts.items() if count > 1}
    if own_cases := {case for (case, _), time in times.items() if time.created}:
        wanted &= own_cases
    return [time for (case, _), time in times.items() if case in wanted]


def _times_of(name: str, run: RunData, with_published: bool) -> Iterator[SourceTime]:
    for case in stored_cases(run).values():
        if case.result.status != "ok":
            continue
        axes = dict(case.result.axes)
        if "imported_from" in run.manifest:
            machine = axes.pop("machine")
            yield _published_time(axes, machine, list(case.trials.values()))
        else:
            # Published results count a GPU without cuDNN as a machine of its own.
            without_cudnn = with_published and not axes.pop("cudnn", True)
            source = f"{name}, no cuDNN" if without_cudnn else name
            yield _own_time(axes, source, run.manifest["created"], case, with_published)


def _published_time(axes: Case, machine: str, trials: list[Trial]) -> SourceTime:
    """Return a published machine's times, as plain means like those in the publication."""
    forward_s, backward_s = (fmean(s for t in trials for s in t.phases[name]) for name in PASSES)
    total_s = fmean(seconds for trial in trials for seconds in trial.seconds)
    return SourceTime(axes, machine, None, total_s, forward_s=forward_s, backward_s=backward_s)


def _own_time(
    axes: Case, source: str, created: str, case: StoredCase, with_published: bool
) -> SourceTime:
    """Return a case's time in one of the user's runs.

    Published times have no update step, so beside them the total is only forward plus backward.
    """
    result = case.result
    passes = [name for name in PASSES if name in result.phases]
    total = estimate.time(costs(case.trials, passes if with_published else [])).estimate()
    by_pass = {f"{name}_s": result.phases[name].s for name in passes}
    return SourceTime(axes, source, created, total.value, total.low, total.high, **by_pass)
