"""The regression gate: matches the cases of two stored runs or sweeps, and judges each one."""

import math
import os
from dataclasses import dataclass, replace
from statistics import median
from typing import Literal

from benchlib.errors import InputError
from benchlib.files import expand_user
from benchlib.timing import store
from benchlib.timing.analysis.drift import Change, Drift, TrialPair, estimate_changes, measure_drift
from benchlib.timing.analysis.gpu import typical_sm_mhz
from benchlib.timing.analysis.run_data import RunData
from benchlib.timing.analysis.stats import mean_over_rounds
from benchlib.timing.spec.cases import Case
from benchlib.timing.spec.manifest import conditions, describe_changes
from benchlib.timing.spec.records import FAILURES, Trial
from benchlib.timing.store.history import CaseStatus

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
# These settings decide how precisely a time is known, and not what is timed.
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
# A bound from very few rounds can be so large that its exponential would overflow.
_MAX_LOG_BOUND = 50


@dataclass(frozen=True)
class StoredCase:
    """A case in one run."""

    axes: Case
    status: CaseStatus
    reason: str
    trials: list[Trial]

    @property
    def median_s(self) -> float | None:
        if self.status != "ok":
            return None
        return mean_over_rounds([median(trial.seconds) for trial in self.trials]).value


@dataclass
class CaseDiff:
    """`change` is new time / old time − 1, at an equal speed of the machine.

    It rests on each round's tenth percentile, while `old_s` and `new_s` are the runs' `median_s`.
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
    rounds_needed: int | None = None  # in each run, to judge it


@dataclass(frozen=True)
class Diff:
    cases: list[CaseDiff]
    axes: list[str]
    percent: float
    differences: list[str]  # in hardware, software and settings
    drifts: list[Drift]  # one for each pair of runs
    same_machine: bool
    on_gpu: bool = False
    gpu_mhz: tuple[float, float] | None = None  # the typical clock in the old and the new runs
    partial: tuple[str, ...] = ()  # "old" and "new", where a run was stopped before its end

    @property
    def failed(self) -> bool:
        return any(case.verdict in FAILING_VERDICTS for case in self.cases)

    @property
    def unjudged(self) -> list[CaseDiff]:
        return [case for case in self.cases if case.unjudged]


def load_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Opens one run, or all the runs in a folder that `benchlib run` wrote."""
    path = expand_user(folder)
    if path.is_file() and path.name in (store.MANIFEST, store.TRIALS, "report.html", "index.html"):
        path = path.parent
    below = [] if (path / store.MANIFEST).exists() else sorted(path.glob(f"*/*/{store.MANIFEST}"))
    folders = {file.parent.relative_to(path).as_posix(): file.parent for file in below}
    return {name: RunData(*store.read_run(f), f) for name, f in (folders or {"": path}).items()}


def case_key(axes: Case) -> CaseKey:
    """Identifies a case across runs: the order of axes does not count, and 32.0 equals 32."""
    whole = {k: int(v) for k, v in axes.items() if isinstance(v, float) and v.is_integer()}
    return tuple(sorted((name, repr(value)) for name, value in (axes | whole).items()))


def stored_cases(run: RunData) -> dict[CaseKey, StoredCase]:
    history, cases = run._history, {}
    for case, axes in enumerate(run._manifest["cases"]):
        status = history.status(case)
        reason = "" if status == "pending" else history.latest[case].reason
        trials = list(history.good_trials(case).values())
        cases[case_key(axes)] = StoredCase(axes, status, reason, trials)
    return cases


def diff(old: Sweep, new: Sweep, percent: float = DEFAULT_PERCENT) -> Diff:
    """A case is `slower` or `faster` if it surely changed by more than `percent`."""
    if not 0 <= percent < math.inf:
        raise InputError(f"The threshold must be a percentage from 0 up, not {percent}.")
    if len(old) == len(new) == 1:  # two single runs are compared whatever their names
        old, new = ({"": next(iter(sweep.values()))} for sweep in (old, new))
    matched = {name: _match(name, old.get(name), new.get(name)) for name in old | new}
    cases = [case for pairs in matched.values() for case, _ in pairs]
    if not any(_share_a_case(old[name], new[name]) for name in old.keys() & new.keys()):
        raise InputError("The two runs have no measured case in common: names or axes differ.")

    total_timed = sum(trials is not None for pairs in matched.values() for _, trials in pairs)
    differences: list[str] = []
    drifts, all_on_same_machine = [], True
    for name in (name for name in old if name in new):
        before, after = conditions(old[name]._manifest), conditions(new[name]._manifest)
        if before["clock"] != after["clock"]:
            raise InputError(
                f"The old run read the {before['clock']} clock and the new one the "
                f"{after['clock']} clock, so their times can't be compared."
            )
        differences += describe_changes(before, after, _HARMLESS_SETTINGS)
        same_machine = all(before.get(fact) == after.get(fact) for fact in _MACHINE_FACTS)
        all_on_same_machine &= same_machine
        # The pace is the time of a Python loop, so it says nothing of a GPU or another Python.
        same_python = before.get("python") == after.get("python")
        drift = Drift()
        if same_machine and same_python and after.get("device") == "cpu":
            drift = measure_drift(old[name]._history.all_rounds, new[name]._history.all_rounds)
        drifts.append(drift)
        if timed := [(case, trials) for case, trials in matched[name] if trials is not None]:
            changes = estimate_changes([t for _, t in timed], drift, same_machine, total_timed)
            for (case, trials), change in zip(timed, changes, strict=True):
                _judge(case, _allow_for_gpu_clock(change, trials, same_machine), percent)

    differences = list(dict.fromkeys(differences))
    on_gpu = any(run._is_on_gpu for run in new.values())
    both = [trials for pairs in matched.values() for _, trials in pairs if trials]
    mhz = _gpu_mhz(TrialPair([t for p in both for t in p.old], [t for p in both for t in p.new]))
    sweeps = {"old": old, "new": new}
    partial = tuple(side for side in sweeps if any(r._unfinished for r in sweeps[side].values()))
    facts = differences, drifts, all_on_same_machine, on_gpu, mhz, partial
    return Diff(cases, _axes(old, new), percent, *facts)


