"""The two places in which sides run: other processes, or the caller. Both give the same handle."""

import asyncio
import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from benchlib.machine.global_state import GlobalState
from benchlib.machine.interrupts import uninterrupted
from benchlib.machine.quotas import usable_memory
from benchlib.results.records import PlaceName
from benchlib.spec.environments import Environment
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Job, ProcessConfig
from benchlib.spec.settings import Settings
from benchlib.timing.host import Host
from benchlib.timing.host_state import HostState
from benchlib.timing.processes.process import Process
from benchlib.timing.processes.starters import Starter
from benchlib.timing.side import Side
from benchlib.timing.supervision import supervised

# Sides stay open between their rounds, up to this number and this share of the memory.
_MAX_WAITING_SIDES = 64
_WAITING_SHARE_OF_MEMORY = 1 / 3
# Forking a process that has imported torch, and ending it, takes about this long.
_FORK_S = 0.025

NO_CASE = -1  # for a side that only asks about the machine

P = ParamSpec("P")
R = TypeVar("R")


class SideHandle(ABC):
    """Sends commands to a side, wherever that side runs."""

    is_new_process = False  # whether the side is the first one in its process

    def call(
        self, command: Callable[Concatenate[Side, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run `command(side, *args)` in the side's process, as in `call(Side.take_turn, 0, None)`.

        Raise CaseFailed if the user's code raises, crashes or hangs.
        """
        assert not kwargs
        return self._run(command, args)

    @abstractmethod
    def _run(self, command: Callable[..., Any], arguments: Sequence[Any]) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...

    def is_alive(self) -> bool:
        return True

    def take_output(self) -> str:
        """Return the end of the side's new output, unless the user has seen it already."""
        return ""


class Place(ABC):
    name: PlaceName
    keeps_sides = True  # False if every round needs new sides to get a new memory layout
    separates_sides = False  # whether each side has a process of its own
    has_lasting_luck = False  # whether even a new side would get the same memory layout
    open_s = 0.0  # the approximate time that it takes to open a side
    min_round_s = 0.0  # the minimum length of a round, for places where new sides are expensive

    def __init__(self, job: Job) -> None:
        self.job = job
        self.why_no_fork = ""
        self.open_sides: dict[int, SideHandle] = {}
        self._keys = itertools.count()
        self._memory_at_start = usable_memory()

    def open(self, case: int, config: ProcessConfig, timeout: float | None = None) -> SideHandle:
        """Open a new side. Each of its commands may take `timeout` seconds (default: the job's)."""
        key = next(self._keys)
        self.open_sides[key] = self._open(key, case, config, timeout or self.job.timeout)
        return self.open_sides[key]

    @abstractmethod
    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle: ...

    def has_room(self) -> bool:
        """Return whether another group may be set up while the open sides wait for their rounds."""
        if not self.open_sides:
            return True
        has_memory = usable_memory() > (1 - _WAITING_SHARE_OF_MEMORY) * self._memory_at_start
        return has_memory and len(self.open_sides) < _MAX_WAITING_SIDES

    def preload(self, modules: list[str]) -> None:  # noqa: B027
        """Import these modules once for all later sides, if that saves time."""

    def end_pilots(self) -> None:  # noqa: B027
        """Replace the processes that recorded the files they opened, since their hook remains."""

    def begin_profiling(self) -> None:  # noqa: B027
        """Note that profiling starts, so later sides need no new memory layout."""

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for side in self.open_sides.values():
                stack.callback(side.close)


class Caller(Place):
    """Runs the sides in this process, and swaps in each side's torch settings for its commands."""

    name: PlaceName = "caller"

    def __init__(self, state: HostState, case_names: Sequence[str]) -> None:
        super().__init__(state.job)
        self.host, self._case_names = Host(state), case_names
        self._callers_state = GlobalState()

    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle:
        self.host.open_side(key, case, config.threads)
        name = "" if case == NO_CASE else self._case_names[case]
        return _LocalSide(self, key, name, timeout)

    def close(self) -> None:
        with uninterrupted(), contextlib.ExitStack() as stack:
            stack.callback(self._callers_state.restore)
            stack.callback(self.host.restore_objects)
            super().close()


class _LocalSide(SideHandle):
    def __init__(self, place: Caller, key: int, case_name: str, timeout: float) -> None:
        self._place, self._key, self._case_name, self._timeout = place, key, case_name, timeout

    def _run(self, command: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        # A Jupyter kernel's running event loop would prevent the side from running a coroutine.
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(None)
        try:
            with supervised(self._case_name, self._timeout):
                return self._place.host.run(self._key, command, arguments)
        finally:
            asyncio._set_running_loop(loop)

    def close(self) -> None:
        with uninterrupted():
            if self._place.open_sides.pop(self._key, None):
                self._place.host.close_side(self._key)


class Processes(Place):
    """Runs the sides in forks or new interpreters, which are suspended between their commands.

    On CUDA, opening the GPU takes most of a second, so one process serves all the sides of an
    environment until one of them fails. Where forking is impossible, starting an interpreter takes
    seconds, so each interpreter serves a compared environment for one round of all the cases.
    """

    def __init__(self, job: Job, starter: Starter, settings: Settings) -> None:
        super().__init__(job)
        shares_process = settings.on_cuda and not (settings.apart or settings.cold_compile)
        needs_own_process = (
            settings.apart or settings.cold_compile or settings.fresh_processes or settings.memory
        )
        self._serves_one_round = job.compares_environments and not (
            starter.forks or shares_process or needs_own_process
        )
        self._served: dict[Environment, set[int]] = {}  # the cases that each process has run
        self._wants_fresh_processes = settings.fresh_processes
        self.name = starter.place_name
        self.separates_sides = not (shares_process or self._serves_one_round)
        self.keeps_sides = shares_process or starter.forks
        self.open_s = _FORK_S if self.separates_sides else 0.0
        self._starter = starter
        self._shared: dict[Environment, Process[Host]] = {}
        self._dying: list[Process[Host]] = []

    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle:
        process = self._shared.get(config.environment)
        if process and self._serves_one_round and case in self._served[config.environment]:
            process.close(descendants=True)
        is_new = process is None or not process.is_alive()
        if process is None or is_new:
            process = self._starter.start_host(config, "own" if self.separates_sides else "shared")
            self._served[config.environment] = set()
        self._served[config.environment].add(case)
        if not self.separates_sides:
            self._shared[config.environment] = process
        side = _RemoteSide(self, key, process, timeout)
        side.is_new_process = is_new
        side.tell_host(Host.open_side, key, case, config.threads)
        while self._dying:
            self._dying.pop().close()
        return side

    def release(self, process: Process[Host], close_side: Callable[[], None]) -> None:
        """Close a side, and end its process unless other sides will use that process."""
        is_spent = self.separates_sides or (self._wants_fresh_processes and not self.open_sides)
        if process.is_idle and process.is_alive() and not is_spent:
            with contextlib.suppress(CaseFailed):
                close_side()
        elif self.job.device == "cpu":
            process.kill()  # exiting is as slow as starting the next fork, so they overlap
            self._dying.append(process)
        else:
            process.close()  # the next process may need the memory, or exclusive use of the GPU

    def preload(self, modules: list[str]) -> None:
        if self.separates_sides:
            self._starter.preload(modules)

    def end_pilots(self) -> None:
        if self.job.records_imports or self.job.records_sources:
            for process in [*self._dying, *self._shared.values()]:
                process.close(descendants=True)
            self._starter.stop_recording()

    def close(self) -> None:
        self.open_sides.clear()
        self._starter.close()


class _RemoteSide(SideHandle):
    def __init__(self, place: Processes, key: int, process: Process[Host], timeout: float) -> None:
        self._place, self._key, self._process, self._timeout = place, key, process, timeout

    def tell_host(self, method: Callable[..., R], *arguments: Any) -> R:
        self._process.timeout = self._timeout
        self._process.resume()
        try:
            return self._process.call(method, *arguments)
        except CaseFailed as failed:
            # After a fault in a kernel, every later call to the GPU fails too.
            if failed.failure["status"] not in ("mismatch", "unsupported"):
                self._process.close()
            raise
        finally:
            self._process.suspend()  # otherwise its idle threads spin during another side's turn

    def _run(self, command: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        return self.tell_host(Host.run, self._key, command, arguments)

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def take_output(self) -> str:
        return self._process.take_output()

    def close(self) -> None:
        if self._place.open_sides.pop(self._key, None):
            self._place.release(self._process, lambda: self.tell_host(Host.close_side, self._key))
