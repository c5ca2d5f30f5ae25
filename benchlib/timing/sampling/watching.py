"""A pilot watches a workload's first samples, for a warm-up, a trend or a cycle."""

import itertools
import math
from collections.abc import Sequence
from statistics import fmean, median, median_low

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
# To see whether a slow call recurs, a pilot may watch on for this many times as long.
_CYCLE_WATCH_FACTOR = 3
# A third slow call confirms a cycle, so the time of the first two must not end the watch.
_FREE_SLOW_SAMPLES = 2
# Samples of many calls are then made this many times shorter, to tell which call is the slow one.
_FINER_FACTOR = 32


class _Samples:
    """Samples that a pilot takes, of `loops` calls each."""

    def __init__(self, watch: Stopwatch, meter: WaitMeter, loops: int) -> None:
        self._watch, self._meter, self.loops = watch, meter, loops
        self.times: list[float] = []
        self.waits: list[float] = []  # the share of each that it spent waiting for a core
        self.calls: list[int] = []  # how many have been made by the end of each

    def add(self) -> None:
        self._meter.start()
        start = self._watch.clock()
        self.record(sum(self._watch.sample(self.loops)), start)

    def record(self, call_s: float, start: float) -> None:
        self.waits.append(self._meter.disturbed_share(self._watch.clock() - start))
        self.times.append(call_s)
        self.calls.append(self._watch.calls)

    def has_time(self, deadline: float) -> bool:
        """Whether one more typical sample would end before the deadline.

        The slowest few count as typical ones, or a very slow call would end the search for itself.
        """
        typical_s = lower_quartile(self.times)
        excess_s = sum(
            max(0, time - typical_s) for time in sorted(self.times)[-_FREE_SLOW_SAMPLES:]
        )
        return self._watch.clock() + self.loops * (typical_s - excess_s) < deadline

    def own_times(self, first: int, threads: int) -> list[float]:
        """The times from that sample on, less all that their threads' waits could have added."""
        least, samples = min(self.times), zip(self.times, self.waits, strict=True)
        return [max(least, time * (1 - threads * wait)) for time, wait in samples][first:]


def watch_warmup(watch: Stopwatch, seconds: float, meter: WaitMeter) -> tuple[Warmup, bool]:
    """Watches for up to `seconds`, or longer for a cycle. It also tells whether it was crowded.

    That is longer than a round's warm-up, because a slow plateau looks steady at first.
    """
    meter.start()
    start = watch.clock()
    loops, call_s = size_samples(watch, 0)
    seen = _Samples(watch, meter, loops)
    seen.record(call_s, start)
    while len(seen.times) < PILOT_SAMPLES and seen.has_time(start + seconds):
        seen.add()
        if watch.calls >= _MANY_CALLS and _has_been_steady(seen.times):
            break
    first, threads = _first_steady_sample(seen.times), meter.active_threads() or 1
    was_crowded = is_crowded(seen.times, seen.waits)
    times = seen.own_times(first, threads)
    warmup = Warmup(
        call_s=lower_quartile(times),
        calls=seen.calls[first - 1] if first else 0,
        mean_s=fmean(times),
        trend=_trend(seen.times),
    )

    if not warmup.trend and cycles.has_slow_samples(times):
        longest = loops * len(seen.times)
        if loops > 1:
            seen, first = _Samples(watch, meter, max(1, loops // _FINER_FACTOR)), 0
            seen.add()
        deadline = watch.clock() + _CYCLE_WATCH_FACTOR * seconds
        while cycles.may_show_a_cycle(seen.own_times(first, threads), seen.loops, longest):
            if not seen.has_time(deadline):
                break
            for _ in range(1 + len(seen.times) // 16):  # a look at many samples takes time
                seen.add()
        times = seen.own_times(first, threads)
        warmup.cycle_calls = cycles.cycle_calls(times, seen.loops)
        warmup.cycle_s = warmup.cycle_calls * fmean(times)
    # One thread's wait is known exactly. With several, a slow call can hide among their waits.
    warmup.may_hide_a_cycle = was_crowded and threads > 1 and not warmup.cycle_calls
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
    final = median_low(times[-max(2, len(times) // 4) :])
    lowest, highest = final / _MACHINE_FACTOR, final * _steady_factor(times)
    for index, value in enumerate(times):
        if value <= highest and lowest <= median(times[index : index + _STEADY_WINDOW]) <= highest:
            return index
    return 0


def _steady_factor(times: Sequence[float]) -> float:
    """The factor within which these times count as steady.

    Steps of a steady rise or fall cancel here, so that they don't pass for noise.
    """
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
