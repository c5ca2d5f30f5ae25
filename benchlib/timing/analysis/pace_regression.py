"""Estimates how much each case changed between two runs, at an equal speed of the CPU.

This is an analysis of covariance, fitted by weighted least squares. In round i of case c in run r
(0 for the old run and 1 for the new), let y be the logarithm of the time and x that of the pace:

    y = level[c, r] + slope[c] · x + noise,    where Var(noise) = σ²[c] / weight[i]

The change of case c is level[c, 1] − level[c, 0]. Slopes are estimated from the variation within
each run alone, so a real change between the runs can't be mistaken for the machine's.

A case has too few rounds to fix its slope, so the slopes are partially pooled. That approximates a
hierarchical normal model in two steps: first one slope for all cases, and then each case's own,
with the first as its prior. Both steps use the normal posterior for a known variance.

The priors and limits below are tuned values. `benchmarks/gate.py` shows their effect.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The prior for the slope that the cases have in common. Its range covers work that ignores the
# CPU's speed (0) and work that follows it fully (1).
_PRIOR_SLOPE = 0.6
_PRIOR_SLOPE_SD = 0.4
# How far one case's slope typically lies from the common one.
_SLOPE_SD_BETWEEN_CASES = 0.2
# No case is trusted to repeat better than 1%, however well its few rounds agree.
_MIN_NOISE_VARIANCE = 0.01**2
# A round that is alone in its cell has a leverage of 1, which would cause a division by zero.
_MAX_LEVERAGE = 0.9
# A round is "fast" if its pace is within 25% of the best pace. The others may get less weight.
_FAST_PACE_MARGIN = np.log(1.25)
# The best pace is this percentile and not the minimum, so that one lucky round can't set it.
_BEST_PACE_PERCENTILE = 10
# Slow rounds keep some weight, because a case may have no others.
_MIN_WEIGHT = 0.05
# The first pass estimates the weight from an unweighted fit, and the second refines it.
_REWEIGHTING_PASSES = 2


@dataclass(frozen=True)
class Observations:
    """One entry for each round. Every case has at least one round in each run."""

    case: NDArray[np.int64]
    run: NDArray[np.int64]  # 0 for the old run, 1 for the new
    log_pace: Floats  # all zeros if the pace is unknown, which leaves a comparison of means
    log_time: Floats


@dataclass(frozen=True)
class Fit:
    """One entry for each case. Var(change) = noise_variance · mean_factor + slope_term."""

    change: Floats
    slope: Floats
    noise_variance: Floats  # σ²
    degrees_of_freedom: NDArray[np.int64]  # of σ²
    mean_factor: Floats  # 1 / (total weight in the old run) + 1 / (total weight in the new run)
    slope_term: Floats  # (difference of the mean paces)² · Var(slope)


def fit(data: Observations) -> Fit:
    """Fits with equal weights, and then again with less weight for rounds on a slow machine.

    A slow machine is also an erratic one. The weight of its rounds is the mean squared standardized
    residual of the fast rounds over that of the slow ones, kept between 0.05 and 1 (iteratively
    reweighted least squares).
    """
    best_pace = np.percentile(data.log_pace, _BEST_PACE_PERCENTILE)
    is_fast = data.log_pace < best_pace + _FAST_PACE_MARGIN
    result, squares = _weighted_fit(data, np.ones(len(is_fast)))
    if is_fast.all():
        return result
    for _ in range(_REWEIGHTING_PASSES):
        # The small term keeps the ratio defined when a fit is perfect.
        ratio = (squares[is_fast].mean() + 1e-9) / (squares[~is_fast].mean() + 1e-9)
        result, squares = _weighted_fit(data, np.where(is_fast, 1, np.clip(ratio, _MIN_WEIGHT, 1)))
    return result


def _posterior(
    prior_mean: float, prior_variance: float, xx_over_noise: Floats, xy_over_noise: Floats
) -> tuple[Floats, Floats]:
    """The mean and variance of a slope, from a normal prior and the sums Σwx²/σ² and Σwxy/σ².

    variance = 1 / (Σwx²/σ² + 1/prior_variance)
    mean     = variance · (Σwxy/σ² + prior_mean/prior_variance)
    """
    variance = 1 / (xx_over_noise + 1 / prior_variance)
    return variance * (xy_over_noise + prior_mean / prior_variance), variance


def _weighted_fit(data: Observations, weight: Floats) -> tuple[Fit, Floats]:
    """The fit, and the square of each round's standardized residual."""
    # 1. Subtract the weighted means of each cell (one case in one run), which removes the levels.
    cell = 2 * data.case + data.run
    cell_weight = np.bincount(cell, weight)
    mean_pace = np.bincount(cell, weight * data.log_pace) / cell_weight
    mean_time = np.bincount(cell, weight * data.log_time) / cell_weight
    x, y = data.log_pace - mean_pace[cell], data.log_time - mean_time[cell]

    def sum_by_case(values: Floats) -> Floats:
        return np.asarray(np.bincount(data.case, weight * values), np.float64)

    sum_xx, sum_xy = sum_by_case(x * x), sum_by_case(x * y)
    fitted_parameters = 3 if data.log_pace.any() else 2  # two levels, and perhaps a slope
    degrees_of_freedom = np.maximum(1, np.bincount(data.case) - fitted_parameters)

    def noise_variance(slope: float | Floats) -> Floats:
        """σ² = Σw(y − slope · x)² / (rounds − fitted parameters), but at least 0.01²."""
        squares = sum_by_case((y - slope * x) ** 2)
        return np.maximum(squares / degrees_of_freedom, _MIN_NOISE_VARIANCE)

    # 2. Estimate the common slope from all cases together.
    noise = noise_variance(_PRIOR_SLOPE)
    common_slope, common_variance = _posterior(
        _PRIOR_SLOPE, _PRIOR_SLOPE_SD**2, (sum_xx / noise).sum(), (sum_xy / noise).sum()
    )

    # 3. Estimate each case's slope, with the common slope as its prior.
    noise = noise_variance(common_slope)
    prior_variance = _SLOPE_SD_BETWEEN_CASES**2 + float(common_variance)
    slope, slope_variance = _posterior(
        float(common_slope), prior_variance, sum_xx / noise, sum_xy / noise
    )

    # 4. Take the difference of the runs' mean times, less what the difference in pace explains.
    old, new = slice(0, None, 2), slice(1, None, 2)
    pace_change = mean_pace[new] - mean_pace[old]
    result = Fit(
        change=mean_time[new] - mean_time[old] - slope * pace_change,
        slope=slope,
        noise_variance=noise_variance(slope[data.case]),
        degrees_of_freedom=degrees_of_freedom,
        mean_factor=1 / cell_weight[old] + 1 / cell_weight[new],
        slope_term=pace_change**2 * slope_variance,
    )

    # 5. Standardize the residuals for the reweighting: residual² / (σ² · (1 − leverage)).
    residual = y - slope[data.case] * x
    leverage = np.minimum(weight / cell_weight[cell], _MAX_LEVERAGE)
    return result, residual**2 / result.noise_variance[data.case] / (1 - leverage)
