"""`benchlib diff`: matches the cases of two stored runs or sweeps, and judges each one."""

import math
import os
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.results import store
from benchlib.results.gpu import typical_sm_mhz
from benchlib.results.manifest import conditions, describe_changes
from benchlib.results.records import FAILURES
from benchlib.results.row import BUSY_MACHINE, CaseResult
from benchlib.results.run_data import RunData
from benchlib.results.stats.costs import Trials
from benchlib.results.stats.drift import Change, Timing, estimate_changes, measure_drift
from benchlib.results.stats.verdicts import is_no_slower, verdict
from benchlib.spec.cases import Case

# From the most urgent to the least.
DiffVerdict = Literal[
    "newly failing",
    "slower",
    "newly unsupported",
    "unfinished",
    "inconclusive",
    "faster",
    "missing",
    "added",
    "newly working",
    "still failing",
    "same",
    "unsupported",
]
CaseKey = tuple[tuple[str, str], ...]
Sweep = dict[str, RunData]  # by folder, such as "lstm/quick"; a single run is under ""

DEFAULT_PERCENT = 5.0
# These settings affect how precisely a time is measured, but not what is timed.
_HARMLESS_SETTINGS = (
    *("rounds", "seconds", "precision", "timeout", "memory", "ceilings", "check"),
    *("fresh_processes", "explain", "margin", "margin_timeout"),
)
FAILING_VERDICTS: tuple[DiffVerdict, ...] = (
    "slower",
    "newly failing",
    "newly unsupported",
    "unfinished",
)
_MACHINE_FACTS = ("cpu", "instructions", "gpu")


class StoredCase(NamedTuple):
    """A case in one run."""

    result: CaseResult
    trials: Trials

    @property
    def timing(self) -> Timing:
        paces = {number: trial.pace_s for number, trial in self.trials.items() if trial.pace_s}
        return Timing(self.result.costs, paces)


class _Pair(NamedTuple):
    """A case that both runs have timed."""

    old: StoredCase
    new: StoredCase


@dataclass
class CaseDiff:
    """How one case differs between two runs.

    `change` is new time / old time − 1, corrected for any change in the machine's speed. `old_s`
    and `new_s` are the runs' own `mean_s`, without that correction.
    """

    axes: Case  # in a sweep, the first axis is "report"
    old_s: float | None
    new_s: float | None
    verdict: DiffVerdict = "inconclusive"
    reason: str = ""
    change: float | None = None
    change_low: float | None = None
    change_high: float | None = None
    unjudged: bool = False  # whether it could hide a slowdown beyond the threshold
    rounds_needed: int | None = None  # the rounds that each run would need for a verdict


@dataclass(frozen=True)
class Diff:
    cases: list[CaseDiff]
    axes: list[str]
    percent: float
    differences: list[str]  # in hardware, software and settings
    drifts: list[float | None]  # for each pair of runs, as `measure_drift` gives it
    same_machine: bool
    on_gpu: bool = False
    gpu_mhz: tuple[float, float] | None = None  # the typical clock in the old and the new runs
    partial: tuple[str, ...] = ()  # contains "old" or "new" if that run was stopped early

    @property
    def failed(self) -> bool:
        return any(case.verdict in FAILING_VERDICTS for case in self.cases)

    @property
    def is_fully_judged(self) -> bool:
        """Return whether some times were compared, and no case could hide a slowdown."""
        return not self.unjudged and any(case.change is not None for case in self.cases)

    @property
    def unjudged(self) -> list[CaseDiff]:
        return [case for case in self.cases if case.unjudged]


