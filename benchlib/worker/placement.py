"""Which cores a worker's threads run on. Linux only."""

import contextlib
import os
import sys
import threading

import torch


def _running() -> dict[int, int]:
    """The core of each thread that is at work or waits for one."""
    found = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):  # noqa: PTH208  (pathlib costs page faults)
            with open(f"/proc/self/task/{thread}/stat", "rb") as file:  # noqa: PTH123
                fields = file.read().rpartition(b")")[2].split()
            if fields[0] == b"R":
                found[int(thread)] = int(fields[36])
    return found


def _move(thread: int, core: int) -> None:
    with contextlib.suppress(OSError):
        if core in (allowed := os.sched_getaffinity(thread)):
            os.sched_setaffinity(thread, {core})
            os.sched_setaffinity(thread, allowed)


def settle(core: int | None = None) -> int | None:
    """Moves this thread to `core`, and parts threads that share one. Gives this thread's core.

    A new or woken thread often lands on its waker's core. Two that spin there wait out each
    other's time slices, for milliseconds a call, until the scheduler notices.
    """
    if sys.platform != "linux":
        return None
    own = threading.get_native_id()
    if core is not None:
        _move(own, core)
    places = _running()
    free = sorted(os.sched_getaffinity(0) - set(places.values()))
    taken = {core := places.pop(own, None)}
    for thread, place in places.items():
        if place in taken and free:
            _move(thread, free.pop(0))
        taken.add(place)
    return core


def _is_crowded(coming: int = 0) -> bool:
    """Whether more threads want to run, with those to come, than the machine has cores."""
    with contextlib.suppress(OSError), open("/proc/loadavg", "rb", 0) as file:  # noqa: PTH123
        return int(file.read().split()[3].partition(b"/")[0]) + coming > (os.cpu_count() or 1)
    return False


class Seating:
    """Pins a thread pool while other work crowds the machine, and leaves it free otherwise.

    There the scheduler would keep putting two of its threads on one core, and calls would take
    hundreds of times as long.
    """

    def __init__(self) -> None:
        self._cores = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        self._pinned: list[int] = []
        self._is_seated = self._was_crowded = False

    def before_set_up(self) -> None:
        """This thread must be free then, since the threads that it starts inherit its cores."""
        if not self._pinned and (others := torch.get_num_threads() - 1) and _is_crowded(others):
            torch.ones(1 << 16, dtype=torch.uint8, device="cpu")  # starts torch's pool
            self._pin()
        if self._is_seated:
            self._is_seated = False
            os.sched_setaffinity(0, self._cores)

    def before_sample(self) -> None:
        if not self._is_seated and len(self._cores) > 1:
            was_crowded, self._was_crowded = self._was_crowded, _is_crowded()
            if self._was_crowded and (was_crowded or self._pinned):
                self._pin()

    def _set_free(self, *_: object) -> None:
        """For a thread or a fork that a call starts, which would inherit the one core."""
        sys.settrace(None)
        os.sched_setaffinity(0, self._cores)

    def _pin(self) -> None:
        if len(_running()) < 2:
            return
        self._cores = os.sched_getaffinity(0)  # a set-up may have chosen them
        with contextlib.suppress(OSError):
            while self._pinned:
                os.sched_setaffinity(self._pinned.pop(), self._cores)
            settle()
            places = _running()
            if 1 < len(places) == len(set(places.values())):
                self._is_seated = True
                threading.settrace(self._set_free)
                os.register_at_fork(after_in_child=self._set_free)
                for thread, core in places.items():
                    self._pinned.append(thread)
                    os.sched_setaffinity(thread, {core})
