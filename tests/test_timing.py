"""The timing loop, on a clock that only the workload moves."""

import gc
import itertools
import random
from collections import Counter

import pytest
import torch

from benchlib import Workload
from benchlib.timing.worker import devices, trial
from benchlib.timing.worker.devices import Device
from benchlib.timing.worker.stopwatch import Stopwatch
from benchlib.timing.worker.trial import TrialRecorder
from benchlib.timing.worker.turns import take_turns
from benchlib.timing.worker.warmup import WarmupEstimate, estimate_warmup, size_samples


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
    recorder = TrialRecorder(0, scripted(times()))
    recorder.warm_up(found, 0.05, check_decay=False)
    for turn in range(5):
        recorder.take_sample(turn)
    assert recorder.finish().seconds == pytest.approx([0.010] * 5)
    assert recorder.finish().first_call_s == pytest.approx(0.013)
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


@pytest.mark.parametrize(("own_s", "every"), [(0.001, 0), (0.009, 9)])
def test_a_lost_time_slice_is_no_slow_call_and_hides_none(own_s, every):
    device, waits = FakeDevice(), []

    def call():
        is_eighth = len(waits) % 8 == 7
        waits.append(0.006 * is_eighth)
        device.launch(own_s + waits[-1] if is_eighth else 0.001)

    found = estimate_warmup(device.watch(Workload(call)), 0.8, lambda: sum(waits))
    assert found.slow_sample_every == pytest.approx(every, abs=1)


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
    TrialRecorder(0, watch).warm_up(WarmupEstimate(call_s, pilot_calls, 0), 0.05, False)
    assert (watch.calls == 1) == is_enough


def test_the_collector_works_during_a_sample():
    seen = []
    FakeDevice().watch(Workload(lambda: seen.append(gc.isenabled()))).sample(1)
    assert seen == [True]


def test_cases_get_equal_turns_in_changing_order_and_a_failed_one_leaves():
    log = []

    def turn_taker(name):
        return lambda turn: log.append((turn, name)) or name != 2

    take_turns({n: turn_taker(n) for n in range(3)}, 20, random.Random(0), clock=lambda: len(log))
    counts = Counter(name for _, name in log)
    assert counts[0] == counts[1] > 20
    assert counts[2] == 1
    assert {name for (_, name) in log[3::2]} == {0, 1}


@pytest.mark.parametrize(("calm_from", "samples"), [(0, 20), (50, 50), (999, 120)])
def test_a_round_goes_on_while_other_work_has_hit_only_one_case(calm_from, samples):
    log = []
    cases = dict.fromkeys(range(2), lambda turn: log.append(turn) or True)
    options = {"clock": lambda: len(log), "needs_more": lambda: len(log) < calm_from}
    take_turns(cases, 10, random.Random(0), **options)
    assert len(log) == samples


def test_mps_is_waited_for_even_when_the_device_says_cpu(monkeypatch):
    waits = []
    monkeypatch.setattr(devices, "_has_mps", lambda: True)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("mps"))
    devices.open_device("cpu").synchronize()
    assert waits == ["mps"]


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
