"""Finds work that goes on between a workload's calls, as a DataLoader's does, and its steady state.

Such work would fill its queue during the other variants' turns, and use their cores.
"""

import contextlib
import math
import multiprocessing.process
import multiprocessing.queues
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil

from benchlib.timing.sampling.disturbance import child_processes
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.sampling.warmup import SAMPLE_S
from benchlib.timing.spec.records import Warmup

# A workload that holds one of these may use threads or processes that were there before it.
_CHANNELS = (
    *(threading.Thread, multiprocessing.process.BaseProcess, subprocess.Popen),
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue),
)
# A helper that the call has waited for is asleep again after this time, and needs less CPU time.
_SETTLING_S = 0.002
_SETTLING_CPU_S = 0.0005
# The helpers are watched for twice a call's time, within these limits.
_MIN_PAUSE_S = 0.1
_MAX_PAUSE_S = 1.0
# Workers deliver in bursts. A multiple of this many calls holds whole bursts of most sizes.
_STRETCH_CALLS = 12
# Slow calls get fewer, to fit this time.
_MAX_STRETCH_S = 2.0

Helper = tuple[int, int]  # the id of a process, and of a thread in it


def running_helpers() -> set[Helper]:
    """The other Python threads, and the threads of child processes but torch.compile's."""
    own = psutil.Process()
    others = (t for t in threading.enumerate() if t is not threading.current_thread())
    helpers = {(own.pid, thread.native_id or 0) for thread in others}
    for pid in (
        child_processes() if sys.platform != "win32" else [c.pid for c in own.children(True)]
    ):
        with contextlib.suppress(psutil.Error):
            if "compile_worker" not in " ".join((child := psutil.Process(pid)).cmdline()):
                threads = [t.id for t in child.threads()] if sys.platform == "linux" else [0]
                helpers |= {(pid, thread) for thread in threads}
    return helpers


def runs_ahead(watch: Stopwatch, call_s: float, older: set[Helper], held: Iterable[Any]) -> bool:
    """`older` are the helpers from before the set-up, and `held` all that the workload reaches."""
    may_use_older = any(issubclass(type(value), _CHANNELS) for value in held)
    if not (helpers := running_helpers() - (set() if may_use_older else older)):
        return False
    if sys.platform != "linux":  # nothing tells whether they sleep
        return True
    watch.call()
    at_return = _activity(helpers)
    time.sleep(_SETTLING_S)
    settled = _activity(helpers)
    time.sleep(min(max(2 * call_s, _MIN_PAUSE_S), _MAX_PAUSE_S))
    return _activity(helpers) != settled or settled[0] - at_return[0] > _SETTLING_CPU_S


def _activity(helpers: Iterable[Helper]) -> tuple[float, int]:
    """Their CPU time so far, and how often they were given a core."""
    running_ns = starts = 0
    for process, thread in helpers:
        with contextlib.suppress(OSError, IndexError):
            numbers = Path(f"/proc/{process}/task/{thread}/schedstat").read_text().split()
            running_ns, starts = running_ns + int(numbers[0]), starts + int(numbers[2])
    return running_ns / 1e9, starts


def watch_steady_state(watch: Stopwatch, call_s: float, seconds: float) -> Warmup:
    """Calls without a pause. The first half of the time uses up what was done ahead."""
    loops, mean_s = math.ceil(SAMPLE_S / max(call_s, 1e-9)), call_s
    for _ in range(2):
        deadline, times = watch.clock() + seconds / 2, [sum(watch.sample(loops))]
        while watch.clock() < deadline:
            times.append(sum(watch.sample(loops)))
        mean_s = sum(times) / len(times)
    calls = max(2, min(_STRETCH_CALLS, int(_MAX_STRETCH_S / mean_s)))
    return Warmup(
        call_s=mean_s, mean_s=mean_s, cycle_calls=calls, cycle_s=calls * mean_s, runs_ahead=True
    )
