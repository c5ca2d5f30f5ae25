"""Equal variants are treated alike, whatever luck their pilots had."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from invented_runs import trial_of

import benchlib
from benchlib.timing.schedule.expected_times import expected_warmups
from benchlib.timing.schedule.pilots import PilotRunner
from benchlib.timing.spec.records import Warmup


def warmup_of(call_s, **fields):
    return Warmup(call_s=call_s, mean_s=call_s, **fields)


@given(st.floats(1e-7, 10), st.floats(0.51, 1.99), st.floats(0.01, 100), st.integers(0, 3))
def test_after_a_round_no_luck_of_a_pilot_is_left(call_s, factor, luck, calls):
    pilots = {0: warmup_of(call_s), 1: warmup_of(call_s * luck, calls=calls)}
    trials = {0: [trial_of([1000 * call_s], 0)], 1: [trial_of([1000 * call_s * factor], 1)]}
    baseline, candidate = expected_warmups(pilots, trials).values()
    assert baseline == candidate and baseline.call_s == pytest.approx(call_s)


def test_disturbed_turns_tell_nothing():
    calm, crowded = trial_of([10, (10, 40)]), trial_of([(10, 50), (10, 40)])
    found = expected_warmups({0: warmup_of(0.03)}, {0: [calm, *[crowded] * 5]})
    assert found[0] == warmup_of(0.01)


@pytest.mark.parametrize(
    "other",
    [
        warmup_of(0.1, calls=2),
        warmup_of(0.012, runs_ahead=True),
        Warmup(call_s=0.01, mean_s=0.05, cycle_calls=10),
    ],
)
def test_a_variant_of_another_kind_keeps_its_own_times(other):
    pilots = {0: warmup_of(0.01), 1: other}
    assert expected_warmups(pilots, {0: [], 1: []}) == pilots


def test_a_long_warm_up_is_paid_only_by_its_variant():
    found = expected_warmups({0: warmup_of(0.01), 1: warmup_of(0.01, calls=40)}, {0: [], 1: []})
    assert [warmup.calls for warmup in found.values()] == [3, 40]


@pytest.mark.parametrize("luck", [1.3, 30])
def test_equal_variants_get_equal_turns_in_real_rounds(monkeypatch, luck):
    def confirm_timing(self, pilot):
        pilot.warmup = warmup_of(0.00125 * luck**pilot.case)
        return pilot

    def sleep(*_):
        time.sleep(0.001)

    monkeypatch.setattr(PilotRunner, "_confirm_timing", confirm_timing)
    run = benchlib.compare(sleep, sleep, apart=True, rounds=6, seconds=0.3).run
    last = run.samples().query("round == 5")
    assert last.groupby("variant").loops.agg(["size", "sum"]).nunique().tolist() == [1, 1]
