"""The whole instrument, from the pilots to the rows, on a fake clock and in this process.

The workloads reach the machine through a weak reference, so that it does not count as their state.
"""

import itertools
import random
import weakref

import pytest
import torch

import benchlib
from benchlib import Workload, grid
from benchlib.machine import background
from benchlib.timing.side import Side
from benchlib.timing.trial import TrialRecorder

MS = 1e-3
CHECKLESS = {"compare": "variant", "check": False}


@pytest.fixture
def work(machine):
    reference = weakref.ref(machine)
    return lambda *arguments, **options: reference().work(*arguments, **options)


def compare(baseline, candidate, inputs=None, **settings):
    return benchlib.compare(baseline, candidate, inputs, **{"check": False} | settings)


def times(result):
    return result.run.table().mean_s.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("call_s", [20e-6, 0.3 * MS, 1 * MS, 8 * MS, 19.5 * MS])
def test_a_time_is_that_of_the_loop_and_not_of_the_other_variants_wake(work, call_s):
    result = compare(
        lambda: work(call_s, "a", cold_s=4 * MS), lambda: work(1.05 * call_s, "b", cold_s=4 * MS)
    )
    assert times(result) == pytest.approx([call_s, 1.05 * call_s], rel=0.001)


def test_the_untimed_part_outlasts_the_other_variants_spinning_threads(work, machine, monkeypatch):
    monkeypatch.setattr(machine, "active_threads", lambda: 2)
    monkeypatch.setattr(background, "spinning_s", lambda: 0.1)
    result = compare(lambda: work(MS, "torch", cold_s=0.1), lambda: work(2 * MS, "numpy"))
    assert times(result) == pytest.approx([MS, 2 * MS], rel=0.001)


