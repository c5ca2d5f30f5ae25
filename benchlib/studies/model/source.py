"""Writes the imports and definitions that some functions need, so that they can be pasted."""

import ast
import functools
import inspect
import linecache
import symtable
import sys
import textwrap
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from benchlib.machine.libraries import is_library
from benchlib.studies.model import back_ends

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Lambda)
_RESERVED = object()  # the meaning of a name that no value may get


def source_of(values: Mapping[str, Any], reserved: Iterable[str] = ()) -> str:
    """Return source code that defines each of these names.

    A value without source code gets a comment that asks the user to define it. A name gets a
    numeric suffix if it is in `reserved`, or if two files use it for different things.
    """
    wanted = {"torch": torch, **values}
    writer = _Writer({**dict.fromkeys(reserved, _RESERVED), **wanted})
    for name, value in wanted.items():
        writer.bind(name, value)
    imports = sorted(writer.imports, key=lambda line: (line.startswith("from"), line))
    return "\n\n\n".join(["\n".join(imports), *writer.definitions])


class _Writer:
    def __init__(self, meanings: dict[str, Any]) -> None:
        self._meanings = meanings  # what each name stands for
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._bound: set[str] = set()

    def bind(self, wanted: str, value: Any, home: str = "__main__") -> str:
        """Write the code that defines `value`, and return the name that it gets.

        `home` is the module in which the value has the name `wanted`.
        """
        name, number = wanted, 1
        while self._meanings.get(name, value) is not value:  # the name means something else
            number += 1
            name = f"{wanted}_{number}"
        self._meanings[name] = value
        if name not in self._bound:
            self._bound.add(name)
            self._write(name, wanted, value, home)
        return name

    def _write(self, name: str, name_at_home: str, value: Any, home: str) -> None:
        own_name, module = getattr(value, "__name__", ""), getattr(value, "__module__", "")
        alias = "" if own_name == name else f" as {name}"
        is_importable = getattr(sys.modules.get(module), own_name, None) is value
        # benchlib's own functions are copied, so that a recipe runs without benchlib.
        is_ours = module == back_ends.__name__
        if isinstance(value, types.ModuleType):
            self.imports.add(f"import {own_name}{alias}")
        elif is_importable and is_library(module) and not is_ours:
            self.imports.add(f"from {module} import {own_name}{alias}")
        elif isinstance(value, functools.partial):
            self._bind_partial(name, value)
        elif text := (self._definition(name, value) or _assignment(name, value)):
            self.definitions.append(text)
        elif home != "__main__" and getattr(sys.modules.get(home), name_at_home, None) is value:
            alias = "" if name_at_home == name else f" as {name}"
            self.imports.add(f"from {home} import {name_at_home}{alias}")
        else:
            self.definitions.append(f"# Define {name} here, as in your notebook.")

    def _bind_partial(self, name: str, value: functools.partial[Any]) -> None:
        module = self.bind("functools", functools)
        parts = [self.bind(f"{name}_{i}", part) for i, part in enumerate([value.func, *value.args])]
        parts += [
            f"{key}={self.bind(f'{name}_{key}', part)}" for key, part in value.keywords.items()
        ]
        self.definitions.append(f"{name} = {module}.partial({', '.join(parts)})")

    def _definition(self, name: str, value: Any) -> str:
        """Return the source of a function or class, after binding the names that it uses."""
        members = vars(value).values() if isinstance(value, type) else [value]
        unwrapped = (inspect.unwrap(member) for member in members if inspect.isroutine(member))
        functions = [function for function in unwrapped if inspect.isfunction(function)]
        found = _find(value.__name__, functions[0].__code__) if functions else None
        if found is None:
            return ""
        node, text = found
        scope = dict(functions[0].__globals__)
        for function in functions:
            scope |= inspect.getclosurevars(function).nonlocals
        try:
            used_names = _global_names(node)
        except SyntaxError:  # it has a `nonlocal` statement, so it can't stand alone
            return ""
        renamed = {}
        for used in used_names:
            if used == value.__name__:
                renamed[used] = name
            elif used in scope:
                renamed[used] = self.bind(used, scope[used], value.__module__)
        if value.__module__ != back_ends.__name__:  # those need only what `import torch` loads
            self.imports.update(_submodule_imports(node, scope))
        if isinstance(node, ast.Lambda):
            return f"{name} = {_with_names(node, renamed)}"
        if name == value.__name__ and all(old == new for old, new in renamed.items()):
            return text
        assert isinstance(node, ast.FunctionDef | ast.ClassDef)
        node.name = name
        return _with_names(node, renamed)


def _with_names(node: ast.AST, renamed: Mapping[str, str]) -> str:
    """Return the definition's source with those names replaced. Its comments are lost."""
    for part in ast.walk(node):
        if isinstance(part, ast.Name):
            part.id = renamed.get(part.id, part.id)
        elif isinstance(part, ast.arg):  # as in `def change(model, bits=bits)`
            part.arg = renamed.get(part.arg, part.arg)
    return ast.unparse(node)


def _assignment(name: str, value: Any) -> str:
    try:
        is_literal = isinstance(value, torch.dtype) or ast.literal_eval(repr(value)) == value
    except (ValueError, SyntaxError):
        return ""
    return f"{name} = {value!r}" if is_literal else ""


def _find(name: str, code: types.CodeType) -> tuple[ast.AST, str] | None:
    """Return the node and the source of the definition that contains `code`.

    `inspect.getsource` can't find a class from a notebook cell, or cut a lambda out of its line.
    """
    lines = linecache.getlines(code.co_filename)
    found = []
    for node in ast.walk(ast.parse("".join(lines))):
        if isinstance(node, _DEFINITIONS) and getattr(node, "name", "<lambda>") == name:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first <= code.co_firstlineno <= (node.end_lineno or 0):
                found.append((node, textwrap.dedent("".join(lines[first - 1 : node.end_lineno]))))
    if len(found) > 1 and hasattr(code, "co_positions"):  # lambdas on one line
        # An instruction without source text has no end column.
        positions = [(line, start) for line, _, start, end in code.co_positions() if end]
        found = [pair for pair in found if _contains_all(pair[0], positions)][:1]
    return (found[0][0], found[0][1].rstrip()) if len(found) == 1 else None


def _contains_all(node: Any, positions: list[Any]) -> bool:
    start, end = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(start <= position <= end for position in positions)


def _global_names(node: ast.AST) -> list[str]:
    """Return the names that a definition would look up in the module into which it is pasted."""
    names = []
    scopes = [symtable.symtable(ast.unparse(node), "<recipe>", "exec")]
    while scopes:
        scope = scopes.pop()
        used = (symbol for symbol in scope.get_symbols() if symbol.is_referenced())
        names += [symbol.get_name() for symbol in used if symbol.is_global()]
        scopes += scope.get_children()
    return list(dict.fromkeys(names))


def _submodule_imports(node: ast.AST, scope: Mapping[str, Any]) -> set[str]:
    """Return import statements for the submodules that a definition uses.

    For example, `import torch` alone does not load `torch.fx.experimental.optimization`.
    """
    paths = {ast.unparse(part) for part in ast.walk(node) if isinstance(part, ast.Attribute)}
    modules = {path for path in paths if path in sys.modules and path.partition(".")[0] in scope}
    return {
        f"import {module}"
        for module in modules
        if not any(other.startswith(f"{module}.") for other in modules)
    }
