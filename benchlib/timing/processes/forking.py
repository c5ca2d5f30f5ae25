"""Forks a process that has other threads, and tells which of them the fork has lost. Linux only.

A fork has only the thread that made it. A lock that another thread held stays locked, and a pool
of threads takes work that nobody will do.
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
import types
import warnings
from collections.abc import Callable, Iterator
from typing import NoReturn

from benchlib.timing.machine.global_state import thread_pools
from benchlib.timing.processes.lost_threads import LostThreads, awaited_address
from benchlib.timing.spec.failures import CannotServe

# A thread may be inside one long operator, or spin for a while after its last work.
_MAX_WAIT_FOR_THREADS_S = 5.0
_LOOK_INTERVAL_US = 500
# For this long at a time, no other Python thread can ask for the GIL.
_GIL_HOLD_S = 0.25
# No benchmark waits for the threads of these packages.
_BYSTANDERS = ("benchlib", "ipykernel", "IPython", "debugpy", "execnet", "tqdm", "pytest_timeout")
_OMP_PAUSE_SOFT = 1


def fork(run_child: Callable[[], NoReturn]) -> tuple[int, LostThreads]:
    """Returns the child's id. Raises CannotServe if another thread never comes to rest."""
    end_openmp_threads()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    in_python = sys._current_frames()
    bystanders = {
        thread.native_id
        for thread in threading.enumerate()
        if thread is threading.current_thread() or _is_bystander(in_python.get(thread.ident or 0))
    }
    has_python_threads = any(t.native_id not in bystanders for t in threading.enumerate())
    del in_python
    parent = os.getpid()
    try:
        with _safe_for_a_child(), _other_threads_asleep() as system_calls:
            if (pid := plain_fork()) == 0:
                _disown_parent()
    finally:
        if os.getpid() != parent:
            run_child()
    # Pools that handle a fork themselves, as OpenBLAS does, have ended their threads.
    addresses = (
        address
        for thread, call in system_calls.items()
        if thread not in bystanders
        if (address := awaited_address(call)) == awaited_address(_read(thread, "syscall"))
    )
    return pid, LostThreads(frozenset(filter(None, addresses)), has_python_threads)


def plain_fork() -> int:
    """`os.fork`, for a process whose other threads have been seen to."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # they are of forking beside threads
        # Unless this is set, tokenizers falls back to one thread in a fork, and nothing shows it.
        if "tokenizers" in sys.modules and "TOKENIZERS_PARALLELISM" not in os.environ:
            os.environ["TOKENIZERS_PARALLELISM"] = "true"
            stack.callback(os.environ.pop, "TOKENIZERS_PARALLELISM")
        return os.fork()


def end_openmp_threads() -> None:
    """The next parallel operator starts them again, also in a fork, where it would otherwise hang.

    GNU's is the only OpenMP that does not see to that itself.
    """
    for library in thread_pools().select(prefix="libgomp").lib_controllers:
        if hasattr(library.dynlib, "omp_pause_resource_all"):
            library.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _disown_parent() -> None:
    os.setsid()  # the parent gets Ctrl-C, and one signal reaches whatever the fork starts
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # this drops one that has come already
    gc.freeze()  # or the parent's garbage would be finalized here too, with its temporary files


def _is_bystander(frame: types.FrameType | None) -> bool:
    """Whether the thread with this frame began in one of the packages in `_BYSTANDERS`."""
    package = ""
    while frame is not None:
        if (name := frame.f_globals.get("__name__", "")) != "threading":
            package = name.partition(".")[0]
        frame = frame.f_back
    return package in _BYSTANDERS


@functools.cache
def _libc() -> ctypes.PyDLL:
    """Unlike Python's own functions, its calls keep the GIL."""
    return ctypes.PyDLL(None)


def _read(thread: int, name: str) -> bytes:
    """One of Linux's files about a thread. It is empty if the thread has ended."""
    libc, buffer = _libc(), ctypes.create_string_buffer(512)
    descriptor = libc.open(f"/proc/self/task/{thread}/{name}".encode(), os.O_RDONLY)
    size = libc.read(descriptor, buffer, len(buffer))
    libc.close(descriptor)
    return buffer.raw[: max(0, size)]


def _threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))  # noqa: PTH208


@contextlib.contextmanager
def _safe_for_a_child() -> Iterator[None]:
    """Keeps Ctrl-C and the garbage collector from running the parent's code in a newborn child."""
    with contextlib.ExitStack() as stack:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


@contextlib.contextmanager
def _other_threads_asleep() -> Iterator[dict[int, bytes]]:
    """Holds the GIL until every other thread has left its native code, and gives its system call.

    None of them then holds a lock of torch, of BLAS or of the allocator.
    """
    others, interval = _threads() - {threading.get_native_id()}, sys.getswitchinterval()
    deadline = time.monotonic() + _MAX_WAIT_FOR_THREADS_S
    sys.setswitchinterval(_GIL_HOLD_S)
    try:
        while any(
            _read(thread, "stat").rpartition(b") ")[2][:1] in (b"R", b"D") for thread in others
        ):
            if time.monotonic() > deadline:
                raise CannotServe("another thread keeps running")
            _libc().usleep(_LOOK_INTERVAL_US)
        yield {thread: _read(thread, "syscall") for thread in others}
    finally:
        sys.setswitchinterval(interval)
