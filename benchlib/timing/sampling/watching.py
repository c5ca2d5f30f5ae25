"""A pilot watches a workload's first samples, for a warm-up, a trend or a cycle."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean, median

from benchlib.timing.sampling import cycles
from benchlib.timing.sampling.disturbance import WaitMeter
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.sampling.warmup import STEADY_FACTOR, lower_quartile, size_samples
from benchlib.timing.spec.records import Warmup, is_crowded

# A pilot watches this many samples: enough to show a warm-up of several tens of calls.
PILOT_SAMPLES = 64
# Warm-ups last for a number of calls, so this many samples do if they hold this many calls.
_FEWEST_PILOT_SAMPLES = 16
_MANY_CALLS = 256
# On a noisy machine, times are steady within this many typical steps between two samples.
_STEADY_STEPS = 2
# A machine's own speed falls by up to this factor, so a start that is less quick is no warm-up.
_MACHINE_FACTOR = 2
# The median of this many samples ignores one or two outliers.
_STEADY_WINDOW = 5
# In a trend, each quarter of the samples differs from the last by more than this factor.
_TREND_STEP = 1.01
# To see whether a slow call recurs, a pilot may watch this many times as long.
_CYCLE_WATCH_FACTOR = 4


class _Samples:
    """The samples that a pilot has taken so far."""

    def __init__(self, watch: Stopwatch, meter: WaitMeter) -> None:
        self._watch, self._meter = watch, meter
        meter.start()
        start = watch.clock()
        self.loops, call_s = size_samples(watch, 0)
        self.times = [call_s]
        self.waits = [meter.disturbed_share(watch.clock() - start)]  # as a share of each time
        self.calls = [watch.calls]  # how many have been made by the end of each

    def add(self) -> None:
        self._meter.start()
        self.times.append(call_s := sum(self._watch.sample(self.loops)))
        self.waits.append(self._meter.disturbed_share(self.loops * call_s))
        self.calls.append(self._watch.calls)

    def has_time(self, deadline: float) -> bool:
        """Whether one more sample would end before the deadline."""
        return self._watch.clock() + self.loops * self.times[-1] < deadline

    def own_times(self, first: int, threads: int) -> list[float]:
        """The times from that sample on, less all that their threads' waits could have added."""
        least, samples = min(self.times), zip(self.times, self.waits, strict=True)
        return [max(least, time * (1 - threads * wait)) for time, wait in samples][first:]


def watch_warmup(watch: Stopwatch, seconds: float, meter: WaitMeter) -> tuple[Warmup, bool]:
    """Watches for about `seconds` at most, and tells too whether the process was crowded.

    That is longer than a round's warm-up, because a slow plateau looks steady at first.
    """
    start, seen = watch.clock(), _Samples(watch, meter)
    while len(seen.times) < PILOT_SAMPLES and seen.has_time(start + seconds):
        seen.add()
        if watch.calls >= _MANY_CALLS and _has_been_steady(seen.times):
            break
    first, trend = _first_steady_sample(seen.times), _trend(seen.times)
    count, threads = len(seen.times), meter.active_threads() or 1
    was_crowded = is_crowded(seen.times, seen.waits)
    while not trend and cycles.may_show_a_cycle(seen.own_times(first, threads), seen.loops, count):
        if not seen.has_time(start + _CYCLE_WATCH_FACTOR * seconds):
            break
        seen.add()

    own_times = seen.own_times(first, threads)
    cycle_calls = 0 if trend else cycles.cycle_calls(own_times, seen.loops)
    warmup = Warmup(
        call_s=lower_quartile(seen.times[first:]),
        calls=seen.calls[first - 1] if first else 0,
        trend=trend,
        cycle_calls=cycle_calls,
        cycle_s=cycle_calls * fmean(own_times),
        # One thread's wait is known exactly. With several, a slow call can hide among their waits.
        may_hide_a_cycle=was_crowded and threads > 1 and not cycle_calls,
    )
    return warmup, was_crowded


def _has_been_steady(times: Sequence[float]) -> bool:
    """Whether enough samples have shown no warm-up and no trend."""
    if len(times) % _FEWEST_PILOT_SAMPLES:
        return False
    return _first_steady_sample(times) < len(times) // 4 and not _trend(times)


def _first_steady_sample(times: Sequence[float]) -> int:
    """The index at which the times first hold the level of their last quarter."""
    if len(times) < 4:
        return 0
    final = median(times[-max(2, len(times) // 4) :])
    lowest, highest = final / _MACHINE_FACTOR, final * _steady_factor(times)
    for index, value in enumerate(times):
        if value <= highest and lowest <= median(times[index : index + _STEADY_WINDOW]) <= highest:
            return index
    return 0


def _steady_factor(times: Sequence[float]) -> float:
    """Steps of a steady rise or fall cancel here, so that they don't pass for noise."""
    steps = [math.log(max(new, 1e-12) / max(old, 1e-12)) for old, new in itertools.pairwise(times)]
    drift = median(steps)
    return max(STEADY_FACTOR, math.exp(_STEADY_STEPS * median(abs(s - drift) for s in steps)))


def _trend(times: Sequence[float]) -> int:
    """+1 if each quarter of the times is slower than the last, −1 if faster, and otherwise 0."""
    if (size := len(times) // 4) < 2:
        return 0
    levels = [median(times[i * size : (i + 1) * size]) for i in range(4)]
    if _rises(levels, factor := _steady_factor(times)):
        return 1
    return -1 if _rises(levels[::-1], factor) else 0


def _rises(levels: list[float], factor: float) -> bool:
    at_every_step = all(new > old * _TREND_STEP for old, new in itertools.pairwise(levels))
    return at_every_step and levels[-1] > levels[0] * factor
