"""The stopwatch, on a clock that only the workload moves."""

import gc
import itertools
import platform
import time

import pytest
import torch

import benchlib
from benchlib import Workload, grid
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine import devices
from benchlib.machine.devices import Cpu, Device

pytestmark = pytest.mark.both_places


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


@pytest.mark.slow
def test_real_rounds_meet_a_rare_slow_call(place):
    def spiky(count=itertools.count()):  # noqa: B008
        time.sleep(0.2 if next(count) % 20 == 10 else 0.001)

    options = {"check": False, "rounds": 3, "seconds": 0.2}
    candidate = benchlib.compare(lambda: time.sleep(0.003), spiky, **options).run.results[1]
    assert candidate.mean_s >= 0.2 / 20


def test_the_collector_works_during_a_sample():
    seen = []
    FakeDevice().watch(Workload(lambda: seen.append(gc.isenabled()))).sample(1)
    assert seen == [True]


@pytest.mark.parametrize("allocated", [0, 1])
def test_mps_is_waited_for_if_it_is_in_use_even_when_the_device_says_cpu(monkeypatch, allocated):
    waits = []
    monkeypatch.setattr(devices, "_has_mps", lambda: True)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: allocated)
    monkeypatch.setattr(torch.mps, "synchronize", lambda: waits.append("mps"))
    devices.open_device("cpu").synchronize()
    assert waits == ["mps"] * allocated


def test_a_sample_pays_for_the_cycles_that_it_makes():
    def make_cycles():
        for _ in range(300):
            cycle = []
            cycle.append(cycle)

    watch = Stopwatch(Workload(make_cycles), Cpu())
    watch.call()
    for loops in (1, 10):
        while gc.collect():  # finalizers can leave more garbage
            pass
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


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is glibc that trims the heap.")
def test_no_round_pays_for_where_its_large_results_happen_to_lie(measure):
    def setup(variant):
        a = torch.ones(1 << 20)
        return lambda: (a + a) * 2

    options = {"compare": "variant", "rounds": 6, "seconds": 0.3, "threads": 1}
    rounds = measure(setup, grid(variant=[0, 1]), **options).history.all_rounds
    # A young allocator gives one round in four 2,016 page faults in every call.
    assert max(trial.page_faults for stored in rounds for trial in stored.trials) < 1000
