"""Forks a process that has other threads. Linux only.

A fork has only the thread that made it, so a lock that another thread held would stay locked.
"""

import contextlib
import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from benchlib.errors import InputError
from benchlib.machine.global_state import thread_pools

# A thread may be inside one long operator, or spin for a while after its last work.
_MAX_WAIT_FOR_THREADS_S = 5.0
_POLL_US = 500
# Python's switch interval during that wait: another thread can take the GIL only after this time.
_GIL_HOLD_S = 0.25
_OMP_PAUSE_SOFT = 1


class CannotFork(InputError):
    """Another thread of the caller makes forking unsafe."""


def fork_beside_threads(serve: Callable[[], None]) -> int:
    """Run `serve` in a fork that has its own session, and return the fork's process id."""
    end_openmp_threads()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    parent = os.getpid()
    try:
        with _safe_for_a_child(), _other_threads_asleep():
            if (pid := plain_fork()) == 0:
                _disown_parent()
    finally:
        if os.getpid() != parent:  # even after an error, a fork must not return to the caller
            run_and_exit(serve)
    return pid


def plain_fork() -> int:
    """Call `os.fork`, in a process whose other threads are known to be in a safe state."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about forking a process that has threads
        return os.fork()


def run_and_exit(serve: Callable[[], None]) -> NoReturn:
    """Run `serve` and exit, so that a fork never runs its parent's code or exit handlers."""
    try:
        serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def end_openmp_threads() -> None:
    """End the threads of GNU OpenMP, which would otherwise hang in a fork.

    The next parallel operator starts them again. Other OpenMP libraries handle forks themselves.
    """
    for library in thread_pools().select(prefix="libgomp").lib_controllers:
        if hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def can_end_openmp_threads() -> bool:
    """Return whether `end_openmp_threads` works. The OpenMP in older torch wheels lacks that."""
    libraries = thread_pools().select(prefix="libgomp").lib_controllers
    return all(hasattr(library.dynlib, "omp_pause_resource_all") for library in libraries)


def _disown_parent() -> None:
    os.setsid()  # only the parent gets Ctrl-C, and one signal reaches all of the fork's children
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # this also drops a pending SIGINT
    gc.freeze()  # otherwise finalizers of the parent's garbage would delete its temporary files


@contextlib.contextmanager
def _safe_for_a_child() -> Iterator[None]:
    """Keep Ctrl-C and the garbage collector from running the parent's code in a new fork."""
    with contextlib.ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


@contextlib.contextmanager
def _other_threads_asleep() -> Iterator[None]:
    """Hold the GIL until every other thread has left its native code.

    None of those threads then holds a lock of torch, BLAS or the allocator.
    """
    others = set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}  # noqa: PTH208
    deadline = time.monotonic() + _MAX_WAIT_FOR_THREADS_S
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_GIL_HOLD_S)
    try:
        while any(map(_is_running, others)):
            if time.monotonic() > deadline:
                raise CannotFork("another thread of the caller keeps running")
            _libc().usleep(_POLL_US)
        yield
    finally:
        sys.setswitchinterval(interval)


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Return a handle to libc whose calls keep the GIL, unlike Python's own I/O functions."""
    return ctypes.PyDLL(None)


def _is_running(thread: int) -> bool:
    libc = _libc()
    buffer = ctypes.create_string_buffer(512)
    descriptor = libc.open(f"/proc/self/task/{thread}/stat".encode(), os.O_RDONLY)
    libc.read(descriptor, buffer, len(buffer))
    libc.close(descriptor)
    state = buffer.value.rpartition(b") ")[2][:1]  # it follows the name, which is in parentheses
    return state in (b"R", b"D")  # running, or in an uninterruptible wait
