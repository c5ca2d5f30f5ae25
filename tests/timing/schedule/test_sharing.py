import numpy as np
import pytest
from invented_runs import pilot_of

from benchlib.timing.schedule.sharing import differ_from_pilots, disturbance, is_noisy
from benchlib.timing.spec.records import Trial


@pytest.mark.parametrize(
    ("factors", "disturbed"),
    [((1, 1), False), ((1.15, 1.15), False), ((1, 1.25), True), ((0.8, 1), True), ((2, 2), True)],
)
def test_sharing_may_shift_neither_a_time_nor_a_ratio(factors, disturbed):
    alone = {case: [1.0, 1.01, 3.0, 1.02, 0.99] for case in (0, 1)}
    shared = {case: [factors[case] * t for t in (1.0, 2.5, 1.0, 0.99, 1.01)] for case in (0, 1)}
    assert (disturbance(shared, alone, np.mean) > 1) == disturbed


@pytest.mark.parametrize(
    ("call_s", "factor", "is_tested"),
    [(0.001, 1.03, False), (0.001, 1.08, True), (0.05, 1.08, False), (0.05, 0.85, True)],
)
def test_long_calls_must_be_further_from_their_pilots_to_be_tested(call_s, factor, is_tested):
    pilot, trial = pilot_of(call_s=call_s), Trial(case=0, seconds=[call_s * factor])
    assert differ_from_pilots([pilot], [trial], opens_gpu=False) == is_tested


def test_probes_that_other_work_has_hit_are_told_from_a_single_outlier():
    assert is_noisy({0: [1.3, 1.3, 1.2], 1: [2.98, 5.99, 1.45, 3.87, 3.44]})
    assert not is_noisy({0: [9.68, 1.32, 1.3, 1.25, 1.53]})
