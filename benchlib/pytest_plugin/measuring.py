"""Measures one benchmark, alone or against a revision. Each gives a small run of its own."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch

from benchlib.progress import Progress
from benchlib.results.manifest import Manifest
from benchlib.results.records import Pilot, Record, Round, Trial
from benchlib.results.store import History
from benchlib.spec.workload import Given, Workload
from benchlib.timing.measurement import run_measurement
from benchlib.timing.meeting import Guest, Party, meet
from benchlib.timing.request import check_request

BASELINE, CANDIDATE = 0, 1  # the cases of a pair


class Measured(NamedTuple):
    records: list[Record]
    manifest: Manifest | None = None  # None if nothing has gone through the instrument


def alone(workload: Workload) -> Measured:
    request = check_request({"test": Given(workload)}, [{}], threads=torch.get_num_threads())
    manifest, history = run_measurement(request, None, False, Progress(False), lambda _: None)
    return Measured(history.records, manifest)


def single_call(seconds: float) -> Measured:
    trial = Trial(case=0, loops=1, seconds=[seconds], turns=[0])
    pilot = Pilot(case=0, first_call_s=seconds)
    return Measured([pilot, Round(number=0, trials=[trial], place="caller")])


def absent(case: int) -> Pilot:
    reason = "This side does not have the benchmark."
    return Pilot(case=case, status="unsupported", reason=reason, is_absent=True)


def without_baseline(workload: Workload, failure: str, only_call_s: float | None) -> Measured:
    """For a benchmark that is new, or whose test has that failure in the revision."""
    own = alone(workload) if only_call_s is None else single_call(only_call_s)
    baseline = Pilot(case=BASELINE, status="error", reason=failure) if failure else absent(BASELINE)
    return own._replace(records=[baseline, *(shifted(each, CANDIDATE) for each in own.records)])


def shifted(record: Any, offset: int) -> Any:
    """Returns the record with its cases' numbers raised by `offset`."""
    if isinstance(record, Pilot) and record.check.reference is not None:
        check = replace(record.check, reference=record.check.reference + offset)
        record = replace(record, check=check)
    for name in ("trials", "profiles"):
        if hasattr(record, name):
            parts = [shifted(part, offset) for part in getattr(record, name)]
            return replace(record, **{name: parts})
    return replace(record, case=record.case + offset)


class Pair:
    """A benchmark at whose fixture both pytest processes are waiting."""

    def __init__(self, revision: Guest, workload: Workload, margin: float, timeout: float) -> None:
        self._revision, self._workload = revision, workload
        self._settings = {"margin": margin, "margin_timeout": timeout, "explain": True}

    def measure(self, has_changed_test: bool, is_repeatable: Callable[[], bool]) -> Measured:
        """Other outputs are a mismatch only if nothing but the compared code can be the cause."""
        manifest, history = self._take_turns(check=True)
        obstacle: Literal["not repeatable", "not comparable", "changed test"] | None = None
        statuses = {history.status(case) for case in (BASELINE, CANDIDATE)}
        if "mismatch" in statuses and has_changed_test:
            obstacle = "changed test"
        elif "mismatch" in statuses or history.pilots[CANDIDATE].check.is_undecided:
            obstacle = None if "mismatch" in statuses and is_repeatable() else "not repeatable"
        elif "error" in statuses:  # if the work itself raises, it will do so again
            obstacle = "not comparable"
        if obstacle:
            manifest, history = self._take_turns(check=False)
            for pilot in history.pilots.values():
                pilot.check.reference = BASELINE
            history.pilots[CANDIDATE].check.obstacle = obstacle
        history.pilots[CANDIDATE].sources.has_changed_test = has_changed_test
        return Measured(history.records, manifest)

    def _take_turns(self, check: bool) -> tuple[Manifest, History]:
        with contextlib.closing(Party(self._workload)) as own:
            return _meet(self._revision, own, check=check, **self._settings)


def outputs_agree(first: Guest, second: Guest) -> bool:
    _, history = _meet(first, second, rounds=1, seconds=0.05)
    return history.status(CANDIDATE) == "ok" and not history.pilots[CANDIDATE].check.is_undecided


def _meet(baseline: Guest, candidate: Guest, **settings: Any) -> tuple[Manifest, History]:
    placeholder = {"test": Given(Workload(int))}  # each party puts in its own workload
    cases = [{"side": BASELINE}, {"side": CANDIDATE}]
    threads = torch.get_num_threads()
    request = check_request(placeholder, cases, compare="side", threads=threads, **settings)
    return run_measurement(
        replace(request, explains_all=False),
        None,
        False,
        Progress(False),
        lambda _: None,
        choose=lambda request, scratch, _: meet([baseline, candidate], request, scratch),
    )
