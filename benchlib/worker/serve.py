"""The life of a worker process, and of the template that it is forked from."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterable
from typing import NoReturn

import psutil

from benchlib.worker.channel import Channel
from benchlib.worker.host import Host
from benchlib.worker.job import Job
from benchlib.worker.memory import cap_memory, collapse_heap, data_cap
from benchlib.worker.state import THREAD_VARIABLES, apply_flags, seed_everything, set_threads

_PR_SET_PDEATHSIG = 1
_CAP_HOLDS_S = 1.0


def _adopt(job: Job) -> None:
    """Takes on the caller's surroundings."""
    os.chdir(job.cwd)
    sys.path[:] = [*sys.path, *job.sys_path] if job.keeps_own_path else job.sys_path
    os.environ.clear()
    os.environ.update(job.environ | dict.fromkeys(THREAD_VARIABLES, str(job.threads)))
    importlib.invalidate_caches()
    seed_everything(job.seed)  # it imports and reads files, which each worker would do again
    _preload(job.imports)
    set_threads(job.threads)
    apply_flags(job.flags)


def _preload(names: Iterable[str]) -> None:
    for name in names:
        # The worker repeats a failed import, and there it becomes the case's row.
        with contextlib.suppress(BaseException):
            importlib.import_module(name)
    # Otherwise a worker's first collection walks, and so copies, every inherited page.
    gc.freeze()


def _work(channel: Channel, job: Job, log: str, cap: int | None) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.enable(all_threads=False)
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    cap_memory(cap if job.device == "cpu" else None)
    # Every fresh process would repeat this notice, into the report.
    warnings.filterwarnings("ignore", "Sparse .* support is in beta")
    host = Host(job)
    with contextlib.suppress(EOFError):
        while True:
            command, arguments = channel.receive()
            channel.send(getattr(host, command)(*arguments))


def _end_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()


class _Template:
    """Imports, and runs nothing: after one parallel operator, its forks would hang."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._job: Job | None = None
        self._prctl = ctypes.CDLL(None).prctl
        self._cap: tuple[float, int | None] = (-_CAP_HOLDS_S, None)
        self._dying: list[int] = []

    def serve(self) -> None:
        parent = os.getppid()
        try:
            # A fork of the caller may keep the socket open after the caller's death.
            while os.getppid() == parent:
                if self._channel.ready(1.0):
                    command, arguments = self._channel.receive()
                    self._channel.send(getattr(self, command)(*arguments))
        except (EOFError, ConnectionError):
            pass
        finally:
            _end_descendants()

    def adopt(self, job: Job) -> None:
        self._job = job
        _adopt(job)

    def preload(self, names: list[str]) -> None:
        _preload(names)
        self._cap = (-_CAP_HOLDS_S, None)

    def fork(self, log: str | None) -> int:
        """Starts a worker that writes to `log`, or without one, a further template."""
        _, descriptors, _, _ = socket.recv_fds(self._channel.socket, 1, 1)
        if time.monotonic() - self._cap[0] >= _CAP_HOLDS_S:
            self._await_the_dying()
            self._cap = time.monotonic(), data_cap()
        with socket.socket(fileno=descriptors[0]) as end:
            end.set_inheritable(False)
            with warnings.catch_warnings():
                # The only threads are idle BLAS pools, which handle forks themselves.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
            if pid == 0:
                self._become_child(Channel(end), log)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self._await_the_dying()
        return pid

    def bury(self, pid: int) -> None:
        """A killed worker takes as long to vanish as the next one to fork, so those overlap."""
        self._dying.append(pid)

    def _await_the_dying(self) -> None:
        while self._dying:
            self.reap(self._dying.pop())

    def reap(self, pid: int) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _become_child(self, channel: Channel, log: str | None) -> NoReturn:
        try:
            self._channel.close()
            os.setpgid(0, 0)
            self._prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if log is None or self._job is None:
                _Template(channel).serve()
            else:
                _work(channel, self._job, log, self._cap[1])
        except BaseException:
            traceback.print_exc()
        os._exit(1)


def _die_with(parent: int) -> None:
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(parent)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)
    _end_descendants()
    os._exit(1)


def _inherited_channel() -> Channel:
    if sys.platform == "win32":
        return Channel(socket.fromshare(sys.stdin.buffer.read()))
    end = socket.socket(fileno=int(sys.stdin.read()))
    end.set_inheritable(False)
    return Channel(end)


def template_main(scratch: str) -> None:
    channel = _inherited_channel()
    gc.freeze()
    collapse_heap()
    _Template(channel).serve()
    # A killed caller can't tidy up after itself.
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def worker_main(parent: str) -> None:
    """A worker that starts from nothing, where forking is unsafe."""
    channel = _inherited_channel()
    if hasattr(os, "setpgid"):
        # The kernel hangs up a suspended group of its own once that is orphaned.
        os.setpgid(0, 0)
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    job, (log,) = channel.receive()
    _adopt(job)
    channel.send(None)
    _work(channel, job, log, data_cap())
