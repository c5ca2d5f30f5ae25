"""The timing loop, on a clock that only the workload moves."""

import gc
import itertools
import platform
import random
import time
from collections import Counter

import pytest
import torch

import benchlib
from benchlib import Workload, grid
from benchlib.timing.machine import devices
from benchlib.timing.machine.devices import Cpu, Device
from benchlib.timing.sampling import trial, watching
from benchlib.timing.sampling.disturbance import WaitMeter
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.sampling.trial import TrialRecorder
from benchlib.timing.sampling.turns import take_turns
from benchlib.timing.sampling.warmup import size_samples
from benchlib.timing.spec.records import Warmup


def estimate_warmup(watch, seconds, meter=None):
    return watching.watch_warmup(watch, seconds, meter or WaitMeter())[0]


def warmed_up(watch, found, turn_s=0.0, seed=0):
    recorder = TrialRecorder(0, watch, found)
    recorder.make_first_call()
    recorder.warm_up(0.05, turn_s, random.Random(seed))
    return recorder


class FakeDevice(Device):
    """Returns from `launch` at once, and finishes the work when it is waited for."""

    def __init__(self, sync_s=0.0):
        self.now = self.queued = 0.0
        self.sync_s = sync_s
        self.evictions = 0

    def launch(self, seconds):
        self.queued += seconds

    def synchronize(self):
        self.now += self.queued + self.sync_s
        self.queued = 0.0

    def evict_cache(self):
        self.evictions += 1
        self.launch(5.0)

    def watch(self, workload, **options):
        return Stopwatch(workload, self, clock=lambda: self.now, **options)


def scripted(times):
    device, times = FakeDevice(), iter(times)
    return device.watch(Workload(lambda: device.launch(next(times))))


def test_asynchronous_work_is_waited_for_and_earlier_work_is_not_counted():
    device = FakeDevice()
    device.launch(9.0)
    assert device.watch(Workload(lambda: device.launch(0.02))).sample(3) == pytest.approx([0.02])


def test_every_phase_waits_and_reset_and_eviction_are_untimed():
    device = FakeDevice()
    phases = {"a": lambda: device.launch(0.02), "b": lambda: device.launch(0.03)}
    workload = Workload(phases=phases, reset=lambda: device.launch(7.0))
    assert device.watch(workload, cold_cache=True).sample(4) == pytest.approx([0.02, 0.03])
    assert device.evictions == 4


def test_a_phase_gets_the_previous_result_only_if_it_requires_one():
    phases = {"a": lambda: 2, "b": lambda x: x * 3, "c": lambda closure=None: closure}
    assert FakeDevice().watch(Workload(phases=phases)).call()[1] == 6


@pytest.mark.parametrize(
    ("call_s", "sync_s"), [(3e-8, 5e-8), (1e-6, 2e-5), (1e-4, 1e-3), (1.0, 1e-3)]
)
def test_the_size_of_a_sample_keeps_the_sync_within_a_hundredth(call_s, sync_s):
    device = FakeDevice(sync_s)
    watch = device.watch(Workload(lambda: device.launch(call_s)))
    loops, _ = size_samples(watch, 0.05)
    assert watch.sample(loops) == pytest.approx([call_s], rel=0.0103)


def test_a_plateau_of_slow_calls_is_warmed_away_and_the_first_call_is_kept():
    def times():
        return itertools.chain([0.013] * 30, itertools.repeat(0.010))

    found = estimate_warmup(scripted(times()), seconds=0.8)
    recorder = warmed_up(scripted(times()), found)
    for turn in range(5):
        recorder.take_turn(turn)
    finished = recorder.finish()
    assert [finished.first_call_s, *finished.seconds] == pytest.approx([0.013] + [0.010] * 5)
    assert found.trend == 0


@pytest.mark.parametrize(("factor", "direction"), [(1.005, 1), (0.995, -1), (1.0, 0)])
def test_an_endless_trend_is_noticed(factor, direction):
    assert (
        estimate_warmup(scripted(0.01 * factor**n for n in itertools.count()), 0.8).trend
        == direction
    )


def test_a_burst_of_other_work_is_no_warm_up():
    found = estimate_warmup(scripted([0.001] * 20 + [0.003] * 15 + [0.001] * 40), 0.8)
    assert (found.calls, found.trend) == (0, 0)


@pytest.mark.parametrize(("own_s", "every"), [(0.001, 0), (0.009, 8)])
def test_a_lost_time_slice_is_no_slow_call_and_hides_none(own_s, every):
    device, meter, waits = FakeDevice(), WaitMeter(), []
    meter.waited_s = lambda: waits[-1]

    def call():
        is_eighth = len(waits) % 8 == 7
        waits.append(0.006 * is_eighth)
        device.launch(own_s + waits[-1] if is_eighth else 0.001)

    assert estimate_warmup(device.watch(Workload(call)), 0.8, meter).cycle_calls == every


