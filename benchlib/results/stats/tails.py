"""Tail quantiles of the time of a call, with intervals."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np
from scipy.special import bdtr

from benchlib.results.records import Trial
from benchlib.results.stats.estimate import Estimate, ratio_of_totals

_MISS_RATE = 0.05


def calls_needed(quantile: float) -> int:
    """Return the fewest calls whose slowest is an upper 95% bound for the quantile."""
    return math.floor(math.log(_MISS_RATE) / math.log(quantile)) + 1


def order_interval(calls: Sequence[float], quantile: float) -> Estimate | None:
    """Return the quantile with a 95% interval from order statistics, or None for too few calls.

    Of n independent calls, the number below the true quantile is binomial whatever their
    distribution (Hahn and Meeker, "Statistical Intervals", chapter 5). The upper end uses half of
    the 5% error rate, or more if it has to, and the lower end uses the rest.
    """
    count, ordered = len(calls), sorted(calls)
    if count < calls_needed(quantile):
        return None
    lies_above = bdtr(np.arange(count), count, quantile)  # P(ordered[i] ≥ the true quantile)
    upper = min(count - 1, int(np.searchsorted(lies_above, 1 - _MISS_RATE / 2)))
    rest = _MISS_RATE - (1 - lies_above[upper])
    lower = max(0, int(np.searchsorted(lies_above, rest, side="right")) - 1)
    return Estimate(float(np.quantile(ordered, quantile)), ordered[lower], ordered[upper])


def tail(trials: Sequence[Trial], quantile: float) -> Estimate | None:
    """Return a quantile of the calls that were timed singly, or None if there are too few.

    Calls in one round are not independent, so the uncertainty of the median across rounds is added
    to each end, in quadrature.
    """
    single = [trial.counted(trial.seconds) for trial in trials if trial.loops == 1]
    single = [calls for calls in single if calls]
    estimate = order_interval([seconds for calls in single for seconds in calls], quantile)
    if estimate is None or estimate.low is None or estimate.high is None:
        return None
    centre = ratio_of_totals([(median(calls), 1) for calls in single]).estimate()
    between_rounds = math.log((centre.high or centre.value) / centre.value)
    below, above = (
        math.exp(math.hypot(math.log(end / estimate.value), between_rounds))
        for end in (estimate.low, estimate.high)
    )
    return Estimate(estimate.value, estimate.value / below, estimate.value * above)
