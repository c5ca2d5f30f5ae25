"""The gate within one run, on invented rounds and on a few real ones."""

import math
import random

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st
from invented_runs import pilot_of, run_of, trial_of

from benchlib import InputError, grid
from benchlib.report.margin import Gate
from benchlib.results.records import Round


def invented(*pairs, rounds=8, noise=0.002, slow_every=0):
    """Each pair gives the baseline's and the candidate's time, or their statuses."""
    records, rng = [], random.Random(0)
    for group, pair in enumerate(pairs):
        timed = {2 * group + i: s for i, s in enumerate(pair) if not isinstance(s, str)}
        for case, side in enumerate(pair, 2 * group):
            if side != "pending":
                status = "ok" if case in timed else side
                records.append(pilot_of(case, status=status, reason="why", reference=2 * group))
        for number in range(rounds if timed else 0):
            trials = []
            for case, time in timed.items():
                times = [time * math.exp(rng.gauss(0, noise))] * 20
                if slow_every and case % 2:
                    times[::slow_every] = [10 * time] * len(times[::slow_every])
                trials.append(trial_of(times, case))
            records.append(Round(number=number, trials=trials))
    return run_of(grid(n=range(len(pairs)), side=["old", "new"]), records, compare="side")


@pytest.mark.parametrize("given", ["3%", " 3,0 % ", 0.03])
def test_cases_within_the_margin_pass(given):
    run = invented((1, 1.02), (1, 0.5), ("unsupported", "unsupported"))
    run.assert_no_slower(given)
    with pytest.raises(AssertionError, match="slower in 1 of the 2 comparisons"):
        run.assert_no_slower("1%")


@pytest.mark.parametrize(
    ("pair", "options", "words"),
    [
        ((1, 1.06), {}, r"is slower: its time changed by \+[56]\.\d% \(95% interval"),
        ((1, "mismatch"), {}, "gives other outputs: why"),
        ((1, "crashed"), {}, r"newly fails \(crashed: why\)"),
        ((1, "unsupported"), {}, r"newly fails \(unsupported"),
        ((1, "pending"), {}, "could not be judged. The run stopped"),
        (("error", 1), {}, r"could not be judged. The baseline has no time \(error\)"),
        (("error", "error"), {}, "could not be judged"),
        (("unsupported", "unsupported"), {}, "nothing was judged"),
        ((1, 0.5), {"rounds": 1}, "could not be judged: .* in one round"),
        ((1, 1), {"noise": 0.2}, "either side of the margin. Pass margin='3%'"),
        ((1, 0.9), {"slow_every": 10}, r"is slower: its time changed by \+7[01]"),
    ],
)
def test_each_failure_has_its_own_words(pair, options, words):
    with pytest.raises(AssertionError, match=words):
        invented(pair, **options).assert_no_slower("3%")


@pytest.mark.parametrize("given", [3, "3", "-1%", "many", True, None, [1]])
def test_a_doubtful_margin_is_refused(given):
    with pytest.raises(InputError, match="margin"):
        invented((1, 1)).assert_no_slower(given)


def test_a_run_without_variants_has_no_gate(measure):
    with pytest.raises(InputError, match="no variants"):
        measure(lambda: int).assert_no_slower("3%")
    with pytest.raises(InputError, match="give compare or environments"):
        measure(lambda: int, margin="3%")


@for_all(st.floats(0.8, 1.3), st.floats(0, 0.1), st.sampled_from([0, 5, 20]), st.integers(1, 12))
def test_the_gate_goes_by_the_tables_own_interval(time, noise, slow_every, rounds):
    run = invented((1, time), rounds=rounds, noise=noise, slow_every=slow_every)
    assert Gate.of(run, 0.03).has_passed == (run.table().speedup_low[1] >= 1 / 1.03)


@pytest.mark.parametrize(
    ("waiting", "threads", "is_advised"), [(0.4, 2, True), (0.4, 1, False), (0.01, 2, False)]
)
def test_fewer_threads_are_advised_only_if_several_had_to_wait(waiting, threads, is_advised):
    run = invented((1, 1.03), noise=0.05)
    for trial in run.history.good_trials(1).values():
        trial.disturbed, trial.active_threads = dict.fromkeys(range(20), waiting), threads
    with pytest.raises(AssertionError, match="could not be judged") as failure:
        run.assert_no_slower("3%")
    assert ("lower threads" in str(failure.value)) == is_advised


def test_more_time_is_not_advised_for_memory_that_no_round_can_move():
    run = invented((1, 1))
    for trial in run.history.good_trials(1).values():
        trial.fixed_memory = 7
    with pytest.raises(AssertionError, match="Make that data in `inputs`"):
        run.assert_no_slower("3%")
