"""Detects work that a workload's threads and child processes do after a call has returned.

Those threads and processes are called *helpers* here.
"""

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

# A workload that holds one of these may use threads or processes that existed before its set-up.
_CHANNELS = (
    *(threading.Thread, multiprocessing.process.BaseProcess, subprocess.Popen),
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue),
)
# Compiling starts threads of these modules, which wake now and then without doing any work.
_HOUSEKEEPING_MODULES = ("tqdm.", "torch._inductor.")
# The system updates other threads' CPU time only at its ticks, so a reading must span a tick.
_READING_S = 0.02
# No pool's threads spin for longer than this after their last work.
_MAX_SPINNING_S = 0.3
# A helper that a call has waited for is asleep again within this time.
_SETTLING_S = 0.002
# Until it is asleep, it uses less than this much CPU time.
_SETTLING_CPU_S = 0.0005
# The helpers are watched for twice a call's time, within these limits.
_PAUSE_LIMITS_S = (0.1, 1.0)

Helper = tuple[int, int]  # the id of a process, and of a thread in it


def spinning_s() -> float:
    """Return how long this process's other threads stay busy, as OpenBLAS's do for 0.1 s."""
    start = time.perf_counter()
    for busy_readings in range(round(_MAX_SPINNING_S / _READING_S)):
        before = time.process_time()
        time.sleep(_READING_S)
        if time.process_time() - before < _READING_S / 2:
            return time.perf_counter() - start if busy_readings else 0.0
    return _MAX_SPINNING_S


def running_helpers() -> set[Helper]:
    """Return the other Python threads, and the threads of child processes.

    torch.compile's own threads and processes are left out, because they do not run the workload.
    """
    own = psutil.Process()
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    helpers = {(own.pid, t.native_id or 0) for t in others if not _is_housekeeping(t)}
    for pid in child_processes():
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(pid)
            if "compile_worker" not in " ".join(child.cmdline()):
                threads = [t.id for t in child.threads()] if sys.platform == "linux" else [0]
                helpers |= {(pid, thread) for thread in threads}
    return helpers


def _is_housekeeping(thread: threading.Thread) -> bool:
    code = getattr(thread, "_target", None) or type(thread)
    return str(getattr(code, "__module__", "")).startswith(_HOUSEKEEPING_MODULES)


def runs_ahead(
    call: Callable[[], Any], call_s: float, older: set[Helper], held: Iterable[Any]
) -> bool:
    """Return whether helpers work between calls, as a DataLoader's do to fill its queue.

    `older` are the helpers that existed before the set-up, and `held` are all the objects that the
    workload reaches.
    """
    helpers = running_helpers()
    if not any(issubclass(type(value), _CHANNELS) for value in held):
        helpers -= older
    if not helpers:
        return False
    if not has_schedstat():  # their activity can't be read, so assume that they work
        return True
    call()
    cpu_at_return_s, _ = _activity(helpers)
    time.sleep(_SETTLING_S)
    cpu_s, starts = _activity(helpers)
    shortest_s, longest_s = _PAUSE_LIMITS_S
    time.sleep(min(max(2 * call_s, shortest_s), longest_s))
    return _activity(helpers) != (cpu_s, starts) or cpu_s - cpu_at_return_s > _SETTLING_CPU_S


def _activity(helpers: Iterable[Helper]) -> tuple[float, int]:
    """Return the helpers' CPU time so far, and how often they were given a core."""
    running_ns = starts = 0
    for process, thread in helpers:
        with contextlib.suppress(OSError, IndexError):
            numbers = Path(f"/proc/{process}/task/{thread}/schedstat").read_text().split()
            running_ns += int(numbers[0])
            starts += int(numbers[2])
    return running_ns / 1e9, starts
