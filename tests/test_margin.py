"""The gate within one run, on invented rounds and on a few real ones."""

import math
import random

import numpy as np
import pytest

import benchlib
from benchlib import InputError, grid
from benchlib.timing.analysis import margin, pairing, stats
from benchlib.timing.spec.records import Pilot, Round, Trial
from benchlib.timing.store import History


def invented(*pairs, rounds=8, noise=0.002, slow_every=0):
    """Each pair gives the baseline's and the candidate's time, or their statuses."""
    history, rng = History(), random.Random(0)
    for group, pair in enumerate(pairs):
        timed = {2 * group + i: s for i, s in enumerate(pair) if not isinstance(s, str)}
        for case, side in enumerate(pair, 2 * group):
            if side != "pending":
                status = "ok" if case in timed else side
                history.add(Pilot(case=case, status=status, reason="why", reference=2 * group))
        for number in range(rounds if timed else 0):
            trials = []
            for case, seconds in timed.items():
                times = [seconds * math.exp(rng.gauss(0, noise))] * 20
                if slow_every and case % 2:
                    times[::slow_every] = [10 * seconds] * len(times[::slow_every])
                trials.append(Trial(case=case, loops=1, seconds=times, turns=list(range(20))))
            history.add(Round(number=number, trials=trials))
    cases = grid(benchmark="b", n=range(len(pairs)), side=["old", "new"])
    manifest = {"cases": cases, "settings": {"compare": "side", "check": True}, "warnings": []}
    return benchlib.Run(manifest, history, None)


@pytest.mark.parametrize("given", ["3%", " 3,0 % ", 0.03])
def test_cases_within_the_margin_pass(given):
    run = invented((1, 1.02), (1, 0.5), ("unsupported", "unsupported"))
    run.assert_no_slower(given)
    with pytest.raises(
        AssertionError, match="slower in 1 of the 2 comparisons and within the margin in 1"
    ):
        run.assert_no_slower("1%")


@pytest.mark.parametrize(
    ("pair", "options", "words"),
    [
        ((1, 1.06), {}, r"is slower: its time changed by \+[56]\.\d% \["),
        ((1, "mismatch"), {}, "gives other outputs: why"),
        ((1, "crashed"), {}, r"newly fails \(crashed: why\)"),
        ((1, "unsupported"), {}, r"newly fails \(unsupported"),
        ((1, "pending"), {}, "could not be judged. The run stopped"),
        (("error", 1), {}, r"could not be judged. The baseline has no time \(error\)"),
        (("error", "error"), {}, "could not be judged"),
        (("unsupported", "unsupported"), {}, "nothing was judged"),
        ((1, 0.5), {"rounds": 1}, "could not be judged: .* in one round"),
        ((1, 1), {"noise": 0.2}, "either side of the margin. Pass margin='3%'"),
        ((1, 0.9), {"slow_every": 10}, "is slower: .* in the mean"),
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


def outcome(rounds, miss_rate):
    return margin.decide(stats.trimmed_mean_over_turns(rounds, miss_rate), 0.03)


@pytest.mark.parametrize(("between", "within"), [(0.04, 0.001), (0.02, 0.02), (0.005, 0.04)])
def test_looking_again_and_again_keeps_the_error_rate(between, within):
    """The change lies right at the margin, and time is up after 60 rounds of 1 to 8 turns."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(2000):
        logs = between * rng.standard_t(5, (60, 1)) + within * rng.standard_t(3, (60, 8))
        ratios = [row[: rng.integers(1, 9)] for row in (1.03 * np.exp(logs)).tolist()]
        looks = (look for look in margin.LOOKS if look < 60)
        decided = (n for n in looks if outcome(ratios[:n], margin.LOOK_MISS_RATE) != "unjudged")
        outcomes.append(outcome(ratios[: next(decided, 60)], margin.MISS_RATE))
    assert outcomes.count("within") < 100 > outcomes.count("slower")


def test_a_ruined_round_does_not_hide_the_answer():
    ratios = [0.415, 0.979, 1.002, 0.985, 0.998, 1.01, 0.997, 2.5]
    assert outcome([[ratio] for ratio in ratios], margin.MISS_RATE) == "within"


@pytest.mark.parametrize(
    ("old_calm", "new_calm", "speedup"),
    [
        ([0, 1, 2], [0, 1, 7], 1),
        (list(range(8)), [0, 1], 1 / 1.3),  # the candidate is in its own way
        ([2, 5], [0, 3], 1 / 1.3),  # no calm turns are neighbours
        ([1, 5], [0, 3], 1),  # the candidate's turn 0 comes right before the baseline's turn 1
    ],
)
def test_calm_turns_stand_for_a_round_if_other_work_hit_both_alike(old_calm, new_calm, speedup):
    turns = list(range(8))
    old = Trial(case=0, seconds=[1] * 8, turns=turns, calm_turns=old_calm)
    new = Trial(case=1, seconds=[1, 1, *[1.3] * 6], turns=turns, calm_turns=new_calm)
    assert pairing.round_speedup(old, new) == pytest.approx(speedup)


def sleeping(seconds):
    import time

    return lambda: time.sleep(seconds)


def test_rounds_end_as_soon_as_the_case_is_decided():
    result = benchlib.compare(sleeping(0.001), sleeping(0.02), margin="3%", seconds=0.01)
    assert result.run.table().rounds[1] in margin.LOOKS[:3]
    with pytest.raises(AssertionError, match="candidate is slower"):
        result.assert_no_slower()


def test_or_when_the_time_is_up():
    result = benchlib.compare(int, int, margin="0%", margin_timeout=1e-6, seconds=0.01)
    assert result.run.table().rounds[1] == 3


@pytest.mark.parametrize(
    ("waiting", "threads", "is_advised"), [(0.4, 2, True), (0.4, 1, False), (0.01, 2, False)]
)
def test_fewer_threads_are_advised_only_if_several_had_to_wait(waiting, threads, is_advised):
    run = invented((1, 1.03), noise=0.05)
    for trial in run._history.good_trials(1).values():
        trial.waiting, trial.active_threads = waiting, threads
    with pytest.raises(AssertionError, match="could not be judged") as failure:
        run.assert_no_slower("3%")
    assert ("lower threads" in str(failure.value)) == is_advised
