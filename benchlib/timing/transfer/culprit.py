"""Finds the variable through which the user's code reaches an object that can't be pickled."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from benchlib.timing.machine.libraries import is_library

# The search gives up after this many objects, which takes about a second.
_MAX_OBJECTS = 500_000

_Step = tuple[str, Any]  # a path such as "model.log", and the value there


def path_to(culprit: Any, root: Any) -> str:
    """Such as "db.connection". It is empty if no variable leads there."""
    queue: deque[_Step] = deque([("", root)])
    seen = {id(root): root}
    while queue and len(seen) < _MAX_OBJECTS:
        path, value = queue.popleft()
        if value is culprit:
            return path
        for step in _parts(path, value):
            if id(step[1]) not in seen:
                seen[id(step[1])] = step[1]
                queue.append(step)
    return ""


def _is_followed(function: types.FunctionType) -> bool:
    """A library's function travels by name, unless it is a closure such as a decorator makes."""
    return not is_library(function.__module__) or bool(function.__closure__)


def _parts(path: str, value: Any) -> Iterator[_Step]:
    """A path begins at a function's variable. What lies above that is benchlib's own wrapping."""

    def below(suffix: str) -> str:
        return path and path + suffix

    if isinstance(value, types.FunctionType):
        yield from _variables(value) if _is_followed(value) else ()
    elif isinstance(value, types.MethodType):
        yield from ((path or "self", value.__self__), (path, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((path, value.func), (below(".args"), value.args), *value.keywords.items())
    elif isinstance(value, dict):
        yield from ((below(f"[{key!r}]"), item) for key, item in dict.items(value))
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((below(f"[{index}]"), item) for index, item in enumerate(value))
    elif isinstance(value, type):
        members = {} if is_library(value.__module__) else vars(value)
        yield from ((f"{value.__name__}.{name}", member) for name, member in members.items())
    elif not isinstance(value, types.ModuleType):
        for name, member in getattr(value, "__dict__", {}).items():
            if name == "_modules":  # a model's layers are read as its attributes
                yield from ((below(f".{key}"), layer) for key, layer in member.items())
            else:
                yield below(f".{name}"), member
        yield path, type(value)


def _variables(function: types.FunctionType) -> Iterator[_Step]:
    code = function.__code__
    for name in _names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents
    parameters = code.co_varnames[: code.co_argcount]
    yield from zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
