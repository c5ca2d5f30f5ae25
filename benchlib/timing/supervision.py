"""Under `benchlib run`, a crash or a hang costs one row even where cases run in the kernel itself.

The kernel notes in a folder which case it is running. If it dies, the command files that note as
the case's failure, and resumes the notebook in a new kernel, which then skips the case.
"""

import contextlib
import faulthandler
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from benchlib.spec.failures import CaseFailed, Failure, stack_with_source_lines, timeout_reason

FOLDER_VARIABLE = "BENCHLIB_SUPERVISOR"
_RUNNING = "running"  # the name of the case, and after a crash or a hang, the stack


@contextlib.contextmanager
def supervised(case_name: str, timeout: float) -> Iterator[None]:
    """Encloses one command of a side in the caller. Without a supervisor, it does nothing."""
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
    """After the kernel has died. Returns False if it was running no case."""
    running = folder / _RUNNING
    text = running.read_text(errors="replace") if running.exists() else ""
    key, _, stack = text.partition("\n")
    if key:
        (folder / key).write_text(stack)
        running.unlink()
    return bool(key)


def _failure(stack: str, timeout: float) -> Failure:
    if stack.startswith("Timeout"):
        # The stack of every thread is there, and the main one's comes last.
        stack = stack_with_source_lines(stack.strip().rpartition("\n\n")[2])
        return Failure(status="timeout", reason=timeout_reason(timeout), traceback=stack)
    reason = "The kernel crashed, or was killed for lack of memory."
    return Failure(status="crashed", reason=reason, traceback=stack_with_source_lines(stack))
