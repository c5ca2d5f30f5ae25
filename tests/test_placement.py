import os
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import benchlib
from benchlib.timing.worker import cpu_monitor, threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux places threads")


@pytest.fixture
def machine(monkeypatch):
    """Three threads at work on four cores, two of them on one. Gives their places and masks."""
    places, masks = {1: 0, 2: 0, 3: 1}, {thread: {0, 1, 2, 3} for thread in (1, 2, 3)}

    def set_mask(thread, cores):
        masks[thread or 1] = set(cores)
        if places[thread or 1] not in cores:
            places[thread or 1] = min(cores)

    monkeypatch.setattr(threads, "_running_threads", lambda: dict(places))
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


def test_a_crowd_that_is_expected_pins_at_once_with_the_first_core_for_the_caller(
    machine, monkeypatch
):
    monkeypatch.setattr(threads, "_is_oversubscribed", lambda *_: False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    pinner, (places, masks) = threads.ThreadPinner(), machine
    places[1], pinner.expects_crowding = 3, True
    pinner.before_set_up()
    assert masks == {1: {0, 1, 2, 3}, 2: {1}, 3: {3}}
    places[1] = 3
    pinner.after_set_up()
    assert places[1] == 0 and len(masks[1]) == 4


def test_each_order_of_set_ups_is_followed_by_its_reverse(measure):
    run = measure(lambda v: int, benchlib.grid(v=[1, 2, 3]), compare="v", rounds=4)
    orders = [[trial.place for trial in found.trials] for found in run._history.all_rounds]
    assert [[2 - place for place in order] for order in orders[::2]] == orders[1::2]


def test_a_thread_that_a_call_starts_in_a_crowd_gets_every_core(measure):
    def setup():
        threads._is_oversubscribed = lambda *_: True
        data, cores = torch.ones(1 << 18), os.sched_getaffinity(0)

        def call():
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(os.sched_getaffinity, 0).result() == cores
            data.add_(1)

        return call

    assert measure(setup, seconds=0.05).table().status.tolist() == ["ok"]


def test_a_suspended_workers_wait_counts_against_its_turns_alone(monkeypatch):
    now = {"time": 0.0, "waiting": 0.0}
    times = lambda: {"1": cpu_monitor._ThreadTimes(0, now["waiting"])}  # noqa: E731
    monkeypatch.setattr(cpu_monitor, "_times_by_thread", times)
    monkeypatch.setattr(cpu_monitor, "time", SimpleNamespace(perf_counter=lambda: now["time"]))
    monitor = cpu_monitor.CpuMonitor()
    now.update(time=9.0, waiting=1.0)  # suspended, and then woken
    with monitor.during_turn():
        now.update(time=10.0, waiting=1.25)
    assert monitor.waiting_share() == 0.25 and not monitor.was_calm
    with monitor.during_turn():
        now.update(time=11.0, waiting=1.26)
    assert monitor.was_calm
