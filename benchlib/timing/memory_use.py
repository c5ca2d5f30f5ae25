"""Measures a case's memory use. That slows a process, so nothing is timed there afterwards."""

import contextlib
import importlib
from collections.abc import Sequence

from benchlib.calls.backward import BackwardStopwatch
from benchlib.calls.prepared import Feeding
from benchlib.machine.memory import LIBRARIES_WITH_ARENAS, CudaMeter
from benchlib.results.records import MemoryUse, Pilot
from benchlib.spec.workload import Workload
from benchlib.timing.side import Side
from benchlib.values.reach import reach, reached_by_calls


def measure_memory(side: Side, pilot: Pilot, libraries: Sequence[str]) -> MemoryUse:
    """Return the case's peak and held memory.

    `libraries` are the modules that the pilots imported. They are imported first, so that their
    memory does not count.
    """
    for module in libraries:
        with contextlib.suppress(Exception):
            importlib.import_module(module)
    if pilot.process.changes_given:
        side.protect_given_objects()
    reach(side.code)  # if the set-up came pickled, its arrays must exist before the first reading
    if (meter := side.device.open_memory_meter()) is None:
        return MemoryUse(obstacle="no meter")
    meter.release_workspace()  # in a shared process, an earlier side may have allocated one
    # The caller's arrays are allocated already, but they count for a workload that uses them.
    other_bytes = meter.held() - pilot.process.given_bytes

    case = side.build(Feeding())
    case.is_checked = False
    if case.feed and pilot.signs.changed_inputs:
        # The copies from which changed arguments are restored are not the workload's.
        held_bytes = meter.held()
        case.feed.changed = set(pilot.signs.changed_inputs)
        case.feed.watch(case.feed.get(case.feed.first))
        other_bytes += meter.held() - held_bytes
    case.call()
    if case.workload.reset:
        case.workload.reset()
    held_bytes = meter.held() - other_bytes
    peak_bytes = meter.peak(case.watch.call)
    watch = case.watch
    saved_bytes = watch.saved_bytes(meter.held) if isinstance(watch, BackwardStopwatch) else None

    # The child processes of torch.compile only compile, so their memory does not matter.
    if meter.misses_other_processes() and not pilot.compilation.graphs:
        return MemoryUse(obstacle="child processes")
    if isinstance(meter, CudaMeter) and _uses_another_gpu_library(case.workload):
        return MemoryUse(obstacle="own arena")
    workspace_bytes = meter.release_workspace()
    held_bytes = max(0, held_bytes - (workspace_bytes or 0))
    return MemoryUse(
        peak_bytes=peak_bytes,
        held_bytes=held_bytes,
        saved_bytes=saved_bytes,
        workspace_bytes=workspace_bytes,
    )


def _uses_another_gpu_library(workload: Workload) -> bool:
    modules = {str(type(value).__module__) for value in reached_by_calls(workload)}
    return any(module.startswith(LIBRARIES_WITH_ARENAS) for module in modules)
