"""Lets only one run at a time use this machine.

There are two locks. `benchlib run` holds MACHINE for a whole notebook, because plotting would also
disturb other runs. `measure` takes both MACHINE and TIMING, so that a Jupyter kernel that outlives
a killed command still keeps other runs out. The system frees the locks of a killed process.
"""

import contextlib
import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock

MACHINE = "machine"
TIMING = "timing"
HELD_VARIABLE = "BENCHLIB_LOCKS_HELD"  # tells child processes which locks are held for them

_this_thread = threading.local()


def _path(name: str) -> Path:
    # TMPDIR is not used, because it differs between users and between a cluster's jobs.
    shared = "/tmp" if os.name == "posix" else tempfile.gettempdir()
    return Path(os.environ.get("BENCHLIB_LOCK_DIR") or shared) / f"benchlib-{name}.lock"


def _say_waiting() -> None:
    print(
        "Another benchlib run is using this machine. Waiting for it.", file=sys.stderr, flush=True
    )


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    if sys.platform == "win32":
        lock = filelock.FileLock(path)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            _say_waiting()
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
        return
    import fcntl

    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o666)
    # NFS locks only files that are open for writing. Other file systems can also lock another
    # user's read-only file, which the filelock package would refuse to do.
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            _say_waiting()
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a fork of this process may keep the file open


@contextlib.contextmanager
def holding(*names: str) -> Iterator[None]:
    """Hold the locks within the block. Skip any that this thread or a parent process holds."""
    before = getattr(_this_thread, "names", ())
    with contextlib.ExitStack() as stack:
        for name in names:
            if name not in (*before, *os.environ.get(HELD_VARIABLE, "").split()):
                try:
                    stack.enter_context(_locked(_path(name)))
                except OSError as error:
                    message = (
                        "benchlib can't lock this machine, so other runs may disturb this one "
                        f"({error}). Set BENCHLIB_LOCK_DIR to a folder that you can write to."
                    )
                    warnings.warn(message, stacklevel=1)
        _this_thread.names = (*before, *names)
        stack.callback(setattr, _this_thread, "names", before)
        yield
