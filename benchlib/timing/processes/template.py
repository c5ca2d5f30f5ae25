"""A template: a process that holds the user's code, and from which workers are forked. Linux only.

It is a fork of the caller, or of a new Python that has imported torch.
"""

import contextlib
import ctypes
import math
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil
import torch

from benchlib.timing.machine.devices import has_started_cuda
from benchlib.timing.machine.memory import status_bytes
from benchlib.timing.machine.quotas import usable_memory
from benchlib.timing.processes import detaching, forking, serving
from benchlib.timing.processes.lost_threads import LostThreads
from benchlib.timing.processes.memory_limit import current_memory_limit
from benchlib.timing.processes.pages import move_heap_to_huge_pages, pass_on_library_pages
from benchlib.timing.spec.job import Job, Surroundings
from benchlib.timing.transfer.user_code import PickledCode, UserCode

# Working out the memory limit reads several files, which is too slow to do for every fork.
_MEMORY_LIMIT_LIFETIME_S = 1.0
# A template notices the death of its parent within this time.
_PARENT_CHECK_S = 1.0
# Of the free memory, a template may take this much for a copy of its heap.
_MAX_COPIED_SHARE = 0.1

# From Linux's headers.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def start_template(
    connection: Connection, job: Job | None, code: UserCode | None, log: str | None
) -> tuple[int, LostThreads]:
    """Forks this process as a template that serves `connection`. Returns the fork's id."""

    def serve() -> None:
        files = detaching.detach([connection.fileno()], log)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # a dead worker's children then become this one's
        # At its first use in a fork, autograd tells its old threads to end. No work needs them.
        torch.autograd.Variable._execution_engine.is_checkpoint_valid()
        Template(connection, job, code, files).serve()

    return forking.fork(partial(_run_and_exit, serve))


class Template:
    """The commands that a template obeys."""

    def __init__(
        self,
        connection: Connection,
        job: Job | None = None,
        code: UserCode | None = None,
        files: list[int] | None = None,
    ) -> None:
        """`files` are the descriptors of the files that it has inherited."""
        self._connection = connection
        self._job, self._code, self._files = job, code, files or []
        self._memory_limit: int | None = None
        self._memory_limit_read_at = -math.inf
        self._killed: list[int] = []
        self._own_children: set[int] = set()  # its forks, and any helper that an import started

    def serve(self) -> None:
        parent = os.getppid()
        try:
            # A fork of the caller may keep the connection open after the caller has died.
            while os.getppid() == parent:
                if self._connection.poll(_PARENT_CHECK_S):
                    serving.answer_command(self._connection, self)
        except (EOFError, ConnectionError):
            pass
        finally:
            serving.kill_descendants()

    def enter(self, surroundings: Surroundings) -> None:
        serving.enter(surroundings)

    def apply_job(self, job: Job, code: UserCode | None = None) -> None:
        """Without `code`, it keeps what it has inherited."""
        self._job, self._code = job, code or self._code
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # it may hang here, and would not notice
        serving.apply_job(job)
        _prctl(_PR_SET_PDEATHSIG, 0)  # it has to end its descendants first

    def speed_up_forks(self) -> None:
        """It copies all this process's memory once, which pays after some dozens of forks."""
        if status_bytes("RssAnon") < _MAX_COPIED_SHARE * usable_memory():
            move_heap_to_huge_pages()

    def preload_code(self) -> bool:
        """Imports what pickled code needs. Returns whether its forks can still use a GPU."""
        assert isinstance(self._code, PickledCode) and self._job is not None
        tempfile.tempdir = str(self._job.scratch)  # a template is killed, and cleans up nothing
        # A worker repeats what fails, and there the failure becomes the case's result.
        with contextlib.suppress(BaseException):
            self._code.preload()
        tempfile.tempdir = None
        return self.preload([])

    def preload(self, modules: list[str]) -> bool:
        """Imports these modules. Returns whether its forks can still use a GPU."""
        self._reap_killed()
        serving.preload(modules)
        forking.end_openmp_threads()
        pass_on_library_pages()
        self._own_children |= {child.pid for child in _children()}
        self._memory_limit_read_at = -math.inf
        return not has_started_cuda()

    def fork_template(self) -> tuple[int, LostThreads]:
        """The caller sends the fork's end of a connection right after this command."""
        with Connection(self._receive_descriptor()) as connection:
            pid, lost = start_template(connection, self._job, self._code, None)
        self._own_children.add(pid)
        self._reap_killed()
        return pid, lost

    def fork_worker(self, log: str) -> int:
        """Starts a worker that writes to `log`. Its connection comes as for `fork_template`."""
        descriptor = self._receive_descriptor()
        if time.monotonic() - self._memory_limit_read_at >= _MEMORY_LIMIT_LIFETIME_S:
            self._reap_killed()
            self._end_orphans()
            self._memory_limit = current_memory_limit()
            self._memory_limit_read_at = time.monotonic()
        with Connection(descriptor) as connection:
            if (pid := forking.plain_fork()) == 0:
                _run_and_exit(partial(self._serve_as_worker, connection, log))
        self._own_children.add(pid)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self._reap_killed()
        return pid

    def reap(self, pid: int) -> int:
        """Waits for a child to end, and returns its exit code."""
        self._own_children.discard(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def reap_later(self, pid: int) -> None:
        """Ending a worker takes as long as forking the next one, so this lets the two overlap."""
        self._killed.append(pid)

    def _receive_descriptor(self) -> int:
        descriptor = recv_handle(self._connection)
        os.set_inheritable(descriptor, False)
        os.set_blocking(self._connection.fileno(), True)  # a default socket timeout undoes this
        return descriptor

    def _reap_killed(self) -> None:
        while self._killed:
            self.reap(self._killed.pop())

    def _end_orphans(self) -> None:
        """A dead worker's children that had left its process group have become this process's."""
        for child in _children():
            if child.pid not in self._own_children:
                with contextlib.suppress(psutil.Error):
                    child.kill()
                    self._killed.append(child.pid)

    def _serve_as_worker(self, connection: Connection, log: str) -> None:
        assert self._job is not None and self._code is not None
        self._connection.close()
        os.setpgid(0, 0)  # so that one signal reaches whatever the workload starts
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans then stay with a worker while it lives
        detaching.reopen(self._files)
        _renew_thread_pool(self._job.device)
        job = self._job
        if kept := serving.serve_as_worker(connection, job, self._code, log, self._memory_limit):
            pass_on_library_pages()
            Template(connection, job, kept).serve()


def _run_and_exit(serve: Callable[[], None]) -> NoReturn:
    """A fork must never return into its parent's code, nor run that one's exit handlers."""
    try:
        serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, int(value))


def _renew_thread_pool(device: str) -> None:
    """torch would do it at the first need, and aborts if two of autograd's threads need it at once.

    An older torch's new threads may spin, which only the long start of a GPU would hide.
    """
    if device != "cpu" or torch.__version__ >= "2.14":
        torch.set_num_threads(torch.get_num_threads())


def _children() -> list[psutil.Process]:
    try:  # psutil reads about every process on the machine, so ask first whether there is any
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    return psutil.Process().children()
