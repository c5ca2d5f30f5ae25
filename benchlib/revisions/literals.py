"""Tells whether a value is a constant that is written as a literal in the source code."""

import ast
from collections.abc import Sequence
from typing import Any

import torch

from benchlib.revisions.source_code import (
    IMPORTS,
    Binding,
    parse_file,
    running_files,
    targets_of,
    walk,
)

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def is_written_as(node: ast.AST, value: Any) -> bool:
    return _literal(node) == repr(value)


def is_constant(name: str, value: Any, found: Sequence[Binding]) -> bool:
    """Return whether the variable is only ever assigned literals, and still holds one of them.

    No condition may choose between the literals, because it could depend on the compared code.
    """
    assignments = [each.statement for each in found if not isinstance(each.statement, IMPORTS)]
    written = [_literal(node) for each in assignments for node in _assigned_nodes(each, name)]
    if not written or None in written:
        return False
    is_chosen = len(set(written)) > 1 and any(each.is_conditional for each in found)
    return not is_chosen and repr(value) in written


def is_written_in_partial(value: Any, position: int | str) -> bool:
    """Return whether a file on the call stack passes this literal to `functools.partial`.

    `position` is the argument's index or keyword.
    """
    for call in walk(line for file in running_files() for line in parse_file(file)):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("partial"):
            written: dict[Any, ast.expr] = dict(enumerate(call.args[1:]))
            written |= {keyword.arg: keyword.value for keyword in call.keywords}
            if position in written and is_written_as(written[position], value):
                return True
    return False


def _assigned_nodes(statement: ast.AST, name: str) -> list[ast.AST]:
    """Return the expressions that the statement assigns to the variable, or else the statement."""
    values: list[Any] = []
    if isinstance(statement, ast.For):
        values = getattr(statement.iter, "elts", [])
    elif isinstance(statement, ast.Assign | ast.AnnAssign):
        values = [statement.value]
    pairs = [(target, value) for target in targets_of(statement) for value in values]
    for target, value in pairs.copy():  # unpack tuples, as in `a, b = 1, 2`
        pairs += zip(getattr(target, "elts", ()), getattr(value, "elts", ()), strict=False)
    assigned = [value for target, value in pairs if getattr(target, "id", "") == name]
    return assigned or [statement]


def _literal(node: Any) -> str | None:
    """Return the `repr` of a literal such as `[1, 2**10]` or `torch.float32`, or else None."""
    if not isinstance(node, ast.expr):
        return None
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch":
        value = vars(torch).get(node.attr)
        return repr(value) if isinstance(value, _TORCH_CONSTANTS) else None
    if any(isinstance(part, ast.Name | ast.Call | ast.Attribute) for part in ast.walk(node)):
        return None
    try:
        return repr(eval(ast.unparse(node), {}))
    except Exception:  # such as `1 / 0` in a branch that never runs
        return None
