"""Turns a workload's exception into a status, a reason and the user's part of the traceback."""

import traceback
from pathlib import Path
from typing import TypedDict

from benchlib.spec.errors import Unsupported

# A failed CPU allocation is a plain RuntimeError, known only by its words.
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
_HARNESS = str(Path(__file__).parent)


class Failure(TypedDict):
    status: str
    reason: str
    traceback: str


def failure(error: BaseException) -> Failure:
    text = str(error).strip()
    first_line = text.partition("\n")[0][:400]
    reason = f"{type(error).__name__}: {first_line}".removesuffix(": ")
    if isinstance(error, Unsupported | NotImplementedError):
        return Failure(status="unsupported", reason=first_line or reason, traceback="")
    if "No working C++ compiler" in text:
        reason = "torch.compile needs a C++ compiler, and none was found."
        return Failure(status="unsupported", reason=reason, traceback="")
    exhausted = isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in text.lower() for words in _OUT_OF_MEMORY)
    )
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_HARNESS)]
    return Failure(
        status="out_of_memory" if exhausted else "error",
        reason=reason,
        traceback="".join(report.format())[-20_000:],
    )
