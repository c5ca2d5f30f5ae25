"""Estimates high quantiles of a call's time, such as p99, with confidence intervals."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from scipy.special import bdtr

from benchlib.results.records import Trial
from benchlib.results.stats.estimate import Estimate, ratio_of_totals

_MISS_RATE = 0.05  # the chance that an interval misses the true quantile, at either end


def calls_needed(quantile: float) -> int:
    """Return how many calls are needed for the slowest to exceed the quantile with 95% chance."""
    return math.floor(math.log(_MISS_RATE) / math.log(quantile)) + 1


def order_interval(calls: Sequence[float], quantile: float) -> Estimate | None:
    """Return the quantile with a 95% interval from order statistics, or None for too few calls.

    `calls` are the times of independent calls. However they are distributed, the number of them
    below the true quantile is binomial (Hahn and Meeker, "Statistical Intervals", chapter 5).

    The upper end may miss the true quantile with a chance of 2.5%. With few calls, even the slowest
    one misses it more often than that. The lower end gets what is left of the 5%.
    """
    count, ordered = len(calls), sorted(calls)
    if count < calls_needed(quantile):
        return None
    lies_above = bdtr(np.arange(count), count, quantile)  # P(ordered[i] ≥ the true quantile)
    upper = min(count - 1, int(np.searchsorted(lies_above, 1 - _MISS_RATE / 2)))
    lower_miss_rate = _MISS_RATE - (1 - lies_above[upper])
    lower = max(0, int(np.searchsorted(lies_above, lower_miss_rate, side="right")) - 1)
    return Estimate(float(np.quantile(ordered, quantile)), ordered[lower], ordered[upper])


def tail(trials: Sequence[Trial], quantile: float) -> Estimate | None:
    """Return a quantile of the calls that were timed singly, or None if there are too few.

    Calls in one round are not independent, so the interval is widened by the uncertainty of the
    rounds' median times. The two margins are combined as √(a² + b²), on a logarithmic scale.
    """
    rounds = [trial.counted(trial.seconds) for trial in trials if trial.loops == 1]
    rounds = [calls for calls in rounds if calls]
    estimate = order_interval([seconds for calls in rounds for seconds in calls], quantile)
    if estimate is None or estimate.low is None or estimate.high is None:
        return None
    # With denominators of 1, the ratio is the mean of the medians. One round gives no interval.
    centre = ratio_of_totals([(median(calls), 1) for calls in rounds]).estimate()
    margin_of_rounds = math.log(centre.high / centre.value) if centre.high else 0.0
    low_factor, high_factor = (
        math.exp(math.hypot(math.log(end / estimate.value), margin_of_rounds))
        for end in (estimate.low, estimate.high)
    )
    return Estimate(estimate.value, estimate.value / low_factor, estimate.value * high_factor)