def test_the_order_of_the_turns_changes(work, monkeypatch):
    order = []
    monkeypatch.setattr(Side, "_begin_turn", lambda side, core: order.append(side.case))
    compare(lambda: work(MS), lambda: work(MS))
    assert set(order[::2]) == {0, 1}
    assert all(first != second for first, second in zip(order[::2], order[1::2], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("usual_s", "slow_s", "period"),
    [
        (0.8 * MS, 100 * MS, 100),
        (0.8 * MS, 500 * MS, 300),
        (2 * MS, 3.8 * MS, 5),
        (1 * MS, 30 * MS, 10),
        (1 * MS, 6 * MS, 50),
        (1 * MS, 20.0, 50),
        (40e-6, 10 * MS, 97),
        (40e-6, 100 * MS, 30),
        (30 * MS, 100 * MS, 10),
        (30 * MS, 5.0, 10),
        (100 * MS, 140 * MS, 2),
    ],
)
def test_a_slow_call_that_recurs_is_part_of_the_cost(work, usual_s, slow_s, period):
    def setup(is_uneven):
        calls = itertools.count(1)
        return lambda: work(slow_s if is_uneven and next(calls) % period == 0 else usual_s)

    run = benchlib.measure(setup, grid(is_uneven=[False, True]), compare="is_uneven", check=False)
    assert run.results[1].mean_s == pytest.approx(usual_s + (slow_s - usual_s) / period, rel=0.03)


def test_a_call_that_is_slow_at_random_is_slow_at_other_places_in_each_round(work):
    def setup(share):
        return lambda: work(4 * MS if random.random() < share else MS)

    options = {"compare": "share", "check": False, "seconds": 2}
    row = benchlib.measure(setup, grid(share=[0, 0.1]), **options).results[1]
    assert row.mean_s == pytest.approx(1.3 * MS, rel=0.15) and row.high_s > 1.01 * row.low_s


def test_the_result_says_how_many_calls_it_saw(work):
    result = compare(lambda: work(MS), lambda: work(2 * MS))
    counted = result.run.samples().query("counted").groupby("variant").loops.sum()
    assert result.run.table().calls.tolist() == counted.tolist()
    assert f"in {counted['baseline']} calls, and the candidate in {counted['candidate']}" in repr(
        result
    )


def test_a_plateau_of_slow_calls_is_warmed_away_and_the_first_call_is_kept(work):
    def setup():
        calls = itertools.count()
        return lambda: work(13 * MS if next(calls) < 30 else 10 * MS)

    row = benchlib.measure(setup, seconds=0.4).results[0]
    assert (row.first_call_s, row.mean_s) == pytest.approx((13 * MS, 10 * MS), rel=0.001)
    assert not row.notes


@pytest.mark.parametrize(("factor", "word"), [(1.01, "rising"), (0.99, "falling"), (1, "")])
def test_a_time_that_never_settles_gets_a_warning(work, factor, word):
    def setup():
        calls = itertools.count()
        return lambda: work(5 * MS * factor ** min(next(calls), 400))

    notes = benchlib.measure(setup, seconds=0.4).results[0].notes
    assert {note.kind for note in notes} & {"rising", "falling"} == ({word} if word else set())


def test_a_slow_reset_is_not_repeated_a_thousand_times_in_a_turn(work, machine):
    run = benchlib.measure(lambda: Workload(lambda: work(1e-6), reset=lambda: work(5 * MS)))
    assert run.results[0].mean_s == pytest.approx(1e-6, rel=0.02)
    assert machine.now < 1


@pytest.mark.parametrize(("setup_s", "set_ups"), [(1 * MS, 9), (1.0, 2)])
def test_a_slow_set_up_serves_all_rounds_and_the_interval_allows_for_that(
    work, machine, setup_s, set_ups
):
    def setup(variant):
        work(setup_s, f"set up {variant}")
        return lambda: work(MS)

    run = benchlib.measure(setup, grid(variant=["a", "b"]), **CHECKLESS)
    row = run.results[1]
    assert (row.rounds, machine.log.count("set up b")) == (8, set_ups)
    assert (row.gain.half_width > 0.019) == (set_ups == 2) == ("one set-up" in run.method())


def test_precision_gets_new_sides_however_slow_their_set_up(work, machine):
    def setup(variant):
        work(1.0, f"set up {variant}")
        return lambda: work(MS)

    row = benchlib.measure(setup, grid(variant=["a", "b"]), precision="1%", **CHECKLESS).results[1]
    assert row.gain.half_width < 0.01 and machine.log.count("set up b") == 1 + row.rounds


def test_the_cases_of_a_grid_take_their_rounds_by_turns(work):
    run = benchlib.measure(lambda n: lambda: work(MS), grid(n=[0, 1, 2]))
    order = [stored.trials[0].case for stored in run.history.all_rounds]
    assert [sorted(order[start : start + 3]) for start in range(0, 15, 3)] == [[0, 1, 2]] * 5


class TestOtherWork:
    def test_disturbed_turns_are_taken_again_and_stay_in_the_samples(self, work, machine):
        machine.is_busy = lambda now: now % 0.2 < 0.08
        result = compare(lambda: work(MS), lambda: work(1.05 * MS))
        samples = result.run.samples()
        assert times(result) == pytest.approx([MS, 1.05 * MS], rel=0.02)
        assert samples.disturbed.any() and not samples.counted[samples.disturbed].any()
        turns = samples[samples.counted].groupby(["variant", "round"]).turn.agg(frozenset)
        assert turns["baseline"].equals(turns["candidate"])
        assert "taken again" in result.run.method()

    def test_the_wait_for_a_quiet_machine_ends_and_the_row_says_so(self, work, machine):
        machine.is_busy = lambda now: True
        result = compare(lambda: work(MS), lambda: work(2 * MS))
        assert result.speedup == pytest.approx(0.5, rel=0.01) and machine.now < 8
        assert "includes waiting for a core" in repr(result)

    def test_other_work_that_hits_one_variant_harder_is_no_slowdown(self, work, machine):
        def unlucky():
            machine.is_busy = lambda now: True
            work(MS)
            machine.is_busy = lambda now: False

        result = compare(lambda: work(MS), unlucky)
        assert result.speedup == pytest.approx(0.5, rel=0.01) and result.high > 0.99
        assert result.verdict == "inconclusive"

    def test_patience_lasts_on_a_machine_that_is_calm_a_fifth_of_the_time(self, work, machine):
        machine.is_busy = lambda now: now % 1 < 0.8
        result = compare(lambda: work(MS), lambda: work(1.05 * MS), seconds=1.2)
        samples = result.run.samples()
        assert not samples.counted[samples.disturbed].any()
        assert result.verdict == "slower"

    @pytest.mark.parametrize("seconds", [0.15, 0.4])
    @pytest.mark.parametrize("seed", range(3))
    def test_the_mix_of_the_inputs_does_not_shift(self, work, machine, seconds, seed):
        rng = random.Random(seed)
        bursts = [rng.random() < 0.3 for _ in range(1000)]
        machine.is_busy = lambda now: bursts[int(now / 0.04) % 1000]
        rows = [1, 2, 4, 16, 32, 64, 128, 256, 512, 1024]

        def costing(fixed_s, row_s):
            return lambda n: work(fixed_s + row_s * n)

        candidates = {"fixed": costing(0.5 * MS, 2e-6), "half": costing(0, 3e-6)}
        run = compare(costing(0, 6e-6), candidates, rows, seconds=seconds)
        truth = 6e-6 * sum(rows) / (0.5 * MS * len(rows) + 2e-6 * sum(rows))
        assert run.table().speedup.tolist() == pytest.approx([1, truth, 2], rel=0.05)
        assert "slower on" not in run.table().warnings[2]


class TestInputs:
    def test_the_variants_time_the_same_inputs_and_each_round_has_others(
        self, work, machine, monkeypatch
    ):
        timed, usual = {"a": [], "b": []}, TrialRecorder._time_calls

        def noting(recorder, first_call):
            machine.log.clear()
            result = usual(recorder, first_call)
            for name, value in machine.log:
                timed[name].append(value)
            return result

        monkeypatch.setattr(TrialRecorder, "_time_calls", noting)
        sides = (lambda x: work(MS, ("a", x)), lambda x: work(3 * MS, ("b", x)))
        result = compare(*sides, random.random)
        assert timed["a"] == timed["b"]
        assert len(set(timed["a"])) == len(timed["a"]) == result.run.table().inputs[0]

    def test_the_speedup_is_that_of_all_sizes(self, work):
        result = compare(
            lambda rows: work(4 * MS),
            lambda rows: work(0.1 * MS * rows),
            lambda: random.choice([1, 1, 1, 40]),
            seconds=2,
        )
        by_size = result.by_input().set_index("input").speedup
        assert by_size.to_dict() == pytest.approx({"1": 40, "40": 1}, rel=0.01)
        assert result.speedup == pytest.approx(4 / 1.075, rel=0.35)

    def test_the_inputs_on_which_the_candidate_loses_are_named(self, work):
        data = [torch.ones(n) for n in (2, 7, 3)]
        result = compare(
            lambda x: work(5 * MS), lambda x: work(30 * MS if len(x) == 7 else MS), data
        )
        table = result.by_input()
        assert table.input[table.loses].tolist() == ["#1 7"]
        assert "slower on 1 of 3 inputs, most on #1 7" in repr(result)


@pytest.mark.parametrize("fails_at", ["set-up", "a later call"])
def test_a_failure_in_one_round_is_that_cases_result_and_the_others_go_on(work, fails_at):
    set_ups = itertools.count()

    def setup(variant):
        is_doomed = variant == "b" and next(set_ups) == 3
        calls = itertools.count()
        if is_doomed and fails_at == "set-up":
            raise OSError(9, "Bad file descriptor")
        return lambda: 1 / (not is_doomed or next(calls) < 20) and work(MS)

    run = benchlib.measure(setup, grid(variant=list("abc")), **CHECKLESS)
    assert run.table().status.tolist() == ["ok", "error", "ok"]
    assert run.table().rounds.tolist() == [8, 2, 8]


def test_a_rare_pause_does_not_weigh_more_for_shortening_its_round(work):
    rng = random.Random(0)

    def pausing(x):
        return work(100 * MS if rng.random() < 0.01 else MS)

    result = compare(lambda x: work(MS), pausing, [1, 2], seconds=5)
    samples = result.run.samples().query("variant == 'candidate' and counted")
    assert samples.time_s.max() > 5 * MS
    assert times(result)[1] == pytest.approx(samples.time_s.mean(), rel=0.05)


def test_no_depth_of_the_stack_makes_calls_fault(measure):
    def nested(depth):
        for _ in range(20):
            (lambda: None)()
        return depth and nested(depth - 1)

    def setup():
        def most_faults():
            nested(500)
            before = resource.getrusage(0).ru_minflt
            for _ in range(10):
                nested(500)
            return {"faults": resource.getrusage(0).ru_minflt - before}

        return benchlib.Workload(int, details=most_faults)

    resource = pytest.importorskip("resource")
    assert measure(setup).table().faults[0] < 50
