"""A time is what a call costs in all, whatever the shape of its times and the load."""

import itertools

import pytest
from invented_runs import by_turns, with_slow_calls


@pytest.mark.parametrize(
    ("old", "new", "speedup"),
    [
        (2.2, (5, 2, 3.8), 0.932),
        (2, (10, 1, 30), 0.513),
        (2, (5, 2, 3.8), 0.847),
        (2, (40, 1, 81), 0.667),
    ],
)
def test_slow_calls_are_part_of_the_cost(old, new, speedup):
    run = by_turns(itertools.repeat(old), with_slow_calls(*new))
    baseline, result = run.results
    assert (result.speedup, result.verdict) == (pytest.approx(speedup, rel=0.01), "slower")
    assert result.speedup == pytest.approx(baseline.mean_s / result.mean_s)
    assert result.items_per_s == pytest.approx(1 / result.mean_s)
    assert result.median_s == pytest.approx(new[1] / 1000, rel=0.01)
    assert result.notes == []
    with pytest.raises(AssertionError, match="is slower"):
        run.assert_no_slower("3%")


def test_time_that_was_lost_to_other_work_is_not():
    run = by_turns(itertools.repeat(2), with_slow_calls(10, slow=(1, 4)))
    result, samples = run.results[1], run.samples()
    assert (result.speedup, result.notes) == (pytest.approx(2, rel=0.01), [])
    assert samples.disturbed.sum() == 32 and not samples.counted[samples.disturbed].any()
    assert samples[samples.counted & (samples.v == 1)].time_s.mean() == pytest.approx(result.mean_s)


def test_if_other_work_hits_every_turn_all_count_and_the_row_says_so():
    _, result = by_turns(
        itertools.repeat((200, 200)), itertools.repeat((100, 100)), turns=1
    ).results
    assert (result.mean_s, result.speedup) == pytest.approx((0.2, 2), rel=0.02)
    assert [note.kind for note in result.notes] == ["busy machine"]
