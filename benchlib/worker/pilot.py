"""A case's untimed first run: checks its output, sizes its memory and scouts its warm-up."""

import math
import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from benchlib.spec.cases import label
from benchlib.spec.records import COLUMNS, Pilot
from benchlib.spec.workload import AMOUNTS, Workload
from benchlib.worker import compiling
from benchlib.worker.memory import open_meter
from benchlib.worker.outputs import Snapshot, agreement, snapshot
from benchlib.worker.placement import settle
from benchlib.worker.state import effective_flags
from benchlib.worker.timing import Stopwatch
from benchlib.worker.warmup import scout


@dataclass(frozen=True)
class PilotOrders:
    scout_s: float
    memory: bool = False
    details: bool = False
    save_to: Path | None = None  # the baseline leaves its output here
    check_against: Path | None = None


def fly_pilot(
    case: int, set_up: Callable[[], Stopwatch], device: str, orders: PilotOrders
) -> Pilot:
    pilot = Pilot(case=case)
    meter = open_meter(device) if orders.memory else None
    if orders.memory and meter is None:
        pilot.warnings.append("Peak memory is measured only for CUDA, and for the CPU on Linux.")
    held_before = meter.held() if meter else 0

    at_start = compiling.activity()
    start = time.perf_counter()
    watch = set_up()
    pilot.setup_s = time.perf_counter() - start
    workload = watch.workload
    after_setup = compiling.activity()
    sample, output = watch.call()
    first_call = compiling.activity() - after_setup
    compiling.require_graph(compiling.activity() - at_start)
    pilot.first_call_s = sum(sample)
    settle()
    pilot.flags = effective_flags()

    kept = None
    if orders.save_to or orders.check_against:
        kept = snapshot(workload.output() if workload.output else output)
    del output

    if meter:
        _check(pilot, workload, kept, orders)
        del kept
        if workload.reset:
            workload.reset()
        pilot.held_bytes = max(0, meter.held() - held_before)
        start = time.perf_counter()
        pilot.peak_bytes = meter.peak(watch.call)
        pilot.call_s = time.perf_counter() - start
    else:
        # Before the check, whose temporaries would retune the allocator.
        found = scout(watch, orders.scout_s)
        pilot.call_s, pilot.warmup_calls = found.call_s, found.warmup_calls
        pilot.drift = found.drift
        _check(pilot, workload, kept, orders)
    compiling.record(pilot, first_call, compiling.activity() - at_start)
    if orders.details:
        _describe(pilot, workload)
    return pilot


def _describe(pilot: Pilot, workload: Workload) -> None:
    if workload.details:
        pilot.details = _plain(workload.details())
    pilot.dtype = workload.dtype
    if workload.compile_s is not None:
        pilot.compile_s = workload.compile_s
    for name in AMOUNTS:
        amount = getattr(workload, name)
        if (amount := amount() if callable(amount) else amount) is not None:
            setattr(pilot, name, float(amount))


def _check(pilot: Pilot, workload: Workload, kept: Snapshot | None, orders: PilotOrders) -> None:
    """Leaves the baseline's output for the others, or holds this one against it."""
    if orders.save_to:
        with orders.save_to.open("wb") as file:
            cloudpickle.dump((kept, workload.rtol, workload.atol), file)
    if orders.check_against and kept is not None:
        with orders.check_against.open("rb") as file:
            expected, rtol, atol = pickle.load(file)
        found = agreement(
            expected,
            kept,
            # The less precise of the two decides, whichever is the baseline.
            max((value for value in (rtol, workload.rtol) if value is not None), default=None),
            max((value for value in (atol, workload.atol) if value is not None), default=None),
        )
        pilot.max_error = _finite(found.max_error)
        pilot.relative_error = _finite(found.relative_error)
        if found.problem:
            pilot.status, pilot.reason = "mismatch", found.problem
        elif not found.informative:
            pilot.warnings.append(
                "The outputs hold only None, zeros, inf or NaN, so their agreement shows little. "
                "Return the computed result."
            )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _plain(details: Mapping[str, Any]) -> dict[str, Any]:
    if taken := COLUMNS & details.keys():
        raise ValueError(f"Workload: a detail can't be named {min(taken)!r}.")
    return {
        str(name): _finite(value) if isinstance(value, float) else label(value)
        for name, value in details.items()
    }
