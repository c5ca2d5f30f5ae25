"""Sends commands to another process, suspends and ends it, and explains why it died."""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil

from benchlib.spec.failures import (
    CaseFailed,
    Failure,
    ScratchFull,
    UsesGpu,
    stack_with_source_lines,
    timeout_reason,
)
from benchlib.timing.processes.forking import CannotFork
from benchlib.timing.processes.logs import FileLog

# While it waits for an answer, the caller checks this often whether the process has died.
_POLL_S = 0.5
# A hung process gets this long to write its stack.
_STACK_DUMP_S = 0.2
# A killed process may be stuck in the kernel, and must not hold up the run for longer than this.
_KILL_TIMEOUT_S = 5.0
# A process sends these exceptions as its answer, and the caller raises them.
RELAYED_ERRORS = (CaseFailed, ScratchFull, CannotFork, UsesGpu)

Server = TypeVar("Server")
R = TypeVar("R")


def answer_command(connection: Connection, server: object) -> None:
    """Receive one command from `Process.call`, run it on `server`, and send the answer."""
    method, arguments = connection.recv()
    try:
        answer = method(server, *arguments)
    except RELAYED_ERRORS as error:
        answer = error
    connection.send(answer)


class Process(Generic[Server]):
    """Another process, in which a `Host` or a `Template` answers commands."""

    def __init__(
        self, pid: int, connection: Connection, reap: Callable[[], int], log: FileLog | None = None
    ) -> None:
        """Wrap a running process. `reap` waits for it to end, and returns its exit code."""
        self.pid = pid
        self.timeout = math.inf  # for each command
        self.is_idle = True  # stays False after an interrupt, since the answer may still come
        self._connection, self._reap, self._log = connection, reap, log
        self._process = psutil.Process(pid)
        self._oom_kills_at_start = _count_oom_kills()
        self._exit_code: int | None = None
        self._final_output = ""

    def call(self, method: Callable[..., R], *arguments: Any, descriptor: int | None = None) -> R:
        """Return `method(server, *arguments)`. Raise CaseFailed if the process dies or hangs."""
        self.send(method, *arguments, descriptor=descriptor)
        try:
            self._wait_for_answer()
            answer: R = self._connection.recv()
        except (EOFError, OSError):
            raise self._explain_death() from None
        self.is_idle = True
        if isinstance(answer, RELAYED_ERRORS):
            raise answer
        return answer

    def send(
        self, method: Callable[..., Any], *arguments: Any, descriptor: int | None = None
    ) -> None:
        """Send a command, followed by the file descriptor if one is given."""
        self.is_idle = False
        try:
            self._connection.send((method, arguments))
            if descriptor is not None:
                send_handle(self._connection, descriptor, self.pid)
                os.set_blocking(self._connection.fileno(), True)  # a socket timeout undoes this
        except OSError:
            raise self._explain_death() from None

    def take_output(self) -> str:
        """Return the end of what the process has printed since the last call."""
        return self._log.take() if self._log and self._exit_code is None else ""

    @property
    def is_closed(self) -> bool:
        return self._exit_code is not None

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._exit_code is None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def suspend(self) -> None:
        """Pause the process, including its threads and its children."""
        self._signal_group("SIGSTOP", self._process.suspend)

    def resume(self) -> None:
        self._signal_group("SIGCONT", self._process.resume)

    def kill(self) -> None:
        """Kill the process and its group without waiting. `close` must be called afterwards."""
        may_be_building = not (self.is_idle or self.is_closed)
        locks = _build_locks(self._process) if may_be_building else []
        self._signal_group("SIGKILL", self._process.kill)
        for lock in locks:
            with contextlib.suppress(OSError):
                lock.unlink()

    def close(self, descendants: bool = False) -> None:
        """Kill the process and its group, and wait for it to end.

        With `descendants`, also kill children that have a process group of their own.
        """
        if self._exit_code is not None:
            return
        children = kill_descendants(self._process) if descendants else []
        self.kill()
        self._connection.close()
        self._exit_code = self._reap()
        _wait_until_dead(children)
        self._final_output = self._log.close() if self._log else ""

    def _wait_for_answer(self) -> None:
        deadline = time.monotonic() + self.timeout
        sources: list[Any] = [self._connection, *(self._log.pipes if self._log else ())]
        while True:
            ready = wait(sources, max(0, min(_POLL_S, deadline - time.monotonic())))
            if self._connection in ready:
                return
            if ready and self._log:
                self._log.drain()
            if time.monotonic() >= deadline:
                raise self._explain_timeout()
            if not ready and not self.is_alive():  # its own children can keep its socket open
                raise EOFError

    def _signal_group(self, name: str, fallback: Callable[[], None]) -> None:
        """Send the named signal to the process's group, or call `fallback` if it has none."""
        if self._exit_code is not None:  # the id may belong to another process by now
            return
        try:
            os.killpg(self.pid, getattr(signal, name))
        except (AttributeError, OSError):  # on Windows, or before the process has made its group
            with contextlib.suppress(psutil.Error):
                fallback()

    def _explain_timeout(self) -> CaseFailed:
        if self._log and hasattr(signal, "SIGUSR1"):
            self._log.drain()
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGUSR1)  # it then writes its stack to the log
                time.sleep(_STACK_DUMP_S)
        self.close()
        reason = timeout_reason(self.timeout)
        stack = stack_with_source_lines(self._final_output)
        return CaseFailed(Failure(status="timeout", reason=reason, traceback=stack))

    def _explain_death(self) -> CaseFailed:
        self.close()
        stack = stack_with_source_lines(self._final_output)
        code = self._exit_code or 0
        failure = Failure(status="crashed", reason="", traceback=stack)
        if code >= 0:
            failure["reason"] = f"The process exited with code {code}."
        elif code == -signal.SIGKILL and _count_oom_kills() > self._oom_kills_at_start:
            failure["status"] = "out_of_memory"
            failure["reason"] = "The kernel killed the process to free memory."
        else:
            names = {number.value: number.name for number in signal.Signals}
            name = names.get(-code, f"signal {-code}")
            failure["reason"] = f"The process was killed by {name}."
        return CaseFailed(failure)


def _build_locks(process: psutil.Process) -> list[Path]:
    """Return the lock files of the torch extensions that the process is building.

    Before torch 2.14, such a file outlives a killed process, and every later build waits for it.
    """
    with contextlib.suppress(psutil.Error):
        # The newer kind of lock is open for writing, and is released when its process ends.
        files = [Path(f.path) for f in process.open_files() if getattr(f, "mode", "r") == "r"]
        return [f for f in files if f.name == "lock" and f.with_name("build.ninja").exists()]
    return []


def kill_descendants(process: psutil.Process) -> list[psutil.Process]:
    children = []
    with contextlib.suppress(psutil.Error):
        children = process.children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    return children


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _count_oom_kills() -> int:
    """Return how many processes Linux has killed for lack of memory since it booted."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0
