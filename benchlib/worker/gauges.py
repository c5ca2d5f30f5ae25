"""The machine's own state beside a trial, by which two runs can be told from two moods of it."""

import contextlib
import os
import time

from benchlib.worker.warmup import typical

_STEPS = 1000  # about 40 µs


def _yardstick() -> float:
    """The same work in every run, whatever the libraries' versions. It leaves the caches alone."""
    start = time.perf_counter()
    for number in range(_STEPS):
        number * number
    return time.perf_counter() - start


def _queued_s() -> dict[str, float]:
    """How long each thread has been ready to run, with no core to run on. Linux only."""
    found = {}
    with contextlib.suppress(OSError, ValueError, IndexError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            with open(f"/proc/self/task/{thread}/schedstat", "rb") as file:  # noqa: PTH123
                found[thread] = int(file.read().split()[1]) / 1e9
    return found


class Gauges:
    """Starts as it is made."""

    def __init__(self) -> None:
        self._queued = _queued_s()
        self._paces = [min(_yardstick() for _ in range(3))]
        self._start = time.perf_counter()

    def read(self) -> None:
        self._paces.append(_yardstick())

    def pace_s(self) -> float:
        return typical(self._paces)

    def waiting(self) -> float | None:
        """The largest share of the time that a thread waited for a core."""
        waits = [now - self._queued.get(thread, 0) for thread, now in _queued_s().items()]
        return round(max(waits) / (time.perf_counter() - self._start), 3) if waits else None
