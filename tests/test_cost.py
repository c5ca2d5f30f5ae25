"""The verdict is about what a call costs, whatever the shape of its times and the load."""

import gc
import itertools
import platform
import random
import time

import numpy as np
import pytest
import scipy.stats
import torch

import benchlib
from benchlib import Workload, grid
from benchlib.timing.analysis import tails
from benchlib.timing.analysis.case_results import case_results
from benchlib.timing.runner.sharing import differ_from_pilots, disturbance, is_noisy
from benchlib.timing.spec.records import Pilot, Round, Trial
from benchlib.timing.store import History
from benchlib.timing.worker.devices import Cpu
from benchlib.timing.worker.stopwatch import Stopwatch


def judged(old, new, waiting=0.0, faults=(0, 0), pilots=({}, {})):
    """The results of eight stored rounds of 40 turns, whose times those iterables give in ms."""
    history, rng = History(), random.Random(0)
    for case in (0, 1):
        history.add(Pilot(case=case, reference=0, items=1, **pilots[case]))
    for number in range(8):
        trials = [
            Trial(
                case=case,
                loops=1,
                turns=list(range(40)),
                seconds=[ms * rng.gauss(1e-3, 1e-5) for ms in itertools.islice(times, 40)],
                waiting=waiting,
                page_faults=faults[case],
            )
            for case, times in enumerate((old, new))
        ]
        history.add(Round(number=number, trials=trials))
    settings = {"compare": "v", "check": True}
    return case_results(
        {"cases": [{"v": 0}, {"v": 1}], "settings": settings, "warnings": []}, history
    )


def with_slow_calls(period, usual=1, slow=30):
    return itertools.cycle([slow] + [usual] * (period - 1))


@pytest.mark.parametrize("period", [3, 5, 10, 20])
def test_a_verdict_that_the_means_contradict_is_withheld(period):
    _, result = judged(itertools.repeat(2), with_slow_calls(period))
    assert result.verdict == "inconclusive"
    assert result.speedup == pytest.approx(2, rel=0.02)
    assert "The mean and the median disagree" in " ".join(result.warnings)
    assert result.items_per_s == pytest.approx(1000 * period / (period + 29), rel=0.03)


def test_frequent_mildly_slow_calls_can_contradict_a_verdict_too():
    _, result = judged(itertools.repeat(1.2), itertools.cycle([1, 1, 1, 1.9, 1.9]))
    assert result.verdict == "inconclusive"


def test_slow_calls_that_leave_the_verdict_standing_are_only_reported():
    _, result = judged(itertools.repeat(20), with_slow_calls(10))
    assert result.verdict == "faster"
    assert "Rare slow calls make the mean 3.9" in result.warnings[0]


@pytest.mark.parametrize(
    ("times", "waiting"),
    [(lambda: with_slow_calls(1000, slow=60), 0), (lambda: with_slow_calls(10, slow=5), 0.3)],
    ids=["one stall", "lost time slices"],
)
def test_the_machines_own_stalls_are_not_blamed_on_the_code(times, waiting):
    _, result = judged(itertools.repeat(2), times(), waiting)
    assert (result.verdict, result.warnings) == ("faster", [])


@pytest.mark.parametrize("apart", [False, True])
def test_rounds_last_until_they_have_met_the_slow_calls(apart):
    def spiky(count=itertools.count()):  # noqa: B008
        time.sleep(0.06 if next(count) % 20 == 10 else 0.001)

    result = benchlib.compare(
        lambda: time.sleep(0.003), spiky, check=False, rounds=4, seconds=0.2, apart=apart
    )
    assert result.verdict != "faster"
    assert "Rare slow calls" in repr(result)


def test_a_sample_pays_for_the_cycles_that_it_makes():
    def make_cycles():
        for _ in range(300):
            cycle = []
            cycle.append(cycle)

    watch = Stopwatch(Workload(make_cycles), Cpu())
    watch.call()
    for loops in (1, 10):
        gc.collect()
        watch.sample(loops)
        assert gc.collect() < 150


