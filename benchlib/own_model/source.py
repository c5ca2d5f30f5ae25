"""Writes the imports and definitions that some functions need, so that they can be pasted."""

import ast
import functools
import inspect
import linecache
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from benchlib.own_model import back_ends
from benchlib.timing.machine.libraries import is_library

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Lambda)


def source_of(values: Mapping[str, Any]) -> str:
    """Code that binds each of these names. What has no source gets a comment that says so."""
    writer = _Writer()
    for name, value in {"torch": torch, **values}.items():
        writer.bind(name, value)
    imports = sorted(writer.imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(imports), *writer.definitions])


class _Writer:
    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._bound: set[str] = set()

    def bind(self, name: str, value: Any, home: str = "__main__") -> None:
        """`home` is the module in which the value has that name."""
        if name in self._bound:
            return
        self._bound.add(name)
        own_name, module = getattr(value, "__name__", ""), getattr(value, "__module__", "")
        alias = "" if own_name == name else f" as {name}"
        is_named = getattr(sys.modules.get(module), own_name, None) is value
        if isinstance(value, types.ModuleType):
            self.imports.add(f"import {own_name}{alias}")
        elif is_named and is_library(module) and module != back_ends.__name__:
            self.imports.add(f"from {module} import {own_name}{alias}")
        elif isinstance(value, functools.partial):
            self._bind_partial(name, value)
        elif text := self._definition(name, value) or _assignment(name, value):
            self.definitions.append(text)
        elif home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
            self.imports.add(f"from {home} import {name}")
        else:
            self.definitions.append(f"# Define {name} here, as in your notebook.")

    def _bind_partial(self, name: str, value: functools.partial[Any]) -> None:
        parts = {f"{name}_{i}": part for i, part in enumerate([value.func, *value.args])}
        keywords = {f"{name}_{key}": part for key, part in value.keywords.items()}
        for part_name, part in {"functools": functools, **parts, **keywords}.items():
            self.bind(part_name, part)
        arguments = [*parts, *(f"{key}={name}_{key}" for key in value.keywords)]
        self.definitions.append(f"{name} = functools.partial({', '.join(arguments)})")

    def _definition(self, name: str, value: Any) -> str:
        """The source of a function or a class. What it uses is bound first."""
        members = vars(value).values() if isinstance(value, type) else [value]
        unwrapped = (inspect.unwrap(member) for member in members if inspect.isroutine(member))
        functions = [function for function in unwrapped if inspect.isfunction(function)]
        if not (found := functions and _find(value.__name__, functions[0].__code__)):
            return ""
        node, text = found
        scope = dict(functions[0].__globals__)
        for function in functions:
            scope |= inspect.getclosurevars(function).nonlocals
        for used in dict.fromkeys(_free_names(node)):
            if used in scope and used != value.__name__:
                self.bind(used, scope[used], value.__module__)
        if value.__module__ != back_ends.__name__:
            self.imports.update(_submodule_imports(node, scope))
        if isinstance(node, ast.Lambda):
            return f"{name} = {ast.unparse(node)}"
        return text if name == value.__name__ else f"{text}\n\n\n{name} = {value.__name__}"


def _assignment(name: str, value: Any) -> str:
    try:
        is_literal = isinstance(value, torch.dtype) or ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return ""
    return f"{name} = {value!r}" if is_literal else ""


def _find(name: str, code: types.CodeType) -> tuple[ast.AST, str] | None:
    """The definition around that code. `inspect` can't find a cell's class, or cut out a lambda."""
    lines = linecache.getlines(code.co_filename)
    found = []
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, _DEFINITIONS) and getattr(node, "name", "<lambda>") == name:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first <= code.co_firstlineno <= (node.end_lineno or 0):
                found.append((node, textwrap.dedent("".join(lines[first - 1 : node.end_lineno]))))
    if len(found) > 1 and hasattr(code, "co_positions"):  # lambdas on one line
        spans = [(line, start) for line, _, start, end in code.co_positions() if end]
        found = [pair for pair in found if _holds(pair[0], spans)][:1]
    return (found[0][0], found[0][1].rstrip()) if len(found) == 1 else None


def _holds(node: Any, places: list[Any]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= place <= end for place in places)


def _free_names(node: ast.AST) -> Iterator[str]:
    """The names that it reads, without its own arguments and variables."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    own = {part.arg for part in parts if isinstance(part, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return (name.id for name in names if name.id not in own)


def _submodule_imports(node: ast.AST, scope: Mapping[str, Any]) -> set[str]:
    """`import torch` alone does not give `torch.fx.experimental.optimization`."""
    paths = {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    modules = {path for path in paths if path in sys.modules and path.partition(".")[0] in scope}
    return {f"import {m}" for m in modules if not any(o.startswith(f"{m}.") for o in modules)}
