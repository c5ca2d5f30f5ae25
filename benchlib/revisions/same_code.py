"""Checks that code which is pickled from the working tree is the same in every revision."""

import ast
import types
from collections.abc import Iterable
from pathlib import Path

from benchlib.errors import InputError
from benchlib.revisions.own_copies import copy_of
from benchlib.revisions.source_code import (
    bindings,
    definitions_around,
    parse,
    running_frames,
    targets_of,
    walk,
)
from benchlib.spec.job import Checkout


def require_same_code(
    checkouts: Iterable[Checkout],
    file: str,
    function: types.FunctionType | None = None,
    variables: Iterable[str] = (),
) -> None:
    """Raise an error if a revision has another version of the code.

    This compares `function` and these global variables of its file. Without a function, it compares
    the whole file.
    """
    path = Path(file)
    if not path.is_file():
        return
    for checkout in checkouts:
        copy = copy_of(path, checkout)
        if not (copy and copy.is_file()):
            continue  # the file is new, so there is only one version
        old, new = copy.read_bytes(), path.read_bytes()
        if old == new:
            continue
        if function is None or _differs(parse(old), parse(new), function, variables):
            raise InputError(
                f"The benchmark's code in {path.name} differs in {checkout.name}, but only the "
                "working tree's version can be sent there. Keep it in a module and import it by "
                "name, or use the pytest plug-in."
            )


def _differs(
    old: list[ast.stmt], new: list[ast.stmt], function: types.FunctionType, variables: Iterable[str]
) -> bool:
    for name in variables:
        before, after = _assignments(old, name), _assignments(new, name)
        if before and before != after:
            return True
    if not (around := definitions_around(function.__code__)):
        return False
    # Compare the outermost definition, because a factory also computes the closure's variables. In
    # a running module, the enclosing function is the benchmark script itself, so compare only the
    # innermost one.
    running = {"__main__", *(frame.f_globals.get("__name__") for frame in running_frames())}
    node = around[-1] if function.__globals__.get("__name__") in running else around[0]
    is_named = isinstance(around[0], ast.FunctionDef | ast.ClassDef)
    if is_named and _type_and_name(around[0]) not in map(_type_and_name, old):
        return False  # the outermost definition is new, so there is only one version
    old_versions = [part for part in walk(old) if _type_and_name(part) == _type_and_name(node)]
    return bool(old_versions) and ast.dump(node) not in map(ast.dump, old_versions)


def _type_and_name(node: ast.AST) -> tuple[type, str]:
    return type(node), getattr(node, "name", "")


def _assignments(program: list[ast.stmt], name: str) -> list[str]:
    statements = (binding.statement for binding in bindings(program, name))
    return [ast.dump(statement) for statement in statements if targets_of(statement)]
