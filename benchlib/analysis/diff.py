"""Did it get slower? Two stored runs, or two sweeps, case by case."""

import math
import os
from dataclasses import dataclass
from statistics import fmean, median
from typing import Any

from benchlib import store
from benchlib.analysis import drift
from benchlib.analysis.run import Run, load
from benchlib.spec.cases import Case
from benchlib.spec.errors import InputError
from benchlib.spec.paths import expanded
from benchlib.spec.records import FAILURES, Trial

GATED = ("slower", "newly failing")
# They set how sharp a time is, and not what is timed.
_HARMLESS = ("rounds", "seconds", "precision", "timeout", "memory", "ceilings", "check")
_MACHINE = ("cpu", "instructions", "gpu")

Key = tuple[tuple[str, str], ...]
Runs = dict[str, Run]  # by place in a sweep; a lone run's is ""


@dataclass(frozen=True)
class Found:
    """A case in one run."""

    axes: Case
    status: str
    reason: str
    trials: list[Trial]

    @property
    def median_s(self) -> float | None:
        if self.status != "ok":
            return None
        return math.exp(fmean(math.log(median(trial.seconds)) for trial in self.trials))


@dataclass(frozen=True)
class Diff:
    """`change` in a row is the new time over the old, less 1, at an equal pace of the machine."""

    rows: list[dict[str, Any]]
    axes: list[str]
    percent: float
    differences: list[str]
    drifts: dict[str, drift.Drift]
    same_machine: bool

    @property
    def failed(self) -> bool:
        return any(row["verdict"] in GATED for row in self.rows)


def load_runs(folder: str | os.PathLike[str]) -> Runs:
    """A run, or those in a folder that `benchlib run` wrote."""
    path = expanded(folder)
    if path.is_file() and path.name in (store.MANIFEST, store.TRIALS, "report.html", "index.html"):
        path = path.parent
    below = [] if (path / store.MANIFEST).exists() else sorted(path.glob(f"*/*/{store.MANIFEST}"))
    runs = {found.parent.relative_to(path).as_posix(): load(found.parent) for found in below}
    return runs or {"": load(path)}


def key(axes: Case) -> Key:
    """32 and 32.0 are one value, in any order of axes."""
    whole = {k: int(v) for k, v in axes.items() if isinstance(v, float) and v.is_integer()}
    return tuple(sorted((name, repr(value)) for name, value in (axes | whole).items()))


def cases(run: Run) -> dict[Key, Found]:
    found = {}
    for case, axes in enumerate(run._manifest["cases"]):
        latest, trials = run._history.latest.get(case), run._history.good_trials(case)
        if latest is None or (latest.status == "ok" and not trials):
            found[key(axes)] = Found(axes, "pending", "", [])
        else:
            found[key(axes)] = Found(axes, latest.status, latest.reason, [*trials.values()])
    return found


def _drift(old: Run, new: Run) -> tuple[drift.Drift, bool]:
    """And whether both ran on one kind of machine."""
    before, after = store.conditions(old._manifest), store.conditions(new._manifest)
    same_machine = all(before.get(name) == after.get(name) for name in _MACHINE)
    # The yardstick is a Python loop, and says nothing of a GPU.
    alike = before.get("python") == after.get("python") and after.get("device") == "cpu"
    if not (same_machine and alike):
        return drift.Drift(), same_machine
    rounds = [run._history.all_rounds for run in (old, new)]
    paces = [[t.pace_s for r in side for t in r.trials if t.pace_s] for side in rounds]
    copies = [[found.copy_s for found in side if found.copy_s] for side in rounds]
    return drift.machine_drift(paces, copies), True


def _verdict(found: drift.Shift, percent: float) -> tuple[str, str]:
    if found.bounds is None:
        return "inconclusive", "One round gives no interval."
    if found.crowded:
        return "inconclusive", "Its threads waited for cores."
    limit, (low, high) = math.log1p(percent / 100), found.bounds
    if low > limit or high < -limit:
        return "slower" if low > limit else "faster", ""
    return "same" if -limit <= low and high <= limit else "inconclusive", ""


def _unmatched(old: Found | None, new: Found | None) -> tuple[str, str] | None:
    """The verdict on a case that lacks a time on either side."""
    if new is None or new.status == "pending":
        return "missing", "" if new is None else "The new run stopped before it."
    cause = "" if new.status == "ok" else f"{new.status}: {new.reason}"
    if old is None or old.status == "pending":
        return "added", cause
    if new.status in FAILURES:
        return "still failing" if old.status in FAILURES else "newly failing", cause
    if new.status != "ok":
        return "newly unsupported" if old.status == "ok" else "unsupported", new.reason
    return None if old.status == "ok" else ("newly working", "")


def diff(old: Runs, new: Runs, percent: float = 5.0) -> Diff:
    """A case is `slower` or `faster` if it surely changed by more than `percent`."""
    if not 0 <= percent < math.inf:
        raise InputError(f"The threshold must be a percentage from 0 up, not {percent}.")
    if len(old) == len(new) == 1:
        old, new = ({"": next(iter(side.values()))} for side in (old, new))
    rows, drifts = [], {}
    differences: dict[str, None] = {}
    same_machine, total = True, 0
    pending: list[tuple[str, bool, list[tuple[dict[str, Any], drift.Sides]]]] = []
    for place in old | new:
        before, after = (cases(side[place]) if place in side else {} for side in (old, new))
        shifts: list[tuple[dict[str, Any], drift.Sides]] = []
        alike = True
        if place in old and place in new:
            drifts[place], alike = _drift(old[place], new[place])
            changes = store.changed_conditions(
                old[place]._manifest, new[place]._manifest, _HARMLESS
            )
            differences |= dict.fromkeys(changes)
        for name, either in (before | after).items():
            a, b = before.get(name), after.get(name)
            row = ({"report": place} if place else {}) | either.axes
            row |= {"old_s": a and a.median_s, "new_s": b and b.median_s}
            if ending := _unmatched(a, b):
                row["verdict"], row["reason"] = ending
            elif a and b:
                shifts.append((row, (a.trials, b.trials)))
            rows.append(row)
        pending.append((place, alike, shifts))
        same_machine, total = same_machine and alike, total + len(shifts)
    if all(row.get("verdict") in ("added", "missing") for row in rows):
        raise InputError("The two runs have no measured case in common: names or axes differ.")
    for place, alike, shifts in pending:
        if shifts:
            changed = drift.shifts([sides for _, sides in shifts], drifts[place], alike, total)
            for (row, _), found in zip(shifts, changed, strict=True):
                row["change"] = math.expm1(found.value)
                if ends := found.bounds:
                    row["change_low"], row["change_high"] = (math.expm1(min(e, 50)) for e in ends)
                row["verdict"], row["reason"] = _verdict(found, percent)
    labels = (
        case for side in (old, new) for run in side.values() for case in run._manifest["cases"]
    )
    axes = ["report"] * any(old | new) + list(
        dict.fromkeys(name for case in labels for name in case)
    )
    return Diff(rows, axes, percent, list(differences), drifts, same_machine)
