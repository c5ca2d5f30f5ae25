"""Records the GPU's state during a trial, so that slower code can be told from a slower GPU."""

import math
from collections.abc import Callable
from statistics import fmean, median

from benchlib.machine.devices import Cuda
from benchlib.results.records import GpuState
from benchlib.timing.cuda.clock import response_time

# The driver updates its figures no more often than this, and asking it takes time.
_READING_INTERVAL_S = 0.02
# An idle GPU responds within tens of microseconds. Another process occupies it for a time slice of
# one or two milliseconds.
_DELAYED_RESPONSE_S = 3e-4
_TEST_KERNELS = 8  # after each turn


class GpuMonitor:
    def __init__(self, gpu: Cuda, clock: Callable[[], float]) -> None:
        self._gpu = gpu
        self._sensors = gpu.sensors  # opening NVML takes too long to happen between two samples
        self._clock = clock
        self._delayed: list[bool] = []
        self._sm_mhz: list[int] = []
        self._throttle_reasons: set[str] = set()
        self._read_at = -math.inf

    def after_turn(self) -> None:
        """Read the GPU's clock rate and response time, before being idle changes them."""
        if self._clock() - self._read_at >= _READING_INTERVAL_S:
            if sm_mhz := self._sensors.sm_mhz():
                self._sm_mhz.append(sm_mhz)
            self._throttle_reasons |= self._sensors.throttle_reasons()
            self._read_at = self._clock()
        for _ in range(_TEST_KERNELS):
            self._delayed.append(response_time(self._gpu, self._clock) > _DELAYED_RESPONSE_S)

    def state(self) -> GpuState:
        sensors = self._sensors
        return GpuState(
            sm_mhz=median(self._sm_mhz) if self._sm_mhz else None,
            max_sm_mhz=sensors.max_sm_mhz(),
            memory_mhz=sensors.memory_mhz(),
            throttle_reasons=sorted(self._throttle_reasons),
            temperature_c=sensors.temperature_c(),
            power_limit_w=sensors.power_limit_w(),
            other_processes=sensors.other_processes(),
            delayed_share=round(fmean(self._delayed or [0]), 3),
            is_exclusive=sensors.is_exclusive(),
        )