def _gpu_mhz(trials: TrialPair) -> tuple[float, float] | None:
    old, new = map(typical_sm_mhz, trials)
    return (old, new) if old and new else None


def _allow_for_gpu_clock(change: Change, trials: TrialPair, same_machine: bool) -> Change:
    """Widens the bounds by all that a change of the GPU's clock could explain."""
    if not same_machine or change.bounds is None or (mhz := _gpu_mhz(trials)) is None:
        return change
    slowdown, (low, high) = math.log(mhz[0] / mhz[1]), change.bounds
    below, above = max(0.0, slowdown), max(0.0, -slowdown)
    return replace(
        change,
        bounds=(low - below, high + above),
        own_high=change.own_high + above,
        allowance=(change.allowance[0] + below, change.allowance[1] + above),
    )


def _share_a_case(old: RunData, new: RunData) -> bool:
    keys = set(map(case_key, old._manifest["cases"]))
    return any(case_key(axes) in keys for axes in new._manifest["cases"])


def _match(
    report: str, old: RunData | None, new: RunData | None
) -> list[tuple[CaseDiff, TrialPair | None]]:
    """Every case of either run. One with a time in both comes with its trials, to be judged."""
    old_cases, new_cases = (stored_cases(run) if run else {} for run in (old, new))
    pairs: list[tuple[CaseDiff, TrialPair | None]] = []
    for key, either in (old_cases | new_cases).items():
        before, after = old_cases.get(key), new_cases.get(key)
        case = CaseDiff(
            axes=({"report": report} if report else {}) | either.axes,
            old_s=before.median_s if before else None,
            new_s=after.median_s if after else None,
        )
        if before and after and before.status == after.status == "ok":
            pairs.append((case, TrialPair(before.trials, after.trials)))
        else:
            case.verdict, case.reason = _verdict_without_times(before, after)
            if new is None:  # a sweep that was killed has no folder for its later configs
                case.verdict, case.reason = "unfinished", "The new sweep lacks this report."
            was_stopped = after is not None and before is not None and before.status == "pending"
            case.unjudged = was_stopped or case.verdict in ("missing", "still failing")
            pairs.append((case, None))
    return pairs


def _verdict_without_times(
    old: StoredCase | None, new: StoredCase | None
) -> tuple[DiffVerdict, str]:
    """The verdict and the reason for a case that lacks a time in at least one run."""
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


def _judge(case: CaseDiff, change: Change, percent: float) -> None:
    """Fills in the change and the verdict, which stays `inconclusive` unless the bounds decide."""
    case.change = math.expm1(change.value)
    if change.bounds is None:
        case.reason, case.unjudged = "One round gives no interval.", True
        return
    low, high = change.bounds
    case.change_low, case.change_high = (math.expm1(min(b, _MAX_LOG_BOUND)) for b in (low, high))
    threshold = math.log1p(percent / 100)
    if change.crowded:
        case.reason = "Its threads waited for cores."
    elif low > threshold:
        case.verdict = "slower"
    elif high < -threshold:
        case.verdict = "faster"
    elif -threshold <= low and high <= threshold:
        case.verdict = "same"
    if case.verdict == "inconclusive" and (change.crowded or change.own_high > threshold):
        case.unjudged = True
        case.rounds_needed = None if change.crowded else change.rounds_to_decide(threshold)


def _axes(old: Sweep, new: Sweep) -> list[str]:
    runs = [*old.values(), *new.values()]
    names = dict.fromkeys(name for run in runs for case in run._manifest["cases"] for name in case)
    return ["report", *names] if any(old | new) else list(names)
