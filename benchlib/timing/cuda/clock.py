"""Times the GPU's own work separately from the time that the host needs to launch it.

A kernel that only waits *holds* the stream, while the host queues the calls behind it. When that
kernel ends, the calls run back to back between two events. Meanwhile, the host's clock measures the
launch time. The idea comes from nvbench. The hold here ends by itself, so a call that waits for the
GPU cannot hang.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.machine.devices import Cuda

# Each pair is a factor on the expected launch time, and extra seconds. The next pair is tried if a
# hold ended too soon. The last one outlasts a time slice that the host may have lost.
_HOLDS = ((1.25, 1e-4), (2.5, 2e-3), (2.5, 3e-2))
# The overhead of two events is the mean of this many empty readings. Events tick in steps of up to
# a microsecond, so a single reading or the minimum would be off by part of a step.
_EMPTY_READINGS = 32
_MAX_EMPTY_SPREAD_S = 2.1e-6  # a reading further above the minimum was disturbed


@dataclass
class Reading:
    """Seconds for one call, in each phase."""

    device: Sample
    host: Sample
    rest: Sample  # from the last launch until every GPU is idle
    held: bool = True  # if not, `device` includes waiting for the host


class DeviceClock:
    def __init__(self, watch: Stopwatch, gpu: Cuda, launch_s: Sequence[float] = ()) -> None:
        """Calibrate the clock. `launch_s` is the approximate launch time of each phase."""
        self._watch = watch
        self._gpu = gpu
        self._phases = len(watch.workload.phases or ()) or 1
        self._events_s = 0.0
        empty = [self._read_nothing() for _ in range(_EMPTY_READINGS)]
        self._events_s = fmean(s for s in empty if s <= min(empty) + _MAX_EMPTY_SPREAD_S)
        self._launch_s = launch_s or self.read_unheld(1).host

    def read(self, loops: int) -> Reading | None:
        """Time `loops` calls behind a hold.

        Return None if every hold ended before the launches did, as when the call waits for the GPU.
        """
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
        """Time the block's launches and their GPU work, and add the time per call to `into`."""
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
    """Return the round-trip time of an empty kernel. It is long if others are using the GPU."""
    gpu.synchronize()
    start = clock()
    gpu.hold(0)
    gpu.synchronize()
    return clock() - start
