"""Looks up definitions and assignments in the user's source code."""

import ast
import contextlib
import linecache
import sys
import types
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchlib.machine.libraries import is_users_file

IMPORTS = (ast.Import, ast.ImportFrom)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


class Binding(NamedTuple):
    """A statement that gives a variable its value, or assigns to a part of that value."""

    statement: ast.AST
    is_conditional: bool


def parse(source: str | bytes) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(source).body
    return []


def parse_file(name: str) -> list[ast.stmt]:
    """Return the statements of a file or a notebook cell."""
    return parse("".join(linecache.getlines(name)))


def walk(statements: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for statement in statements for node in ast.walk(statement))


def running_frames() -> Iterator[types.FrameType]:
    """Yield the frames of the call stack, from the innermost one outwards."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_files() -> list[str]:
    """Return the user's files and cells that are on the call stack."""
    files = (frame.f_code.co_filename for frame in running_frames())
    return list(dict.fromkeys(filter(is_users_file, files)))


def definitions_around(code: types.CodeType) -> list[ast.AST]:
    """Return the functions and classes that enclose the code, and last its own definition."""
    found: list[ast.AST] = []
    for node in walk(parse_file(code.co_filename)):
        if isinstance(node, (*DEFINITIONS, ast.Lambda)):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first <= code.co_firstlineno <= (node.end_lineno or 0):
                found.append(node)
                name = getattr(node, "name", "<lambda>")
                if (first, name) == (code.co_firstlineno, code.co_name):
                    return found
    return []


def bindings(scope: Iterable[ast.AST], name: str, is_conditional: bool = False) -> list[Binding]:
    """Return the statements of one scope that bind the variable."""
    found = []
    for statement in scope:
        if name in _bound_names(statement):
            found.append(Binding(statement, is_conditional))
        if not isinstance(statement, DEFINITIONS):
            inner = [node for block in _BLOCKS for node in getattr(statement, block, ())]
            found += bindings(inner, name, is_conditional or not _always_runs(statement))
    return found


def targets_of(statement: ast.AST) -> list[ast.expr]:
    if isinstance(statement, ast.Assign):
        return statement.targets
    if isinstance(statement, ast.AnnAssign | ast.AugAssign | ast.For):
        return [statement.target]
    if isinstance(statement, ast.With):
        return [item.optional_vars for item in statement.items if item.optional_vars]
    return []


def written_form(code: types.CodeType) -> set[str]:
    """Return the syntax of a function, and of the helpers and constants it uses from its file.

    Comments, layout, imports and the rest of the file are ignored.
    """
    if not (around := definitions_around(code)):
        return set()
    class_bodies = [node.body for node in around if isinstance(node, ast.ClassDef)]
    scopes = [parse_file(code.co_filename), *class_bodies]
    form: set[str] = set()
    seen_names: set[str] = set()
    waiting = [around[-1]]
    while waiting:
        node = waiting.pop()
        form.add(ast.dump(node))
        names = {getattr(part, "id", None) or getattr(part, "attr", "") for part in ast.walk(node)}
        for name in names - seen_names:
            found = (binding.statement for scope in scopes for binding in bindings(scope, name))
            waiting += [statement for statement in found if not isinstance(statement, IMPORTS)]
        seen_names |= names
    return form


def _always_runs(statement: ast.AST) -> bool:
    is_main_guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
    return is_main_guard or isinstance(statement, ast.With)


def _bound_names(statement: ast.AST) -> set[str]:
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, IMPORTS):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return {name for target in targets_of(statement) for name in _variables_in(target)}


def _variables_in(target: ast.expr) -> Iterator[str]:
    """Yield the variables in an assignment's target. For `a, b.c[i] = ...`, they are a and b."""
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from _variables_in(part)
    elif isinstance(target, ast.Attribute | ast.Subscript | ast.Starred):
        yield from _variables_in(target.value)
