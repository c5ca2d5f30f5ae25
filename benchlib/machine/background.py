"""Finds what a workload's threads and child processes go on doing after a call has returned."""

import contextlib
import multiprocessing.process
import multiprocessing.queues
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import psutil

from benchlib.machine.waits import child_processes, has_schedstat

# A workload that holds one of these may use threads or processes that were there before it.
_CHANNELS = (
    *(threading.Thread, multiprocessing.process.BaseProcess, subprocess.Popen),
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue),
)
# Other threads' CPU time is counted at the system's ticks, so a look must outlast one of those.
_LOOK_S = 0.02
# No pool's threads spin for longer than this after their last work.
_MAX_SPINNING_S = 0.3
# A helper that the call has waited for is asleep again after this time, and needs less CPU time.
_SETTLING_S = 0.002
_SETTLING_CPU_S = 0.0005
# The helpers are watched for twice a call's time, within these limits.
_PAUSE_LIMITS_S = (0.1, 1.0)

Helper = tuple[int, int]  # the id of a process, and of a thread in it


def spinning_s() -> float:
    """How long this process's other threads go on working, as those of OpenBLAS do for 0.1 s."""
    start = time.perf_counter()
    for looks in range(round(_MAX_SPINNING_S / _LOOK_S)):
        before = time.process_time()
        time.sleep(_LOOK_S)
        if time.process_time() - before < _LOOK_S / 2:
            return time.perf_counter() - start if looks else 0.0
    return _MAX_SPINNING_S


def running_helpers() -> set[Helper]:
    """The other Python threads, and the threads of child processes but torch.compile's."""
    own = psutil.Process()
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    helpers = {(own.pid, thread.native_id or 0) for thread in others}
    for pid in child_processes():
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            if "compile_worker" not in " ".join(child.cmdline()):
                threads = [t.id for t in child.threads()] if sys.platform == "linux" else [0]
                helpers |= {(pid, thread) for thread in threads}
    return helpers


def runs_ahead(
    call: Callable[[], Any], call_s: float, older: set[Helper], held: Iterable[Any]
) -> bool:
    """Whether helpers work between the calls, as a DataLoader's do while they fill its queue.

    `older` are the helpers from before the set-up, and `held` is all that the workload reaches.
    """
    helpers = running_helpers()
    if not any(issubclass(type(value), _CHANNELS) for value in held):
        helpers -= older
    if not (helpers and has_schedstat()):  # without that, nothing tells whether they sleep
        return bool(helpers)
    call()
    at_return = _activity(helpers)
    time.sleep(_SETTLING_S)
    settled = _activity(helpers)
    time.sleep(min(max(2 * call_s, _PAUSE_LIMITS_S[0]), _PAUSE_LIMITS_S[1]))
    return _activity(helpers) != settled or settled[0] - at_return[0] > _SETTLING_CPU_S


def _activity(helpers: Iterable[Helper]) -> tuple[float, int]:
    """Their CPU time so far, and how often they were given a core."""
    running_ns = starts = 0
    for process, thread in helpers:
        with contextlib.suppress(OSError, IndexError):
            numbers = Path(f"/proc/{process}/task/{thread}/schedstat").read_text().split()
            running_ns += int(numbers[0])
            starts += int(numbers[2])
    return running_ns / 1e9, starts
