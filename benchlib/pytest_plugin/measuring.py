"""Measures a single benchmark. Each one gives a small run, whose cases are numbered from 0."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from benchlib.progress import Progress
from benchlib.results.manifest import Manifest
from benchlib.results.records import Pilot, Record, Round, Trial
from benchlib.results.store import History
from benchlib.spec.workload import Given, Workload
from benchlib.timing.measurement import PlaceChooser, run_measurement
from benchlib.timing.placement import choose_place
from benchlib.timing.request import Request, check_request

BASELINE, CANDIDATE = 0, 1  # the cases of a pair


class Measured(NamedTuple):
    records: list[Record]
    manifest: Manifest | None = None  # None if only the test's own call was timed

    def history(self) -> History:
        history = History()
        for record in self.records:
            history.add(record)
        return history


def alone(workload: Workload, only_call_s: float | None) -> Measured:
    """Measure a workload by itself, or record `only_call_s` if it must not be called again."""
    if only_call_s is not None:
        trial = Trial(case=0, loops=1, seconds=[only_call_s], turns=[0])
        return Measured([Pilot(case=0), Round(number=0, trials=[trial], place="caller")])
    request = check_request({"test": Given(workload)}, [{}], threads=torch.get_num_threads())
    manifest, history = run(request)
    return Measured(history.records, manifest)


def absent(case: int) -> Pilot:
    reason = "This side does not have the benchmark."
    return Pilot(case=case, status="unsupported", reason=reason, is_absent=True)


def without_baseline(workload: Workload, failure: str, only_call_s: float | None) -> Measured:
    """Measure a benchmark that is new, or whose test fails in the revision with `failure`."""
    own = alone(workload, only_call_s)
    baseline = Pilot(case=BASELINE, status="error", reason=failure) if failure else absent(BASELINE)
    return own._replace(records=[baseline, *(shifted(each, CANDIDATE) for each in own.records)])


def shifted(record: Any, offset: int) -> Any:
    """Return the record with `offset` added to its case numbers."""
    if isinstance(record, Pilot) and record.check.reference is not None:
        check = replace(record.check, reference=record.check.reference + offset)
        record = replace(record, check=check)
    for name in ("trials", "profiles"):
        if hasattr(record, name):
            parts = [shifted(part, offset) for part in getattr(record, name)]
            return replace(record, **{name: parts})
    return replace(record, case=record.case + offset)


def run(request: Request, choose: PlaceChooser = choose_place) -> tuple[Manifest, History]:
    return run_measurement(request, None, False, Progress(False), lambda _: None, choose=choose)
