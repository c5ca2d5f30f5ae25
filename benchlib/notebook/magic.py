"""The `%%compare` cell magic."""

import ast
import contextlib
import copy
import linecache
import re
import shlex
import textwrap
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import psutil
import torch

from benchlib import api
from benchlib.comparing import data_of, unique_names
from benchlib.errors import InputError, NoTime, suggestion
from benchlib.results import Comparison, Run, no_time
from benchlib.timing.machine.quotas import usable_cores
from benchlib.timing.sampling.user_data import as_one_argument
from benchlib.timing.spec.cases import grid
from benchlib.timing.spec.workload import Statements, check_tolerances

_USAGE = "%%compare needs a statement to time, or several to compare."
_MAX_NAME_LENGTH = 60  # a variant is named by its code, which must fit into a table's cell
_ITEM = "_item"
_LAST_VALUE = "_last_value"
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


def register(shell: Any) -> None:
    def compare(line: str, cell: str) -> Comparison | Run:
        """Is the second statement faster than the first? Both see the notebook's variables.

            %%compare precision=1% threads=1
            x.pow(2).sum().sqrt()
            torch.linalg.vector_norm(x)

        A line of --- separates blocks of several statements, whose last values are checked. The
        first line takes `for batch in batches`, and then `benchlib.compare`'s settings.
        """
        return compare_cell(line, cell, shell.user_ns)

    shell.register_magic_function(compare, "cell")


def compare_cell(line: str, cell: str, namespace: dict[str, Any]) -> Comparison | Run:
    loop, settings = _parse_first_line(line)
    tolerances = {name: settings.pop(name, None) for name in ("rtol", "atol")}
    check_tolerances(**tolerances)
    blocks = _parse_blocks(cell)
    functions: dict[str, Callable[..., Any]] = {}
    named: dict[str, set[str]] = {}
    for name, block in zip(unique_names(map(_name, blocks)), blocks, strict=True):
        block = [*_unpacking(loop), *block]
        functions[name] = _as_function(block, namespace, takes_item=loop is not None)
        named[name] = _variables(block).read

    if isinstance(check := settings.get("check"), str) and callable(namespace.get(check)):
        settings["check"] = namespace[check]

    cases = grid(variant=list(functions))
    compared = "variant" if len(functions) > 1 else None
    settings = {"threads": _chosen_threads(), **settings, "compare": compared}
    data = data_of(_evaluate(loop.iter, namespace), settings, as_one_argument) if loop else None
    setups = {"compare": Statements(functions, named, data, tolerances)}
    run = api.measure(setups, cases, **settings)
    for result in run.results:
        if unknown := re.fullmatch(r"NameError: name '(\w+)' is not defined", result.reason):
            raise NoTime(_not_defined(unknown[1], namespace))
    if len(functions) == 2:
        return Comparison.of(run)
    if not any(result.status == "ok" for result in run.results):
        raise no_time(run.results[0])
    return run


def _not_defined(name: str, namespace: dict[str, Any]) -> str:
    hint = suggestion(name, [n for n in namespace if not n.startswith("_")], or_list=False)
    return f"The name {name!r} is not defined in this notebook. {hint}".strip()


def _evaluate(expression: ast.expr, namespace: dict[str, Any]) -> Any:
    try:
        return eval(ast.unparse(expression), namespace)
    except NameError as error:
        raise InputError(_not_defined(error.name or "", namespace)) from None


