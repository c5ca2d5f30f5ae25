"""Estimates times and speed-ups as ratios of totals over the rounds, with confidence intervals.

A case's time is the weighted mean of its rounds. A speed-up is the baseline's total time divided by
the candidate's, over the same turns.

The samples of one round share its buffers and its inputs, so they are not independent. The interval
therefore comes from the spread between rounds. That follows Georges, Buytaert and Eeckhout,
"Statistically Rigorous Java Performance Evaluation" (2007).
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
# "Luck" is the chance effect of memory placement on speed. If the variants use different memory
# that can't be moved, this effect is the same in every round, and the spread does not show it. This
# is its standard deviation in a speed-up, as measured by `benchmarks/captured.py`.
FIXED_LUCK = 0.04
# A side that is reused for all rounds keeps its process and the placement of its small buffers.
# This is the standard deviation of their effect on a speed-up, from `benchmarks/side_luck.py`.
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
        """The relative distance from the value to either end, such as 0.01 for ±1%."""
        return math.sqrt(self.high / self.low) - 1 if self.low and self.high else math.inf


class Ratio(NamedTuple):
    """A ratio and its uncertainty."""

    value: float
    variance: float  # of its logarithm
    degrees_of_freedom: int
    fixed_luck: float = 0.0  # a standard deviation that no number of rounds reduces

    def estimate(self, miss_rate: float = MISS_RATE) -> Estimate:
        """Return the interval value · exp(± t · √variance), widened by `fixed_luck`.

        t is the quantile 1 − miss_rate of Student's t distribution.
        """
        if not self.degrees_of_freedom:
            return Estimate(self.value)
        margin = t_quantile(self.degrees_of_freedom, miss_rate) * math.sqrt(self.variance)
        margin = math.hypot(margin, _normal_quantile(miss_rate) * self.fixed_luck)
        factor = math.exp(min(margin, MAX_LOG_MARGIN))
        return Estimate(self.value, self.value / factor, self.value * factor)

    @property
    def least_half_width(self) -> float:
        """The half-width from `fixed_luck` alone, which more rounds can't reduce."""
        return self._replace(variance=0).estimate().half_width


@cache
def t_quantile(degrees_of_freedom: int, miss_rate: float) -> float:
    return float(stdtrit(degrees_of_freedom, 1 - miss_rate))


def _normal_quantile(miss_rate: float) -> float:
    return -float(ndtri(miss_rate))


def time(costs: Costs) -> Ratio:
    """Return the mean time of a call, in seconds."""
    ratio = ratio_of_totals([(cost.call_s * cost.weight, cost.weight) for cost in costs.values()])
    # SIDE_LUCK is for a ratio of two sides. One side has half of that variance.
    return ratio._replace(fixed_luck=SIDE_LUCK / math.sqrt(2) if keeps_luck(costs) else 0.0)


def speedup(baseline: Costs, candidate: Costs) -> Ratio | None:
    """Return the baseline's cost divided by the candidate's, or None if they share no round."""
    pairs = [(baseline[n], candidate[n]) for n in sorted(baseline.keys() & candidate.keys())]
    if not pairs:
        return None
    # Both sides get the baseline's weights, so that each round counts equally in both totals.
    totals = [(old.call_s * old.weight, new.call_s * old.weight) for old, new in pairs]
    luck = SIDE_LUCK if keeps_luck(candidate) else 0.0
    if differ_in_fixed_memory(baseline, candidate):
        luck = FIXED_LUCK
    old_rounds, new_rounds = zip(*pairs, strict=True)
    waiting = max(_effect_of_waiting(old_rounds), _effect_of_waiting(new_rounds))
    # With this standard deviation, a 95% interval covers the whole effect of waiting.
    waiting_sd = waiting / _normal_quantile(MISS_RATE)
    return ratio_of_totals(totals)._replace(fixed_luck=math.hypot(luck, waiting_sd))


def _effect_of_waiting(rounds: Sequence[Cost]) -> float:
    """Return the logarithm of the factor by which waiting for a core has raised a time.

    Other work may disturb the same variant more in every round, so a speed-up can be wrong by this
    factor.
    """
    total_s = sum(cost.call_s * cost.weight for cost in rounds)
    working_s = sum(cost.call_s * cost.weight * (1 - cost.waiting_share) for cost in rounds)
    return _log_ratio(total_s, working_s)


def keeps_luck(costs: Costs) -> bool:
    """Return whether the rounds share a process and a memory layout. See SIDE_LUCK."""
    return any(cost.keeps_luck for cost in costs.values())


def differ_in_fixed_memory(baseline: Costs, candidate: Costs) -> bool:
    """Return whether the two variants use different memory that can't be moved."""
    shared = baseline.keys() & candidate.keys()
    return any(baseline[n].fixed_memory != candidate[n].fixed_memory for n in shared)


def ratio_of_totals(rounds: Sequence[tuple[float, float]]) -> Ratio:
    """Return Σa / Σb over the pairs (a, b), one for each round, with its jackknife variance.

    The jackknife recomputes the logarithm of the ratio with each round left out in turn. For k
    rounds, the variance is (k − 1)/k times the sum of the squared deviations of these values from
    their mean.
    """
    total_a, total_b = sum(a for a, _ in rounds), sum(b for _, b in rounds)
    if (count := len(rounds)) == 1:
        return Ratio(total_a / total_b, math.inf, 0)
    without = [_log_ratio(total_a - a, total_b - b) for a, b in rounds]
    centre = fmean(without)
    variance = sum((value - centre) ** 2 for value in without) * (count - 1) / count
    # A round with few turns says little about the spread, so rounds are counted by their weight.
    weights = [(a / total_a + b / total_b) / 2 for a, b in rounds]
    effective_rounds = round(1 / sum(weight**2 for weight in weights))
    return Ratio(total_a / total_b, variance, max(1, effective_rounds - 1))


def _log_ratio(a: float, b: float) -> float:
    """Return log(a / b), even if a or b has rounded to zero because one round dwarfs the rest."""
    return math.log(max(a, 1e-30) / max(b, 1e-30))
