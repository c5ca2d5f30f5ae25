"""What counts as other work, and what as the workload's own."""

import contextlib
import hashlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchlib.machine import pace, waits
from benchlib.machine.waits import ThreadTimes, wait_for_other_work

SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {}: pass"


@pytest.mark.parametrize(
    ("threads", "other_cpu_s", "waited_s"),
    [
        ([(5, 3, 1)], 0, 3),
        ([(8, 0, 0), (5, 3, 1), (0, 0, 0)], 0, 3),
        ([(5, 5, 2)] * 4, 0, 0),
        ([(10, 0, 0), (5, 5, 2), (5, 5, 2)], 0, 0),
        ([(5, 3, 1)], 6, 0),
        ([(5, 3, 100_000)], 0, 0),
        ([(5, 3, 1), (5, 3, 1), (0.1, 0, 1)], 0, 3),
    ],
    ids=[
        *("preempted", "one of a pool preempted", "four threads", "three threads"),
        *("children that have ended", "only wakings", "a helper thread explains too little"),
    ],
)
def test_a_wait_counts_unless_the_workload_has_caused_it(threads, other_cpu_s, waited_s):
    times = [ThreadTimes(*thread) for thread in threads]
    cpu_s = other_cpu_s + sum(thread.running_s for thread in times)
    assert wait_for_other_work(times, cpu_s, cores=2) == pytest.approx(waited_s, abs=0.001)


@contextlib.contextmanager
def spinning_on_our_only_core():
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        command = [sys.executable, "-c", SPIN.format(os.getpid())]
        spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(spinner.kill)
        spinner.stdout.readline()
        yield


def work(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        hashlib.sha256(bytes(10_000))  # it lets other threads run


@pytest.mark.skipif(sys.platform != "linux", reason="it sets an affinity")
@pytest.mark.parametrize("meter", ["_SchedulerMeter", "_SwitchMeter"])
def test_another_process_on_the_same_core_disturbs_a_sample(meter):
    with contextlib.closing(getattr(waits, meter)()) as opened, spinning_on_our_only_core():
        shares = []
        for _ in range(5):
            opened.start()
            work(0.02)
            shares.append(opened.disturbed_share(0.04))
    assert max(shares) > 0.2


def test_a_sample_that_only_sleeps_or_waits_for_a_thread_is_undisturbed():
    with contextlib.closing(waits.open_wait_meter()) as meter, ThreadPoolExecutor(1) as pool:
        shares = []
        for _ in range(10):
            meter.start()
            pool.submit(time.sleep, 0.05).result()
            shares.append(meter.disturbed_share(0.05))
    assert min(shares) == 0


def test_the_pace_loop_runs_no_bytecode_that_a_tracer_could_slow():
    events = []
    sys.settrace(tracer := lambda *event: events.append(event) or tracer)
    try:
        pace._time_fixed_loop()
    finally:
        sys.settrace(None)
    assert 0 < len(events) < 10


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
@pytest.mark.parametrize(("starts", "waited_s"), [(0, 0.02), (1, 0)])
def test_time_that_a_thread_neither_ran_nor_slept_was_taken_by_the_host(
    monkeypatch, starts, waited_s
):
    with contextlib.closing(waits._SchedulerMeter()) as meter:
        now = {"wall": 0.0, "starts": 0}
        monkeypatch.setattr(
            meter, "_read", lambda: [ThreadTimes(0, 0, now["starts"])] * len(meter._files)
        )
        clocks = {"perf_counter": lambda: now["wall"], "thread_time": float, "process_time": float}
        monkeypatch.setattr(waits, "time", SimpleNamespace(**clocks))
        meter.start()
        now.update(wall=0.02, starts=starts)
        assert meter.waited_s() == pytest.approx(waited_s, abs=1e-4)
