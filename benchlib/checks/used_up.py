"""Refuses a workload whose first calls use up an iterator or a file that later calls need."""

import io
import operator
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from benchlib.calls.prepared import PreparedCase
from benchlib.values.contents import Contents

# Warm-up alone does not explain a first call that takes at least this long, and also this many
# times as long as the later calls.
_LONG_CALL_S = 1e-3
_COLLAPSE_FACTOR = 100


def unfinished_streams(values: Iterable[Any]) -> list[Any]:
    return [v for v in values if issubclass(type(v), Iterator) and _is_at_its_end(v) is False]


def _is_at_its_end(stream: Any) -> bool | None:
    """Return whether the stream is exhausted, or None if only reading it would tell."""
    try:
        if isinstance(stream, types.GeneratorType):
            return stream.gi_frame is None
        if isinstance(stream, io.BytesIO | io.StringIO):
            return stream.tell() >= len(stream.getvalue())
        if isinstance(stream, io.FileIO) and stream.readable():
            return stream.tell() >= os.fstat(stream.fileno()).st_size
    except (OSError, ValueError):
        return None
    if type(stream).__module__ != "builtins":
        return None
    left = operator.length_hint(stream, -1)
    return None if left < 0 else left == 0


class FirstCall(NamedTuple):
    seconds: float
    output: Contents | None  # only if the workload holds a stream
    is_empty: bool


def describe_output(output: Any, streams: list[Any]) -> tuple[Contents | None, bool]:
    """Return the `output` and `is_empty` fields of a `FirstCall`."""
    contents = Contents(output) if streams else None
    return contents, _is_empty(output)


def _is_empty(output: Any) -> bool:
    return output is None or (
        type(output) in (bool, int, float, list, tuple, dict, str, bytes) and not output
    )


def require_work(case: PreparedCase, streams: list[Any], first: FirstCall, call_s: float) -> None:
    """Raise TypeError if the first calls have left later calls without work.

    `streams` are the iterators and files that were unfinished before the first call and are still
    in use. A call that rewinds its file, or reads it only once to prepare itself, passes because
    its output stays the same.
    """
    has_collapsed = first.seconds >= max(_LONG_CALL_S, _COLLAPSE_FACTOR * call_s)
    if ended := [stream for stream in streams if _is_at_its_end(stream)]:
        assert first.output is not None
        later, last = (case.call(Contents)[1] for _ in range(2))
        has_changed = later.equals(last) and not later.equals(first.output)
        is_used_up = has_changed or (has_collapsed and first.is_empty)
    else:  # it may read a native stream, such as a database's cursor
        is_used_up = has_collapsed and not first.is_empty and case.call(_is_empty)[1]
    if is_used_up:
        what = f"the {type(ended[0]).__name__} that they read" if ended else "what they read"
        raise TypeError(
            f"The first calls use up {what}, so later calls have no work left. Create it inside "
            "the call, or in `inputs`."
        )
