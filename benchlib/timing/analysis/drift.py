"""Bounds each case's change between two runs, allowing for drift: the machine's own change.

All changes are natural logarithms of new / old. `pace_regression` estimates them, and this module
chooses the rounds that it gets and puts bounds on its estimates:

    low  = change − t · √variance − (the slowdown that drift may still explain)
    high = change + t · √variance + (the speed-up that drift may still explain)
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from statistics import fmean, median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from benchlib.timing.analysis import pace_regression
from benchlib.timing.analysis.pace_regression import Fit, Floats
from benchlib.timing.analysis.pairing import is_crowded
from benchlib.timing.spec.records import Round, Trial

# The chance that any case's low bound is wrong. The high bounds have the same chance.
_ERROR_RATE = 0.05
# A case differs between whole runs by about this much, which no number of rounds averages out.
# It is a tuned value: `benchmarks/gate.py` shows its effect on false alarms and on detection.
_SD_BETWEEN_RUNS = 0.015
# The typical variance of all cases counts as up to this many extra rounds of each case. That
# steadies an estimate from three to five rounds, and hardly moves one from sixteen.
_PRIOR_DEGREES_OF_FREEDOM = 4
# A shared machine's speed can move by a factor of 2, so unmeasured drift may explain that much.
_MAX_UNMEASURED_DRIFT = math.log(2)
# If the typical case was crowded in a smaller share of its rounds, the machine was quiet.
_QUIET_MACHINE_SHARE = 0.05
# A round's time is the tenth percentile of its samples, which is nearly always an undisturbed one.
_SAMPLE_QUANTILE = Fraction(1, 10)
# A run has far fewer readings of the memory's speed, so their lower quartile is used.
_COPY_QUANTILE = Fraction(1, 4)
# More rounds than this are no advice that anyone would take.
_MAX_SUGGESTED_ROUNDS = 1000


class TrialPair(NamedTuple):
    """One case's trials in the two runs."""

    old: Sequence[Trial]
    new: Sequence[Trial]


@dataclass(frozen=True)
class Drift:
    """How much longer the machine took for fixed work in the new run than in the old."""

    pace: float | None = None  # for a fixed loop; None if the runs did not measure it alike
    memory: float = 0.0  # for a fixed copy


@dataclass(frozen=True)
class Change:
    value: float
    bounds: tuple[float, float] | None  # None if either run has only one round
    crowded: bool  # True if other work disturbed too many rounds for a verdict
    own_high: float  # an upper bound that holds for this case alone, and so is tighter
    rounds: int  # in the run that has fewer
    round_variance: float  # the part of the variance that more rounds would shrink
    allowance: tuple[float, float]  # how far drift widens the lower and the upper bound
    total_cases: int

    def rounds_to_decide(self, threshold: float) -> int | None:
        """For each run, if the estimate stayed as it is. None if no number of rounds would do."""
        if self.value > threshold:
            gap, miss_rate = (
                self.value - self.allowance[0] - threshold,
                _ERROR_RATE / self.total_cases,
            )
        else:
            gap, miss_rate = threshold - self.value - self.allowance[1], _ERROR_RATE
        rounds = self.rounds
        while (rounds := math.ceil(rounds * 1.25)) <= _MAX_SUGGESTED_ROUNDS:
            variance = self.round_variance * self.rounds / rounds + _SD_BETWEEN_RUNS**2
            if stdtrit(2 * rounds - 2, 1 - miss_rate) * math.sqrt(variance) < gap:
                return rounds
        return None


