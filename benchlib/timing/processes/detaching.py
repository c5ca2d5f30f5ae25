"""Cuts a fork off from the files, sockets and memory that it shares with its parent. Linux only."""

import contextlib
import ctypes
import mmap
import os
import signal
import stat
import sys
import tempfile
import threading
from collections.abc import Collection, Iterator
from pathlib import Path

from benchlib.timing.processes.pages import mappings

_MAP_FIXED = 0x10  # from Linux's headers


def detach(keep: Collection[int], log: str | None) -> list[int]:
    """Detach this fork, except for the descriptors in `keep`. Send all output to `log`, if given.

    Return the descriptors of regular files, which each further fork must pass to `reopen`.
    """
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for module in (sys, threading):  # the hooks of a debugger or a coverage tool would be timed
        module.settrace(None)
        module.setprofile(None)
    if log is not None:
        _redirect_streams(log)
    _make_mappings_private()
    _forget_helper_processes()
    files = []
    for descriptor in set(_descriptors()) - {0, 1, 2, *keep}:
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISREG(mode) and _can_reopen(descriptor):
            files.append(descriptor)
        elif not (stat.S_ISDIR(mode) or stat.S_ISCHR(mode)):
            # This closes a socket or a pipe. Its number stays taken, so using it raises an error.
            _point_at(descriptor, os.devnull, os.O_PATH)
    reopen(files)
    # Reusing the parent's free memory would copy its pages. The warm-up would not notice that,
    # because it only waits for the heap to stop growing.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return files


def reopen(files: Collection[int]) -> None:
    """Reopen the files, so that this process has its own position in each of them.

    A write-only file is replaced by a temporary file, so that writing takes as long as before. A
    file that was open for both reading and writing becomes read-only.
    """
    import fcntl  # Windows lacks it

    for descriptor in files:
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY:
            with tempfile.TemporaryFile() as file:
                _point_at(descriptor, f"/proc/self/fd/{file.fileno()}", os.O_WRONLY)
        else:
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            _point_at(descriptor, f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            os.lseek(descriptor, position, os.SEEK_SET)


def _forget_helper_processes() -> None:
    """Make multiprocessing forget the parent's helper processes and children.

    A fork cannot reach its parent's fork server, which a DataLoader uses from Python 3.14 on.
    """
    if server := sys.modules.get("multiprocessing.forkserver"):
        vars(server._forkserver).update(_forkserver_pid=None, _forkserver_alive_fd=None)
    if tracker := sys.modules.get("multiprocessing.resource_tracker"):
        vars(tracker._resource_tracker).update(_fd=None, _pid=None)
    if processes := sys.modules.get("multiprocessing.process"):
        processes._children.clear()


def _redirect_streams(log: str) -> None:
    _point_at(0, os.devnull, os.O_RDONLY)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        _point_at(descriptor, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        new = open(descriptor, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        new.reconfigure(write_through=True)
        # A logger may hold the old stream, which in a Jupyter kernel writes to the notebook.
        for old in (getattr(sys, name), getattr(sys, f"__{name}__")):
            with contextlib.suppress(AttributeError):
                old.write, old.flush = new.write, new.flush
                _replaced_streams.append(old)
        setattr(sys, name, new)


_replaced_streams: list[object] = []  # freeing one would close its descriptor


def _descriptors() -> Iterator[int]:
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with contextlib.suppress(OSError):  # the listing's own descriptor is closed already
            os.fstat(int(name))
            yield int(name)


def _can_reopen(descriptor: int) -> bool:
    with contextlib.suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_CUR)
        os.close(os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY))
        return True
    return False


def _point_at(descriptor: int, path: str, flags: int) -> None:
    if (new := os.open(path, flags)) != descriptor:
        os.dup2(new, descriptor, inheritable=descriptor <= 2)
        os.close(new)


def _make_mappings_private() -> None:
    """Replace shared memory with private copies, so that no write reaches the parent.

    A DataLoader's batches, for example, are in shared memory.
    """
    shared = [mapping for mapping in mappings() if mapping.rights == "rw-s"]
    if not shared:
        return
    # A deleted file can still be opened through its descriptor.
    paths = {os.fstat(each).st_ino: f"/proc/self/fd/{each}" for each in _descriptors()}
    libc = ctypes.CDLL(None)
    libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    for start, end, _, offset, inode, name in shared:
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | _MAP_FIXED
        path = Path(paths.get(inode, name))
        if path.is_file():
            with contextlib.suppress(OSError), path.open("rb") as file:
                libc.mmap(start, end - start, rights, flags, file.fileno(), offset)
        elif name.startswith(("/dev/zero", "/dev/shm/")):  # the mapping has no file to reopen
            content = ctypes.string_at(start, end - start)
            libc.mmap(start, end - start, rights, flags | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(start, content, len(content))
