"""Estimates, confidence intervals and verdicts.

Samples from one process share its memory layout and its cores, so they are not independent. Each
round is therefore reduced to one number, and intervals come from the spread between rounds. That
follows Georges, Buytaert and Eeckhout, "Statistically Rigorous Java Performance Evaluation" (2007).
All averages are taken on logarithms, so that swapping two variants exactly inverts the speed-up.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median
from typing import Literal

from scipy.special import stdtrit

from benchlib.timing.spec.records import Trial

Verdict = Literal["faster", "slower", "same", "inconclusive", "mismatch"]

# The chance that one end of a 95% interval lies on the wrong side of the truth.
_MISS_RATE = 0.025
# A change below 1% is never called one, because memory layout alone can cause that much.
SMALLEST_CHANGE = 1.01
# An interval that lies within this factor of 1 rules out any change that matters.
SAME_WITHIN = 1.02
# A round is "crowded" if other work kept one of its threads off a core for this share of the time.
CROWDED_SHARE = 0.1
# In a crowded round, a turn this much slower than the quickest has lost a time slice.
_INTERRUPTED_FACTOR = 1.5
# Lost time slices explain slow turns only up to this many times the wait of the worst-hit thread.
_LOST_OVER_WAITING = 3
# Calm turns stand for a round if there are this many, and each side has this share of the other's.
_MIN_CALM_TURNS = 2
_ALIKE_SHARE = 0.5
# With fewer rounds in either order, estimating the order's effect costs more than it gains.
_MIN_ROUNDS_PER_ORDER = 3
# With fewer rounds, trimming would leave too few for a useful interval.
_MIN_ROUNDS_TO_TRIM = 8
# A smaller change from the start of a round to its end is not worth a warning.
_SMALLEST_TREND = 1.05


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


def trimmed_mean_over_rounds(values: Sequence[float], miss_rate: float) -> Estimate:
    """Like `mean_over_rounds`, but a few rounds that other work has ruined can't widen it.

    Of n logarithms, the g = n // 4 at each end are left out of the mean. With s² the variance after
    setting those to the nearest kept value, and h = n − 2g, the mean's variance is
    s² (n − 1) / (h (h − 1)), with h − 1 degrees of freedom, as in Yuen's test.
    """
    logs, cut = sorted(map(math.log, values)), len(values) // 4
    if len(values) < _MIN_ROUNDS_TO_TRIM:
        return mean_over_rounds(values, miss_rate)
    kept = logs[cut:-cut]
    clipped = [*[kept[0]] * cut, *kept, *[kept[-1]] * cut]
    centre = fmean(clipped)
    variance = sum((value - centre) ** 2 for value in clipped) / (len(kept) * (len(kept) - 1))
    return _from_logs(fmean(kept), variance, len(kept) - 1, miss_rate)


def is_crowded(trial: Trial) -> bool:
    return (trial.waiting or 0) >= CROWDED_SHARE


def _time_by_turn(trial: Trial) -> dict[int, float]:
    samples = defaultdict(list)
    for turn, seconds in zip(trial.turns, trial.seconds, strict=True):
        samples[turn].append(seconds)
    return {turn: median(times) for turn, times in samples.items()}


def _calm_turns(baseline: Trial, candidate: Trial) -> set[int]:
    """The turns in which neither waited for a core. It is empty unless they can be trusted.

    Other work hits both alike. A variant that waits far more often is in its own way, and that
    is part of its time.
    """
    old, new = set(baseline.calm_turns or ()), set(candidate.calm_turns or ())
    are_alike = min(len(old), len(new)) >= _ALIKE_SHARE * max(len(old), len(new))
    return old & new if are_alike and len(old & new) >= _MIN_CALM_TURNS else set()


def round_speedup(baseline: Trial, candidate: Trial, allow_for_load: bool = True) -> float:
    """One round's speed-up: the median, over its turns, of baseline time / candidate time.

    The two times of a turn are taken milliseconds apart, so a slow period of the machine cancels.
    """
    old, new = _time_by_turn(baseline), _time_by_turn(candidate)
    turns = list(old.keys() & new.keys())
    if allow_for_load and (calm := _calm_turns(baseline, candidate).intersection(turns)):
        turns = list(calm)
    elif allow_for_load and (is_crowded(baseline) or is_crowded(candidate)):
        # If most turns lose a time slice to other work, the median would be one of those.
        best_old, best_new = min(old[t] for t in turns), min(new[t] for t in turns)
        quick = [
            t for t in turns if max(old[t] / best_old, new[t] / best_new) < _INTERRUPTED_FACTOR
        ]
        old_loops, new_loops = baseline.loops or 1, candidate.loops or 1
        best = best_old * old_loops + best_new * new_loops
        spent = {t: old[t] * old_loops + new[t] * new_loops for t in turns}
        lost_share = sum(spent[t] - best for t in spent.keys() - set(quick)) / sum(spent.values())
        if lost_share <= _LOST_OVER_WAITING * max(baseline.waiting or 0, candidate.waiting or 0):
            if not quick:
                return best_old / best_new
            turns = quick
    return math.exp(median(math.log(old[t] / new[t]) for t in turns))


def was_set_up_first(candidate: Trial, baseline: Trial) -> bool:
    return (candidate.place or 0) < (baseline.place or 0)


def speedup(
    baseline: Mapping[int, Trial], candidate: Mapping[int, Trial], allow_for_load: bool = True
) -> Estimate | None:
    """The speed-up over the rounds that both took part in. Trials are keyed by round number."""
    if not (shared := sorted(baseline.keys() & candidate.keys())):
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

    Each round gives the median of its last third over the median of its first third.
    """
    ratios = [
        median(trial.seconds[-third:]) / median(trial.seconds[:third])
        for trial in trials
        if (third := len(trial.seconds) // 3)
    ]
    if len(ratios) < 3:
        return 0
    change = mean_over_rounds(ratios)
    if change.value > _SMALLEST_TREND and (change.low or 0) > SMALLEST_CHANGE:
        return 1
    if change.value < 1 / _SMALLEST_TREND and (change.high or math.inf) < 1 / SMALLEST_CHANGE:
        return -1
    return 0
