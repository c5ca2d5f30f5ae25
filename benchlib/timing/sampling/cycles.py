"""Finds a slow call that recurs, such as an optimizer's step after several backward passes.

A round is short, and would hold such a call too often or too seldom. So a case that has one makes
a whole cycle of calls in each turn. `times` are those of a pilot's samples, of `loops` calls each.
"""

import itertools
from collections.abc import Iterator, Sequence
from statistics import fmean, median_low

from benchlib.timing.sampling.warmup import lower_quartile

# A slow sample takes at least this many times as long as a quick one.
_SLOW_FACTOR = 1.25
# Slow samples matter if they add this share to the cost.
_SMALLEST_SHARE = 0.02
# Stalls of the machine come at uneven distances, and seldom add this share to the cost.
_LARGE_SHARE = 0.25
# If this many slow samples show no cycle, more of them will not either.
_ENOUGH_SLOW_SAMPLES = 5


def cycle_calls(times: Sequence[float], loops: int) -> int:
    """The number of calls from one slow call to the next, or 0 if none recurs."""
    tolerance = 0 if loops == 1 else 1  # a cycle need not be a whole number of longer samples
    for slow in _candidates(times):
        gaps = [later - earlier for earlier, later in itertools.pairwise(slow)]
        usual = median_low(gaps or [0])
        even = [gap for gap in gaps if abs(gap - usual) <= tolerance]
        if usual <= 1:  # neighbours are one slow period of the machine
            continue
        if len(even) >= 2 and len(even) > len(gaps) / 2:
            return round(loops * fmean(even))
        if len(slow) >= _ENOUGH_SLOW_SAMPLES and _added_share(times, slow) > _LARGE_SHARE:
            return round(loops * len(times) / len(slow))
    return 0


def has_slow_samples(times: Sequence[float]) -> bool:
    return any(_candidates(times))


def may_show_a_cycle(times: Sequence[float], loops: int, longest: int) -> bool:
    """Whether more samples may show a cycle of up to `longest` calls, which these don't yet."""
    few = [slow for slow in _candidates(times) if len(slow) < _ENOUGH_SLOW_SAMPLES]
    is_open = len(times) * loops < longest or any(
        (len(times) - s[-1]) * loops <= longest for s in few
    )
    return is_open and not cycle_calls(times, loops)


def split(calls: int, loops: int) -> tuple[int, int]:
    """Splits a cycle's calls as exactly as it can into samples of about `loops` calls.

    Returns the calls in a sample, and the number of samples.
    """
    sizes = range(max(1, min(calls, loops) // 2), 2 * loops) if loops > 1 else [1]
    best = min(sizes, key=lambda size: (min(calls % size, -calls % size), abs(size - loops)))
    return best, max(1, round(calls / best))


def _candidates(times: Sequence[float]) -> Iterator[list[int]]:
    """Sets of slow samples that add enough to the cost to matter, by their indices.

    A sample is slow if it is nearer to the slowest one than to a quick one. The slowest may be a
    stall of the machine, so the next two also get to set the standard.
    """
    quick = lower_quartile(times)
    for standard in sorted(times)[:-4:-1]:
        limit = max(_SLOW_FACTOR * quick, (quick + standard) / 2)
        slow = [index for index, time in enumerate(times) if time > limit]
        if _added_share(times, slow) > _SMALLEST_SHARE:
            yield slow


def _added_share(times: Sequence[float], slow: Sequence[int]) -> float:
    quick = lower_quartile(times)
    return sum(times[index] - quick for index in slow) / max(quick * len(times), 1e-12)
