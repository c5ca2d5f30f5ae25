"""Times the GPU's own work apart from the launching of it.

A kernel that only waits *holds* the stream, while the host queues the calls behind it. When it
ends, they run back to back between two events. The host's clock meanwhile gives the launching.
The idea is nvbench's. This hold ends by itself, so a call that waits for the GPU can't hang.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.machine.devices import Cuda

# A hold lasts so many times the expected launching, plus so many seconds. The later ones are
# tried if it ended too soon, and the last outlasts a time slice that the host may have lost.
_HOLDS = ((1.25, 1e-4), (2.5, 2e-3), (2.5, 3e-2))
# The mean of this many readings of nothing is the time that two events take by themselves. Events
# tick in steps of up to a microsecond, so any one reading, or the least, is off by part of a step.
_EMPTY_READINGS = 32
_MAX_EMPTY_SPREAD_S = 2.1e-6  # a reading that exceeds the least by more was disturbed


@dataclass
class Reading:
    """Seconds for one call, in each phase."""

    device: Sample
    host: Sample
    rest: Sample  # from the last launch until every GPU is idle
    held: bool = True  # if not, `device` includes waiting for the host


class DeviceClock:
    def __init__(self, watch: Stopwatch, gpu: Cuda, launch_s: Sequence[float] = ()) -> None:
        """`launch_s` is about how long the launching of one call takes, in each phase."""
        self._watch = watch
        self._gpu = gpu
        self._phases = len(watch.workload.phases or ()) or 1
        self._events_s = 0.0
        empty = [self._read_nothing() for _ in range(_EMPTY_READINGS)]
        self._events_s = fmean(s for s in empty if s <= min(empty) + _MAX_EMPTY_SPREAD_S)
        self._launch_s = launch_s or self.read_unheld(1).host

    def read(self, loops: int) -> Reading | None:
        """None if no hold outlasts the launching, as when the call waits for the GPU."""
        calls = 1 if self._watch.times_every_call else loops  # between two events
        for factor, extra_s in _HOLDS:
            holds = [factor * calls * seconds + extra_s for seconds in self._launch_s]
            if (reading := self._read(loops, holds)).held:
                return reading
        return None

    def read_unheld(self, loops: int) -> Reading:
        return self._read(loops, [0.0] * self._phases)

    def _read(self, loops: int, holds: Sequence[float]) -> Reading:
        reading = Reading([0.0] * self._phases, [0.0] * self._phases, [0.0] * self._phases)
        self._watch.make_calls(loops, lambda i: self._stretch(reading, i, holds[i], loops))
        return reading

    def _read_nothing(self) -> float:
        reading = Reading([0.0], [0.0], [0.0])
        with self._stretch(reading, 0, _HOLDS[0][1], 1):
            pass
        return reading.device[0]

    @contextlib.contextmanager
    def _stretch(self, into: Reading, phase: int, hold_s: float, loops: int) -> Iterator[None]:
        """Times the block's launches and their work, and adds one call's share to a reading."""
        gpu, clock = self._gpu, self._watch.clock
        gpu.synchronize()
        if hold_s:
            gpu.hold(hold_s)
        start = gpu.mark()
        began = clock()
        yield
        launched = clock()
        end = gpu.mark()
        into.held &= not start.query()
        gpu.synchronize()
        into.rest[phase] += (clock() - launched) / loops
        into.host[phase] += (launched - began) / loops
        into.device[phase] += max(0.0, start.elapsed_time(end) / 1e3 - self._events_s) / loops


def response_time(gpu: Cuda, clock: Callable[[], float]) -> float:
    """How long an empty kernel takes to come back. That is long if others have the GPU."""
    gpu.synchronize()
    start = clock()
    gpu.hold(0)
    gpu.synchronize()
    return clock() - start