def load_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Load one run, or all the runs in a folder that `benchlib run` wrote."""
    path = expand_user(folder)
    if path.is_file() and path.name in (store.MANIFEST, store.TRIALS, "report.html", "index.html"):
        path = path.parent
    folders = {"": path}
    if not (path / store.MANIFEST).exists():
        below = [file.parent for file in sorted(path.glob(f"*/*/{store.MANIFEST}"))]
        if below:
            folders = {found.relative_to(path).as_posix(): found for found in below}
    return {name: RunData(*store.read_run(found), found) for name, found in folders.items()}


def case_key(axes: Case) -> CaseKey:
    """Return a key that identifies a case across runs.

    The order of the axes is ignored, and 32.0 equals 32.
    """
    whole = {k: int(v) for k, v in axes.items() if isinstance(v, float) and v.is_integer()}
    return tuple(sorted((name, repr(value)) for name, value in (axes | whole).items()))


def stored_cases(run: RunData) -> dict[CaseKey, StoredCase]:
    return {
        case_key(result.axes): StoredCase(result, run.history.good_trials(case))
        for case, result in enumerate(run.results)
    }


def diff(old: Sweep, new: Sweep, percent: float = DEFAULT_PERCENT) -> Diff:
    """Match the cases of two sweeps, and judge each one's change.

    A case is `slower` or `faster` if its whole confidence interval lies beyond `percent`.
    """
    if not 0 <= percent < math.inf:
        raise InputError(f"The threshold must be a percentage from 0 up, not {percent}.")
    if len(old) == len(new) == 1:  # two single runs are compared whatever their names
        old, new = ({"": next(iter(sweep.values()))} for sweep in (old, new))
    matched = {name: _match(name, old.get(name), new.get(name)) for name in old | new}
    cases = [case for pairs in matched.values() for case, _ in pairs]
    if not any(_share_a_case(old[name], new[name]) for name in old.keys() & new.keys()):
        raise InputError("The two runs have no measured case in common: names or axes differ.")

    all_pairs = [pair for pairs in matched.values() for _, pair in pairs if pair]
    differences: list[str] = []
    drifts = []
    all_on_same_machine = True
    for name in (name for name in old if name in new):
        before, after = conditions(old[name].manifest), conditions(new[name].manifest)
        if before["clock"] != after["clock"]:
            raise InputError(
                f"The old run read the {before['clock']} clock and the new one the "
                f"{after['clock']} clock, so their times can't be compared."
            )
        differences += describe_changes(before, after, _HARMLESS_SETTINGS)
        same_machine = all(before.get(fact) == after.get(fact) for fact in _MACHINE_FACTS)
        all_on_same_machine &= same_machine
        # The pace is the time of a fixed Python loop. It says nothing about a GPU, and the loop
        # differs between versions of Python and of the stored format.
        same_loop = before.get("python") == after.get("python") and (
            old[name].manifest["format"] == new[name].manifest["format"]
        )
        timed = [(case, pair) for case, pair in matched[name] if pair]
        timings = [(pair.old.timing, pair.new.timing) for _, pair in timed]
        has_pace = same_machine and same_loop and after.get("device") == "cpu"
        drift = measure_drift(timings) if has_pace else None
        drifts.append(drift)
        changes = estimate_changes(timings, drift, same_machine) if timed else []
        for (case, pair), change in zip(timed, changes, strict=True):
            widened = _allow_for_gpu_clock(change, pair) if same_machine else change
            _judge(case, _allow_for_waiting(widened, pair), pair, percent / 100, len(all_pairs))

    sweeps = {"old": old, "new": new}
    partial = tuple(side for side in sweeps if any(r.unfinished for r in sweeps[side].values()))
    return Diff(
        cases=cases,
        axes=_axes(old, new),
        percent=percent,
        differences=list(dict.fromkeys(differences)),
        drifts=drifts,
        same_machine=all_on_same_machine,
        on_gpu=any(run.is_on_gpu for run in new.values()),
        gpu_mhz=_gpu_mhz(all_pairs),
        partial=partial,
    )


def _gpu_mhz(pairs: list[_Pair]) -> tuple[float, float] | None:
    old = typical_sm_mhz([trial for pair in pairs for trial in pair.old.trials.values()])
    new = typical_sm_mhz([trial for pair in pairs for trial in pair.new.trials.values()])
    return (old, new) if old and new else None


def _allow_for_gpu_clock(change: Change, pair: _Pair) -> Change:
    """Widen the bounds by as much as a change of the GPU's clock frequency could explain."""
    if (mhz := _gpu_mhz([pair])) is None:
        return change
    old_mhz, new_mhz = mhz
    slowdown = math.log(old_mhz / new_mhz)
    return change.allowing(slowdown=slowdown, speedup=-slowdown)


