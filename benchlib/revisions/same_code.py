"""Code that is sent to a side is the working tree's, so no revision may have another form of it."""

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
    """Compares a function and these global variables of its file, or else the whole file."""
    path = Path(file)
    for checkout in checkouts if path.is_file() else ():
        if not ((copy := copy_of(path, checkout)) and copy.is_file()):
            continue  # it is new, and the only form that there is
        if (old := copy.read_bytes()) == (new := path.read_bytes()):
            continue
        if function is None or _differs(parse(old), parse(new), function, variables):
            raise InputError(
                f"The benchmark's code in {path.name} differs in {checkout.name}, but only the "
                "working tree's can be sent there. Keep it in a module and import it by name, or "
                "use the pytest plug-in."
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
    # A factory has also made the variables of its closure. A running function is the benchmark's.
    running = {"__main__", *(frame.f_globals.get("__name__") for frame in running_frames())}
    node = around[-1] if function.__globals__.get("__name__") in running else around[0]
    kin = [part for part in walk(old) if _label(part) == _label(node)]
    outermost = [line for line in old if _label(line) == _label(around[0])]
    is_new = not kin or (isinstance(around[0], ast.FunctionDef | ast.ClassDef) and not outermost)
    return not is_new and ast.dump(node) not in map(ast.dump, kin)


def _label(node: ast.AST) -> tuple[type, str]:
    return type(node), getattr(node, "name", "")


def _assignments(program: list[ast.stmt], name: str) -> list[str]:
    statements = (binding.statement for binding in bindings(program, name))
    return [ast.dump(statement) for statement in statements if targets_of(statement)]
