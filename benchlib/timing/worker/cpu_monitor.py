"""The CPU's speed and the scheduler's wait, recorded for each trial.

With these, the analysis can tell slower code from a slower or busier machine.
"""

import contextlib
import operator
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from benchlib.timing.worker.warmup import lower_quartile

# This takes about 40 µs, which is enough to time.
_PACE_LOOP_STEPS = 1000
# At this interval it takes 1% of a round, and a round still has a dozen readings.
_PACE_INTERVAL_S = 0.004
# A thread takes part in the work if it is active for this share of the busiest thread's time.
_ACTIVE_SHARE = 0.03
# A turn is calm if no thread has waited for a core for more than this share of it.
# Even on an idle machine, a thread may wait a millisecond for the runner to fall asleep.
_CALM_SHARE = 0.05


def _time_fixed_loop() -> float:
    """The work is the same whatever the libraries' versions, and it leaves the caches alone."""
    start = time.perf_counter()
    for number in range(_PACE_LOOP_STEPS):
        number * number
    return time.perf_counter() - start


class _ThreadTimes(NamedTuple):
    running_s: float = 0.0
    waiting_s: float = 0.0  # ready to run, but without a core


def _read_times(path: str) -> _ThreadTimes:
    with open(path, "rb", 0) as file:  # noqa: PTH123
        running, waiting = map(int, file.read().split()[:2])
    return _ThreadTimes(running / 1e9, waiting / 1e9)


def _times_by_thread() -> dict[str, _ThreadTimes]:
    """Only Linux tells."""
    times = {}
    with contextlib.suppress(OSError, ValueError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            times[thread] = _read_times(f"/proc/self/task/{thread}/schedstat")
    return times


def own_wait_s() -> float:
    """How long the calling thread has waited for a core so far."""
    with contextlib.suppress(OSError, ValueError):
        return _read_times("/proc/thread-self/schedstat").waiting_s
    return 0.0


class CpuMonitor:
    """Covers the time from its creation on."""

    def __init__(self) -> None:
        self._at_start = _times_by_thread()
        self._paces = [min(_time_fixed_loop() for _ in range(3))]  # the first runs are cold
        self._start = time.perf_counter()
        self._pace_due_at = self._start
        self.was_calm = True  # in the last turn
        self._turns_s = 0.0
        self._waits_in_turns: dict[str, float] = defaultdict(float)

    def measure_pace_if_due(self) -> None:
        if (now := time.perf_counter()) >= self._pace_due_at:
            self._pace_due_at = now + _PACE_INTERVAL_S
            self._paces.append(_time_fixed_loop())

    def pace_s(self) -> float:
        """The typical time of the fixed loop."""
        return lower_quartile(self._paces)

    @contextlib.contextmanager
    def during_turn(self) -> Iterator[None]:
        """For a process that is suspended between its turns: only these count for the wait."""
        before, start = _times_by_thread(), time.perf_counter()
        yield
        turn_s = time.perf_counter() - start
        self._turns_s += turn_s
        self.was_calm = True
        for thread, times in _times_by_thread().items():
            waited_s = times.waiting_s - before.get(thread, _ThreadTimes()).waiting_s
            self._waits_in_turns[thread] += waited_s
            self.was_calm &= waited_s <= _CALM_SHARE * turn_s

    def waiting_share(self) -> float | None:
        """The largest share of the time for which one thread waited for a core."""
        if self._turns_s:
            waits, elapsed_s = list(self._waits_in_turns.values()), self._turns_s
        else:
            waits = [times.waiting_s for times in self._since_start()]
            elapsed_s = time.perf_counter() - self._start
        return min(1.0, round(max(waits) / elapsed_s, 3)) if waits else None

    def active_threads(self) -> int | None:
        """How many threads have worked or spun."""
        active = [sum(times) for times in self._since_start()]
        return sum(seconds >= _ACTIVE_SHARE * max(active) for seconds in active) or None

    def _since_start(self) -> list[_ThreadTimes]:
        return [
            _ThreadTimes(*map(operator.sub, times, self._at_start.get(thread, _ThreadTimes())))
            for thread, times in _times_by_thread().items()
        ]
