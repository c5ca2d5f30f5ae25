"""Finds how many calls make a sample, and how many must pass before the time is steady."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from benchlib.timing.worker.heap import HeapGrowth
from benchlib.timing.worker.stopwatch import Stopwatch

# A sample lasts about this long: far above the clock's resolution, and below a time slice.
SAMPLE_S = 1e-3
# A sample of this share of the wanted length is close enough, and saves another try.
_CLOSE_ENOUGH = 0.6
# A longer round gets longer samples and not more of them, which keeps the stored files small.
_MAX_SAMPLES_PER_TRIAL = 200
# A sample is at least this many times as long as reading the clock, which then adds under 1%.
_SAMPLE_OVER_CLOCK = 100
# Sizing aims this much above that length, so that noise does not force another try.
_CLOCK_HEADROOM = 1.2
# The first samples are too short to trust, so the loop count grows by at most this factor a step.
_MAX_LOOP_GROWTH = 20
# A pilot watches this many samples: enough to show a warm-up of several tens of calls.
PILOT_SAMPLES = 64
# Warm-ups last for a number of calls, so this many samples do if they hold this many calls.
_FEWEST_PILOT_SAMPLES = 16
_MANY_CALLS = 256
# Times within this factor of each other count as steady, since noise moves them that much.
_STEADY_FACTOR = 1.05
# On a noisy machine, so do times within this many typical steps from one sample to the next.
_STEADY_STEPS = 2
# A machine's own speed falls by up to this factor, so a start that is less quick is no warm-up.
_MACHINE_FACTOR = 2
# The median of this many samples ignores one or two outliers.
_STEADY_WINDOW = 5
# In a trend, each quarter of the samples differs from the last by more than this factor.
_TREND_STEP = 1.01
# A sample of this many times the median holds a slow call, or a stall of the machine.
_SLOW_SAMPLE_FACTOR = 3
# If such samples add this share to the cost, every round should be long enough to hold some.
_SLOW_SAMPLE_SHARE = 0.25


class SampleSize(NamedTuple):
    loops: int  # calls in a sample
    call_s: float


@dataclass(frozen=True)
class WarmupEstimate:
    """What a pilot learns for the rounds."""

    call_s: float  # the time of one call after the warm-up
    calls: int  # how many calls pass before the time is steady
    trend: int  # +1 or -1 if the time was still rising or falling at the end
    slow_sample_every: int = 0  # 0 unless rare slow samples add much to the cost


def size_samples(watch: Stopwatch, round_s: float) -> SampleSize:
    """Raises the number of calls in a sample until the sample is long enough."""
    target_s = max(SAMPLE_S, round_s / _MAX_SAMPLES_PER_TRIAL)
    # If the clock is read around every call, no number of calls can hide its cost.
    least_s = 0 if watch.times_every_call else _SAMPLE_OVER_CLOCK * watch.overhead()
    loops = 1
    while True:
        start = watch.clock()
        call_s = sum(watch.sample(loops))
        # This includes any reset, so that a slow reset is not repeated a thousand times a sample.
        elapsed = max(watch.clock() - start, 1e-9)
        if watch.workload.singly or elapsed >= max(_CLOSE_ENOUGH * target_s, least_s):
            return SampleSize(loops, call_s)
        wanted = math.ceil(loops * max(target_s, _CLOCK_HEADROOM * least_s) / elapsed)
        loops = min(wanted, loops * _MAX_LOOP_GROWTH)


def warm_up(watch: Stopwatch, calls: int, round_s: float) -> SampleSize:
    """Makes at least that many calls, and more while they get faster, for up to half a round.

    Each round also waits for its own heap to stop growing. A pilot on a busy machine can miss
    that, and all the rounds would share its mistake.
    """
    heap = HeapGrowth()
    loops, call_s = size_samples(watch, round_s)
    while watch.calls < calls:
        call_s = sum(watch.sample(loops))
    deadline = watch.clock() + round_s / 2
    while watch.clock() + loops * call_s < deadline:
        previous, call_s = call_s, sum(watch.sample(loops))
        if call_s * _STEADY_FACTOR >= previous:
            break
    if heap.has_grown(loops * call_s):
        call_s = heap.wait_until_over(lambda: loops * sum(watch.sample(loops))) / loops
    if loops * call_s < SAMPLE_S / 2:  # a slow early call made the samples too short
        return size_samples(watch, round_s)
    return SampleSize(loops, call_s)


def estimate_warmup(
    watch: Stopwatch, seconds: float, waited_s: Callable[[], float] = float
) -> WarmupEstimate:
    """Watches for longer than a round does, because a slow plateau looks steady at first.

    `waited_s` tells how long this thread has waited for a core so far. Such a wait is no slow call.
    """
    deadline = watch.clock() + seconds
    loops, call_s = size_samples(watch, 0)
    times, own_times, calls_so_far = [call_s], [call_s], [watch.calls]
    while len(times) < PILOT_SAMPLES and watch.clock() + loops * times[-1] < deadline:
        waited_before_s = waited_s()
        times.append(sum(watch.sample(loops)))
        own_times.append(max(min(times), times[-1] - (waited_s() - waited_before_s) / loops))
        calls_so_far.append(watch.calls)
        if watch.calls >= _MANY_CALLS and _has_been_steady(times, own_times):
            break
    steady_from = _first_steady_sample(times)
    return WarmupEstimate(
        call_s=lower_quartile(times[steady_from:]),
        calls=calls_so_far[steady_from - 1] if steady_from else 0,
        trend=_trend(times),
        slow_sample_every=_slow_sample_every(own_times[steady_from:]),
    )


def _has_been_steady(times: Sequence[float], own_times: Sequence[float]) -> bool:
    """Whether enough samples have shown nothing that a longer watch would have to measure."""
    if len(times) % _FEWEST_PILOT_SAMPLES:
        return False
    is_level = _first_steady_sample(times) < len(times) // 4 and not _trend(times)
    return is_level and not _slow_sample_every(own_times)


def lower_quartile(times: Sequence[float]) -> float:
    """A typical time, which a burst of other work moves less than it moves the median."""
    return sorted(times)[len(times) // 4]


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
    return max(_STEADY_FACTOR, math.exp(_STEADY_STEPS * median(abs(s - drift) for s in steps)))


def _slow_sample_every(times: Sequence[float]) -> int:
    typical = median(times)
    added = [time - typical for time in times if time > _SLOW_SAMPLE_FACTOR * typical]
    matters = sum(added) > _SLOW_SAMPLE_SHARE * typical * len(times)
    return math.ceil(len(times) / len(added)) if matters else 0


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
