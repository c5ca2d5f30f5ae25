"""A template: a process that holds the user's code, and from which hosts are forked. Linux only.

It is a fork of the caller, or of a new Python that has imported torch. The caller is thus forked
only once, and a library that every side needs is imported only once.
"""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any

import psutil
import torch

from benchlib.machine.devices import has_started_cuda
from benchlib.spec.failures import CaseFailed, ScratchFull
from benchlib.spec.job import Job, Surroundings
from benchlib.timing.fork_safety import obstacle_to_forking
from benchlib.timing.host import Host
from benchlib.timing.host_state import HostKind
from benchlib.timing.processes import detaching, forking, serving
from benchlib.timing.processes.logs import FileLog, PipeLog
from benchlib.timing.processes.pages import pass_on_library_pages
from benchlib.timing.processes.process import Process, answer_command, kill_descendants
from benchlib.timing.user_code import PickledCode, UserCode

# A template notices the death of its parent within this time.
_PARENT_CHECK_S = 1.0

# From Linux's headers.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class TemplateProcess(Process["Template"]):
    """The caller's handle to a template. Forks are the template's children, so it reaps them."""

    @classmethod
    def of_caller(cls, code: UserCode, log: Path) -> "TemplateProcess":
        pass_on_library_pages()
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            pid = _fork_as_template(theirs, code, str(log))
        return cls(pid, ours, partial(_reap, pid), FileLog(log))

    def fork_template(self) -> "TemplateProcess":
        return TemplateProcess(*self._fork(Template.fork_template))

    def fork_host(self, kind: HostKind, log: Path) -> Process[Host]:
        try:
            pipe = PipeLog(log)
        except OSError as error:
            raise ScratchFull.of(log.parent, error) from None
        try:
            return Process(*self._fork(Template.fork_host, kind, str(log)), pipe)
        except BaseException:
            pipe.close()
            raise

    def _fork(
        self, command: Callable[..., int], *arguments: Any
    ) -> tuple[int, Connection, Callable[[], int]]:
        """Run a command that forks, and return the `pid`, `connection` and `reap` of a Process."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            pid = self.call(command, *arguments, descriptor=theirs.fileno())
        return pid, ours, partial(self._reap_fork, pid)

    def _reap_fork(self, pid: int) -> int:
        """Return the fork's exit code. If the template cannot answer, assume that it was killed."""
        if self.is_idle:
            with contextlib.suppress(CaseFailed):
                return self.call(Template.reap, pid)
        return -signal.SIGKILL


class Template:
    """The commands that a template process runs."""

    def __init__(
        self, connection: Connection, code: UserCode | None = None, files: list[int] | None = None
    ) -> None:
        """Create the template. `files` are the descriptors of the files that it has inherited."""
        self._connection, self._code, self._files = connection, code, files or []

    def serve(self) -> None:
        parent = os.getppid()
        try:
            # A fork of the caller may keep the connection open after the caller has died.
            while os.getppid() == parent:
                if self._connection.poll(_PARENT_CHECK_S):
                    answer_command(self._connection, self)
        except (EOFError, ConnectionError):
            pass
        finally:
            kill_descendants(psutil.Process())

    def enter(self, surroundings: Surroundings) -> None:
        serving.enter(surroundings)

    def apply_job(self, job: Job, code: UserCode | None = None) -> None:
        """Apply the job to this process. Without `code`, keep the inherited code."""
        self._job, self._code = job, code or self._code
        # A new fork may hang here on an inherited lock, so Linux must kill it if its parent dies.
        # Afterwards `serve` watches the parent instead, because it also ends the descendants.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        serving.apply_job(job)
        _prctl(_PR_SET_PDEATHSIG, 0)

    def preload_code(self) -> bool:
        """Import what the pickled code needs, and return whether forks can still run it."""
        assert isinstance(self._code, PickledCode)
        tempfile.tempdir = str(self._job.scratch)  # a template is killed, and cleans up nothing
        values = []
        # A side repeats a failed import, and reports the failure as the case's result.
        with contextlib.suppress(BaseException):
            values = self._code.preload()
        tempfile.tempdir = None
        _prepare_for_forks()
        return not obstacle_to_forking(values)

    def preload(self, modules: list[str]) -> bool:
        """Import these modules, and return whether forks can still use a GPU."""
        for name in modules:
            with contextlib.suppress(BaseException):
                importlib.import_module(name)
        _prepare_for_forks()
        return not has_started_cuda()

    def fork_template(self) -> int:
        """Fork a template. The caller sends the fork's connection right after this command."""
        with self._receive_connection() as connection:
            return _fork_as_template(connection, self._code, None)

    def fork_host(self, kind: HostKind, log: str) -> int:
        """Fork a host. The caller sends the fork's connection right after this command."""
        with self._receive_connection() as connection:
            if (pid := forking.plain_fork()) == 0:
                forking.run_and_exit(partial(self._serve_as_host, connection, kind, log))
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # the fork does this too, but the caller may signal it earlier
        return pid

    def reap(self, pid: int) -> int:
        return _reap(pid)

    def _receive_connection(self) -> Connection:
        descriptor = recv_handle(self._connection)
        os.set_inheritable(descriptor, False)
        os.set_blocking(self._connection.fileno(), True)  # a default socket timeout undoes this
        return Connection(descriptor)

    def _serve_as_host(self, connection: Connection, kind: HostKind, log: str) -> None:
        assert self._code is not None
        self._connection.close()
        os.setpgid(0, 0)  # so that one signal reaches whatever the workload starts
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the host adopts its orphaned descendants
        detaching.reopen(self._files)
        # Torch would recreate its thread pool on first use, and aborts if two autograd threads do
        # so at once. In older versions of torch the new threads may spin, which is harmless only
        # while a GPU is starting.
        if self._job.device != "cpu" or torch.__version__ >= "2.14":
            torch.set_num_threads(torch.get_num_threads())
        serving.serve_as_host(connection, self._job, self._code, kind, log)


def _prepare_for_forks() -> None:
    gc.freeze()  # otherwise a fork's first garbage collection would touch and copy every page
    forking.end_openmp_threads()
    pass_on_library_pages()


def _fork_as_template(connection: Connection, code: UserCode | None, log: str | None) -> int:
    def serve() -> None:
        files = detaching.detach([connection.fileno()], log)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a dead host's children then become this one's
        # Autograd recreates its engine on first use in a fork. If that has not happened here, a
        # fork of this fork refuses to run a backward pass.
        torch.autograd.Variable._execution_engine.is_checkpoint_valid()
        Template(connection, code, files).serve()

    return forking.fork_beside_threads(serve)


def _reap(pid: int) -> int:
    """Wait for a child to end, and return its exit code."""
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # the caller ignores SIGCHLD, or has a handler that reaps
        return -signal.SIGKILL


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value))
