"""Finds how many calls make a sample, and warms a workload up for a round."""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from benchlib.timing.machine.heap import HeapGrowth
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.spec.records import Warmup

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
# A round keeps its planned sample, unless its own calls ask for one that is this many times off.
_PLAN_TOLERANCE = 4
# A round usually makes this many untimed short calls anyway: the first, one to size its samples,
# and one to see whether they still get faster.
USUAL_WARMUP_CALLS = 3
# Times within this factor of each other count as steady, since noise moves them that much.
STEADY_FACTOR = 1.05
# Calls that take less than this share of their steady time may be using work that was done ahead.
_BACKLOG_SHARE = 0.9
# On a machine that has become faster, the calls never slow down. So the wait for that ends here.
_MAX_BACKLOG_S = 1.0


class SampleSize(NamedTuple):
    loops: int  # calls in a sample
    call_s: float


def size_samples(watch: Stopwatch, round_s: float) -> SampleSize:
    """Raises the number of calls in a sample until the sample is long enough."""
    target_s, least_s = _sample_lengths(watch, round_s)
    loops = 1
    while True:
        start = watch.clock()
        call_s = sum(watch.sample(loops))
        # This includes any reset, so that a slow reset is not repeated a thousand times a sample.
        elapsed = max(watch.clock() - start, 1e-9)
        if watch.workload.singly or elapsed >= max(_CLOSE_ENOUGH * target_s, least_s):
            return SampleSize(loops, call_s)
        wanted = math.ceil(loops * target_s / elapsed)
        loops = min(wanted, loops * _MAX_LOOP_GROWTH)


def choose_loops(watch: Stopwatch, round_s: float, expected_s: float, sized: int) -> int:
    """The calls in a round's samples. Variants with the same `expected_s` get the same number.

    `sized` is what `size_samples` has found in this round. A stall can make that too low.
    """
    if watch.workload.singly or not expected_s:
        return sized
    planned = max(1, round(_sample_lengths(watch, round_s)[0] / expected_s))
    has_slow_reset = watch.times_every_call and _PLAN_TOLERANCE * sized < planned
    return sized if has_slow_reset or sized > _PLAN_TOLERANCE * planned else planned


def _sample_lengths(watch: Stopwatch, round_s: float) -> tuple[float, float]:
    """The wanted length of a sample, and the least."""
    # If the clock is read around every call, no number of calls can hide its cost.
    least_s = 0 if watch.times_every_call else _SAMPLE_OVER_CLOCK * watch.overhead()
    return max(SAMPLE_S, round_s / _MAX_SAMPLES_PER_TRIAL, _CLOCK_HEADROOM * least_s), least_s


def warm_up(watch: Stopwatch, calls: int, round_s: float, heap_has_grown: bool) -> SampleSize:
    """Makes at least that many calls, and more while they get faster, for up to half a round.

    Each round also waits for its own heap to stop growing, if it does so now or did in the first
    call. A pilot on a busy machine can miss that, and all the rounds would share its mistake.
    """
    heap = HeapGrowth()
    loops, call_s = size_samples(watch, round_s)
    while watch.calls < calls:
        call_s = sum(watch.sample(loops))
    deadline = watch.clock() + round_s / 2
    while watch.clock() + loops * call_s < deadline:
        previous, call_s = call_s, sum(watch.sample(loops))
        if call_s * STEADY_FACTOR >= previous:
            break
    if heap.has_grown(loops * call_s) or heap_has_grown:
        call_s = heap.wait_until_over(lambda: loops * sum(watch.sample(loops))) / loops
    if loops * call_s < SAMPLE_S / 2:  # a slow early call made the samples too short
        return size_samples(watch, round_s)
    return SampleSize(loops, call_s)


def use_up_backlog(watch: Stopwatch, warmup: Warmup, rng: random.Random) -> None:
    """Makes calls until they wait for their helpers as long as they do in a steady state."""
    calls, deadline = max(1, warmup.cycle_calls // 3), watch.clock() + _MAX_BACKLOG_S
    while sum(watch.sample(calls)) < _BACKLOG_SHARE * warmup.mean_s and watch.clock() < deadline:
        pass
    # Several workers deliver in bursts, and every round must begin at another place in one.
    if offset := rng.randrange(calls):
        watch.sample(offset)


def lower_quartile(times: Sequence[float]) -> float:
    """A typical time, which a burst of other work moves less than it moves the median."""
    return sorted(times)[len(times) // 4]