@pytest.mark.parametrize("waiting", [0.09, 0.1, 0.15, 0.3, 0.9])
def test_load_never_turns_a_verdict_round(waiting):
    _, result = judged(itertools.repeat(2), with_slow_calls(10, usual=4, slow=1), waiting)
    assert result.verdict == "slower" if waiting <= 0.15 else result.verdict != "faster"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that grows the heap.")
def test_no_round_times_the_growth_of_the_heap_even_if_the_pilot_ends_within_it(measure):
    def setup(megabytes):
        a = torch.ones(megabytes << 18)
        return lambda: a + a

    # On a busy machine, a larger sum would pass for a long call, which gets no second warm-up call.
    run = measure(setup, grid(megabytes=[2, 4, 6]), seconds=0.004, rounds=9, threads=1)
    assert (run.table().page_faults < 100).all()  # new memory would take 512 to 1,536


@pytest.mark.parametrize(("faults", "named"), [((1026, 0), True), ((1026, 1026), False)])
def test_a_difference_that_page_faults_explain_is_named(faults, named):
    _, result = judged(itertools.repeat(1.2), itertools.repeat(0.2), faults=faults)
    assert ("1,026 a call on the slower side" in " ".join(result.warnings)) == named


@pytest.mark.parametrize(
    ("slower", "faster", "words"),
    [
        ({"active_threads": 1}, {"active_threads": 2}, "works on 2 threads, not 1"),
        ({"records_gradients": True}, {}, "Only the slower side records gradients"),
    ],
)
def test_unequal_terms_are_named_only_if_they_favour_the_faster_side(slower, faster, words):
    times = itertools.repeat(2), itertools.repeat(1)
    assert words in judged(*times, pilots=(slower, faster))[1].warnings[0]
    assert not judged(*times, pilots=(faster, slower))[1].warnings


def test_a_group_that_lacks_the_named_baseline_gets_no_speedup(measure):
    cases = grid(n=1, variant=["a", "b"]) + grid(n=2, variant=["a", "c"])
    table = measure(lambda n, variant: lambda: n, cases, compare="variant").table(baseline="b")
    assert table.speedup.notna().tolist() == [True, True, False, False]


@pytest.mark.parametrize(("quantile", "calls"), [(0.95, 59), (0.95, 500), (0.99, 299)])
def test_a_tails_interval_holds_the_true_quantile(quantile, calls):
    rng, truth = np.random.default_rng(0), scipy.stats.lognorm(1).ppf(quantile)
    found = [tails.order_interval(rng.lognormal(size=calls), quantile) for _ in range(1000)]
    assert 0.935 <= np.mean([each.low <= truth <= each.high for each in found]) <= 0.985


def test_too_few_calls_give_no_tail():
    assert tails.order_interval([1.0] * 58, 0.95) is None


@pytest.mark.parametrize(
    ("factors", "disturbed"),
    [((1, 1), False), ((1.15, 1.15), False), ((1, 1.25), True), ((0.8, 1), True), ((2, 2), True)],
)
def test_sharing_may_shift_neither_a_time_nor_a_ratio(factors, disturbed):
    alone = {case: [1.0, 1.01, 3.0, 1.02, 0.99] for case in (0, 1)}
    shared = {case: [factors[case] * t for t in (1.0, 2.5, 1.0, 0.99, 1.01)] for case in (0, 1)}
    assert (disturbance(shared, alone, np.mean) > 1) == disturbed


@pytest.mark.parametrize(
    ("call_s", "factor", "is_tested"),
    [(0.001, 1.03, False), (0.001, 1.08, True), (0.05, 1.08, False), (0.05, 0.85, True)],
)
def test_long_calls_must_be_further_from_their_pilots_to_be_tested(call_s, factor, is_tested):
    pilot, trial = Pilot(case=0, call_s=call_s), Trial(case=0, seconds=[call_s * factor])
    assert differ_from_pilots([pilot], [trial], opens_gpu=False) == is_tested


def test_probes_that_other_work_has_hit_are_told_from_a_single_outlier():
    assert is_noisy({0: [1.3, 1.3, 1.2], 1: [2.98, 5.99, 1.45, 3.87, 3.44]})
    assert not is_noisy({0: [9.68, 1.32, 1.3, 1.25, 1.53]})
