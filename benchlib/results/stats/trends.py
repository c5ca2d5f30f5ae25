"""Finds a time that keeps rising or falling after each set-up."""

import itertools
from collections.abc import Sequence
from statistics import median

from benchlib.results.stats.costs import Trials

# Each quarter of a side's samples must differ from the previous quarter by this share. The
# machine's own drift seldom does that three times in a row. With several sides, all must agree, so
# the share is divided by their number.
_STEP = 0.1


def time_trend(trials: Trials) -> int:
    """Return +1 if the time kept rising on every side, −1 if it kept falling, or else 0."""
    by_side: list[list[float]] = []
    for trial in trials.values():
        is_new_side = trial.first_call_s is not None
        if is_new_side or not by_side:
            by_side.append([])
        by_side[-1] += trial.counted(trial.seconds)
    trends = {trend_of(times, _STEP / len(by_side)) for times in by_side}
    return trends.pop() if len(trends) == 1 else 0


def trend_of(times: Sequence[float], step: float = _STEP) -> int:
    """Return +1 if the times keep rising, −1 if they keep falling, or else 0."""
    if not (size := len(times) // 4):
        return 0
    levels = [median(times[quarter * size : (quarter + 1) * size]) for quarter in range(4)]
    steps = [new / old for old, new in itertools.pairwise(levels)]
    if min(steps) > 1 + step:
        return 1
    return -1 if max(steps) < 1 / (1 + step) else 0
