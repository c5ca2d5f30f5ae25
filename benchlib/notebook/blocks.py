"""Turns a block of a cell into a function, whose line numbers stay those of the cell."""

import ast
import copy
import linecache
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, cast

from benchlib.errors import InputError

ITEM = "_item"  # the parameter that takes the item of a loop
_LAST_VALUE = "_last_value"
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
_FUNCTION_ONLY = (ast.Return, ast.Yield, ast.YieldFrom)


class Variables(NamedTuple):
    read: set[str]  # before the block itself assigns them
    written: set[str]


def variables_of(block: list[ast.stmt]) -> Variables:
    read: set[str] = set()
    written: set[str] = set()

    def visit(node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                written.add(node.id)
            elif node.id not in written:
                read.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            visit(ast.Name(node.target.id, ast.Load()))
        # These fields are evaluated before the targets that stand ahead of them in the source.
        first = ("value", "iter", "generators")
        for _, field in sorted(ast.iter_fields(node), key=lambda item: item[0] not in first):
            for child in field if isinstance(field, list) else [field]:
                if isinstance(child, ast.AST):
                    visit(child)

    for line in block:
        visit(line)
    return Variables(read, written)


def as_function(
    block: list[ast.stmt],
    source: str,
    namespace: dict[str, Any],
    takes_item: bool,
    own: dict[str, Any],
) -> Callable[..., Any]:
    """The block, which was parsed from `source`, as a function that returns its last value.

    A variable that the block both reads and assigns starts each call with the notebook's value.
    `own` has values that the block gets in place of the notebook's.
    """
    assigned = sorted({*_reassigned(block, namespace), *(own.keys() & variables_of(block).read)})
    parameters = [ITEM] * takes_item + [f"{name}={name}" for name in assigned]
    module = ast.parse(f"{'async ' * _awaits(block)}def statement({', '.join(parameters)}): pass")
    (definition,), body = module.body, copy.deepcopy(block)
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    if (value := _value_of(last := body[-1])) is None:
        _keep_last_value(body)
        body.insert(0, _store(ast.Constant(None), last))
        value = ast.Name(_LAST_VALUE, ast.Load())
    elif isinstance(last, ast.Expr):
        body.pop()
    definition.body = [*body, ast.copy_location(ast.Return(value), last)]
    return _compile(module, source, namespace, own)


def as_loop(
    block: list[ast.stmt], source: str, namespace: dict[str, Any]
) -> Callable[[Iterable[None]], None] | None:
    """The block inside a loop, as `%timeit` runs it. A call would add tens of nanoseconds.

    It is None for a block that works only as a function.
    """
    nodes = (node for line in block for node in ast.walk(line))
    if _awaits(block) or any(isinstance(node, _FUNCTION_ONLY) for node in nodes):
        return None
    assigned = _reassigned(block, namespace)
    parameters = ["_repetitions", *(f"_first_{name}={name}" for name in assigned)]
    resets = "; ".join(f"{name} = _first_{name}" for name in assigned) or "pass"
    header = f"def statement({', '.join(parameters)}):\n for _repetition in _repetitions: {resets}"
    module: Any = ast.parse(header)
    loop = module.body[0].body[0]
    loop.body = [*(loop.body if assigned else ()), *block]
    return _compile(module, source, namespace, {})


def _reassigned(block: list[ast.stmt], namespace: dict[str, Any]) -> list[str]:
    """The notebook's variables that the block both reads and assigns."""
    read, written = variables_of(block)
    return sorted(read & written & namespace.keys())


def _compile(
    module: ast.Module, source: str, namespace: dict[str, Any], own: dict[str, Any]
) -> types.FunctionType:
    file = f"<compare-{abs(hash(source))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    made = dict(own)  # the function's default values are looked up here first
    try:
        exec(compile(ast.fix_missing_locations(module), file, "exec"), namespace, made)
    except SyntaxError as error:  # such as a `break` outside a loop
        line = linecache.getline(file, error.lineno or 0).strip()
        raise InputError(f"Can't run {line!r}: {error.msg}.") from None
    return cast(types.FunctionType, made["statement"])


def _value_of(statement: ast.stmt) -> ast.expr | None:
    """Its expression, or what it has assigned to. A compound statement has none."""
    if isinstance(statement, ast.Expr):
        return statement.value
    if not isinstance(statement, _ASSIGNMENTS):
        return None
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    read_back = ast.parse(ast.unparse(target), mode="eval").body
    return ast.increment_lineno(read_back, statement.lineno - 1)


def _store(value: ast.expr, place: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(_LAST_VALUE, ast.Store())], value), place)


def _keep_last_value(block: list[ast.stmt]) -> None:
    """Makes each branch of a closing `with`, `if`, `try`, `match` or loop store its last value."""
    if (value := _value_of(last := block[-1])) is not None:
        if isinstance(last, ast.Expr):
            block.pop()
        block.append(_store(value, last))
    elif not isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for part in (last, *getattr(last, "handlers", ()), *getattr(last, "cases", ())):
            for name in ("body", "orelse"):
                if branch := getattr(part, name, None):
                    _keep_last_value(branch)


def _awaits(nodes: Iterable[ast.AST]) -> bool:
    """A function that the block defines has its own awaits."""
    return any(
        isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)
        or bool(getattr(node, "is_async", False))
        or (not isinstance(node, ast.AsyncFunctionDef) and _awaits(ast.iter_child_nodes(node)))
        for node in nodes
    )
