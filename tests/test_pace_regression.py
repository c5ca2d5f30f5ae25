"""The gate's fit, against textbook results that it must reduce to."""

import numpy as np
import pytest
import scipy.stats

from benchlib.timing.analysis import pace_regression
from benchlib.timing.analysis.drift import Drift, TrialPair, estimate_changes
from benchlib.timing.spec.records import Trial


def test_with_many_rounds_it_is_least_squares_with_a_level_for_each_run():
    rng, run = np.random.default_rng(0), np.repeat([0, 1], 2000)
    pace = rng.uniform(0, 0.1, len(run)) + 0.1 * run
    time = 0.3 * run + 0.9 * pace + rng.normal(0, 0.02, len(run))
    fit = pace_regression.fit(pace_regression.Observations(0 * run, run, pace, time))
    design = np.column_stack([np.ones(len(run)), run, pace])
    (_, change, slope), (squares,), *_ = np.linalg.lstsq(design, time, rcond=None)
    variance = squares / (len(run) - 3) * np.linalg.inv(design.T @ design)[1, 1]
    assert (fit.change[0], fit.slope[0]) == pytest.approx((change, slope), rel=1e-3)
    assert fit.noise_variance * fit.mean_factor + fit.slope_term == pytest.approx(
        variance, rel=0.01
    )


def test_without_a_pace_one_case_gets_the_bounds_of_a_t_test_with_the_spread_between_runs():
    old, new = [1.0, 1.1, 0.9, 1.05], [1.3, 1.2, 1.45]
    pair = TrialPair(*([Trial(case=0, seconds=[t]) for t in times] for times in (old, new)))
    (change,) = estimate_changes([pair], Drift(), same_machine=False, total_cases=10)
    difference = np.log(new).mean() - np.log(old).mean()
    error = difference / scipy.stats.ttest_ind(np.log(new), np.log(old)).statistic
    margin = scipy.stats.t.ppf(1 - 0.05 / 10, df=5) * np.hypot(error, 0.015)
    assert change.bounds == pytest.approx((difference - margin, difference + margin))
