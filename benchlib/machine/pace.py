"""Measures the CPU's speed during a trial, so `diff` can tell slow code from a slow machine."""

import itertools
import time
from statistics import median

# The loop takes about 40 µs, which is long enough to time.
_LOOP_STEPS = 10_000
# At this interval the loop takes 1% of a round, and a round still has a dozen readings.
_INTERVAL_S = 0.004


def _time_fixed_loop() -> float:
    """Time a loop that has no bytecode and allocates nothing, so that no tracer can slow it."""
    start = time.perf_counter()
    sum(itertools.repeat(1, _LOOP_STEPS))
    return time.perf_counter() - start


class PaceGauge:
    def __init__(self) -> None:
        self._readings: list[float] = []
        self._due_at = 0.0

    def measure_if_due(self) -> None:
        if (now := time.perf_counter()) >= self._due_at:
            self._due_at = now + _INTERVAL_S
            if not self._readings:  # the first run is cold
                _time_fixed_loop()
            self._readings.append(_time_fixed_loop())

    def pace_s(self) -> float:
        """Return the median time of the fixed loop."""
        return median(self._readings)
