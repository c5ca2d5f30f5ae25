"""Takes a round's samples on the wall clock or the GPU's clock, and reads the GPU's state."""

from statistics import fmean

from benchlib.calls.durations import rounded
from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.machine.devices import Cuda
from benchlib.results.records import BothClocks, GpuState, HeldSampling
from benchlib.timing.cuda.clock import DeviceClock
from benchlib.timing.cuda.monitor import GpuMonitor
from benchlib.timing.cuda.use import refusal

# The other clock is read after these turns. They are the same for all variants, so that the
# readings can be paired. They are few, so that most of a round is spent on the compared clock.
_TURNS_ON_BOTH_CLOCKS = frozenset({0, 2, 6, 14})


class GpuSampler:
    def __init__(
        self, watch: Stopwatch, gpu: Cuda, held: HeldSampling | None, on_device: bool
    ) -> None:
        """Create the sampler. With `on_device`, the GPU's clock is the compared one.

        `held` says how to queue calls behind a hold, which is a waiting kernel (see `clock.py`). It
        is None if the GPU's clock cannot time the case.
        """
        self.on_device = on_device
        self._watch = watch
        self._device_clock = DeviceClock(watch, gpu, held.launch_s) if held else None
        self._held_loops = held.loops if held else 0
        self._both = BothClocks()
        self._monitor = GpuMonitor(gpu, watch.clock)

    def sample(self, loops: int) -> Sample:
        if not self.on_device:
            return self._watch.sample(loops)
        assert self._device_clock is not None
        totals = [0.0] * (len(self._watch.workload.phases or ()) or 1)
        # The stream's queue has room for only a limited number of calls behind one hold.
        for done in range(0, loops, self._held_loops):
            calls = min(self._held_loops, loops - done)
            if (reading := self._device_clock.read(calls)) is None:
                raise refusal("waits")
            totals = [total + calls * s for total, s in zip(totals, reading.device, strict=True)]
        return [total / loops for total in totals]

    def after_turn(self, turn: int, samples: list[Sample], loops: int) -> None:
        self._monitor.after_turn()
        if turn not in _TURNS_ON_BOTH_CLOCKS or self._device_clock is None:
            return
        wall = [self._watch.sample(loops)] if self.on_device else samples
        if reading := self._device_clock.read(self._held_loops):
            self._both.turns.append(turn)
            self._both.wall_s.append(rounded(fmean(map(sum, wall))))
            self._both.device_s.append(rounded(sum(reading.device)))
            self._both.host_s.append(rounded(sum(reading.host)))

    def finish(self) -> tuple[GpuState, BothClocks | None]:
        return self._monitor.state(), self._both if self._both.turns else None
