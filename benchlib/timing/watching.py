"""A pilot watches a workload's first calls, for their time, a warm-up and a recurring slow call."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median, median_low

from benchlib.calls.durations import LONG_CALL_S, lower_quartile
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.waits import WaitMeter
from benchlib.results.records import Warmup
from benchlib.results.stats.trends import trend_of

# A sample lasts about this long or more, which is far above the clock's resolution.
SAMPLE_S = 1e-3
# The watch ends after this many samples, or after a quarter of them once it has seen many calls.
_SAMPLES = 64
_MANY_CALLS = 256
# It also ends after this share of `seconds`, unless the workload has state.
_STATELESS_SHARE = 0.4
# To see a slow call come a third time, the watch may go on for this many times as long.
_CYCLE_FACTOR = 4
# A sample is slow if it takes this many times as long as a usual one.
_SLOW_FACTOR = 1.25
# Slow samples matter if they add this share to the cost.
_SMALLEST_SHARE = 0.02


class _Samples:
    def __init__(self, watch: Stopwatch, meter: WaitMeter) -> None:
        """Takes the first sample, with as many calls as it needs to be long enough."""
        self._watch, self._meter = watch, meter
        self._taken: list[tuple[float, float]] = []  # a call's time, and the share of waiting
        self.loops = 1
        elapsed_s = self.add()
        if elapsed_s < LONG_CALL_S:  # in a fork, most of that may have been page faults
            self._taken.clear()
            elapsed_s = self.add()
        while elapsed_s < SAMPLE_S / 2 and not watch.workload.singly:
            self.loops *= 2 if elapsed_s > SAMPLE_S / 16 else 8
            self._taken.clear()
            elapsed_s = self.add()
        self.earlier_calls = watch.calls - self.loops

    def add(self) -> float:
        """Returns the sample's wall time, which includes any reset."""
        self._meter.start()
        start = self._watch.clock()
        call_s = sum(self._watch.sample(self.loops))
        elapsed_s = self._watch.clock() - start
        self._taken.append((call_s, self._meter.disturbed_share(elapsed_s)))
        self.untimed_s = elapsed_s / self.loops - call_s
        return elapsed_s

    def times(self) -> list[float]:
        """Each sample's time for a call, less all that other work could have added to it."""
        threads = self._meter.active_threads() or 1
        least = min(call_s for call_s, _ in self._taken)
        return [max(least, call_s * (1 - threads * wait)) for call_s, wait in self._taken]

    def __len__(self) -> int:
        return len(self._taken)


def watch_calls(
    watch: Stopwatch, meter: WaitMeter, seconds: float, has_state: Callable[[], bool]
) -> Warmup:
    """Watches for a part of `seconds`, or for longer if a slow call may be about to recur.

    A workload that has state may count its calls. It is watched for all of `seconds`, and for up to
    twice as long if its calls are long.
    """
    start = watch.clock()
    samples = _Samples(watch, meter)
    while len(samples) < _SAMPLES and watch.clock() - start < _STATELESS_SHARE * seconds:
        if len(samples) >= _SAMPLES // 4 and watch.calls >= _MANY_CALLS:
            break
        samples.add()
    if has_state():
        while watch.clock() - start < (2 * seconds if len(samples) < _SAMPLES else seconds):
            samples.add()
    first, watched = _first_steady_sample(samples.times()), watch.calls // samples.loops + 1

    times = samples.times()[first:]
    # A very slow call must not use up the time for finding its own cycle.
    deadline = start + _CYCLE_FACTOR * (seconds + samples.loops * max(times))
    while len(samples) < _CYCLE_FACTOR * watched and watch.clock() < deadline:
        if not _may_show_a_cycle(times, longest=watched):
            break
        for _ in range(1 + len(samples) // 16):  # a look at many samples takes time
            samples.add()
        times = samples.times()[first:]
    return Warmup(
        call_s=lower_quartile(times),
        mean_s=fmean(times),
        untimed_s=max(0.0, samples.untimed_s) if watch.workload.reset else 0.0,
        calls=samples.earlier_calls + first * samples.loops if first else 0,
        trend=trend_of(samples.times()),
        cycle_calls=round(samples.loops * _cycle(times, tolerance=min(1, samples.loops - 1))),
    )


def _first_steady_sample(times: Sequence[float]) -> int:
    """The index at which the times first come down to the level of their last quarter."""
    highest = _SLOW_FACTOR * median_low(times[-max(2, len(times) // 4) :])
    for index, time in enumerate(times):
        if time <= highest and median(times[index : index + 5]) <= highest:
            return index
    return 0


def _slow_samples(times: Sequence[float]) -> Iterator[list[int]]:
    """Sets of samples, by index, that are nearer to the slowest one than to a usual one.

    The slowest may be a stall of the machine, so the next two also get to set the standard.
    """
    usual = lower_quartile(times)
    for standard in sorted(times, reverse=True)[:3]:
        limit = max(_SLOW_FACTOR * usual, (usual + standard) / 2)
        slow = [index for index, time in enumerate(times) if time > limit]
        if sum(times[index] - usual for index in slow) > _SMALLEST_SHARE * usual * len(times):
            yield slow


def _cycle(times: Sequence[float], tolerance: int) -> float:
    """The number of samples from one slow call to the next, or 0 if they come at no even gaps."""
    for slow in _slow_samples(times):
        gaps = [later - earlier for earlier, later in itertools.pairwise(slow)]
        usual_gap = median_low(gaps or [0])
        even = [gap for gap in gaps if abs(gap - usual_gap) <= tolerance]
        if usual_gap > 1 and len(even) >= 2 and len(even) > len(gaps) / 2:
            return fmean(even)
    return 0


def _may_show_a_cycle(times: Sequence[float], longest: int) -> bool:
    """Whether a slow sample has come lately, but too few have come to tell a cycle."""
    is_open = any(
        len(slow) < 5 and len(times) - slow[-1] <= longest for slow in _slow_samples(times)
    )
    return is_open and not _cycle(times, tolerance=1)
