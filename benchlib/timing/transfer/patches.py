"""Finds what the caller has changed in modules, which the workers import anew and so lack."""

import ast
import contextlib
import functools
import sys
import types
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchlib.timing.machine.libraries import is_library

# Nearly every model calls into these, without naming them.
_ALWAYS_USED = (torch, torch.nn, torch.nn.functional, torch.Tensor)
# Reading more of the user's files than this would delay every measurement.
_MAX_READ_MODULES = 50
_MAX_NAMED = 3


def patch_warnings(
    modules: Iterable[str], classes: Iterable[type], by_value: Collection[str] = ()
) -> list[str]:
    """Takes what the code refers to, and the modules whose code travels as it is."""
    bases = {base for kind in classes for base in kind.__mro__}
    names = {*modules, *(base.__module__ for base in bases)} - {"__main__", *by_value}
    names &= sys.modules.keys()
    names = {name for name in names if name.partition(".")[0] not in sys.stdlib_module_names}
    imported = [sys.modules[name] for name in sorted(names)]
    owners = [base for base in bases if base.__module__ in names and "<" not in base.__qualname__]
    users = _users_modules(imported)
    changes = {*_replaced_code([*_ALWAYS_USED, *imported, *users, *owners]), *_global_hooks()}
    changes |= {change for module in users for change in _changed_constants(module)}
    if not changes:
        return []
    shown = ", ".join(sorted(changes)[:_MAX_NAMED]) + " and more" * (len(changes) > _MAX_NAMED)
    return [
        f"The workers import modules anew, so they lack what differs in this process: {shown}. "
        "If that should count, change it in the set-up, or pass in_process=True."
    ]


def _replaced_code(owners: Iterable[Any]) -> Iterator[str]:
    """The functions and classes of a notebook or a script, in others' modules and classes."""
    for owner in owners:
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if type(value) is types.FunctionType:
                home = value.__globals__.get("__name__")  # `functools.wraps` hides __module__
            else:
                home = value.__module__ if type(value) is type else None
            if home == "__main__":
                yield f"`{owner.__name__}.{name}`"


def _global_hooks() -> Iterator[str]:
    for name, hooks in vars(torch.nn.modules.module).items():
        if name.startswith("_global_") and name.endswith("_hooks") and hooks:
            yield "a hook on all modules"


def _users_modules(modules: Iterable[types.ModuleType]) -> list[types.ModuleType]:
    """Those that are the user's own, and those of the user's that these refer to."""
    found = [module for module in modules if not is_library(module.__name__)]
    for module in found:
        if len(found) < _MAX_READ_MODULES:
            used = {value for value in vars(module).values() if type(value) is types.ModuleType}
            found += [new for new in used - {*found} if not is_library(new.__name__)]
    return [module for module in found if module.__name__ != "__main__"][:_MAX_READ_MODULES]


def _changed_constants(module: types.ModuleType) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if (file := vars(module).get("__file__") or "").endswith(".py"):
            for name, written in _constants(Path(file).read_bytes()).items():
                value = vars(module).get(name, written)
                if type(value) is not type(written) or value != written:
                    yield f"`{module.__name__}.{name}` ({written!r:.30} in its file)"


@functools.lru_cache(maxsize=_MAX_READ_MODULES)
def _constants(source: bytes) -> dict[str, Any]:
    """The numbers, texts and switches that the file sets once, and never again."""
    tree = ast.parse(source)
    bindings: Counter[str | None] = Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            bindings[node.id] += 1
        elif isinstance(node, ast.alias | ast.FunctionDef | ast.ClassDef):
            bindings[getattr(node, "asname", None) or node.name] += 1
    constants = {}
    for line in tree.body:
        if isinstance(line, ast.Assign | ast.AnnAssign) and isinstance(line.value, ast.Constant):
            target = line.targets[0] if isinstance(line, ast.Assign) else line.target
            if isinstance(target, ast.Name) and bindings[target.id] == 1:
                constants[target.id] = line.value.value
    return {} if bindings["*"] else constants
