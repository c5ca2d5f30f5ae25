"""The `%%compare` cell magic."""

import ast
import copy
import linecache
import re
import shlex
import textwrap
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil
import torch

from benchlib import api
from benchlib.errors import InputError, NoTime, suggestion
from benchlib.results import Comparison, Run
from benchlib.timing.machine.quotas import usable_cores
from benchlib.timing.spec.cases import grid
from benchlib.timing.spec.workload import Statements, check_tolerances

_USAGE = "%%compare needs two or more statements, or blocks parted by a line of ---."
_MAX_NAME_LENGTH = 60  # a variant is named by its code, which must fit into a table's cell
_LAST_VALUE = "_last_value"
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)


def register(shell: Any) -> None:
    def compare(line: str, cell: str) -> Comparison | Run:
        """Is the second statement faster than the first? Both see the notebook's variables.

            %%compare precision=1% threads=1
            x.pow(2).sum().sqrt()
            torch.linalg.vector_norm(x)

        A line of --- separates blocks of several statements, whose last values are checked. The
        first line takes `benchlib.compare`'s settings.
        """
        return compare_cell(line, cell, shell.user_ns)

    shell.register_magic_function(compare, "cell")


def compare_cell(line: str, cell: str, namespace: dict[str, Any]) -> Comparison | Run:
    settings = _parse_settings(line)
    tolerances = {name: settings.pop(name, None) for name in ("rtol", "atol")}
    check_tolerances(**tolerances)
    functions: dict[str, Callable[[], Any]] = {}
    named: dict[str, set[str]] = {}
    for number, block in enumerate(_parse_blocks(cell), 1):
        name = " ".join("; ".join(map(ast.unparse, block)).split())
        name = name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
        name = f"{name} #{number}" if name in functions else name
        functions[name], named[name] = _as_function(block, namespace), _variables(block).read

    if isinstance(check := settings.get("check"), str) and callable(namespace.get(check)):
        settings["check"] = namespace[check]

    cases = grid(variant=list(functions))
    settings = {"threads": _chosen_threads(), **settings, "compare": "variant"}
    run = api.measure({"compare": Statements(functions, named, tolerances)}, cases, **settings)
    for result in run.results:
        if unknown := re.fullmatch(r"NameError: name '(\w+)' is not defined", result.reason):
            known = [name for name in namespace if not name.startswith("_")]
            hint = suggestion(unknown[1], known, or_list=False)
            raise NoTime(f"The name {unknown[1]!r} is not defined in this notebook. {hint}".strip())
    return Comparison.of(run) if len(functions) == 2 else run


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
    if len(blocks := [block for block in blocks if block]) < 2:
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


def _as_function(block: list[ast.stmt], namespace: dict[str, Any]) -> Callable[[], Any]:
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
    source = f"def statement({', '.join(f'{name}={name}' for name in assigned)}):\n{body}\n"
    file = f"<compare-{abs(hash(source))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    made: dict[str, types.FunctionType] = {}
    exec(compile(source, file, "exec"), namespace, made)
    return made["statement"]
