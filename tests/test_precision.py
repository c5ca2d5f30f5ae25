"""The stopping rule and the estimates of a round, on invented data."""

import math
import random

import pytest

import benchlib
from benchlib import InputError
from benchlib.timing.analysis import pairing, stats
from benchlib.timing.analysis.precision import MIN_PRECISION_ROUNDS, is_precise
from benchlib.timing.runner.round_length import best_round_s
from benchlib.timing.spec.records import Trial
from benchlib.timing.spec.settings import check_settings
from benchlib.timing.worker.turns import take_turns


@pytest.mark.parametrize(("scatter", "order_effect"), [(0.01, 0), (0.02, 0), (0.02, 0.03)])
def test_an_interval_that_was_sharpened_still_covers(scatter, order_effect):
    rng, covered, runs = random.Random(0), 0, 1000
    for _ in range(runs):
        values, orders = [], []
        while not is_precise(values, orders, 0.01):
            orders.append(len(orders) % 2 == 0)
            values.append(math.exp(rng.gauss(order_effect * (orders[-1] - 0.5), scatter)))
        found = stats.mean_over_orders(values, orders)
        assert found.high / found.low <= 1.01**2
        covered += found.low <= 1 <= found.high
    assert 0.925 <= covered / runs <= 0.97


def test_the_order_of_set_ups_cancels_even_when_unbalanced():
    found = stats.mean_over_orders([1.1] * 5 + [1 / 1.1] * 3, [True] * 5 + [False] * 3)
    assert (found.low, found.value, found.high) == pytest.approx((1, 1, 1))


@pytest.mark.parametrize(("waiting", "expected"), [(0.5, 1 / 1.05), (0.0, 1 / 5.05)])
def test_only_a_crowded_round_passes_over_its_interrupted_turns(waiting, expected):
    turns = list(range(5))
    baseline = Trial(case=0, seconds=[1, 1, 1, 1, 5], turns=turns, waiting=waiting)
    candidate = Trial(case=1, seconds=[1.05, 5.05, 5.05, 5.05, 1.05], turns=turns)
    assert pairing.round_speedup(baseline, candidate) == pytest.approx(expected)


def test_a_round_robbed_of_its_turns_goes_on():
    now, turns = [0.0], []

    def take_turn(turn):
        turns.append(turn)
        now[0] += 0.1 if turn == 0 else 0.001
        return True

    take_turns({0: take_turn}, 0.05, random.Random(0), lambda: now[0], expected_turn_s=0.001)
    assert len(turns) == 16


def test_rounds_stop_at_the_precision_or_warn_at_their_limit():
    options = {"seconds": 0.01, "progress": False}
    loose = benchlib.compare(int, int, precision="50%", rounds=200, **options).run.table()
    assert MIN_PRECISION_ROUNDS <= loose.rounds[1] < 200
    tight = benchlib.measure(lambda: int, precision=0.0005, rounds=1, **options).table()
    assert "wider than the precision of 0.05%" in tight.warnings[0]


def simulated_trials(rng, of_process, of_sample, samples, rounds, call_s=0.001):
    def trial():
        level, turns = rng.gauss(0, of_process), list(range(samples))
        seconds = [call_s * math.exp(rng.gauss(level, of_sample)) for _ in turns]
        return Trial(case=0, seconds=seconds, turns=turns)

    return [{number: trial() for number in range(rounds)} for _ in range(2)]


def test_rounds_get_short_if_processes_differ_and_long_if_samples_do():
    rng = random.Random(0)
    assert best_round_s(simulated_trials(rng, 0.03, 0.01, 20, 12), 0.02, 0.03, 0.001) == 0.01
    assert best_round_s(simulated_trials(rng, 0, 0.1, 20, 100), 0.02, 0.03, 0.001) > 0.035


@pytest.mark.parametrize(("call_s", "round_s"), [(0.002, 0.016), (0.05, 0.02)])
def test_rounds_are_not_cut_below_eight_samples(call_s, round_s):
    trials = simulated_trials(random.Random(0), 0.03, 0.01, 20, 12, call_s)
    assert best_round_s(trials, 0.02, 0.03, 0.001) == pytest.approx(round_s, rel=0.05)


def test_rounds_are_no_longer_than_the_precision_calls_for():
    trials = simulated_trials(random.Random(0), 0, 0.1, 20, 100)
    assert best_round_s(trials, 0.02, 0.03, 0.1) == 0.01


@pytest.mark.parametrize(("samples", "rounds"), [(1, 12), (20, 3)])
def test_rounds_keep_their_length_while_too_little_is_known(samples, rounds):
    trials = simulated_trials(random.Random(0), 0.03, 0.01, samples, rounds)
    assert best_round_s(trials, 0.02, 0.03, 0.001) == 0.02


@pytest.mark.parametrize("given", ["1%", " 1,0 %", 0.01, "0.01"])
def test_a_precision_is_a_share_or_a_percentage(given):
    assert check_settings(precision=given).precision == 0.01


@pytest.mark.parametrize("given", [1, 0, True, "x%", math.nan])
def test_an_unclear_precision_is_refused(given):
    with pytest.raises(InputError, match="'precision'"):
        check_settings(precision=given)
