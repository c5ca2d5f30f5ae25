"""Chooses the cores on which a process's threads run. It does nothing outside Linux."""

import contextlib
import os
import sys
import threading
import time
from pathlib import Path

import torch

from benchlib.machine.waits import own_thread_times

# In /proc/PID/task/TID/stat, counted from the field after the thread's name.
_STATE_FIELD = 0
_CORE_FIELD = 36
# torch processes this many elements (twice its grain size) in parallel, which starts its pool.
PARALLEL_ELEMENTS = 1 << 16
# The load is checked only at this interval, because a check takes time. Threads that share a core
# lose about this much time in one wait anyway.
_CHECK_INTERVAL_S = 0.004
# Threads are crowded if they have waited for a core for this share of the time that they have run.
_CROWDED_SHARE = 0.25


def running_threads() -> dict[int, int]:
    """Return the core of each thread that is running or waiting for a core, by thread id."""
    cores = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            with open(f"/proc/self/task/{thread}/stat", "rb") as file:  # noqa: PTH123
                fields = file.read().rpartition(b")")[2].split()
            if fields[_STATE_FIELD] == b"R":
                cores[int(thread)] = int(fields[_CORE_FIELD])
    return cores


def thread_names() -> set[str]:
    names = set()
    for file in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has ended
            names.add(file.read_text(errors="replace").strip())
    return names


def _move(thread: int, core: int) -> None:
    """Move a thread to a core, and leave the scheduler free to move it again."""
    with contextlib.suppress(OSError):
        if core in (allowed := os.sched_getaffinity(thread)):
            os.sched_setaffinity(thread, {core})
            os.sched_setaffinity(thread, allowed)


def spread_threads(start_on: int | None = None) -> int | None:
    """Move threads that share a core to free cores, and return this thread's core.

    A new or woken thread often lands on the core of the thread that woke it. If both then spin,
    each waits for the other's time slice to end, which adds milliseconds to every call.
    With `start_on`, this thread first moves to that core.
    """
    if sys.platform != "linux":
        return None
    this_thread = threading.get_native_id()
    if start_on is not None:
        _move(this_thread, start_on)
    cores = running_threads()
    free = sorted(os.sched_getaffinity(0) - set(cores.values()))
    own_core = cores.pop(this_thread, None)
    taken = {own_core}
    for thread, core in cores.items():
        if core in taken and free:
            _move(thread, free.pop(0))
        taken.add(core)
    return own_core


def _is_oversubscribed(extra_threads: int) -> bool:
    """Return whether the host has more runnable threads, with the extra ones, than cores."""
    with contextlib.suppress(OSError), open("/proc/loadavg", "rb", 0) as file:  # noqa: PTH123
        # The fourth field is "runnable/total".
        runnable = int(file.read().split()[3].partition(b"/")[0])
        return runnable + extra_threads > (os.cpu_count() or 1)
    return False


class ThreadPinner:
    """Pins each thread of a pool to its own core, but only while other work crowds the cores.

    On crowded cores, the scheduler keeps putting two of the pool's threads on one core, which makes
    calls take hundreds of times as long.
    """

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        self._times = own_thread_times()  # at the last check
        self._pinned: list[int] = []  # the threads that were pinned last
        self._this_thread_is_pinned = False  # unlike the pool, it is unpinned for each set-up
        self._was_crowded = False  # at the last check
        self._check_due_at = 0.0
        self._own_core: int | None = None  # the core kept free of the pool's threads

    def before_set_up(self) -> None:
        """Unpin this thread, because the threads that a set-up starts would inherit its core."""
        pool_threads = torch.get_num_threads() - 1
        if not self._pinned and pool_threads and self._is_crowded(pool_threads):
            torch.ones(PARALLEL_ELEMENTS, dtype=torch.uint8, device="cpu")  # starts the pool
            self._pin()
        self.unpin()

    def unpin(self) -> None:
        """Unpin this thread, but not the pool's threads."""
        if self._this_thread_is_pinned:
            self._this_thread_is_pinned = False
            os.sched_setaffinity(0, self._cores)

    def after_set_up(self) -> None:
        """Move this thread back to its core, since it may now share one with a pinned thread."""
        self._check_due_at = 0.0
        if self._own_core is not None:
            _move(threading.get_native_id(), self._own_core)

    def before_sample(self) -> None:
        """Pin the threads if the cores are crowded. The first pinning needs two checks in a row."""
        may_pin = not self._this_thread_is_pinned and len(self._cores) > 1
        if may_pin and (now := time.perf_counter()) >= self._check_due_at:
            is_crowded = self._is_crowded()
            self._check_due_at = now if is_crowded else now + _CHECK_INTERVAL_S
            if is_crowded and (self._was_crowded or self._pinned):
                self._pin()
            self._was_crowded = is_crowded

    def after_turn(self) -> None:
        """Pin the threads if the cores are crowded, before this process is suspended.

        When the process wakes, its pool is asleep, and `running_threads` would not find it.
        """
        if not self._this_thread_is_pinned and len(self._cores) > 1 and self._is_crowded():
            self._pin()

    def _is_crowded(self, extra_threads: int = 0) -> bool:
        """Return whether other work competes for the cores.

        The load figure covers the whole host. In a container with only some of its cores, crowding
        shows only in how long this process's threads have waited.
        """
        before = self._times
        self._times = own_thread_times()
        recent = self._times.since(before)
        has_waited = recent.waiting_s > max(_CHECK_INTERVAL_S, _CROWDED_SHARE * recent.running_s)
        return has_waited or _is_oversubscribed(extra_threads)

    def _unpin_new_thread(self, *_: object) -> None:
        """Unpin a thread or a fork that a call has started, which has inherited a single core."""
        sys.settrace(None)
        os.sched_setaffinity(0, self._cores)

    def _pin(self) -> None:
        if len(running_threads()) < 2:
            return
        self._cores = os.sched_getaffinity(0)  # a set-up may have changed them
        with contextlib.suppress(OSError):
            while self._pinned:
                os.sched_setaffinity(self._pinned.pop(), self._cores)
            spread_threads()
            cores = running_threads()
            each_has_own_core = len(cores) == len(set(cores.values()))
            if len(cores) > 1 and each_has_own_core:
                self._this_thread_is_pinned = True
                threading.settrace(self._unpin_new_thread)
                os.register_at_fork(after_in_child=self._unpin_new_thread)
                # Cores differ in speed, so every variant puts this thread on the lowest core.
                self._own_core = min(cores.values())
                this_thread = threading.get_native_id()
                threads = sorted(cores, key=lambda thread: (thread != this_thread, thread))
                for thread, core in zip(threads, sorted(cores.values()), strict=True):
                    self._pinned.append(thread)
                    os.sched_setaffinity(thread, {core})
