"""Estimates each case's change between two runs, allowing for drift in the machine's speed.

Two runs can't take turns, so their rounds are first scaled to an equal pace. The pace is the time
of a fixed loop on the CPU. The change is then the ratio of the two times, each estimated as in the
table. In logarithms:

    low  = change − t · √variance − (the slowdown that drift may still explain)
    high = change + t · √variance + (the speed-up that drift may still explain)
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median
from typing import NamedTuple

from benchlib.results.stats import estimate
from benchlib.results.stats.costs import Costs
from benchlib.results.stats.estimate import Estimate, t_quantile

# The chance that any case's low bound is wrong. The high bounds have the same chance.
_ERROR_RATE = 0.05
# A case differs between whole runs by about this much, which no number of rounds averages out.
_SD_BETWEEN_RUNS = 0.015
# A shared machine's speed varies by up to a factor of 2. A larger change is attributed to the code.
_MAX_DRIFT = math.log(2)
# The prior for a case's slope, which lies between 0 (its time ignores the pace) and 1 (its time is
# proportional to the pace).
_PRIOR_SLOPE = 0.6
_PRIOR_SLOPE_SD = 0.4
# Suggesting more rounds than this would not be practical.
_MAX_SUGGESTED_ROUNDS = 1000


class Timing(NamedTuple):
    """One case in one run."""

    costs: Costs
    paces: Mapping[int, float]  # by round


@dataclass(frozen=True)
class Change:
    """The logarithm of a case's new time divided by its old time, at an equal pace."""

    value: float
    variance: float  # the part that more rounds would shrink; infinite if a run has one round
    rounds: int  # in the run that has fewer
    degrees_of_freedom: int
    slope: float = 0.0  # how closely the case's time follows the pace, from 0 to 1
    # How much of a slowdown and of a speed-up may be due to the machine, and not to the code.
    slowdown_allowance: float = 0.0
    speedup_allowance: float = 0.0

    def allowing(self, slowdown: float, speedup: float) -> "Change":
        """Return this change with larger allowances. A negative amount adds nothing."""
        return replace(
            self,
            slowdown_allowance=self.slowdown_allowance + max(0.0, slowdown),
            speedup_allowance=self.speedup_allowance + max(0.0, speedup),
        )

    def speedup(self, cases: int) -> Estimate:
        """Return the old time divided by the new, with bounds that hold for `cases` at once."""
        if math.isinf(self.variance):
            return Estimate(math.exp(-self.value))
        t = t_quantile(self.degrees_of_freedom, _ERROR_RATE / cases)  # Bonferroni's correction
        margin = min(t * math.sqrt(self.variance + _SD_BETWEEN_RUNS**2), estimate.MAX_LOG_MARGIN)
        low = self.value - margin - self.slowdown_allowance
        high = self.value + margin + self.speedup_allowance
        return Estimate(math.exp(-self.value), math.exp(-high), math.exp(-low))

    def with_more_rounds(self) -> Iterator["Change"]:
        """Yield this change as it would be estimated from more and more rounds in each run."""
        rounds = self.rounds
        while (rounds := math.ceil(rounds * 1.25)) <= _MAX_SUGGESTED_ROUNDS:
            variance = self.variance * self.rounds / rounds
            freedom = 2 * rounds - 2
            yield replace(self, variance=variance, rounds=rounds, degrees_of_freedom=freedom)


def measure_drift(cases: Sequence[tuple[Timing, Timing]]) -> float | None:
    """Return the logarithm of the new run's pace divided by the old run's.

    The result is None if a round has no pace, or if the ratio is too large to be drift.
    """
    timings = [timing for pair in cases for timing in pair]
    if not timings or any(timing.costs.keys() - timing.paces.keys() for timing in timings):
        return None
    drift = fmean(_mean_log_pace(new) - _mean_log_pace(old) for old, new in cases)
    return drift if abs(drift) <= _MAX_DRIFT else None


def estimate_changes(
    cases: Sequence[tuple[Timing, Timing]], drift: float | None, same_machine: bool
) -> list[Change]:
    """Return each case's change from its old timing to its new one."""
    changes = [_change(old, new, use_pace=drift is not None) for old, new in cases]
    common = median(change.value for change in changes)

    def allow_for_drift(change: Change) -> Change:
        """Allow for the part of the cases' common change that may still be drift."""
        if drift is not None:
            # A round has only a few readings of the pace. Their noise makes the estimated slope
            # too low, so the scaling removes only a part of the drift.
            left = drift * (1 - change.slope)
            return change.allowing(slowdown=min(common, left), speedup=min(-common, -left))
        most = _MAX_DRIFT if same_machine else 0.0
        return change.allowing(slowdown=min(common, most), speedup=min(-common, most))

    return [allow_for_drift(change) for change in changes]


def _change(old: Timing, new: Timing, use_pace: bool) -> Change:
    slope = slope_term = 0.0
    if use_pace:
        slope, slope_variance = _slope(old, new)
        slope_term = slope_variance * (_mean_log_pace(new) - _mean_log_pace(old)) ** 2
    before, after = (estimate.time(_at_equal_pace(side, slope)) for side in (old, new))
    freedom = before.degrees_of_freedom + after.degrees_of_freedom
    if use_pace:
        freedom -= 1  # for the fitted slope
    return Change(
        value=math.log(after.value / before.value),
        variance=before.variance + after.variance + slope_term,
        rounds=min(len(old.costs), len(new.costs)),
        degrees_of_freedom=max(1, freedom),
        slope=slope,
    )


def _at_equal_pace(side: Timing, slope: float) -> Costs:
    return {
        number: cost._replace(call_s=cost.call_s / side.paces.get(number, 1) ** slope)
        for number, cost in side.costs.items()
    }


def _slope(old: Timing, new: Timing) -> tuple[float, float]:
    """Return how closely a case's time follows the pace, and the variance of that estimate.

    This regresses the logarithm of each round's time on that of its pace, with a normal prior. Only
    the variation within each run counts, so a real change can't be mistaken for drift.
    """
    points: list[tuple[float, float]] = []
    for side in (old, new):
        times = {n: math.log(cost.call_s) for n, cost in side.costs.items()}
        mean_time, mean_pace = fmean(times.values()), _mean_log_pace(side)
        points += [(math.log(side.paces[n]) - mean_pace, times[n] - mean_time) for n in times]
    noise = sum((y - _PRIOR_SLOPE * x) ** 2 for x, y in points) / max(1, len(points) - 2)
    noise = max(noise, _SD_BETWEEN_RUNS**2)  # a few rounds may agree by luck
    prior_weight = noise / _PRIOR_SLOPE_SD**2
    weight = sum(x * x for x, _ in points) + prior_weight
    slope = (sum(x * y for x, y in points) + prior_weight * _PRIOR_SLOPE) / weight
    return min(1.0, max(0.0, slope)), noise / weight


def _mean_log_pace(side: Timing) -> float:
    return fmean(math.log(side.paces[number]) for number in side.costs)
