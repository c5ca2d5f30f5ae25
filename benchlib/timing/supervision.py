"""Limits a crash or a hang to one case when `benchlib run` runs cases in the notebook's kernel.

The kernel writes to a file which case it is running. If the kernel dies, `benchlib run` keeps that
file and resumes the notebook in a new kernel, which reports the case as failed without running it.
"""

import contextlib
import faulthandler
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from benchlib.spec.failures import CaseFailed, Failure, stack_with_source_lines, timeout_reason

FOLDER_VARIABLE = "BENCHLIB_SUPERVISOR"
_RUNNING = "running"  # this file holds the case's key and, after a crash or a hang, the stack


@contextlib.contextmanager
def supervised(case_name: str, timeout: float) -> Iterator[None]:
    """Record the running case while a side's command runs in the caller.

    Without a supervisor, this does nothing.
    """
    folder = os.environ.get(FOLDER_VARIABLE)
    if not (folder and case_name):
        yield
        return
    key = hashlib.sha256(case_name.encode(errors="replace")).hexdigest()
    if (earlier := Path(folder, key)).exists():
        raise CaseFailed(_failure(earlier.read_text(errors="replace"), timeout))
    running = Path(folder, _RUNNING)
    with running.open("w") as file:
        print(key, file=file, flush=True)
        faulthandler.enable(file, all_threads=False)
        faulthandler.dump_traceback_later(timeout, file=file, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()
            file.truncate(0)


def blame_running_case(folder: Path) -> bool:
    """Mark the case that a dead kernel was running as failed. Return False if there was none."""
    running = folder / _RUNNING
    text = running.read_text(errors="replace") if running.exists() else ""
    key, _, stack = text.partition("\n")
    if key:
        (folder / key).write_text(stack)
        running.unlink()
    return bool(key)


def _failure(stack: str, timeout: float) -> Failure:
    if stack.startswith("Timeout"):
        # The dump has the stack of every thread, and the main thread's comes last.
        stack = stack_with_source_lines(stack.strip().rpartition("\n\n")[2])
        return Failure(status="timeout", reason=timeout_reason(timeout), traceback=stack)
    reason = "The kernel crashed, or was killed for lack of memory."
    return Failure(status="crashed", reason=reason, traceback=stack_with_source_lines(stack))
