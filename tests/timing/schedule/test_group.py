"""How many rounds a comparison gets, and when they end."""

import math
import random
import time
from types import SimpleNamespace

import pytest
from invented_runs import pilot_of, trial_of

import benchlib
from benchlib import InputError
from benchlib.timing.processes.pool import ProcessConfig
from benchlib.timing.schedule.group import Group
from benchlib.timing.schedule.plan import count_rounds
from benchlib.timing.spec.records import Round
from benchlib.timing.spec.settings import Settings, check_settings
from benchlib.timing.stats.stopping import MARGIN_LOOKS, MIN_PRECISION_ROUNDS
from benchlib.timing.store import History


@pytest.mark.parametrize(
    ("call_s", "seconds", "rounds"), [(1e-6, 0.4, 8), (1e-6, 2, 40), (60, 0.4, 3)]
)
def test_rounds_fit_the_budget(call_s, seconds, rounds):
    pilot = pilot_of(call_s=call_s, first_call_s=call_s)
    assert count_rounds([pilot], Settings(seconds=seconds)) == rounds


def rounds_taken(factors, round_s, in_pairs=False, **settings):
    """Each variant's rounds, if they take `round_s` each and scatter by 30%."""
    history, rng, cases = History(), random.Random(0), list(range(len(factors)))
    for case in cases:
        history.add(pilot_of(case, call_s=0.001))
    request = SimpleNamespace(settings=Settings(**settings), process_configs=[ProcessConfig(1)] * 9)
    group = Group(cases, request, history, "fork")
    group.in_pairs = in_pairs
    while group.rounds_left():
        timed = group.cases_for_next_round()
        trials = [trial_of([factors[case] * rng.lognormvariate(0, 0.3)], case) for case in timed]
        history.add(Round(number=len(history.all_rounds), trials=trials))
        group.end_round(timed, round_s)
    return [len(history.good_trials(case)) for case in cases]


@pytest.mark.parametrize(("in_pairs", "baselines"), [(False, 22), (True, 66)])
def test_each_comparison_ends_at_its_margin_timeout(in_pairs, baselines):
    assert rounds_taken([1] * 4, 2, in_pairs, margin="0%") == [baselines, 22, 22, 22]


def test_a_pair_that_is_decided_makes_way_for_the_next():
    assert rounds_taken([1, 10, 1], 2, in_pairs=True, margin="0%") == [30, 8, 22]


@pytest.mark.parametrize(
    ("round_s", "rounds", "taken"), [(0.5, None, 120), (10, None, 6), (100, None, 3), (10, 40, 40)]
)
def test_a_precision_gives_up_after_a_minute_unless_rounds_are_given(round_s, rounds, taken):
    assert rounds_taken([1, 1], round_s, precision="0.1%", rounds=rounds) == [taken] * 2


def test_rounds_stop_at_the_precision_or_say_what_they_reached():
    options = {"seconds": 0.01, "progress": False}
    loose = benchlib.compare(int, int, precision="50%", rounds=200, **options).run.table()
    assert MIN_PRECISION_ROUNDS <= loose.rounds[1] < 200, loose.T.to_string()
    (tight,) = benchlib.measure(lambda: int, precision=0.0005, rounds=2, **options).results
    reached = f"precision of 0.05%: it reached ±{tight.time.half_width:.2%} in 2 rounds"
    assert (reached in " ".join(tight.warnings)) == (tight.time.half_width > 0.0005)


def test_rounds_end_as_soon_as_a_margin_is_decided():
    quick, slow = (lambda: time.sleep(0.001)), (lambda: time.sleep(0.02))
    result = benchlib.compare(quick, slow, margin="3%", seconds=0.01)
    assert result.run.table().rounds[1] in MARGIN_LOOKS[:3]
    with pytest.raises(AssertionError, match="candidate is slower"):
        result.assert_no_slower()


def test_or_when_the_time_is_up():
    result = benchlib.compare(int, int, margin="0%", margin_timeout=1e-6, seconds=0.01)
    assert result.run.table().rounds[1] == 3


@pytest.mark.parametrize("given", ["1%", " 1,0 %", 0.01, "0.01"])
def test_a_precision_is_a_share_or_a_percentage(given):
    assert check_settings(precision=given).precision == 0.01


@pytest.mark.parametrize("given", [1, 0, True, "x%", math.nan])
def test_an_unclear_precision_is_refused(given):
    with pytest.raises(InputError, match="'precision'"):
        check_settings(precision=given)


@pytest.mark.parametrize(("ruined", "taken"), [((), 3), ((1,), 4), ((0, 2, 4), 6), (range(9), 3)])
def test_ruined_rounds_of_slow_calls_are_made_up_for_unless_the_load_lasts(ruined, taken):
    history = History()
    for case in (0, 1):
        history.add(pilot_of(case, call_s=5))
    request = SimpleNamespace(settings=Settings(), process_configs=[ProcessConfig(1)] * 9)
    group = Group([0, 1], request, history, "fork")
    while group.rounds_left():
        number = len(history.all_rounds)
        trials = [trial_of([(5000, 1000 * (number in ruined))], case) for case in (0, 1)]
        history.add(Round(number=number, trials=trials))
    assert len(history.all_rounds) == taken
