"""Tells whether a value is a constant that is written as a literal in the source code."""

import ast
from collections.abc import Sequence
from typing import Any

from benchlib.revisions.source_code import (
    IMPORTS,
    Binding,
    parse_file,
    running_files,
    targets_of,
    walk,
)


def is_written_as(node: ast.AST, value: Any) -> bool:
    return _literal(node) == repr(value)


def is_constant(name: str, value: Any, found: Sequence[Binding]) -> bool:
    """Whether the variable only ever gets literals, and still holds one of them.

    A condition must not choose between them, since it may depend on the compared code.
    """
    assignments = [each.statement for each in found if not isinstance(each.statement, IMPORTS)]
    written = [_literal(node) for each in assignments for node in _assigned_nodes(each, name)]
    is_chosen = len(set(written)) > 1 and any(each.is_conditional for each in found)
    return bool(written) and None not in written and not is_chosen and repr(value) in written


def is_written_in_partial(value: Any, position: int | str) -> bool:
    """Whether a running file passes this literal to `functools.partial`, by position or keyword."""
    for call in walk(line for file in running_files() for line in parse_file(file)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("partial"):
            written: dict[Any, ast.expr] = dict(enumerate(call.args[1:]))
            written |= {keyword.arg: keyword.value for keyword in call.keywords}
            if position in written and is_written_as(written[position], value):
                return True
    return False


def _assigned_nodes(statement: ast.AST, name: str) -> list[ast.AST]:
    """Returns the expressions that the statement assigns to the variable, or else the statement."""
    values: list[Any] = []
    if isinstance(statement, ast.For):
        values = getattr(statement.iter, "elts", [])
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        values = [statement.value]
    pairs = [(target, value) for target in targets_of(statement) for value in values]
    for target, value in pairs.copy():
        pairs += zip(getattr(target, "elts", ()), getattr(value, "elts", ()), strict=False)
    return [value for target, value in pairs if getattr(target, "id", "") == name] or [statement]


def _literal(node: Any) -> str | None:
    """Returns the `repr` of an expression without names or calls, such as `[1, 2**10]`."""
    parts = ast.walk(node) if isinstance(node, ast.expr) else None
    if parts is None or any(isinstance(p, ast.Name | ast.Call | ast.Attribute) for p in parts):
        return None
    return repr(eval(ast.unparse(node), {}))