@pytest.mark.parametrize("phase", [0, 3])
@pytest.mark.parametrize(
    ("usual_s", "slow_s", "period"),
    [
        (2e-3, 3.8e-3, 5),
        (1e-3, 0.03, 10),
        (1e-3, 6e-3, 50),
        (1e-5, 0.01, 1000),
        (0.03, 0.1, 10),
        (4e-5, 0.1, 30),
        (4e-5, 0.1, 90),
        (4e-5, 0.01, 97),
        (0.1, 0.14, 2),
        (0.001, 0.5, 20),
        (0.001, 20, 50),
        (0.03, 5, 10),
        (1e-5, 2, 500),
    ],
)
def test_every_turn_holds_the_right_share_of_recurring_slow_calls(usual_s, slow_s, period, phase):
    def times():
        return (
            slow_s if n % period == (period // 2 + phase) % period else usual_s
            for n in itertools.count()
        )

    found, mean_s = estimate_warmup(scripted(times()), 0.8), usual_s + (slow_s - usual_s) / period
    for seed in range(5):
        recorder = warmed_up(scripted(times()), found, found.cycle_s, seed)
        recorder.take_turn(0)
        seconds = recorder.finish().seconds
        assert sum(seconds) / len(seconds) == pytest.approx(mean_s, rel=0.03)


def test_a_short_cycle_leaves_the_samples_their_length():
    found = Warmup(call_s=1e-5, cycle_calls=3, cycle_s=3e-5)
    recorder = warmed_up(scripted(itertools.repeat(1e-5)), found, found.cycle_s)
    recorder.take_turn(0)
    loops = recorder.finish().loops
    assert loops >= 50 and loops % 3 == 0


def test_a_stall_while_samples_are_sized_does_not_leave_them_tiny():
    times = itertools.chain([0.1, 0.1], itertools.repeat(1e-6))
    recorder = warmed_up(scripted(times), Warmup(call_s=1e-6))
    recorder.take_turn(0)
    assert recorder.finish().loops >= 200


@pytest.mark.parametrize("expected_s", [0.0003, 0.0005, 0.0006, 0.001, 0.02])
def test_calls_that_differ_a_little_get_samples_of_the_same_number_of_calls(expected_s):
    def loops(factor):
        watch = scripted(itertools.repeat(expected_s * factor))
        recorder = warmed_up(watch, Warmup(call_s=expected_s))
        recorder.take_turn(0)
        return recorder.finish().loops

    assert loops(0.7) == loops(0.97) == loops(1.03) == loops(1.5)


def test_a_pilot_that_was_stuck_does_not_leave_the_samples_tiny():
    recorder = warmed_up(scripted(itertools.repeat(1e-6)), Warmup(call_s=0.004))
    recorder.take_turn(0)
    assert recorder.finish().loops >= 500


def test_stalls_of_the_machine_are_seldom_taken_for_a_cycle():
    def cycle_calls(rng):
        times = (0.001 * rng.choices([1, 1.5, 3], [95, 4, 1])[0] for _ in itertools.count())
        return estimate_warmup(scripted(times), 0.8).cycle_calls

    assert sum(cycle_calls(random.Random(seed)) > 4 for seed in range(200)) <= 8


def test_rounds_begin_at_different_calls_if_the_pilot_may_have_missed_a_cycle():
    watches = [scripted(itertools.repeat(0.001)) for _ in range(40)]
    for seed, watch in enumerate(watches):
        warmed_up(watch, Warmup(call_s=0.001, may_hide_a_cycle=True), seed=seed)
    assert len({watch.calls // 10 for watch in watches}) >= 7


@pytest.mark.parametrize("apart", [False, True])
def test_real_rounds_meet_a_rare_slow_call(apart):
    def spiky(count=itertools.count()):  # noqa: B008
        time.sleep(0.2 if next(count) % 20 == 10 else 0.001)

    options = {"check": False, "rounds": 3, "seconds": 0.2, "apart": apart}
    candidate = benchlib.compare(lambda: time.sleep(0.003), spiky, **options).run.results[1]
    assert candidate.mean_s >= 0.2 / 20


def test_noise_is_no_warm_up_and_does_not_hide_a_slow_start():
    def warmups(slow_calls):
        for seed in range(100):
            rng = random.Random(seed)
            levels = itertools.chain([0.002] * slow_calls, itertools.repeat(0.001))
            times = (level * rng.lognormvariate(0, 0.1) for level in levels)
            yield estimate_warmup(scripted(times), 0.8).calls

    assert sum(calls > 2 for calls in warmups(0)) <= 3
    assert all(calls >= 20 for calls in warmups(20))


@pytest.mark.parametrize(("first_s", "is_warm_up"), [(0.0007, False), (0.0002, True)])
def test_a_quick_start_counts_only_if_the_machine_cannot_explain_it(first_s, is_warm_up):
    found = estimate_warmup(scripted([first_s] * 30 + [0.001] * 400), 0.8)
    assert (found.calls >= 20) == is_warm_up


@pytest.mark.parametrize(
    ("call_s", "pilot_calls", "faults", "is_enough"),
    [(0.05, 0, 0, True), (0.05, 0, 10_000, False), (0.05, 3, 0, False), (0.005, 0, 0, False)],
)
def test_one_long_call_is_enough_warm_up_if_it_needs_no_new_memory(
    monkeypatch, call_s, pilot_calls, faults, is_enough
):
    monkeypatch.setattr(trial, "_page_faults", itertools.count(0, faults).__next__)
    watch = scripted(itertools.repeat(call_s))
    warmed_up(watch, Warmup(call_s=call_s, calls=pilot_calls))
    assert (watch.calls == 1) == is_enough


def test_the_collector_works_during_a_sample():
    seen = []
    FakeDevice().watch(Workload(lambda: seen.append(gc.isenabled()))).sample(1)
    assert seen == [True]


def test_cases_get_equal_turns_in_changing_order_and_a_failed_one_leaves():
    log = []

    def turn_taker(name):
        return lambda turn: log.append((turn, name)) or ("failed" if name == 2 else "undisturbed")

    take_turns({n: turn_taker(n) for n in range(3)}, 20, random.Random(0), clock=lambda: len(log))
    counts = Counter(name for _, name in log)
    assert counts[0] == counts[1] > 20
    assert counts[2] == 1
    assert {name for (_, name) in log[3::2]} == {0, 1}


@pytest.mark.parametrize(("disturbed", "turns"), [(0, 10), (7, 10), (20, 23), (999, 40)])
def test_a_round_goes_on_until_a_quarter_of_its_planned_turns_were_undisturbed(disturbed, turns):
    log = []

    def turn_taker(hit):
        return lambda turn: log.append(turn) or ("disturbed" if turn < hit else "undisturbed")

    cases = {0: turn_taker(0), 1: turn_taker(disturbed)}
    undisturbed = take_turns(cases, 10, random.Random(0), lambda: len(log), extra_s=60)
    assert undisturbed == [turn >= disturbed for turn in range(turns)]


@pytest.mark.parametrize("allocated", [0, 1])
def test_mps_is_waited_for_if_it_is_in_use_even_when_the_device_says_cpu(monkeypatch, allocated):
    waits = []
    monkeypatch.setattr(devices, "_has_mps", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("mps"))
    devices.open_device("cpu").synchronize()
    assert waits == ["mps"] * allocated


@pytest.mark.parametrize(("slow_calls", "is_cut_short"), [(0, True), (150, False)])
def test_a_quick_call_is_watched_briefly_unless_it_warms_up(slow_calls, is_cut_short):
    now = [0.0]

    def call():
        now[0] += 1e-4 if watch.calls < slow_calls else 5e-5

    watch = Stopwatch(Workload(call), devices.open_device("cpu"), clock=lambda: now[0])
    estimate = estimate_warmup(watch, 1)
    assert (now[0] < 0.02) == is_cut_short
    assert estimate.call_s == pytest.approx(5e-5)
    assert slow_calls - 20 <= estimate.calls <= slow_calls + 20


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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that grows the heap.")
def test_no_round_times_the_growth_of_the_heap_even_if_the_pilot_ends_within_it(measure):
    def setup(megabytes):
        a = torch.ones(megabytes << 18)
        return lambda: a + a

    # On a busy machine, a larger sum would pass for a long call, which gets no second warm-up call.
    run = measure(setup, grid(megabytes=[2, 4, 6]), seconds=0.004, rounds=9, threads=1)
    assert (run.table().page_faults < 100).all()  # new memory would take 512 to 1,536


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that trims the heap.")
def test_no_round_pays_for_where_its_large_results_happen_to_lie(measure):
    def setup(variant):
        a = torch.ones(1 << 20)
        return lambda: (a + a) * 2

    options = {"compare": "variant", "apart": True, "rounds": 6, "seconds": 0.3, "threads": 1}
    rounds = measure(setup, grid(variant=[0, 1]), **options).history.all_rounds
    # A young allocator gives one round in four 2,016 page faults in every call.
    assert max(trial.page_faults for stored in rounds for trial in stored.trials) < 1000
