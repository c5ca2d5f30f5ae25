import math
import random
from statistics import fmean

import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from invented_runs import trial_of

from benchlib.report import units
from benchlib.timing.stats import estimate, trends
from benchlib.timing.stats.costs import Cost
from benchlib.timing.stats.estimate import Estimate
from benchlib.timing.stats.verdicts import is_no_slower, verdict

time = st.floats(1e-6, 1e3)
rounds = st.lists(st.tuples(time, time, st.integers(1, 50), st.booleans()), min_size=2, max_size=12)


def both_sides(rounds):
    """From (the baseline's time, the candidate's, turns, whether the candidate came first)."""
    old = {n: Cost(a * turns, turns, int(first)) for n, (a, _, turns, first) in enumerate(rounds)}
    new = {n: Cost(b * turns, turns, 1 - first) for n, (_, b, turns, first) in enumerate(rounds)}
    return old, new


def test_for_a_small_spread_the_interval_is_students():
    times = [1.00, 1.02, 0.99, 1.01, 0.97]
    found = estimate.time({n: Cost(time, 1, 0) for n, time in enumerate(times)}).estimate()
    expected = scipy.stats.ttest_1samp(times, 0).confidence_interval()
    assert (found.low, found.value, found.high) == pytest.approx(
        (expected.low, fmean(times), expected.high), rel=5e-4
    )


def test_one_round_gives_no_interval_no_verdict_and_no_pass():
    found = estimate.time({0: Cost(2.0, 1, 0)}).estimate()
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
    sides = both_sides([(time * factor, time, 5, n % 2) for n, time in enumerate(machine)])
    found = estimate.speedup(*sides).estimate()
    assert (found.low, found.high) == pytest.approx((factor, factor))


@pytest.mark.parametrize(("order_effect", "most_turns"), [(0, 1), (0.05, 1), (0, 50), (0.05, 50)])
def test_intervals_cover_the_truth_when_each_process_has_its_own_luck(order_effect, most_turns):
    rng = random.Random(0)

    def one_round(first, uncancelled):
        old, new = (rng.lognormvariate(order_effect * side, 0.03) for side in (not first, first))
        return 1.05 * old * uncancelled, new, rng.randint(1, most_turns), first

    leftovers = (rng.lognormvariate(0, order_effect / 4) for _ in range(1000))
    runs = ([one_round(n % 2, leftover) for n in range(8)] for leftover in leftovers)
    found = [estimate.speedup(*both_sides(run)).estimate() for run in runs]
    assert 0.935 < fmean(each.low <= 1.05 <= each.high for each in found) < 0.98


@pytest.mark.parametrize("rounds", [8, 40])
def test_orders_that_do_not_cancel_leave_the_truth_in_the_interval(rounds):
    """Two rings that compete for the last cache gave these figures."""
    sides = both_sides([(1.087, 1, 1, False), (0.948, 1, 1, True)] * (rounds // 2))
    found = estimate.speedup(*sides).estimate()
    assert found.low < 1 < found.high and found.half_width < 0.04


@pytest.mark.parametrize(("first", "half_width"), [(4, 0.05), (5, 0.09)])
def test_the_order_of_set_ups_widens_the_interval_less_if_it_is_balanced(first, half_width):
    sides = both_sides([(1, 1.1, 1, True)] * first + [(1.1, 1, 1, False)] * (8 - first))
    found = estimate.speedup(*sides).estimate()
    assert found.low <= 1 <= found.high
    assert found.half_width < half_width


@pytest.mark.parametrize(
    ("figures", "text"),
    [
        ((1.31, 1.27, 1.35), "1.31x faster [1.27, 1.35]"),
        ((0.5, 0.4, 0.625), "2.00x slower [1.60, 2.50]"),
        ((333.9, 312.3, 357.0), "334x faster [312, 357]"),
        ((1.003, 1.001, 1.005), "same: speed-up 1.003x [1.001, 1.005]"),
        ((1.04, 0.97, 1.11), "inconclusive: speed-up 1.04x [0.97, 1.11]"),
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
    rising, flat = trial_of([1, 1.1, 1.2, 1.3, 1.4, 1.5]), trial_of([1] * 6)
    assert trends.time_trend(dict(enumerate([rising] * 4))) == 1
    assert trends.time_trend(dict(enumerate([rising, flat, flat, flat]))) == 0


def test_a_slow_first_sample_is_no_trend():
    assert trends.time_trend(dict.fromkeys(range(8), trial_of([1.4, 1, 1, 1, 1]))) == 0
