"""Decides whether other work on the machine has disturbed a sample.

The decision uses only the scheduler's statistics. It never uses the sample's duration, because a
slow call is part of a workload's cost. A sample is disturbed if one of its threads was ready to run
but had no core, unless the workload's own threads and child processes were using the cores. In a
virtual machine, the host can also take a core away.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil

if sys.platform != "win32":
    import resource

# A shorter wait than this share of a sample changes its time less than the usual noise does.
_DISTURBING_SHARE = 0.02
# A thread that has slept waits about this long for a core on an idle machine too.
_WAKING_S = 5e-5
# A thread takes part in the work if it is active for this share of the busiest thread's time.
_ACTIVE_SHARE = 0.03


class ThreadTimes(NamedTuple):
    """A line of Linux's `schedstat`, or the difference of two."""

    running_s: float = 0.0
    waiting_s: float = 0.0  # ready to run, but without a core
    starts: int = 0  # how often it was given a core

    def since(self, earlier: "ThreadTimes") -> "ThreadTimes":
        return ThreadTimes(
            self.running_s - earlier.running_s,
            self.waiting_s - earlier.waiting_s,
            self.starts - earlier.starts,
        )


def wait_for_other_work(threads: Sequence[ThreadTimes], own_cpu_s: float, cores: int) -> float:
    """Return the longest time that other work has kept one of a workload's threads waiting.

    `own_cpu_s` is the CPU time of the whole workload, including threads and children that have
    ended. The busiest threads, one for each core, could all run at once. If the workload's
    remaining threads ran for about as long as the busiest ones waited, the workload itself caused
    the wait, and the result is 0.
    """
    busiest = sorted(threads, key=lambda t: t.running_s + t.waiting_s, reverse=True)[:cores]
    longest_s = max((t.waiting_s - t.starts * _WAKING_S for t in busiest), default=0.0)
    remaining_cpu_s = own_cpu_s - sum(t.running_s for t in busiest)
    return max(0.0, longest_s) if remaining_cpu_s < longest_s / 2 else 0.0


class WaitMeter:
    """Measures how long threads wait for a core between `start` and `waited_s`.

    This base class always reports no wait. It is used on Windows.
    """

    def start(self) -> None:
        pass

    def waited_s(self) -> float:
        return 0.0

    def active_threads(self) -> int | None:
        """Return how many of this process's threads have been busy since the meter was opened."""
        return None

    def close(self) -> None:
        pass

    def disturbed_share(self, sample_s: float) -> float:
        """Return the share of the sample that was spent waiting, or 0 if it is undisturbed."""
        share = self.waited_s() / max(sample_s, 1e-9)
        return round(min(share, 1.0), 3) if share > _DISTURBING_SHARE else 0.0


def has_schedstat() -> bool:
    """Return whether the system reports each thread's times. Linux does, except under gVisor."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError, ValueError), open("/proc/self/schedstat", "rb") as file:  # noqa: PTH123
        return bool(_parse(file.read()).running_s)  # a kernel can leave the file at zero
    return False


def open_wait_meter() -> WaitMeter:
    """Return the best meter for this system. It watches only the threads that exist already."""
    if sys.platform == "win32":
        return WaitMeter()
    return _SchedulerMeter() if has_schedstat() else _SwitchMeter()


def own_thread_times() -> ThreadTimes:
    """Return the sum of the times of this process's threads, or zeros if they are not reported."""
    times = [ThreadTimes()]
    with contextlib.suppress(OSError, ValueError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            with open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:  # noqa: PTH123
                times.append(_parse(file.read()))
    return ThreadTimes(*map(sum, zip(*times, strict=True)))


def _parse(line: bytes) -> ThreadTimes:
    running_ns, waiting_ns, starts = map(int, line.split())
    return ThreadTimes(running_ns / 1e9, waiting_ns / 1e9, starts)


def _cpu_s() -> float:
    """Return the CPU time of this process and of its children that have ended."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def child_processes() -> list[int]:
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # no children, so skip psutil's slow search of all processes
            return []
    return [child.pid for child in psutil.Process().children(recursive=True)]


class _SchedulerMeter(WaitMeter):
    """Reads Linux's `schedstat` of each thread of this process and of its children."""

    def __init__(self) -> None:
        self._files: list[int] = []  # they stay open, which makes a reading take a microsecond
        self._threads: list[int] = []  # their ids
        self._cores: set[int] = set()
        self._open_threads_of(os.getpid())
        self._own_count = len(self._files)  # the children's threads follow in the lists
        self._this_thread = self._threads.index(threading.get_native_id())
        for child in child_processes():
            self._open_threads_of(child)
        self._latest = [ThreadTimes()] * len(self._files)
        self.start()
        self._at_opening = self._at_start

    def start(self) -> None:
        self._cpu_at_start_s = _cpu_s()
        self._at_start = self._read()
        self._not_running_at_start_s = time.perf_counter() - time.thread_time()

    def waited_s(self) -> float:
        not_running_s = time.perf_counter() - time.thread_time() - self._not_running_at_start_s
        cpu_s = _cpu_s() - self._cpu_at_start_s
        threads = list(map(ThreadTimes.since, self._read(), self._at_start))
        cpu_s += sum(thread.running_s for thread in threads[self._own_count :])
        # If this thread has never left its core and yet did not run, the host has taken the core.
        stolen_s = 0 if threads[self._this_thread].starts else not_running_s - _WAKING_S
        return max(stolen_s, wait_for_other_work(threads, cpu_s, len(self._cores)))

    def active_threads(self) -> int | None:
        threads = map(ThreadTimes.since, self._read()[: self._own_count], self._at_opening)
        active = [thread.running_s + thread.waiting_s for thread in threads]
        return sum(seconds >= _ACTIVE_SHARE * max(active) for seconds in active if seconds) or None

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    __del__ = close  # for a trial that has failed

    def _open_threads_of(self, process: int) -> None:
        with contextlib.suppress(OSError):  # the process has ended
            for thread in os.listdir(f"/proc/{process}/task"):  # noqa: PTH208  (pathlib costs page faults)
                with contextlib.suppress(OSError):
                    self._cores |= os.sched_getaffinity(int(thread))
                    path = f"/proc/{process}/task/{thread}/schedstat"
                    self._files.append(os.open(path, os.O_RDONLY))
                    self._threads.append(int(thread))

    def _read(self) -> list[ThreadTimes]:
        """Return each thread's times so far. A thread that has ended keeps its last reading."""
        for index, file in enumerate(self._files):
            with contextlib.suppress(OSError):
                self._latest[index] = _parse(os.pread(file, 80, 0))
        return self._latest.copy()


class _SwitchMeter(WaitMeter):
    """Infers the wait from the counts of context switches.

    Without `schedstat`, as on macOS, only the calling thread's wait can be measured. If the process
    was preempted and never slept, that thread was waiting whenever it did not run.
    """

    def __init__(self) -> None:
        self._cores = os.cpu_count() or 1
        self.start()

    def start(self) -> None:
        self._at_start = self._read()

    def waited_s(self) -> float:
        differences = (now - then for now, then in zip(self._read(), self._at_start, strict=True))
        wall_s, running_s, cpu_s, sleeps, preemptions = differences
        if sleeps or not preemptions:
            return 0.0
        # If the workload has kept all the cores busy, it has caused the wait itself.
        return max(0.0, min(wall_s - running_s, self._cores * wall_s - cpu_s))

    def _read(self) -> tuple[float, ...]:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return time.perf_counter(), time.thread_time(), _cpu_s(), usage.ru_nvcsw, usage.ru_nivcsw
