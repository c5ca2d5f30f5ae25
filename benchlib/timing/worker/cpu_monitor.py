"""The CPU's speed and the scheduler's wait, recorded for each trial.

With these, the analysis can tell slower code from a slower or busier machine.
"""

import contextlib
import os
import time

from benchlib.timing.worker.warmup import lower_quartile

# This takes about 40 µs: enough to time, and little beside a sample of 1 ms.
_PACE_LOOP_STEPS = 1000


def _time_fixed_loop() -> float:
    """The work is the same whatever the libraries' versions, and it leaves the caches alone."""
    start = time.perf_counter()
    for number in range(_PACE_LOOP_STEPS):
        number * number
    return time.perf_counter() - start


def _waited_s_by_thread() -> dict[str, float]:
    """How long each thread has been ready to run but without a core. Only Linux tells."""
    waited = {}
    with contextlib.suppress(OSError, ValueError, IndexError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            with open(f"/proc/self/task/{thread}/schedstat", "rb") as file:  # noqa: PTH123
                waited[thread] = int(file.read().split()[1]) / 1e9
    return waited


class CpuMonitor:
    """Covers the time from its creation on."""

    def __init__(self) -> None:
        self._waited_at_start = _waited_s_by_thread()
        self._paces = [min(_time_fixed_loop() for _ in range(3))]  # the first runs are cold
        self._start = time.perf_counter()

    def measure_pace(self) -> None:
        self._paces.append(_time_fixed_loop())

    def pace_s(self) -> float:
        """The typical time of the fixed loop."""
        return lower_quartile(self._paces)

    def waiting_share(self) -> float | None:
        """The largest share of the time for which one thread waited for a core."""
        now = _waited_s_by_thread()
        waits = [now[thread] - self._waited_at_start.get(thread, 0) for thread in now]
        return round(max(waits) / (time.perf_counter() - self._start), 3) if waits else None
