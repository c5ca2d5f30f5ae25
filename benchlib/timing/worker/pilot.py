"""A case's first run: it checks the output, and measures either the memory or the warm-up."""

import math
import pickle
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from benchlib.timing.spec.cases import label
from benchlib.timing.spec.records import RESERVED_COLUMNS, Pilot
from benchlib.timing.spec.workload import AMOUNTS, Workload
from benchlib.timing.worker import compiling
from benchlib.timing.worker.devices import open_device
from benchlib.timing.worker.global_state import effective_flags
from benchlib.timing.worker.outputs import Snapshot, compare_outputs, snapshot
from benchlib.timing.worker.stopwatch import Stopwatch
from benchlib.timing.worker.threads import spread_threads
from benchlib.timing.worker.warmup import estimate_warmup


@dataclass(frozen=True)
class PilotOptions:
    warmup_watch_s: float  # the longest time to watch for a warm-up
    memory: bool = False  # measure memory in place of the warm-up
    details: bool = False  # also evaluate the Workload's details and amounts of work
    save_output_to: Path | None = None  # for the reference: where to leave its output
    check_output_against: Path | None = None  # for the other variants: that file


def run_pilot(
    case: int, build: Callable[[], Stopwatch], device: str, options: PilotOptions
) -> Pilot:
    """`build` runs the user's set-up."""
    pilot = Pilot(case=case)
    meter = open_device(device).open_memory_meter() if options.memory else None
    if options.memory and meter is None:
        pilot.warnings.append("Peak memory is measured only for CUDA, and for the CPU on Linux.")
    held_before = meter.held() if meter else 0

    compiled_at_start = compiling.activity()
    start = time.perf_counter()
    watch = build()
    pilot.setup_s = time.perf_counter() - start
    workload = watch.workload
    compiled_after_setup = compiling.activity()
    sample, output = watch.call()
    compiled_in_first_call = compiling.activity().since(compiled_after_setup)
    compiling.require_graph(compiling.activity().since(compiled_at_start))
    pilot.first_call_s = sum(sample)
    spread_threads()
    pilot.flags = effective_flags()

    first_output = None
    if options.save_output_to or options.check_output_against:
        first_output = snapshot(workload.output() if workload.output else output)
    del output

    if meter:
        _check_output(pilot, workload, first_output, options)
        del first_output  # it must not count as the workload's memory
        if workload.reset:
            workload.reset()
        pilot.held_bytes = max(0, meter.held() - held_before)
        start = time.perf_counter()
        pilot.peak_bytes = meter.peak(watch.call)
        pilot.call_s = time.perf_counter() - start
    else:
        # This comes before the check, whose temporary arrays would change the allocator's state.
        warmup = estimate_warmup(watch, options.warmup_watch_s)
        pilot.call_s, pilot.warmup_calls, pilot.trend = warmup.call_s, warmup.calls, warmup.trend
        _check_output(pilot, workload, first_output, options)
    compiling.record(pilot, compiled_in_first_call, compiling.activity().since(compiled_at_start))
    if options.details:
        _record_declared_work(pilot, workload)
    return pilot


def _record_declared_work(pilot: Pilot, workload: Workload) -> None:
    if workload.details:
        pilot.details = _storable(workload.details())
    pilot.dtype = workload.dtype
    if workload.compile_s is not None:
        pilot.compile_s = workload.compile_s
    for name in AMOUNTS:
        declared = getattr(workload, name)
        amount = declared() if callable(declared) else declared
        if amount is not None:
            setattr(pilot, name, float(amount))


def _check_output(
    pilot: Pilot, workload: Workload, output: Snapshot | None, options: PilotOptions
) -> None:
    """Saves the reference's output for the other variants, or compares this output with it."""
    if options.save_output_to:
        with options.save_output_to.open("wb") as file:
            cloudpickle.dump((output, workload.rtol, workload.atol), file)
    if options.check_output_against and output is not None:
        with options.check_output_against.open("rb") as file:
            expected, rtol, atol = pickle.load(file)
        agreement = compare_outputs(
            expected, output, _looser(rtol, workload.rtol), _looser(atol, workload.atol)
        )
        pilot.max_error = _finite_or_none(agreement.max_error)
        pilot.relative_error = _finite_or_none(agreement.relative_error)
        if agreement.problem:
            pilot.status, pilot.reason = "mismatch", agreement.problem
        elif not agreement.informative:
            pilot.warnings.append(
                "The outputs hold only None, zeros, inf or NaN, so their agreement shows little. "
                "Return the computed result."
            )


def _looser(*tolerances: float | None) -> float | None:
    """The less precise of two variants decides, whichever of them is the baseline."""
    return max((value for value in tolerances if value is not None), default=None)


def _finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _storable(details: Mapping[str, Any]) -> dict[str, Any]:
    if taken := RESERVED_COLUMNS & details.keys():
        raise ValueError(f"Workload: a detail can't be named {min(taken)!r}.")
    return {
        str(name): _finite_or_none(value) if isinstance(value, float) else label(value)
        for name, value in details.items()
    }