def _log_low_quantile(values: Sequence[float], quantile: Fraction) -> float:
    """Other work only adds time, so a low quantile is more reproducible than the median."""
    return math.log(sorted(values)[(len(values) - 1) * quantile.numerator // quantile.denominator])


def measure_drift(old: Sequence[Round], new: Sequence[Round]) -> Drift:
    paces = [[t.pace_s for r in rounds for t in r.trials if t.pace_s] for rounds in (old, new)]
    copies = [[r.copy_s for r in rounds if r.copy_s] for rounds in (old, new)]
    if not all(paces):
        return Drift()
    old_pace, new_pace = (fmean(map(math.log, readings)) for readings in paces)
    if not all(copies):
        return Drift(new_pace - old_pace)
    old_copy, new_copy = (_log_low_quantile(readings, _COPY_QUANTILE) for readings in copies)
    return Drift(new_pace - old_pace, new_copy - old_copy)


def estimate_changes(
    cases: Sequence[TrialPair], drift: Drift, same_machine: bool, total_cases: int
) -> list[Change]:
    """Each case's change. `total_cases` counts these and all others that the gate judges."""
    uncrowded = [_without_crowded_rounds(pair) for pair in cases]
    usable = [calm or pair for calm, pair in zip(uncrowded, cases, strict=True)]
    # Outside load would affect most cases. If few waited for cores, their own threads were the
    # cause, so they are judged anyway.
    crowded_shares = [fmean(map(is_crowded, [*pair.old, *pair.new])) for pair in cases]
    was_quiet = np.median(crowded_shares) < _QUIET_MACHINE_SHARE

    fit = pace_regression.fit(_observations(usable, use_pace=drift.pace is not None))
    has_interval = np.array([len(pair.old) > 1 and len(pair.new) > 1 for pair in usable])
    variance, freedom = _variance(fit, has_interval)
    margin, own_margin = (_margin(variance, freedom, count) for count in (total_cases, 1))
    below, above = (
        np.broadcast_to(_drift_allowance(fit, drift, same_machine, direction), len(cases))
        for direction in (1, -1)
    )
    low, high = fit.change - margin - below, fit.change + margin + above
    return [
        Change(
            value=float(fit.change[case]),
            bounds=(float(low[case]), float(high[case])) if has_interval[case] else None,
            crowded=uncrowded[case] is None and not was_quiet,
            own_high=float(fit.change[case] + own_margin[case] + above[case]),
            rounds=min(map(len, cases[case])),
            round_variance=float(variance[case]) - _SD_BETWEEN_RUNS**2,
            allowance=(float(below[case]), float(above[case])),
            total_cases=total_cases,
        )
        for case in range(len(cases))
    ]


def _without_crowded_rounds(pair: TrialPair) -> TrialPair | None:
    """None if that would leave either run with too few rounds for an interval."""
    kept = TrialPair(*([trial for trial in trials if not is_crowded(trial)] for trials in pair))
    enough = all(len(some) >= min(2, len(every)) for some, every in zip(kept, pair, strict=True))
    return kept if enough else None


def _log_times(pair: TrialPair) -> list[float]:
    """A time for each round of both runs.

    The least of ten samples lies well below a single one. So where one run has more samples in a
    round, they are split into sets of the other's size, and the sets' times are averaged.
    """
    size = min(median_low(len(trial.seconds) for trial in trials) for trials in pair)
    times = []
    for trial in (*pair.old, *pair.new):
        count = max(1, len(trial.seconds) // size)
        sets = (trial.seconds[first::count][:size] for first in range(count))
        times.append(fmean([_log_low_quantile(some, _SAMPLE_QUANTILE) for some in sets]))
    return times


def _observations(cases: Sequence[TrialPair], use_pace: bool) -> pace_regression.Observations:
    trials = [trial for pair in cases for trial in (*pair.old, *pair.new)]
    case = np.repeat(np.arange(len(cases)), [len(pair.old) + len(pair.new) for pair in cases])
    run = np.array([r for pair in cases for r in [0] * len(pair.old) + [1] * len(pair.new)])
    paces = [trial.pace_s or 0.0 for trial in trials]
    log_pace = np.log(paces) if use_pace and all(paces) else np.zeros(len(trials))
    log_time = np.array([time for pair in cases for time in _log_times(pair)])
    return pace_regression.Observations(case, run, log_pace, log_time)


def _variance(fit: Fit, has_interval: NDArray[np.bool_]) -> tuple[Floats, Floats]:
    """The variance of each case's change, and its degrees of freedom, ν + d.

    A few rounds may agree by luck, so a small σ² with ν degrees of freedom is raised towards the
    median σ₀² of all cases. This is the moderated variance of Smyth (2004), as in limma's
    `squeezeVar`, except that σ² is never lowered, and that the prior's d is not estimated:

        d         = min(4, the number of other cases)
        moderated = max(σ², (ν · σ² + d · σ₀²) / (ν + d))
        variance  = moderated · mean_factor + slope_term + (the SD between runs)²
    """
    other_cases = max(0, int(has_interval.sum()) - 1)
    prior_freedom = min(_PRIOR_DEGREES_OF_FREEDOM, other_cases)
    prior_variance = np.median(fit.noise_variance[has_interval]) if has_interval.any() else 0.0
    freedom = fit.degrees_of_freedom + prior_freedom
    pooled = (
        fit.degrees_of_freedom * fit.noise_variance + prior_freedom * prior_variance
    ) / freedom
    moderated = np.maximum(pooled, fit.noise_variance)
    return moderated * fit.mean_factor + fit.slope_term + _SD_BETWEEN_RUNS**2, freedom.astype(
        np.float64
    )


def _margin(variance: Floats, freedom: Floats, total_cases: int) -> Floats:
    """t · √variance, with Student's quantile 1 − 0.05 / total_cases: Bonferroni's correction."""
    # Quantiles are slow to compute, and thousands of cases share a few degrees of freedom.
    distinct, index = np.unique(freedom, return_inverse=True)
    return stdtrit(distinct, 1 - _ERROR_RATE / total_cases)[index] * np.sqrt(variance)


def _drift_allowance(fit: Fit, drift: Drift, same_machine: bool, direction: int) -> float | Floats:
    """How much more of a slowdown (direction +1) or a speed-up (−1) the machine may have caused.

    Without a pace, it is the median case's change, up to a factor of 2. Between different machines
    it is zero. Otherwise the fit has removed about slope · (the whole run's drift of the pace), and
    the allowance is the larger of two remainders:

    - The drift of the memory, which the fit does not see, beyond what the fit removed.
    - The drift of the pace beyond what the fit removed, as far as the median case changed too.
      Slow calls give few readings of the pace, so their slope is underestimated.
    """
    median_change = max(0.0, direction * float(np.median(fit.change)))
    if drift.pace is None:
        return min(median_change, _MAX_UNMEASURED_DRIFT) if same_machine else 0.0
    removed = np.maximum(0, direction * fit.slope * drift.pace)
    memory_remainder = direction * drift.memory - removed
    pace_remainder = np.minimum(median_change, direction * drift.pace - removed)
    return np.maximum(0, np.maximum(memory_remainder, pace_remainder))