def _allow_for_waiting(change: Change, pair: _Pair) -> Change:
    """Widen the bounds by the waiting time in disturbed turns that were not repeated."""

    def waiting(side: StoredCase) -> float:
        trials = side.trials.values()
        return fmean(t.disturbed.get(turn, 0) for t in trials for turn in t.counted(t.turns))

    return change.allowing(slowdown=waiting(pair.new), speedup=waiting(pair.old))


def _share_a_case(old: RunData, new: RunData) -> bool:
    keys = set(map(case_key, old.manifest["cases"]))
    return any(case_key(axes) in keys for axes in new.manifest["cases"])


def _match(
    report: str, old: RunData | None, new: RunData | None
) -> list[tuple[CaseDiff, _Pair | None]]:
    """Return every case of either run, with its pair of results if both runs have timed it."""
    old_cases, new_cases = (stored_cases(run) if run else {} for run in (old, new))
    pairs: list[tuple[CaseDiff, _Pair | None]] = []
    for key, either in (old_cases | new_cases).items():
        before = old_cases[key].result if key in old_cases else None
        after = new_cases[key].result if key in new_cases else None
        case = CaseDiff(
            axes=({"report": report} if report else {}) | either.result.axes,
            old_s=before.mean_s if before else None,
            new_s=after.mean_s if after else None,
        )
        if before and after and before.status == after.status == "ok":
            pairs.append((case, _Pair(old_cases[key], new_cases[key])))
        else:
            case.verdict, case.reason = _verdict_without_times(before, after)
            if new is None:  # a sweep that was killed has no folder for its later configs
                case.verdict = "unfinished"
                case.reason = "The new folder has no results for this config."
            was_stopped = after is not None and before is not None and before.status == "pending"
            case.unjudged = was_stopped or case.verdict in ("missing", "still failing")
            pairs.append((case, None))
    return pairs


def _verdict_without_times(
    old: CaseResult | None, new: CaseResult | None
) -> tuple[DiffVerdict, str]:
    """Return the verdict and the reason for a case that lacks a time in at least one run."""
    if new is None:
        return "missing", ""
    if new.status == "pending":
        return "unfinished", "The new run stopped before it."
    cause = "" if new.status == "ok" else f"{new.status}: {new.reason}"
    if old is None or old.status == "pending":
        return "added", cause
    if new.status in FAILURES:
        return ("still failing" if old.status in FAILURES else "newly failing"), cause
    if new.status == "unsupported":
        return ("newly unsupported" if old.status == "ok" else "unsupported"), new.reason
    return "newly working", ""


def _judge(case: CaseDiff, change: Change, pair: _Pair, margin: float, cases: int) -> None:
    """Fill in the case's change and verdict. The bounds hold for `cases` cases at once."""
    speedup = change.speedup(cases)
    case.change = 1 / speedup.value - 1
    if speedup.low is None or speedup.high is None:
        case.reason = "One round gives no interval."
        case.unjudged = True
        return
    case.change_low, case.change_high = 1 / speedup.high - 1, 1 / speedup.low - 1
    if any(note.kind == BUSY_MACHINE for side in pair for note in side.result.notes):
        case.reason = "Its threads waited for cores."
        case.unjudged = True
        return

    def is_decided(change: Change) -> bool:
        # A slow case is no more likely to pass among many cases than alone, so passing needs no
        # correction for multiple comparisons.
        is_slower = verdict(change.speedup(cases), margin) == "slower"
        return is_slower or is_no_slower(change.speedup(1), margin)

    case.verdict = verdict(speedup, margin)
    case.unjudged = not is_decided(change)
    if case.unjudged:
        case.rounds_needed = next(
            (c.rounds for c in change.with_more_rounds() if is_decided(c)), None
        )


def _axes(old: Sweep, new: Sweep) -> list[str]:
    runs = [*old.values(), *new.values()]
    names = dict.fromkeys(name for run in runs for case in run.manifest["cases"] for name in case)
    is_sweep = any(folder != "" for folder in old | new)
    return ["report", *names] if is_sweep else list(names)
