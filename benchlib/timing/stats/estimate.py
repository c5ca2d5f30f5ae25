"""The one estimate: a ratio of totals over the rounds, with its confidence interval.

A case's time is its total seconds over its total turns. A speed-up is the baseline's total seconds
over the candidate's, in the same turns, and so is the ratio of their times.

Samples from one process share its memory layout and its cores, so they are not independent. The
interval therefore comes from the spread between rounds. That follows Georges, Buytaert and
Eeckhout, "Statistically Rigorous Java Performance Evaluation" (2007).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import NamedTuple

from scipy.special import ndtri, stdtrit

from benchlib.timing.stats.costs import Costs

# The chance that one end of a 95% interval lies on the wrong side of the truth.
MISS_RATE = 0.025
# With fewer rounds in either order, estimating the order's effect costs more than it gains.
_MIN_ROUNDS_PER_ORDER = 3
# The jackknife runs within each order only if that leaves under this share of the variance.
_CLEAR_ORDER_EFFECT = 1 / 3
# The two orders cancel only roughly. What is left has about this share of the effect as its
# standard deviation, in the runs of `benchmarks/intervals.py`.
_UNCANCELLED_SHARE = 0.25
# If variants work on different memory that no round can move, their luck with it is the same in
# every round. This is its standard deviation in a speed-up, from `benchmarks/captured.py`.
FIXED_LUCK = 0.04
# A margin from very few rounds can be so large that its exponential would overflow.
MAX_LOG_MARGIN = 50


@dataclass(frozen=True)
class Estimate:
    """A value with its confidence interval. One round gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def half_width(self) -> float:
        """How far the interval reaches to either side: 0.01 for ±1%."""
        return math.sqrt(self.high / self.low) - 1 if self.low and self.high else math.inf


class Ratio(NamedTuple):
    """A ratio, and how well it is known."""

    value: float
    variance: float  # of its logarithm
    degrees_of_freedom: int
    fixed_luck: float = 0.0  # a standard deviation that no number of rounds reduces

    def estimate(self, miss_rate: float = MISS_RATE) -> Estimate:
        """value · exp(± t · √variance), with t the quantile 1 − miss_rate of Student's t."""
        if not self.degrees_of_freedom:
            return Estimate(self.value)
        margin = t_quantile(self.degrees_of_freedom, miss_rate) * math.sqrt(self.variance)
        margin = math.hypot(margin, -float(ndtri(miss_rate)) * self.fixed_luck)
        factor = math.exp(min(margin, MAX_LOG_MARGIN))
        return Estimate(self.value, self.value / factor, self.value * factor)


@cache
def t_quantile(degrees_of_freedom: int, miss_rate: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - miss_rate))


def time(costs: Costs) -> Ratio:
    """The mean seconds for a call."""
    return ratio_of_totals([(cost.seconds, cost.weight) for cost in costs.values()])


def speedup(baseline: Costs, candidate: Costs) -> Ratio | None:
    """The baseline's cost over the candidate's. It is None if they share no round."""
    by_order: list[list[tuple[float, float]]] = [[], []]
    luck = FIXED_LUCK if differ_in_fixed_memory(baseline, candidate) else 0.0
    for number in sorted(baseline.keys() & candidate.keys()):
        old, new = baseline[number], candidate[number]
        by_order[new.place < old.place].append((old.seconds, new.seconds))
    if not any(by_order):
        return None
    plain = ratio_of_totals(by_order[0] + by_order[1])._replace(fixed_luck=luck)
    if min(map(len, by_order)) < _MIN_ROUNDS_PER_ORDER:
        return plain
    within_orders = ratio_of_totals(*by_order)
    if within_orders.variance >= _CLEAR_ORDER_EFFECT * plain.variance:
        return plain
    order_effect = _log_ratio(*(ratio_of_totals(rounds).value for rounds in by_order)) / 2
    return within_orders._replace(fixed_luck=math.hypot(luck, _UNCANCELLED_SHARE * order_effect))


def differ_in_fixed_memory(baseline: Costs, candidate: Costs) -> bool:
    """Whether the two work on different memory that no round can move."""
    shared = baseline.keys() & candidate.keys()
    return any(baseline[n].fixed_memory != candidate[n].fixed_memory for n in shared)


def ratio_of_totals(*strata: Sequence[tuple[float, float]]) -> Ratio:
    """Σa / Σb over the pairs (a, b), one for each round, with its jackknife variance.

    The jackknife leaves out each round in turn, and sees how far the logarithm of the ratio moves.
    For k rounds, the variance is (k − 1)/k times the sum of the squared moves about their mean.

    Pass one stratum of all rounds, or one for each order of set-ups. The variant that is set up
    first can be a few percent slower. That is no noise, since half of the rounds have each order,
    so the moves are taken within each stratum. If the halves are unequal, the bias that remains is
    added to the variance.
    """
    totals = [(sum(a for a, _ in rounds), sum(b for _, b in rounds)) for rounds in strata]
    all_a, all_b = map(sum, zip(*totals, strict=True))
    if sum(map(len, strata)) == 1:
        return Ratio(all_a / all_b, math.inf, 0)

    variance = 0.0
    for rounds, (sum_a, sum_b) in zip(strata, totals, strict=True):
        without = [_log_ratio(sum_a - a, sum_b - b) for a, b in rounds]
        centre, count = fmean(without), len(rounds)
        squares = sum((value - centre) ** 2 for value in without)
        share = (sum_a / all_a + sum_b / all_b) / 2
        variance += share**2 * squares * (count - 1) / count
    bias = _log_ratio(all_a, all_b) - fmean(_log_ratio(*total) for total in totals)
    # A round with few turns tells little of the spread, so the rounds are counted by their weight.
    weights = [(a / all_a + b / all_b) / 2 for rounds in strata for a, b in rounds]
    effective_rounds = round(1 / sum(weight**2 for weight in weights))
    return Ratio(all_a / all_b, variance + bias**2, max(1, effective_rounds - len(strata)))


def _log_ratio(a: float, b: float) -> float:
    """A difference of totals can round to zero if one round dwarfs all the others."""
    return math.log(max(a, 1e-30) / max(b, 1e-30))
