"""Turns a workload's exception into a status, a reason and the user's part of the traceback."""

import errno
import linecache
import os
import re
import shutil
import tempfile
import traceback
from pathlib import Path
from typing import Literal, TypedDict

from benchlib.errors import InputError, Unsupported

Status = Literal["ok", "unsupported", "mismatch", "error", "out_of_memory", "timeout", "crashed"]

# A failed CPU allocation is a plain RuntimeError, so only its message identifies it.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
# A longer reason is mostly data, so it is cut. The traceback has the whole message.
_MAX_REASON_LENGTH = 400
# Endless recursion must not fill the stored run.
_MAX_TRACEBACK_LENGTH = 20_000

# This many characters of the output of a crashed or hung process are stored.
_MAX_LOG_LENGTH = 8000
# A folder with less room than this is taken to be the one that has filled up.
_FULL_BYTES = 1 << 20

# Frames from these folders are left out of tracebacks.
OWN_FOLDERS = tuple(
    f"{Path(__file__).parents[1] / name}{os.sep}"
    for name in ("timing", "calls", "checks", "profiling", "revisions", "machine", "values", "spec")
)


class UsesGpu(Exception):
    """Raised when a pilot finds a GPU in use. The measurement then restarts on that device."""

    def __init__(self, device: str) -> None:
        super().__init__(device)
        self.device = device


class ScratchFull(InputError):
    """Raised when the temporary folder can't be written. It stops the run, not just one case."""

    @classmethod
    def of(cls, folder: Path, error: OSError) -> "ScratchFull":
        return cls(f"Can't write to {folder}: {error.strerror}. Make room there, or set TMPDIR.")


class Failure(TypedDict):
    """The fields of an `Outcome` that say what went wrong."""

    status: Status
    reason: str
    traceback: str


class CaseFailed(Exception):
    """Raised when a side fails, crashes, hangs or gives a wrong output.

    The failure becomes the result of that side's case.
    """

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return f"{self.failure['reason']}\n{self.failure['traceback']}".strip()

    @classmethod
    def mismatch(cls, reason: str) -> "CaseFailed":
        return cls(Failure(status="mismatch", reason=as_sentence(reason), traceback=""))


def as_sentence(reason: str) -> str:
    """End the reason with a full stop, and capitalise it if it begins with a common word.

    Any other first word may be a name from the user's code, such as `output[0]`.
    """
    if reason.startswith(("the ", "this ", "only ", "your ")):
        reason = reason[0].upper() + reason[1:]
    return reason if reason.endswith((".", "!", "?")) else f"{reason}."


def describe_failure(error: BaseException) -> Failure:
    """Return the failure to record for an exception.

    If a full temporary folder is the cause, raise ScratchFull instead.
    """
    if isinstance(error, ScratchFull):
        raise error
    if isinstance(error, CaseFailed):
        return error.failure
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        folder = Path(tempfile.gettempdir())
        if shutil.disk_usage(folder).free < _FULL_BYTES:
            raise ScratchFull.of(folder, error)
    text = str(error).strip()
    summary, _, rest = text.partition("\n")
    if summary.rstrip().endswith(":"):  # the cause is on the next line
        next_line = rest.strip().partition("\n")[0]
        summary = f"{summary.rstrip()} {next_line}".rstrip()
    summary = summary[:_MAX_REASON_LENGTH]
    reason = f"{type(error).__name__}: {summary}".removesuffix(": ")
    if isinstance(error, Unsupported | NotImplementedError):
        return Failure(status="unsupported", reason=summary or reason, traceback="")
    if "No working C++ compiler" in text:
        reason = "torch.compile needs a C++ compiler, and none was found."
        return Failure(status="unsupported", reason=reason, traceback="")
    exhausted = isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in text.lower() for words in _OUT_OF_MEMORY)
    )
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [
        frame for frame in report.stack if not frame.filename.startswith(OWN_FOLDERS)
    ]
    return Failure(
        status="out_of_memory" if exhausted else "error",
        reason=reason,
        traceback="".join(report.format())[-_MAX_TRACEBACK_LENGTH:],
    )


def timeout_reason(seconds: float) -> str:
    return f"No result within the timeout of {seconds:g} s."


def stack_with_source_lines(log: str) -> str:
    """Add source lines to a faulthandler stack, and cut it where benchlib's own frames begin."""
    lines = []
    for line in log.splitlines():
        frame = re.match(r'  File "(.+)", line (\d+) in ', line)
        if frame and frame[1].startswith(OWN_FOLDERS):
            break
        lines.append(line)
        if frame and (source := linecache.getline(frame[1], int(frame[2])).strip()):
            lines.append(f"    {source}")
    text = "\n".join(lines)
    # The stack begins with its innermost frame, so keep its start and the output just before it.
    stack = text.rfind("(most recent call first)")
    end = len(text) if stack < 0 else min(len(text), stack + _MAX_LOG_LENGTH * 3 // 4)
    return text[:end][-_MAX_LOG_LENGTH:]
