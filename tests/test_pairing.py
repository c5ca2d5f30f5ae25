import math
import random
import statistics
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import benchlib
from benchlib.timing.analysis import stats
from benchlib.timing.analysis.pairing import round_speedup, rounds_to_compare
from benchlib.timing.analysis.precision import PrecisionRule
from benchlib.timing.runner.plan import reach_in_turns
from benchlib.timing.spec.records import Trial
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.trial import TrialRecorder

milliseconds = st.floats(0.5, 20)
waiting = st.sampled_from([0.0, 0.5])


def trial(times_ms, reach=3, waiting=0.0):
    seconds, turns = [time / 1000 for time in times_ms], list(range(len(times_ms)))
    return Trial(case=0, loops=1, seconds=seconds, turns=turns, reach=reach, waiting=waiting)


@given(st.lists(st.tuples(milliseconds, milliseconds), min_size=1), waiting)
def test_swapping_the_sides_inverts_the_speedup(turns, waiting):
    old, new = (trial(side, waiting=waiting) for side in zip(*turns, strict=True))
    assert round_speedup(old, new) * round_speedup(new, old) == pytest.approx(1)


@given(st.lists(milliseconds, min_size=1), st.floats(0.1, 10))
def test_whatever_both_sides_meet_alike_cancels(machine, factor):
    slower = [time * factor for time in machine]
    assert round_speedup(trial(slower), trial(machine)) == pytest.approx(factor)


def test_a_quick_moment_of_the_machine_does_not_make_the_other_samples_interrupted():
    old = trial([5.3, 1.1, 1.1, 1.1, 1.1, 5.3, 1.1, 1.1, 1.0], waiting=0.4)
    new = trial([1.1, 1.1, 1.1, 5.3, 1.1, 1.1, 5.1, 1.1, 0.7], waiting=0.4)
    assert round_speedup(old, new) == pytest.approx(1)


def test_samples_count_even_if_no_turn_was_calm_on_both_sides():
    old = trial([2.0, 9, 2.0, 9, 1.4, 9, 2.0], waiting=0.5)
    new = trial([9, 2.0, 9, 2.0, 9, 2.0, 9], waiting=0.5)
    assert round_speedup(old, new) == pytest.approx(1)


@pytest.mark.parametrize(("waiting", "expected"), [(0.5, 1), (0.11, 1 / 9), (0.0, 1 / 9)])
def test_slow_samples_stay_unless_waiting_explains_them(waiting, expected):
    old, new = trial([1] * 8, waiting=waiting), trial([9, 9, 9, 1] * 2, waiting=waiting)
    assert round_speedup(old, new) == pytest.approx(expected)


def rounds(calm_ms, hit=(), count=16, **options):
    """In the rounds that are `hit`, every sample has lost 8 ms."""
    options = {"waiting": 0.6} | options
    return {n: trial([calm_ms + 8 * (n in hit)] * 2, **options) for n in range(count)}


@given(st.sets(st.integers(0, 15), max_size=6), st.sets(st.integers(0, 15), max_size=6))
def test_rounds_in_which_a_side_had_no_calm_sample_move_no_speedup(old_hit, new_hit):
    old, new = rounds(2.4, old_hit), rounds(2.5, new_hit)
    found = stats.speedup(old, new)
    assert (found.low, found.high) == pytest.approx((0.96, 0.96))


def test_a_ruined_round_does_not_keep_a_run_from_its_precision():
    assert PrecisionRule(0.01)(rounds(2.5, [3]), rounds(2.4))


@pytest.mark.parametrize(
    "candidate",
    [
        rounds(2.5, [3], waiting=0.0),  # its own slow process
        rounds(2.5, [3], reach=0),  # apart, or stored by version 0.1
        rounds(2.5, range(16)),  # really slower
        rounds(2.5, [1], count=3),  # too few would be left
    ],
)
def test_slow_rounds_count_unless_other_work_explains_them(candidate):
    assert rounds_to_compare(rounds(2.4), candidate) == list(candidate)


@pytest.mark.parametrize(
    ("old_ms", "new_ms", "waiting", "goes_on"),
    [
        ([2.4, 10.5], [10.5, 10.5], 0.6, True),
        ([2.4, 2.4, 2.4], [2.5, 10.5, 10.5], 0.6, True),
        ([2.4, 2.4, 2.4, 10.5], [2.5, 10.5, 2.5, 2.5], 0.6, False),
        ([10.5, 10.5], [10.5, 10.5], 0.6, False),
        ([2.4, 10.5], [10.5, 10.5], 0.0, False),
    ],
)
def test_a_crowded_round_goes_on_while_calm_samples_are_to_be_had_and_lacking(
    old_ms, new_ms, waiting, goes_on
):
    def recorder(times_ms):
        made = TrialRecorder(0, None)
        made._samples, made._pilot_call_s = [(time / 1000,) for time in times_ms], 0.0024
        made._cpu = SimpleNamespace(waiting_share=lambda: waiting)
        return made

    worker = SimpleNamespace(_recorders={0: recorder(old_ms), 1: recorder(new_ms)})
    assert Worker._is_lopsided(worker) == goes_on


def test_reach_lowers_the_scatter_and_keeps_the_coverage():
    rng = random.Random(0)

    def side(level, reach):
        luck = rng.lognormvariate(0, 0.003)
        return trial([level * luck * (1 + rng.expovariate(15)) for _ in range(20)], reach)

    def speedups(reach):
        sides = (
            ({n: side(level, reach) for n in range(8)} for level in (1.02, 1)) for _ in range(400)
        )
        return [stats.speedup(*both) for both in sides]

    found = speedups(3)
    assert 0.92 < statistics.fmean(f.low <= 1.02 <= f.high for f in found) < 0.98
    with_reach, without = (
        statistics.fmean(math.log(f.high / f.low) for f in some) for some in (found, speedups(0))
    )
    assert with_reach < 0.95 * without


@pytest.mark.parametrize(
    ("calls_s", "reach"), [([1e-6] * 2, 3), ([0.005] * 2, 1), ([1e-6, 0.02], 0), ([1e-6] * 13, 0)]
)
def test_reach_goes_by_the_length_of_a_turn(calls_s, reach):
    assert reach_in_turns(calls_s) == reach


@pytest.mark.parametrize(("apart", "reach"), [(False, 3), (True, 0)])
def test_a_run_stores_its_reach(tmp_path, apart, reach):
    options = {"rounds": 1, "seconds": 0.004, "progress": False, "out": tmp_path / "run"}
    cases = benchlib.grid(side=[0, 1])
    benchlib.measure(lambda side: int, cases, compare="side", apart=apart, **options)
    (stored,) = benchlib.load(tmp_path / "run")._history.rounds(1)
    assert [trial.reach for trial in stored.trials] == [0 if stored.apart else reach] * 2
