"""The times of several stored runs, with their cases matched."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchlib.analysis import stats
from benchlib.analysis.diff import Key, Runs, cases, key, load_runs
from benchlib.analysis.run import Run
from benchlib.spec.errors import InputError
from benchlib.spec.records import Trial
from benchlib.store import MANIFEST

MAX_RUNS = 400
PASSES = ("forward", "backward")


def is_imported(runs: Runs) -> bool:
    return any("imported_from" in run._manifest for run in runs.values())


def created(runs: Runs) -> str:
    return str(min(run._manifest["created"] for run in runs.values()))


def gather(folders: list[Path]) -> dict[Path, Runs]:
    """A lone folder of runs stands for those that share a case with its newest, oldest first."""
    lone = len(folders) == 1 and not (folders[0] / MANIFEST).exists()
    if lone:
        depths = (f"*/{MANIFEST}", f"*/*/*/{MANIFEST}")
        found = (path for depth in depths for path in folders[0].glob(depth))
        folders = sorted({folders[0] / path.relative_to(folders[0]).parts[0] for path in found})
    if len(folders) > MAX_RUNS:
        raise InputError(f"There are {len(folders):,} runs; the limit is {MAX_RUNS}.")
    loaded = {folder: load_runs(folder) for folder in folders}
    if not (lone and loaded):
        return loaded
    ordered = sorted(loaded, key=lambda folder: created(loaded[folder]))
    keys = {f: {name for run in loaded[f].values() for name in cases(run)} for f in ordered}
    return {folder: loaded[folder] for folder in ordered if keys[folder] & keys[ordered[-1]]}


def times(sources: dict[str, Runs]) -> list[dict[str, Any]]:
    """A row for each source of each case that two sources timed. `axes` holds the case."""
    published = any(map(is_imported, sources.values()))
    rows: dict[tuple[Key, str], dict[str, Any]] = {}
    # Two configs of one sweep may have the same cases, say on two devices.
    keys = ([name for run in runs.values() for name in cases(run)] for runs in sources.values())
    by_report = not published and any(len(set(names)) < len(names) for names in keys)
    for name, runs in sources.items():
        for place, run in runs.items():
            for row in _rows(name, run, published):
                row["axes"] = ({"report": place} if by_report else {}) | row["axes"]
                rows.setdefault((key(row["axes"]), row["source"]), row)
    counts = Counter(case for case, _ in rows)
    own = {case for (case, _), row in rows.items() if row["created"]} or counts.keys()
    return [row for (case, _), row in rows.items() if counts[case] > 1 and case in own]


def _rows(name: str, run: Run, published: bool) -> Iterator[dict[str, Any]]:
    for found in cases(run).values():
        if found.status != "ok":
            continue
        axes = dict(found.axes)
        if "imported_from" in run._manifest:
            source = axes.pop("machine")
            yield {"source": source, "created": None, "axes": axes} | _means(found.trials)
        else:
            source = f"{name}, no cuDNN" if published and not axes.pop("cudnn", True) else name
            row = {"source": source, "created": run._manifest["created"], "axes": axes}
            yield row | _estimates(found.trials, published)


def _means(trials: list[Trial]) -> dict[str, float]:
    """As they were published."""
    row = {f"{name}_s": fmean(s for trial in trials for s in trial.phases[name]) for name in PASSES}
    return row | {"total_s": fmean(s for trial in trials for s in trial.seconds)}


def _estimates(trials: list[Trial], passes_only: bool) -> dict[str, float | None]:
    names = [name for name in PASSES if all(name in trial.phases for trial in trials)]

    def totals(trial: Trial) -> Any:
        if passes_only and names:
            return map(sum, zip(*(trial.phases[name] for name in names), strict=True))
        return trial.seconds

    total = stats.over_rounds([median(totals(trial)) for trial in trials])
    row: dict[str, float | None] = {
        f"{name}_s": stats.over_rounds([median(trial.phases[name]) for trial in trials]).value
        for name in names
    }
    return row | {"total_s": total.value, "low_s": total.low, "high_s": total.high}
