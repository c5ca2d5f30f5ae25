"""What a pilot's watch makes of scripted times."""

import itertools
import random

import pytest
from fake_machine import FakeMachine

from benchlib import Workload
from benchlib.calls.stopwatch import Stopwatch
from benchlib.machine.devices import Cpu
from benchlib.timing.watching import watch_calls


def watched(times, machine=None):
    machine, times = machine or FakeMachine(), iter(times)
    watch = Stopwatch(Workload(lambda: machine.work(next(times))), Cpu(), clock=machine.clock)
    return watch_calls(watch, machine, 0.4, has_state=lambda: False)


def test_a_burst_of_other_work_is_no_warm_up():
    found = watched([0.001] * 20 + [0.003] * 15 + [0.001] * 400)
    assert (found.calls, found.trend, found.cycle_calls) == (0, 0, 0)


@pytest.mark.parametrize(("own_s", "cycle"), [(0.001, 0), (0.009, 8)])
def test_a_lost_time_slice_is_no_slow_call_and_hides_none(own_s, cycle):
    machine = FakeMachine()
    machine.is_busy = lambda now: len(machine.log) % 8 == 7
    assert watched(itertools.cycle([0.001] * 7 + [own_s]), machine).cycle_calls == cycle


def test_stalls_of_the_machine_are_seldom_taken_for_a_cycle():
    def cycle_calls(rng):
        stalling = (0.001 * rng.choices([1, 1.5, 3], [95, 4, 1])[0] for _ in itertools.count())
        return watched(stalling).cycle_calls

    assert sum(cycle_calls(random.Random(seed)) > 4 for seed in range(200)) <= 8


def test_noise_is_no_warm_up_and_does_not_hide_a_slow_start():
    def warm_ups(slow_calls):
        for seed in range(100):
            rng = random.Random(seed)
            levels = itertools.chain([0.002] * slow_calls, itertools.repeat(0.001))
            yield watched(level * rng.lognormvariate(0, 0.1) for level in levels).calls

    assert sum(calls > 2 for calls in warm_ups(0)) <= 3
    assert all(calls >= 20 for calls in warm_ups(20))


def test_a_quick_call_is_watched_briefly():
    machine = FakeMachine()
    assert watched(itertools.repeat(5e-5), machine).call_s == pytest.approx(5e-5, rel=0.001)
    assert machine.now < 0.02
