"""Traces a call through the user's source lines and modules, and marks each step in the profile.

The model is not modified, because hooks or a function mode would turn off torch's fused layers.
"""

import contextlib
import functools
import linecache
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from benchlib.machine.libraries import is_users_file
from benchlib.profiling.events import mark
from benchlib.results.records import ROOT_MODULE

# Each mark costs a few microseconds and some memory. After this many, tracing stops, and the rest
# of the call is attributed to the last place.
_MAX_MARKS = 50_000
_MAX_CODE_LENGTH = 120


class Place(NamedTuple):
    """A position in the user's model and source code."""

    module: str = ""  # the module's name within the outermost module
    module_type: str = ""
    line: str = ""  # the innermost line in the user's code, such as "net.py:12"
    code: str = ""  # that line's text, which stays the same when lines above it are added


class PlaceTracer:
    """Uses `sys.settrace` to put a mark in the profile whenever the current `Place` changes."""

    def __init__(self) -> None:
        self.places: dict[Place, int] = {Place(): 0}  # maps each place to the number of its mark
        self.module_calls: Counter[str] = Counter()
        self._stack = [Place()]
        self._names: dict[int, str] = {}  # of the modules, by id
        self._models: list[nn.Module] = []  # kept alive, so that their ids are not reused
        self._marks = 0
        self._marked: Place | None = None
        self._describe_line = functools.cache(_describe_line)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        before = sys.gettrace()
        self._stack = [Place()]
        self._marks = 0
        self._marked = None
        self._mark()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        place = self._stack[-1]
        module = frame.f_locals.get("self") if code.co_name == "forward" else None
        frame.f_trace_lines = is_users_file(code.co_filename)
        if isinstance(module, nn.Module):
            name = self._name(module)
            if name != place.module:  # super().forward() is part of the same call
                self.module_calls[name] += 1
            place = place._replace(module=name, module_type=type(module).__name__)
        elif not frame.f_trace_lines:
            return None
        self._stack.append(place)
        self._mark()
        return self._on_step

    def _on_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return":
            self._stack.pop()
        elif event == "line":
            line, code = self._describe_line(frame.f_code.co_filename, frame.f_lineno)
            self._stack[-1] = self._stack[-1]._replace(line=line, code=code)
        self._mark()
        return self._on_step

    def _name(self, module: nn.Module) -> str:
        if id(module) not in self._names:
            self._models.append(module)
            # The names in a second model, or in a loss, start with its class.
            prefix = type(module).__name__ if self._names else ""
            for name, member in module.named_modules(prefix=prefix):
                self._names.setdefault(id(member), name or ROOT_MODULE)
        return self._names[id(module)]

    def _mark(self) -> None:
        self._marks += 1
        if self._marks > _MAX_MARKS:
            sys.settrace(None)
        elif self._stack[-1] != self._marked:
            self._marked = self._stack[-1]
            mark(self.places.setdefault(self._marked, len(self.places)))


def _describe_line(file: str, number: int) -> tuple[str, str]:
    """Return the `line` and `code` fields of a `Place`."""
    is_cell = file.startswith("<") or Path(file).stem.isdigit()  # ipykernel numbers its files
    line = f"line {number}" if is_cell else f"{Path(file).name}:{number}"
    code = linecache.getline(file, number).strip()
    return line, code if len(code) <= _MAX_CODE_LENGTH else f"{code[:_MAX_CODE_LENGTH]}…"
