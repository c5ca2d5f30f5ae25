"""A time is what a call costs in all, whatever the shape of its times and the load."""

import itertools
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from invented_runs import by_turns, trial_of, with_slow_calls

from benchlib.timing.stats import estimate
from benchlib.timing.stats.costs import choose_turns, costs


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


@pytest.mark.parametrize(("old", "new"), [(2, (10, 1, (30, 30))), (10, (5, 9, (25, 1)))])
def test_a_load_that_hits_every_slow_call_does_not_leave_only_the_quick_ones(old, new):
    _, result = by_turns(itertools.repeat(old), with_slow_calls(*new)).results
    assert result.verdict == "slower"


def test_leaving_turns_out_does_not_favour_short_samples():
    """Other work strikes at random moments, and so meets most of the slow calls."""
    rng = random.Random(0)

    def hit(own):
        return own, 3 * (rng.expovariate(1 / 30) < own)

    def speedup():
        old = {n: trial_of([hit(2) for _ in range(200)]) for n in range(8)}
        new = {n: trial_of([hit(30 if rng.random() < 0.1 else 1) for _ in range(200)]) for n in old}
        choice = choose_turns([old, new])
        return estimate.speedup(costs(old, choice), costs(new, choice)).value

    # Without the disturbed turns alone it would be 0.9.
    assert fmean(speedup() for _ in range(20)) == pytest.approx(2 / 3.9, rel=0.15)


sample = st.tuples(st.floats(0.5, 20), st.sampled_from([0, 0, 0, 4]))


@given(st.lists(st.lists(st.tuples(sample, sample, sample), min_size=1), min_size=1, max_size=6))
def test_all_variants_get_the_same_turns_and_some_are_always_left(rounds):
    variants = [
        {n: trial_of([turn[side] for turn in turns]) for n, turns in enumerate(rounds)}
        for side in range(3)
    ]
    choice = choose_turns(variants)
    turns = [{n: cost.weight for n, cost in costs(each, choice).items()} for each in variants]
    assert turns[0] == turns[1] == turns[2]
    assert len(turns[0]) >= min(3, len(rounds))
