"""Estimates, confidence intervals and verdicts.

Samples from one process share its memory layout and its cores, so they are not independent. Each
round is therefore reduced to one number, and intervals come from the spread between rounds. That
follows Georges, Buytaert and Eeckhout, "Statistically Rigorous Java Performance Evaluation" (2007).
All averages are taken on logarithms, so that swapping two variants exactly inverts the speed-up.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median
from typing import Literal

from scipy.special import stdtrit

from benchlib.timing.analysis.pairing import (
    round_speedup,
    rounds_to_compare,
    time_by_turn,
    was_set_up_first,
)
from benchlib.timing.spec.records import Trial

Verdict = Literal["faster", "slower", "same", "inconclusive", "mismatch"]

# The chance that one end of a 95% interval lies on the wrong side of the truth.
_MISS_RATE = 0.025
# A change below 1% is never called one, because memory layout alone can cause that much.
SMALLEST_CHANGE = 1.01
# An interval that lies within this factor of 1 rules out any change that matters.
SAME_WITHIN = 1.02
# With fewer rounds in either order, estimating the order's effect costs more than it gains.
_MIN_ROUNDS_PER_ORDER = 3
# With fewer rounds, trimming would leave too few for a useful interval.
_MIN_ROUNDS_TO_TRIM = 6
# A smaller change from the start of a round to its end is not worth a warning.
_SMALLEST_TREND = 1.05
_MIN_ROUNDS_FOR_A_TREND = 3


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% confidence interval. One round gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


@cache
def _t_quantile(degrees_of_freedom: int, miss_rate: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - miss_rate))


def _from_logs(
    centre: float, variance: float, degrees_of_freedom: int, miss_rate: float
) -> Estimate:
    """exp(centre ± t · √variance), with t the quantile 1 − miss_rate of Student's distribution."""
    margin = _t_quantile(degrees_of_freedom, miss_rate) * math.sqrt(variance)
    return Estimate(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def mean_over_rounds(values: Sequence[float], miss_rate: float = _MISS_RATE) -> Estimate:
    """The geometric mean of one positive value for each round, with Student's t interval.

    For n values, let m and s² be the mean and the sample variance of their logarithms. The interval
    is exp(m ± t · √(s²/n)), with n − 1 degrees of freedom.
    """
    logs = [math.log(value) for value in values]
    mean, count = fmean(logs), len(logs)
    if count < 2:
        return Estimate(math.exp(mean))
    sample_variance = sum((value - mean) ** 2 for value in logs) / (count - 1)
    return _from_logs(mean, sample_variance / count, count - 1, miss_rate)


def mean_over_orders(values: Sequence[float], candidate_first: Sequence[bool]) -> Estimate:
    """Like `mean_over_rounds`, but with the effect of the order of set-ups taken out.

    The variant that is set up first can be a few percent slower. That is a bias and not noise, so
    the two orders are strata of equal weight. With n₁ and n₂ rounds whose logarithms have the means
    m₁ and m₂, and the pooled variance s² of the two-sample t test, the interval is
    exp((m₁ + m₂)/2 ± t · √(s² (1/n₁ + 1/n₂) / 4)), with n₁ + n₂ − 2 degrees of freedom.
    """
    strata: list[list[float]] = [[], []]
    for value, is_first in zip(values, candidate_first, strict=True):
        strata[is_first].append(math.log(value))
    if min(map(len, strata)) < _MIN_ROUNDS_PER_ORDER:
        return mean_over_rounds(values)
    means = [fmean(logs) for logs in strata]
    squares = sum((v - mean) ** 2 for logs, mean in zip(strata, means, strict=True) for v in logs)
    degrees_of_freedom = len(values) - 2
    variance = squares / degrees_of_freedom * sum(1 / len(logs) for logs in strata) / 4
    return _from_logs(fmean(means), variance, degrees_of_freedom, _MISS_RATE)


def trimmed_mean_over_turns(rounds: Sequence[Sequence[float]], miss_rate: float) -> Estimate:
    """Takes the ratios of each round's turns. Those that other work has ruined can't widen it.

    The logarithms of all rounds are pooled, so a round with few good turns weighs little. The
    quarter at each end is left out of the mean, and h values from k rounds remain. The interval
    still comes from the spread between rounds. After the ends are set to the nearest kept value,
    let d be a round's sum of deviations from the mean of all. The variance is Σd² / h² · k/(k − 1),
    with k − 1 degrees of freedom. With one turn in each round, that is Yuen's test.
    """
    logs = [list(map(math.log, ratios)) for ratios in rounds]
    pooled = sorted(itertools.chain(*logs))
    kept = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    low, high = kept[0], kept[-1]
    count = sum(any(low <= value <= high for value in values) for values in logs)
    if len(rounds) < _MIN_ROUNDS_TO_TRIM or count < len(rounds) // 2:
        return mean_over_rounds([math.exp(median(values)) for values in logs], miss_rate)
    clipped = [[min(max(value, low), high) for value in values] for values in logs]
    centre = fmean(itertools.chain(*clipped))
    squares = sum((sum(values) - len(values) * centre) ** 2 for values in clipped)
    variance = squares / len(kept) ** 2 * count / (count - 1)
    return _from_logs(fmean(kept), variance, count - 1, miss_rate)


def speedup(
    baseline: Mapping[int, Trial], candidate: Mapping[int, Trial], allow_for_load: bool = True
) -> Estimate | None:
    """The speed-up over the rounds that both took part in. Trials are keyed by round number."""
    if not (shared := rounds_to_compare(baseline, candidate, allow_for_load)):
        return None
    return mean_over_orders(
        [round_speedup(baseline[number], candidate[number], allow_for_load) for number in shared],
        [was_set_up_first(candidate[number], baseline[number]) for number in shared],
    )


def verdict(ratio: Estimate) -> Verdict:
    if ratio.low is None or ratio.high is None:
        return "inconclusive"
    if ratio.low > 1 and ratio.value >= SMALLEST_CHANGE:
        return "faster"
    if ratio.high < 1 and ratio.value <= 1 / SMALLEST_CHANGE:
        return "slower"
    if ratio.low >= 1 / SAME_WITHIN and ratio.high <= SAME_WITHIN:
        return "same"
    return "inconclusive"


def trend(trials: Sequence[Trial]) -> int:
    """+1 if the rounds clearly end slower than they begin, −1 if faster, and otherwise 0.

    Each round gives the median of its last third over the median of its first third. Its first
    sample is left out, since that finds the caches as other set-ups have left them.
    """
    ratios = [
        median(trial.seconds[-third:]) / median(trial.seconds[1 : 1 + third])
        for trial in trials
        if (third := (len(trial.seconds) - 1) // 3)
    ]
    return _trend_of(ratios)


def speedup_trend(baseline: Mapping[int, Trial], candidate: Mapping[int, Trial]) -> int | None:
    """Like `trend`, for the ratio within each turn. It is None with too few turns to tell."""
    ratios = []
    for number in baseline.keys() & candidate.keys():
        old, new = time_by_turn(baseline[number]), time_by_turn(candidate[number])
        turns = [old[turn] / new[turn] for turn in sorted(old.keys() & new.keys())]
        if third := len(turns) // 3:
            ratios.append(median(turns[-third:]) / median(turns[:third]))
    return _trend_of(ratios) if len(ratios) >= _MIN_ROUNDS_FOR_A_TREND else None


def _trend_of(ratios: list[float]) -> int:
    if len(ratios) < _MIN_ROUNDS_FOR_A_TREND:
        return 0
    change = mean_over_rounds(ratios)
    if change.value > _SMALLEST_TREND and (change.low or 0) > SMALLEST_CHANGE:
        return 1
    if change.value < 1 / _SMALLEST_TREND and (change.high or math.inf) < 1 / SMALLEST_CHANGE:
        return -1
    return 0
