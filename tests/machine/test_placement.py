import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import benchlib
from benchlib.machine import threads
from benchlib.machine.quotas import usable_cores
from benchlib.machine.waits import ThreadTimes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux places threads")


@pytest.fixture
def machine(monkeypatch):
    """Three threads at work on four cores, two of them on one. Gives their places and masks."""
    places, masks = {1: 0, 2: 0, 3: 1}, {thread: {0, 1, 2, 3} for thread in (1, 2, 3)}

    def set_mask(thread, cores):
        masks[thread or 1] = set(cores)
        if places[thread or 1] not in cores:
            places[thread or 1] = min(cores)

    monkeypatch.setattr(threads, "running_threads", lambda: dict(places))
    monkeypatch.setattr(threads, "own_thread_times", ThreadTimes)
    monkeypatch.setattr(threads.threading, "get_native_id", lambda: 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: masks[thread or 1])
    monkeypatch.setattr(os, "sched_setaffinity", set_mask)
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    monkeypatch.setattr(threads.threading, "settrace", lambda _: None)
    return places, masks


def test_threads_on_one_core_are_parted_and_stay_free(machine):
    places, masks = machine
    assert threads.spread_threads(1) == 1
    assert places == {1: 1, 2: 0, 3: 2}
    assert all(len(mask) == 4 for mask in masks.values())


@pytest.mark.parametrize(("crowded", "sizes"), [(True, [1, 1, 1]), (False, [4, 4, 4])])
def test_threads_are_pinned_only_in_a_crowd_and_never_for_a_set_up(
    machine, monkeypatch, crowded, sizes
):
    monkeypatch.setattr(threads, "_is_oversubscribed", lambda *_: crowded)
    pinner, masks = threads.ThreadPinner(), machine[1]
    pinner.before_sample()
    pinner.before_sample()
    assert [len(mask) for mask in masks.values()] == sizes
    pinner.before_set_up()
    assert len(masks[1]) == 4


@pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")
def test_a_thread_that_a_call_starts_in_a_crowd_gets_every_core(measure):
    def setup():
        threads._is_oversubscribed = lambda *_: True
        data, seen = torch.ones(1 << 18), []

        def call():
            with ThreadPoolExecutor(1) as pool:
                new = pool.submit(os.sched_getaffinity, 0).result()
            seen.append((len(os.sched_getaffinity(0)), len(new)))
            data.add_(1)

        def details():
            own, new = map(min, zip(*seen, strict=True))
            return {"own_cores": own, "new_cores": new}

        return benchlib.Workload(call, details=details)

    # A call that finds the pool asleep is not pinned, which is rare.
    table = measure(
        lambda n: setup(), benchlib.grid(n=range(3)), seconds=0.1, rounds=1, threads=2
    ).table()
    assert table.own_cores.min() == 1
    assert set(table.new_cores) == {len(os.sched_getaffinity(0))}


@pytest.mark.parametrize(
    ("runnable", "waiting_s", "is_pinned"), [(60, 0.0, False), (60, 0.05, True), (200, 0.0, True)]
)
def test_a_container_on_a_large_host_is_judged_by_its_own_waits(
    machine, monkeypatch, runnable, waiting_s, is_pinned
):
    load = f"0.1 0.1 0.1 {runnable}/900 1".encode()
    monkeypatch.setattr(threads, "open", lambda *_: io.BytesIO(load), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    pinner = threads.ThreadPinner()
    monkeypatch.setattr(threads, "own_thread_times", lambda: ThreadTimes(0.1, waiting_s))
    pinner.after_turn()
    assert (len(machine[1][1]) == 1) == is_pinned
