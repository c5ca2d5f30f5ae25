import math
import random
from statistics import fmean

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from invented_runs import trial_of

from benchlib import units
from benchlib.results.stats import estimate, trends
from benchlib.results.stats.costs import Cost
from benchlib.results.stats.estimate import Estimate
from benchlib.results.stats.verdicts import is_no_slower, verdict

time = st.floats(1e-6, 1e3)
rounds = st.lists(st.tuples(time, time, st.integers(1, 50)), min_size=2, max_size=12)


def both_sides(rounds):
    """From (the baseline's time, the candidate's, turns)."""
    old = {n: Cost(a, turns) for n, (a, _, turns) in enumerate(rounds)}
    new = {n: Cost(b, turns) for n, (_, b, turns) in enumerate(rounds)}
    return old, new


def test_for_a_small_spread_the_interval_is_students():
    times = [1.00, 1.02, 0.99, 1.01, 0.97]
    found = estimate.time({n: Cost(time, 1) for n, time in enumerate(times)}).estimate()
    expected = scipy.stats.ttest_1samp(times, 0).confidence_interval()
    assert (found.low, found.value, found.high) == pytest.approx(
        (expected.low, fmean(times), expected.high), rel=5e-4
    )


def test_one_round_gives_no_interval_no_verdict_and_no_pass():
    found = estimate.time({0: Cost(2.0, 1)}).estimate()
    assert (found, verdict(found), is_no_slower(found, 100)) == (
        Estimate(2.0),
        "inconclusive",
        False,
    )


@given(rounds)
def test_a_speedup_is_the_ratio_of_the_two_times(rounds):
    old, new = both_sides(rounds)
    of_times = estimate.time(old).value / estimate.time(new).value
    assert estimate.speedup(old, new).value == pytest.approx(of_times)


@given(rounds)
def test_swapping_the_variants_inverts_the_speedup(rounds):
    old, new = both_sides(rounds)
    forth, back = estimate.speedup(old, new).estimate(), estimate.speedup(new, old).estimate()
    assert (forth.value * back.value, forth.low * back.high) == pytest.approx((1, 1))


@given(st.lists(st.floats(0.5, 20), min_size=2), st.floats(0.1, 10))
def test_whatever_both_sides_meet_alike_cancels(machine, factor):
    sides = both_sides([(time * factor, time, 5) for time in machine])
    found = estimate.speedup(*sides).estimate()
    assert (found.low, found.high) == pytest.approx((factor, factor))


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((1.31, 1.27, 1.35), "1.31x faster (95% interval: 1.27x to 1.35x)"),
        ((0.5, 0.4, 0.625), "2.00x slower (95% interval: 1.60x to 2.50x)"),
        ((333.9, 312.3, 357.0), "334x faster (95% interval: 312x to 357x)"),
        ((1.003, 1.001, 1.005), "same: speed-up 1.003x (95% interval: 1.001x to 1.005x)"),
        ((1.04, 0.97, 1.11), "inconclusive: speed-up 1.04x (95% interval: 0.97x to 1.11x)"),
    ],
)
def test_verdicts(figures, text):
    assert units.speedup(*figures, verdict(Estimate(*figures))) == text


@given(st.floats(0.5, 2), st.floats(0, 0.3), st.floats(0, 0.5))
def test_a_gate_passes_nothing_that_is_slower_by_more_than_its_margin(value, width, margin):
    speedup = Estimate(value, value * math.exp(-width), value * math.exp(width))
    if is_no_slower(speedup, margin):
        assert 1 / value <= (1 + margin) * (1 + 1e-12)
        assert verdict(speedup, margin) != "slower"


def test_a_trend_must_repeat_to_count():
    rising, flat = (trial_of(times, first_call_s=1) for times in ([1, 1.1, 1.2, 1.3], [1] * 4))
    assert trends.time_trend(dict(enumerate([rising] * 4))) == 1
    assert trends.time_trend(dict(enumerate([rising, flat, flat, flat]))) == 0


def test_a_slow_first_sample_is_no_trend():
    assert trends.time_trend(dict.fromkeys(range(8), trial_of([1.4, 1, 1, 1, 1]))) == 0


@pytest.mark.parametrize("most_turns", [1, 50])
@pytest.mark.parametrize("is_kept", [False, True])
def test_intervals_cover_the_truth_when_each_side_has_its_own_luck(most_turns, is_kept):
    rng = random.Random(0)

    def one_run():
        luck = rng.lognormvariate(0, estimate.SIDE_LUCK if is_kept else 0)
        times = [
            (1.05 * luck * rng.lognormvariate(0, 0.02), 1, rng.randint(1, most_turns))
            for _ in range(8)
        ]
        old, new = both_sides(times)
        new[1] = new[1]._replace(keeps_luck=is_kept)
        return estimate.speedup(old, new).estimate()

    found = [one_run() for _ in range(1000)]
    assert 0.935 < fmean(each.low <= 1.05 <= each.high for each in found) < 0.98