def _name(block: list[ast.stmt]) -> str:
    name = " ".join("; ".join(map(ast.unparse, block)).split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def _unpacking(loop: ast.For | None) -> list[ast.stmt]:
    return ast.parse(f"{ast.unparse(loop.target)} = {_ITEM}").body if loop else []


def _parse_first_line(line: str) -> tuple[ast.For | None, dict[str, Any]]:
    """Settings may stand on either side of the loop, which ends where Python can't read on."""
    if not (start := re.search(r"(?:^|\s)for\s", line)):
        return None, _parse_settings(line)
    before, rest = line[: start.start()], line[start.start() :].strip()
    for end in [*(space.start() for space in re.finditer(r"\s+\w+\s*=|\s*#", rest)), len(rest)]:
        with contextlib.suppress(SyntaxError):
            (loop,) = ast.parse(f"{rest[:end].rstrip(':, ')}: pass").body
            assert isinstance(loop, ast.For)
            return loop, _parse_settings(f"{before} {rest[end:]}")
    raise InputError(f"Can't read {rest!r}. Write a loop such as `for batch in batches`.")


def _chosen_threads() -> int | None:
    """What the kernel has set. torch's own default ignores a CPU quota, so it does not count."""
    count = torch.get_num_threads()
    defaults = (psutil.cpu_count(logical=False), psutil.cpu_count())
    return None if count in defaults and count > usable_cores() else count


def _parse_settings(line: str) -> dict[str, Any]:
    settings = {}
    try:
        words = shlex.split(re.sub(r"\s*=\s*", "=", line), comments=True)
    except ValueError as error:
        raise InputError(f"Can't read the settings of %%compare: {error}.") from None
    for word in words:
        name, equals, text = word.removesuffix(",").partition("=")
        if not (equals and name.isidentifier()):
            raise InputError(f"The first line takes settings such as threads=1, not {word!r}.")
        try:
            settings[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings


def _parse_blocks(cell: str) -> list[list[ast.stmt]]:
    """The variants: the blocks between lines of ---, or without any, the single statements."""
    texts = re.split(r"(?m)^[ \t]*-{3,}[ \t]*\r?$", cell)
    try:
        blocks = [ast.parse(textwrap.dedent(text)).body for text in texts]
    except SyntaxError as error:
        raise InputError(f"Can't read {(error.text or '').strip()!r}: {error.msg}.") from None
    if len(blocks) == 1:
        blocks = [[line] for line in blocks[0]]
        if _looks_like_one_program(blocks):
            raise InputError(
                "Put a line of --- between the blocks to compare, and set-up in a cell above."
            )
    if not (blocks := [block for block in blocks if block]):
        raise InputError(_USAGE)
    return blocks


def _looks_like_one_program(statements: list[list[ast.stmt]]) -> bool:
    """Whether some statements only prepare others, so that comparing them would make no sense."""
    if len(statements) == 2:
        first, second = map(_variables, statements)
        return bool(second.read & (first.written - first.read))
    return len(statements) > 2 and not all(isinstance(only, ast.Expr) for (only,) in statements)


class _Variables(NamedTuple):
    read: set[str]  # before the block itself assigns them
    written: set[str]


def _variables(block: list[ast.stmt]) -> _Variables:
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
    return _Variables(read, written)


def _keep_last_value(block: list[ast.stmt]) -> None:
    """Makes each branch of a closing `with`, `if`, `try`, `match` or loop store its last value."""
    last = block[-1]
    if isinstance(last, ast.Expr):
        block[-1:] = ast.parse(f"{_LAST_VALUE} = ({ast.unparse(last)})").body
    elif isinstance(last, _ASSIGNMENTS):
        target = last.targets[0] if isinstance(last, ast.Assign) else last.target
        block += ast.parse(f"{_LAST_VALUE} = ({ast.unparse(target)})").body
    elif not isinstance(last, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        for part in (last, *getattr(last, "handlers", ()), *getattr(last, "cases", ())):
            for name in ("body", "orelse"):
                if branch := getattr(part, name, None):
                    _keep_last_value(branch)


def _as_function(
    block: list[ast.stmt], namespace: dict[str, Any], takes_item: bool
) -> Callable[..., Any]:
    """The block as a function that returns its last value.

    A variable that the block both reads and assigns starts each call with the notebook's value.
    """
    lines, last = list(map(ast.unparse, block)), block[-1]
    if isinstance(last, ast.Expr):
        lines[-1] = f"return {lines[-1]}"
    elif isinstance(last, _ASSIGNMENTS):
        target = last.targets[0] if isinstance(last, ast.Assign) else last.target
        lines.append(f"return {ast.unparse(target)}")
    else:
        kept = copy.deepcopy(block[-1:])
        _keep_last_value(kept)
        lines[-1:] = [f"{_LAST_VALUE} = None", *map(ast.unparse, kept), f"return {_LAST_VALUE}"]
    read, written = _variables(block)
    assigned = sorted(read & written & namespace.keys())
    body = textwrap.indent("\n".join(lines), "    ")
    parameters = [_ITEM] * takes_item + [f"{name}={name}" for name in assigned]
    source = f"{'async ' * _awaits(block)}def statement({', '.join(parameters)}):\n{body}\n"
    file = f"<compare-{abs(hash(source))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    made: dict[str, types.FunctionType] = {}
    try:
        exec(compile(source, file, "exec"), namespace, made)
    except SyntaxError as error:  # such as a `break` outside a loop
        line = linecache.getline(file, error.lineno or 0).strip().removeprefix("return ")
        raise InputError(f"Can't run {line!r}: {error.msg}.") from None
    return made["statement"]


def _awaits(nodes: Iterable[ast.AST]) -> bool:
    """A function that the block defines has its own awaits."""
    return any(
        isinstance(node, ast.Await | ast.AsyncFor | ast.AsyncWith)
        or bool(getattr(node, "is_async", False))
        or (not isinstance(node, ast.AsyncFunctionDef) and _awaits(ast.iter_child_nodes(node)))
        for node in nodes
    )
