"""When a case has had rounds enough for the precision that was asked for."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from benchlib.analysis import stats
from benchlib.spec.records import Trial

# Stopping at the first narrow interval would favour those that are narrow by luck.
_HOLDS_FOR = 5
FEWEST_ROUNDS = 12


def is_within(low: float | None, high: float | None, precision: float) -> bool:
    return low is not None and high is not None and math.sqrt(high / low) <= 1 + precision


def sharp_enough(values: Sequence[float], orders: Sequence[bool], precision: float) -> bool:
    """Whether the interval has been that narrow for several rounds. It ignores where it lies."""
    if len(values) < FEWEST_ROUNDS:
        return False
    counts = range(len(values), len(values) - _HOLDS_FOR, -1)
    estimates = (stats.over_orders(values[:count], orders[:count]) for count in counts)
    return all(is_within(found.low, found.high, precision) for found in estimates)


class StoppingRule:
    """Judges a variant by its speed-up, and a case without a baseline by its time."""

    def __init__(self, precision: float) -> None:
        self._precision = precision
        self._speedups: dict[tuple[int, int], float] = {}

    def __call__(self, trials: Mapping[int, Trial], baseline: Mapping[int, Trial] | None) -> bool:
        if baseline is None:
            times = [median(trial.seconds) for trial in trials.values()]
            return sharp_enough(times, [False] * len(times), self._precision)
        values, orders = [], []
        for number in sorted(trials.keys() & baseline.keys()):
            if (key := (trials[number].case, number)) not in self._speedups:
                self._speedups[key] = stats.round_speedup(baseline[number], trials[number])
            values.append(self._speedups[key])
            orders.append(stats.came_first(baseline[number], trials[number]))
        return sharp_enough(values, orders, self._precision)
