"""Compiles a block of a cell into a function that keeps the cell's line numbers."""

import ast
import builtins
import copy
import dis
import linecache
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from benchlib.errors import InputError

ITEM = "_item"  # the parameter that takes the item of a loop
_LAST_VALUE = "_last_value"
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
_FUNCTION_ONLY = (ast.Return, ast.Yield, ast.YieldFrom)
_BRANCHING = (ast.If, ast.Try, ast.While, ast.Match)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_COMPREHENSIONS, ast.Lambda, ast.FunctionDef, ast.AsyncFunctionDef)
# Python evaluates these fields of a node before its targets, which come first in the source.
_EVALUATED_FIRST = ("generators", "iter", "value")


class Variables(NamedTuple):
    read: set[str]  # the names that are read before the block assigns them
    written: set[str]


def variables_of(block: list[ast.stmt]) -> Variables:
    """Return the variables that a block uses, without those of its functions and comprehensions."""
    found = Variables(read=set(), written=set())

    def visit(node: ast.AST, assigned: set[str]) -> None:
        if isinstance(node, _SCOPES):
            assigned = assigned.copy()  # what is assigned inside is not visible outside
        if isinstance(node, ast.arg):
            assigned.add(node.arg)
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Store):
                assigned.add(node.id)
            elif node.id not in assigned:
                found.read.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            visit(ast.Name(node.target.id, ast.Load()), assigned)
        fields = dict(ast.iter_fields(node))
        first = [fields.pop(name) for name in _EVALUATED_FIRST if name in fields]
        for field in [*first, *fields.values()]:
            for child in field if isinstance(field, list) else [field]:
                if isinstance(child, ast.AST):
                    visit(child, assigned)

    for line in block:
        visit(line, found.written)
    return found


def undefined_names(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[str]:
    """Yield the global names that the code reads and that do not exist."""
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "LOAD_GLOBAL" and not (
            name in namespace or name in vars(builtins)
        ):
            yield name
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):  # such as a lambda's
            yield from undefined_names(constant, namespace)


def as_function(
    block: list[ast.stmt],
    source: str,
    namespace: dict[str, Any],
    takes_item: bool,
    overrides: dict[str, Any],
) -> Callable[..., Any]:
    """Compile a block of `source` into a function that returns the block's last value.

    A variable that the block both reads and assigns starts each call with the notebook's value.
    `overrides` has values that the block gets instead of the notebook's.
    """
    overridden = overrides.keys() & variables_of(block).read
    local_names = sorted({*_reassigned(block, namespace), *overridden})
    parameters = [f"{name}={name}" for name in local_names]
    if takes_item:
        parameters.insert(0, ITEM)
    keyword = "async def" if _awaits(block) else "def"
    module = ast.parse(f"{keyword} statement({', '.join(parameters)}): pass")
    (definition,) = module.body
    assert isinstance(definition, ast.FunctionDef | ast.AsyncFunctionDef)
    body = copy.deepcopy(block)
    last = body[-1]
    value = _value_of(last)
    if value is None:
        _keep_last_value(body)
        body.insert(0, _store(ast.Constant(None), last))
        value = ast.Name(_LAST_VALUE, ast.Load())
    elif isinstance(last, ast.Expr):
        body.pop()
    definition.body = [*body, ast.copy_location(ast.Return(value), last)]
    return _compile(module, source, namespace, overrides)


def as_loop(
    block: list[ast.stmt], source: str, namespace: dict[str, Any]
) -> Callable[[Iterable[None]], None] | None:
    """Compile a block into a function that repeats it in a loop, as `%timeit` does.

    A call for each repetition would add tens of nanoseconds. The result is None if the block works
    only as a function.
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
    """Return the notebook's variables that the block assigns, but may read before that."""
    read, written = variables_of(block)
    # After an assignment in a branch that is not taken, a read gets the notebook's value.
    for node in (node for line in block for node in ast.walk(line)):
        if isinstance(node, _BRANCHING):
            read |= variables_of([node]).written
    return sorted(read & written & namespace.keys())


def _compile(
    module: ast.Module, source: str, namespace: dict[str, Any], overrides: dict[str, Any]
) -> types.FunctionType:
    file = f"<compare-{abs(hash(source))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    made = dict(overrides)  # the function's default values are looked up here first
    try:
        exec(compile(ast.fix_missing_locations(module), file, "exec"), namespace, made)
    except SyntaxError as error:  # such as a `break` outside a loop
        line = linecache.getline(file, error.lineno or 0).strip()
        raise InputError(f"Can't run {line!r}: {error.msg}.") from None
    return cast(types.FunctionType, made["statement"])


def _value_of(statement: ast.stmt) -> ast.expr | None:
    """Return a statement's expression or assignment target, or None for any other statement."""
    if isinstance(statement, ast.Expr):
        return statement.value
    if not isinstance(statement, _ASSIGNMENTS):
        return None
    target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
    read_back = ast.parse(ast.unparse(target), mode="eval").body
    return ast.increment_lineno(read_back, statement.lineno - 1)


def _store(value: ast.expr, location: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(_LAST_VALUE, ast.Store())], value), location)


def _keep_last_value(block: list[ast.stmt]) -> None:
    """Make each branch of a final `with`, `if`, `try`, `match` or loop store its last value."""
    last = block[-1]
    value = _value_of(last)
    if value is not None:
        if isinstance(last, ast.Expr):
            block.pop()
        block.append(_store(value, last))
    elif not isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for part in (last, *getattr(last, "handlers", ()), *getattr(last, "cases", ())):
            for name in ("body", "orelse"):
                if branch := getattr(part, name, None):
                    _keep_last_value(branch)


def _awaits(nodes: Iterable[ast.AST]) -> bool:
    """Return whether the code awaits anything, outside the async functions that it defines."""
    return any(
        isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)
        or bool(getattr(node, "is_async", False))
        or (not isinstance(node, ast.AsyncFunctionDef) and _awaits(ast.iter_child_nodes(node)))
        for node in nodes
    )
