"""A template: a process that has imported torch, and from which workers are forked. Linux only."""

import contextlib
import ctypes
import math
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

import psutil
import torch

from benchlib.timing.machine.libraries import is_library
from benchlib.timing.machine.threads import PARALLEL_ELEMENTS
from benchlib.timing.processes import serving
from benchlib.timing.processes.memory_limit import current_memory_limit
from benchlib.timing.processes.pages import pass_on_library_pages
from benchlib.timing.spec.job import Job, Surroundings

# Working out the memory limit reads several files, which is too slow to do for every fork.
_MEMORY_LIMIT_LIFETIME_S = 1.0
# A template notices the death of its parent within this time.
_PARENT_CHECK_S = 1.0

# From Linux's headers.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Template:
    """The commands that a template obeys.

    A template imports modules but computes nothing: after one parallel operator, its forks would
    hang in the thread pool that they inherit.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._job: Job | None = None
        self._prctl = ctypes.CDLL(None).prctl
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

    def apply_job(self, job: Job) -> None:
        self._job = job
        known = len(sys.modules)
        serving.apply_job(job)
        if len(sys.modules) > known:
            pass_on_library_pages()
        self._note_helpers()

    def preload(self, modules: list[str]) -> None:
        self._end_orphans()
        serving.preload(modules)
        pass_on_library_pages()
        self._note_helpers()
        self._memory_limit_read_at = -math.inf

    def lacks_any(self, modules: Sequence[str]) -> bool:
        return any(name not in sys.modules for name in modules)

    def import_libraries(self, modules: Sequence[str], surroundings: Surroundings) -> bool:
        """Returns False if they have pulled in a module of the user's, which could go stale."""
        known = set(sys.modules)
        serving.enter(surroundings)
        self.preload(list(modules))
        return all(map(is_library, sys.modules.keys() - known - {"__mp_main__"}))

    def can_compute(self) -> bool:
        """For a fork that is then ended. It hangs or fails if an import has started threads."""
        try:
            return bool(torch.ones(PARALLEL_ELEMENTS, device="cpu").add(1).any())
        except RuntimeError:
            return False

    def has_started_cuda(self) -> bool:
        """Whether an import has started CUDA's driver, which no fork can then use."""
        with contextlib.suppress(OSError):
            # Before the driver is started this call fails, and does not start it.
            driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
                return True
        return torch.cuda.is_initialized()

    def receive_descriptor(self) -> int:
        """The one that the caller has sent right after the current command."""
        descriptor = recv_handle(self._connection)
        os.set_inheritable(descriptor, False)
        os.set_blocking(self._connection.fileno(), True)  # a default socket timeout undoes this
        return descriptor

    def fork(self, log: str | None) -> int:
        """Starts a worker that writes to `log`, or without one, another template. Returns its id.

        The caller sends the new process's end of a connection right after this command.
        """
        descriptor = self.receive_descriptor()
        if time.monotonic() - self._memory_limit_read_at >= _MEMORY_LIMIT_LIFETIME_S:
            self._reap_killed()
            self._end_orphans()
            self._memory_limit = current_memory_limit()
            self._memory_limit_read_at = time.monotonic()
        with Connection(descriptor) as connection:
            with warnings.catch_warnings():
                # The only threads are idle BLAS pools, which handle forks themselves.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                self._run_child(connection, log)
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

    def _reap_killed(self) -> None:
        while self._killed:
            self.reap(self._killed.pop())

    def _note_helpers(self) -> None:
        self._own_children |= {child.pid for child in _children()}

    def _end_orphans(self) -> None:
        """A dead worker's children that had left its process group have become this process's."""
        for child in _children():
            if child.pid not in self._own_children:
                with contextlib.suppress(psutil.Error):
                    child.kill()
                    self._killed.append(child.pid)

    def _run_child(self, connection: Connection, log: str | None) -> NoReturn:
        try:
            self._connection.close()
            os.setpgid(0, 0)  # so that one signal reaches whatever the workload starts
            self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            # Orphans then stay with a worker while it lives, and pass to its template afterwards.
            self._prctl(_PR_SET_CHILD_SUBREAPER, 1)
            if log is None or self._job is None:
                Template(connection).serve()
            else:
                _renew_thread_pool(self._job.device)
                serving.serve_as_worker(connection, self._job, log, self._memory_limit)
        except BaseException:
            traceback.print_exc()
        os._exit(1)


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
