"""Sends commands to another process, suspends and ends it, and explains how it was lost."""

import contextlib
import linecache
import math
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import psutil

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.logs import FileLog, PipeLog
from benchlib.timing.processes.lost_threads import LostThreads, ThreadGuard
from benchlib.timing.processes.pages import pass_on_library_pages
from benchlib.timing.processes.template import Template, start_template
from benchlib.timing.spec.failures import TIMING_FOLDER, CannotServe, Failure, ScratchFull
from benchlib.timing.transfer.user_code import UserCode

# While it waits for an answer, the caller checks this often whether the process has died.
_POLL_S = 0.5
# A hung worker gets this long to write its stack.
_STACK_DUMP_S = 0.2
# A killed process may be stuck in the kernel, and must not hold up the run for longer than this.
_KILL_TIMEOUT_S = 5.0
# So many characters of what a lost process has printed are stored.
_MAX_LAST_WORDS = 8000

Server = TypeVar("Server")
P = ParamSpec("P")
R = TypeVar("R")


class ProcessLost(Exception):
    """A process died, or did not answer in time."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"{failure['reason']}\n{failure['traceback']}".strip())
        self.failure = failure


class Process(Generic[Server]):
    """Another process, in which a `Worker` or a `Template` answers commands."""

    def __init__(
        self,
        pid: int,
        connection: Connection,
        reap: Callable[[], int],
        log: FileLog | None = None,
        reap_later: Callable[[], None] | None = None,
    ) -> None:
        """`reap` waits for the exit code. `reap_later` is used instead if nobody needs that."""
        self.pid = pid
        self.timeout = math.inf  # for all its commands together
        self.is_idle = True  # it stays False after an interrupt, since the answer may yet come
        self.guard: ThreadGuard | None = None  # for a fork that runs the user's code
        self._connection = connection
        self._reap = reap
        self._reap_later = reap_later
        self._log = log
        self._process = psutil.Process(pid)
        self._sent_at = self._spent_s = 0.0
        self._oom_kills_at_start = _count_oom_kills()
        self._exit_code: int | None = None
        self._output = ""

    def call(
        self, method: Callable[Concatenate[Server, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Runs a method of the server in that process, and returns its result."""
        return self.exchange((method, args, kwargs))

    def exchange(self, message: object, handle: int | None = None) -> Any:
        """Sends a message, and perhaps a file descriptor, and waits for the answer."""
        self.send(message, handle)
        return self.receive()

    def send(self, message: object, handle: int | None = None) -> None:
        self._sent_at, self.is_idle = time.monotonic(), False
        try:
            self._connection.send(message)
            if handle is not None:
                send_handle(self._connection, handle, self.pid)
                os.set_blocking(self._connection.fileno(), True)  # see receive_descriptor
        except OSError:
            raise self._explain_death() from None

    def receive(self) -> Any:
        try:
            self._wait_for_answer(deadline=self._sent_at + self.timeout - self._spent_s)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise self._explain_death() from None
        self._spent_s += time.monotonic() - self._sent_at
        self.is_idle = True
        if isinstance(answer, ScratchFull | CannotServe):
            raise answer
        if self.guard:
            self.guard.check_words()
        return answer

    def restart_timeout(self, timeout: float) -> None:
        self.timeout, self._spent_s = timeout, 0.0

    def take_output(self) -> str:
        """The end of what it has printed since the last time."""
        return self._log.take() if self._log else ""

    def is_alive(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._exit_code is None and self._process.status() != psutil.STATUS_ZOMBIE
        return False

    def suspend(self) -> None:
        self._signal_group("SIGSTOP", self._process.suspend)

    def resume(self) -> None:
        self._signal_group("SIGCONT", self._process.resume)

    def close(self, descendants: bool = False) -> str:
        """Kills the process and its group, and returns the end of what it printed.

        With `descendants`, it also kills children that have a process group of their own.
        """
        if self._exit_code is None:
            children = self._kill_descendants() if descendants else []
            self._signal_group("SIGKILL", self._process.kill)
            self._connection.close()
            if self._reap_later and self.is_idle and not descendants:
                self._exit_code = -signal.SIGKILL
                self._reap_later()
            else:
                self._exit_code = self._reap()
            _wait_until_dead(children)
            self._output = self._log.close() if self._log else ""
        return self._output

    def _wait_for_answer(self, deadline: float) -> None:
        sources: list[Any] = [self._connection, *(self._log.pipes if self._log else ())]
        while True:
            ready = wait(sources, max(0, min(_POLL_S, deadline - time.monotonic())))
            if self._connection in ready:
                return
            if ready and self._log:
                self._log.drain()
            if self.guard and (not ready or time.monotonic() >= deadline):
                self.guard.check_words()
                self.guard.check_deadlock()
            if time.monotonic() >= deadline:
                raise self._explain_timeout()
            if (
                not ready and not self.is_alive()
            ):  # a dead worker's own children can keep its socket open
                raise EOFError

    def _kill_descendants(self) -> list[psutil.Process]:
        children = []
        with contextlib.suppress(psutil.Error):
            children = self._process.children(recursive=True)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        return children

    def _signal_group(self, name: str, without_groups: Callable[[], None]) -> None:
        if self._exit_code is not None:  # the id may belong to another process by now
            return
        try:
            os.killpg(self.pid, getattr(signal, name))
        except (AttributeError, OSError):  # Windows; or it has no group of its own yet
            with contextlib.suppress(psutil.Error):
                without_groups()

    def _explain_timeout(self) -> ProcessLost:
        if self._log and hasattr(signal, "SIGUSR1"):
            self._log.drain()
            # On this signal, the worker writes its stack to the log.
            with contextlib.suppress(psutil.Error):
                self._process.send_signal(signal.SIGUSR1)
                time.sleep(_STACK_DUMP_S)
        reason = f"No result within the timeout of {self.timeout:g} s."
        stack = _with_source_lines(self.close())
        return ProcessLost(Failure(status="timeout", reason=reason, traceback=stack))

    def _explain_death(self) -> ProcessLost:
        failure = Failure(status="crashed", reason="", traceback=_with_source_lines(self.close()))
        code = self._exit_code or 0
        if code >= 0:
            failure["reason"] = f"The process exited with code {code}."
        elif code == -signal.SIGKILL and _count_oom_kills() > self._oom_kills_at_start:
            failure["status"] = "out_of_memory"
            failure["reason"] = "The kernel killed the process to free memory."
        else:
            names = {number.value: number.name for number in signal.Signals}
            failure["reason"] = f"The process was killed by {names.get(-code, f'signal {-code}')}."
        return ProcessLost(failure)


class TemplateProcess(Process[Template]):
    """A process from which workers are forked.

    Its forks are its own children and not the caller's, so it has to reap them.
    """

    lost_threads = LostThreads()

    @classmethod
    def of_caller(cls, code: UserCode, log: Path) -> "TemplateProcess":
        """A fork of this very process."""
        pass_on_library_pages()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            pid, lost = start_template(theirs, None, code, str(log))
        template = cls(pid, ours, partial(_reap_child, pid), FileLog(log))
        template.lost_threads = lost
        template.guard = ThreadGuard(LostThreads(runs_python=True), pid, pid)  # for a deadlock
        return template

    @classmethod
    def of_worker(cls, worker: Process[Worker], parent: "TemplateProcess") -> "TemplateProcess":
        """Takes over a worker that has kept its set-up."""
        template = cls(worker.pid, worker._connection, worker._reap, worker._log)
        template.lost_threads = parent.lost_threads
        return template

    def fork_template(self) -> "TemplateProcess":
        (pid, lost), connection = self._fork(Template.fork_template)
        template = TemplateProcess(pid, connection, partial(self._reap_fork, pid))
        template.lost_threads = lost.and_those_of(self.lost_threads)
        template.guard = ThreadGuard(self.lost_threads, self.pid, pid)
        return template

    def fork_worker(self, log: Path) -> Process[Worker]:
        try:
            pipe = PipeLog(log)
        except OSError as error:
            raise ScratchFull.of(log.parent, error) from None
        try:
            pid, connection = self._fork(Template.fork_worker, str(log))
        except BaseException:
            pipe.close()
            raise
        reap, reap_later = partial(self._reap_fork, pid), partial(self._reap_fork_later, pid)
        worker: Process[Worker] = Process(pid, connection, reap, pipe, reap_later)
        worker.guard = ThreadGuard(self.lost_threads, self.pid, pid)
        return worker

    def _fork(self, command: Callable[..., R], *arguments: Any) -> tuple[R, Connection]:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            return self.exchange((command, arguments, {}), theirs.fileno()), ours

    def _reap_fork(self, pid: int) -> int:
        if self.is_idle:
            with contextlib.suppress(ProcessLost, CannotServe):
                return self.call(Template.reap, pid)
        return -signal.SIGKILL

    def _reap_fork_later(self, pid: int) -> None:
        if self.is_idle:
            with contextlib.suppress(ProcessLost, CannotServe):
                self.call(Template.reap_later, pid)


def _reap_child(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the caller ignores SIGCHLD, or has a handler that reaps
        return -signal.SIGKILL


def _count_oom_kills() -> int:
    """How many processes Linux has killed for lack of memory since it booted."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def _wait_until_dead(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _KILL_TIMEOUT_S
    for process in processes:
        with contextlib.suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def _with_source_lines(log: str) -> str:
    """Adds source lines to a faulthandler stack, and cuts it where benchlib's own frames begin."""
    lines = []
    for line in log.splitlines():
        frame = re.match(r'  File "(.+)", line (\d+) in ', line)
        if frame and frame[1].startswith(TIMING_FOLDER):
            break
        lines.append(line)
        if frame and (source := linecache.getline(frame[1], int(frame[2])).strip()):
            lines.append(f"    {source}")
    return "\n".join(lines)[-_MAX_LAST_WORDS:]
