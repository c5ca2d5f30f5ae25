"""The one estimate: a ratio of totals over the rounds, with its confidence interval.

A case's time is the weighted mean of its rounds. A speed-up is the baseline's total seconds over
the candidate's, in the same turns, and so is the ratio of their times.

The samples of one round share its buffers and its inputs, so they are not independent. The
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

from benchlib.results.stats.costs import Cost, Costs

# The chance that one end of a 95% interval lies on the wrong side of the truth.
MISS_RATE = 0.025
# If variants work on different memory that no round can move, their luck with it is the same in
# every round. This is its standard deviation in a speed-up, from `benchmarks/captured.py`.
FIXED_LUCK = 0.04
# A side that lives for all the rounds keeps its luck with small buffers and with its process. This
# is the standard deviation of that in a speed-up, from `benchmarks/side_luck.py`.
SIDE_LUCK = 0.01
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
    ratio = ratio_of_totals([(cost.call_s * cost.weight, cost.weight) for cost in costs.values()])
    return ratio._replace(fixed_luck=SIDE_LUCK / math.sqrt(2) if keeps_luck(costs) else 0.0)


def speedup(baseline: Costs, candidate: Costs) -> Ratio | None:
    """The baseline's cost over the candidate's. It is None if they share no round."""
    pairs = [(baseline[n], candidate[n]) for n in sorted(baseline.keys() & candidate.keys())]
    if not pairs:
        return None
    totals = [(old.call_s * old.weight, new.call_s * old.weight) for old, new in pairs]
    luck = SIDE_LUCK if keeps_luck(candidate) else 0.0
    if differ_in_fixed_memory(baseline, candidate):
        luck = FIXED_LUCK
    waiting = max(map(_effect_of_waiting, zip(*pairs, strict=True))) / -float(ndtri(MISS_RATE))
    return ratio_of_totals(totals)._replace(fixed_luck=math.hypot(luck, waiting))


def _effect_of_waiting(rounds: Sequence[Cost]) -> float:
    """The logarithm of the factor by which the disturbed turns that count have raised a time.

    Other work may hit one variant harder in every round, so a speed-up can be off by as much.
    """
    total_s = sum(cost.call_s * cost.weight for cost in rounds)
    working_s = sum(cost.call_s * cost.weight * (1 - cost.waiting_share) for cost in rounds)
    return _log_ratio(total_s, working_s)


def keeps_luck(costs: Costs) -> bool:
    return any(cost.keeps_luck for cost in costs.values())


def differ_in_fixed_memory(baseline: Costs, candidate: Costs) -> bool:
    """Whether the two work on different memory that no round can move."""
    shared = baseline.keys() & candidate.keys()
    return any(baseline[n].fixed_memory != candidate[n].fixed_memory for n in shared)


def ratio_of_totals(rounds: Sequence[tuple[float, float]]) -> Ratio:
    """Σa / Σb over the pairs (a, b), one for each round, with its jackknife variance.

    The jackknife leaves out each round in turn, and sees how far the logarithm of the ratio moves.
    For k rounds, the variance is (k − 1)/k times the sum of the squared moves about their mean.
    """
    total_a, total_b = sum(a for a, _ in rounds), sum(b for _, b in rounds)
    if (count := len(rounds)) == 1:
        return Ratio(total_a / total_b, math.inf, 0)
    without = [_log_ratio(total_a - a, total_b - b) for a, b in rounds]
    centre = fmean(without)
    variance = sum((value - centre) ** 2 for value in without) * (count - 1) / count
    # A round with few turns tells little of the spread, so the rounds are counted by their weight.
    weights = [(a / total_a + b / total_b) / 2 for a, b in rounds]
    effective_rounds = round(1 / sum(weight**2 for weight in weights))
    return Ratio(total_a / total_b, variance, max(1, effective_rounds - 1))


def _log_ratio(a: float, b: float) -> float:
    """A difference of totals can round to zero if one round dwarfs all the others."""
    return math.log(max(a, 1e-30) / max(b, 1e-30))
