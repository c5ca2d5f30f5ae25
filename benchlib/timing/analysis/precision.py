"""Decides when a case has had enough rounds for the precision that was asked for.

The rule looks only at the interval's width, and never at where the interval lies. Stopping at the
first narrow interval would favour intervals that are narrow by luck, so it wants a least number
of rounds, and several narrow intervals in a row. `tests/test_precision.py` simulates the coverage.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from benchlib.timing.analysis import pairing, stats
from benchlib.timing.spec.records import Trial
from benchlib.timing.spec.settings import MIN_PRECISION_ROUNDS

# The interval must have been narrow enough after each of this many rounds in a row.
_CONFIRMING_ROUNDS = 5


def is_within(low: float | None, high: float | None, precision: float) -> bool:
    """Whether an interval reaches at most that share to either side of its centre."""
    return low is not None and high is not None and math.sqrt(high / low) <= 1 + precision


def is_precise(values: Sequence[float], candidate_first: Sequence[bool], precision: float) -> bool:
    if len(values) < MIN_PRECISION_ROUNDS:
        return False
    counts = range(len(values), len(values) - _CONFIRMING_ROUNDS, -1)
    estimates = (stats.mean_over_orders(values[:n], candidate_first[:n]) for n in counts)
    return all(is_within(estimate.low, estimate.high, precision) for estimate in estimates)


class PrecisionRule:
    """Judges a variant by its speed-up, and a case that has no baseline by its time."""

    def __init__(self, precision: float) -> None:
        self._precision = precision
        self._speedups: dict[tuple[int, int], float] = {}  # a cache, by case and round

    def __call__(self, trials: Mapping[int, Trial], baseline: Mapping[int, Trial] | None) -> bool:
        if baseline is None:
            times = [median(trial.seconds) for trial in trials.values()]
            return is_precise(times, [False] * len(times), self._precision)
        speedups, candidate_first = [], []
        for number in pairing.rounds_to_compare(baseline, trials):
            if (key := (trials[number].case, number)) not in self._speedups:
                self._speedups[key] = pairing.round_speedup(baseline[number], trials[number])
            speedups.append(self._speedups[key])
            candidate_first.append(pairing.was_set_up_first(trials[number], baseline[number]))
        return is_precise(speedups, candidate_first, self._precision)
