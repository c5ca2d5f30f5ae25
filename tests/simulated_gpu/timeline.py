"""A GPU as a timeline: streams with queues and a cost for each launch, a clock, and neighbours.

Waiting moves the process's clock forward in place of sleeping. Once a GPU is open, that clock
otherwise counts only the thread's own CPU time, so no test depends on how busy the machine is.
"""

import collections
import fcntl
import json
import os
import random
import time

DEFAULTS = {
    "gpus": 1,
    "capability": [9, 0],
    "mhz": 2000,
    "tick_s": 0.512e-6,  # of the events' clock
    "kernels_profiled": True,  # CUPTI may withhold them
    "prefix": "GPU",  # of the UUID
    "throttle_bits": 0,
    "neighbours": 0,  # other processes with a context
    "busy": False,  # whether those compute
    "listed": True,  # whether NVML lists processes, which it may not in a container
    "exclusive": None,  # a file, whose lock stands for the only context
    "log": None,  # a file that gets a line for each context
}
MAX_MHZ = 2000
LAUNCH_S = 4e-6  # the host's time
LATENCY_S = 3e-6  # from a launch to its start on an idle GPU, and from there back to the host
EVENT_S = 2e-6
EMPTY_KERNEL_S = 1.5e-6
TIME_SLICE_S = 2e-3
QUEUE_LENGTH = 1024

_source, _offset = time.perf_counter, 0.0
_noise = random.Random()
contexts = {}  # by index: the settings under which it was opened
streams = []
kernel_log = collections.deque(maxlen=10_000)  # durations, for the profiler
fault = ""


def settings():
    return DEFAULTS | json.loads(os.environ.get("SIMULATED_GPU", "{}"))


def now():
    return _source() + _offset


def set_clock(moment):
    global _offset
    _offset = moment - _source()


def wait_until(moment):
    if fault:
        raise RuntimeError(fault)
    set_clock(max(now(), moment + LATENCY_S))


def open_context(index):
    global _source
    if index in contexts:
        return contexts[index]
    found = settings()
    if found["exclusive"]:
        try:
            lock = os.open(found["exclusive"], os.O_CREAT | os.O_RDWR)
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                "CUDA error: CUDA-capable device(s) is/are busy or unavailable"
            ) from None
    if found["log"]:
        with open(found["log"], "a") as file:  # noqa: PTH123
            print(os.getpid(), index, file=file)
    moment, _source = now(), time.thread_time
    set_clock(moment)
    contexts[index] = found
    return found


class Queue:
    """The work of one stream."""

    def __init__(self, index):
        self.index = index
        self.free_at = 0.0
        self._ends = collections.deque(maxlen=QUEUE_LENGTH)
        streams.append(self)

    def add(self, seconds):
        """Queues something that takes so long at the full clock. Returns when it will end."""
        found = open_context(self.index)
        if fault:
            raise RuntimeError(fault)
        if len(self._ends) == QUEUE_LENGTH:
            set_clock(max(now(), self._ends[0]))
        start = now() + LATENCY_S
        if found["busy"] and self.free_at < start:
            start += TIME_SLICE_S * _noise.random()
        self.free_at = max(start, self.free_at) + seconds * MAX_MHZ / found["mhz"]
        self._ends.append(self.free_at)
        return self.free_at

    def launch(self, work_s):
        set_clock(now() + LAUNCH_S)
        kernel_log.append(seconds := (EMPTY_KERNEL_S + work_s) * _noise.gauss(1, 0.002))
        self.add(seconds)


def synchronize(index):
    open_context(index)
    wait_until(max([now(), *(queue.free_at for queue in streams if queue.index == index)]))
