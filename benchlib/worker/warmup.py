"""How many calls make a sample, and how many must pass before the time is steady."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from benchlib.worker.timing import Stopwatch

SAMPLE_S = 1e-3
MAX_SAMPLES = 200  # in a trial; beyond that, samples grow longer
SCOUT_SAMPLES = 64
STEADY = 1.05


def calibrate(watch: Stopwatch, round_s: float) -> tuple[int, float]:
    """The loop count that keeps the clock and the device's sync under 1%, and a call's time."""
    target = max(SAMPLE_S, round_s / MAX_SAMPLES)
    hidden = 0 if watch.reads_every_call else 100 * watch.overhead()
    loops = 1
    while True:
        start = watch.clock()
        call_s = sum(watch.sample(loops))
        # Wall time, so that a slow reset is not repeated a thousand times a sample.
        elapsed = max(watch.clock() - start, 1e-9)
        if watch.workload.singly or elapsed >= max(0.6 * target, hidden):
            return loops, call_s
        wanted = math.ceil(loops * max(target, 1.2 * hidden) / elapsed)
        loops = min(wanted, loops * 20)


def warm_up(watch: Stopwatch, calls: int, round_s: float) -> tuple[int, float]:
    """Makes at least that many calls, and more while they get faster. Ends calibrated."""
    loops, call_s = calibrate(watch, round_s)
    while watch.calls < calls:
        call_s = sum(watch.sample(loops))
    deadline = watch.clock() + round_s / 2
    while watch.clock() + loops * call_s < deadline:
        previous, call_s = call_s, sum(watch.sample(loops))
        if call_s * STEADY >= previous:
            break
    # A slow early call may have ended calibration too soon.
    return calibrate(watch, round_s) if loops * call_s < SAMPLE_S / 2 else (loops, call_s)


@dataclass(frozen=True)
class Scouting:
    call_s: float
    warmup_calls: int
    drift: int  # +1 or -1 if the time still rose or fell at the end


def scout(watch: Stopwatch, seconds: float) -> Scouting:
    """Watches for longer than a round does, since a plateau looks steady from close by."""
    deadline = watch.clock() + seconds
    loops, call_s = calibrate(watch, 0)
    times, calls_after = [call_s], [watch.calls]
    while len(times) < SCOUT_SAMPLES and watch.clock() + loops * times[-1] < deadline:
        times.append(sum(watch.sample(loops)))
        calls_after.append(watch.calls)
    settled = settling_index(times)
    return Scouting(
        call_s=typical(times[settled:]),
        warmup_calls=calls_after[settled - 1] if settled else 0,
        drift=drift(times),
    )


def typical(times: Sequence[float]) -> float:
    """The lower quartile, which a burst of other work moves less than the median."""
    return sorted(times)[len(times) // 4]


def settling_index(times: Sequence[float]) -> int:
    """How many samples pass before the series first holds the level at which it ends."""
    if len(times) < 4:
        return 0
    final = median(times[-max(2, len(times) // 4) :])
    for index, value in enumerate(times):
        window = median(times[index : index + 5])
        if value <= final * STEADY and final / STEADY <= window <= final * STEADY:
            return index
    return 0


def drift(times: Sequence[float]) -> int:
    """+1 or -1 if every quarter of the series is slower, or faster, than the one before."""
    if (size := len(times) // 4) < 2:
        return 0
    levels = [median(times[i * size : (i + 1) * size]) for i in range(4)]
    for sign, rising in ((1, levels), (-1, levels[::-1])):
        steps = itertools.pairwise(rising)
        if all(b > a * 1.01 for a, b in steps) and rising[-1] > rising[0] * STEADY:
            return sign
    return 0
