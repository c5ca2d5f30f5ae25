"""Times a workload's first calls in a pilot, and detects a warm-up or a recurring slow call."""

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
# Watching ends after `_SAMPLES` samples, or after a quarter of them if there have been
# `_MANY_CALLS` calls.
_SAMPLES = 64
_MANY_CALLS = 256
# It also ends after this share of `seconds`, unless the workload has state.
_STATELESS_SHARE = 0.4
# Watching may last this many times as long, in order to see a slow call a third time.
_CYCLE_FACTOR = 4
# A sample is slow if it takes this many times as long as a usual one.
_SLOW_FACTOR = 1.25
# Slow samples matter if they add this share to the cost.
_SMALLEST_SHARE = 0.02


class _Samples:
    def __init__(self, watch: Stopwatch, meter: WaitMeter) -> None:
        """Take the first sample, with enough calls to make it long enough to time."""
        self._watch, self._meter = watch, meter
        self._taken: list[tuple[float, float]] = []  # the time per call, and the wait share
        self.loops = 1
        elapsed_s = self.add()
        if elapsed_s < LONG_CALL_S:  # in a fork, most of this time may have been page faults
            self._taken.clear()
            elapsed_s = self.add()
        while elapsed_s < SAMPLE_S / 2 and not watch.workload.singly:
            self.loops *= 2 if elapsed_s > SAMPLE_S / 16 else 8
            self._taken.clear()
            elapsed_s = self.add()
        self.earlier_calls = watch.calls - self.loops

    def add(self) -> float:
        """Take a sample, and return its wall time including any reset."""
        self._meter.start()
        start = self._watch.clock()
        call_s = sum(self._watch.sample(self.loops))
        elapsed_s = self._watch.clock() - start
        self._taken.append((call_s, self._meter.disturbed_share(elapsed_s)))
        self.untimed_s = elapsed_s / self.loops - call_s
        return elapsed_s

    def times(self) -> list[float]:
        """Return each sample's time per call, minus the most that other work could have added."""
        threads = self._meter.active_threads() or 1
        least = min(call_s for call_s, _ in self._taken)
        return [max(least, call_s * (1 - threads * wait)) for call_s, wait in self._taken]

    def __len__(self) -> int:
        return len(self._taken)


def watch_calls(
    watch: Stopwatch, meter: WaitMeter, seconds: float, has_state: Callable[[], bool]
) -> Warmup:
    """Time the calls for a part of `seconds`, or for longer if a slow call may soon recur.

    A stateful workload may do extra work every few calls. It is therefore watched for all of
    `seconds`, and for up to twice as long if its calls are long.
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
    first = _first_steady_sample(samples.times())
    watched = watch.calls // samples.loops + 1  # the calls so far, counted in samples

    times = samples.times()[first:]
    # One very slow call must not use up the time that is needed to find its period.
    deadline = start + _CYCLE_FACTOR * (seconds + samples.loops * max(times))
    while len(samples) < _CYCLE_FACTOR * watched and watch.clock() < deadline:
        if not _may_show_a_cycle(times, longest=watched):
            break
        for _ in range(1 + len(samples) // 16):  # analyzing many samples is slow, so add several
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
    """Return the index at which the times first fall to the level of their last quarter."""
    highest = _SLOW_FACTOR * median_low(times[-max(2, len(times) // 4) :])
    for index, time in enumerate(times):
        if time <= highest and median(times[index : index + 5]) <= highest:
            return index
    return 0


def _slow_samples(times: Sequence[float]) -> Iterator[list[int]]:
    """Yield lists of the indices of samples that are closer to the slowest than to a usual one.

    The slowest sample may be due to a stall of the machine, so the second and third slowest are
    also tried as the standard.
    """
    usual = lower_quartile(times)
    for standard in sorted(times, reverse=True)[:3]:
        limit = max(_SLOW_FACTOR * usual, (usual + standard) / 2)
        slow = [index for index, time in enumerate(times) if time > limit]
        if sum(times[index] - usual for index in slow) > _SMALLEST_SHARE * usual * len(times):
            yield slow


def _cycle(times: Sequence[float], tolerance: int) -> float:
    """Return the number of samples between slow calls, or 0 if the gaps are irregular."""
    for slow in _slow_samples(times):
        gaps = [later - earlier for earlier, later in itertools.pairwise(slow)]
        usual_gap = median_low(gaps or [0])
        even = [gap for gap in gaps if abs(gap - usual_gap) <= tolerance]
        if usual_gap > 1 and len(even) >= 2 and len(even) > len(gaps) / 2:
            return fmean(even)
    return 0


def _may_show_a_cycle(times: Sequence[float], longest: int) -> bool:
    """Return whether there was a recent slow sample, but too few of them to show a cycle."""
    is_undecided = any(
        len(slow) < 5 and len(times) - slow[-1] <= longest for slow in _slow_samples(times)
    )
    return is_undecided and not _cycle(times, tolerance=1)
