"""The `%%compare` cell magic."""

import ast
import linecache
import re
import shlex
import textwrap
import types
from collections.abc import Callable
from typing import Any

import benchlib
from benchlib.analysis.comparison import Comparison
from benchlib.analysis.run import Run
from benchlib.spec.errors import InputError
from benchlib.spec.workload import Workload

_USAGE = "%%compare needs two or more statements, or blocks parted by a line of ---."
_LONGEST_NAME = 60


def register(shell: Any) -> None:
    def compare(line: str, cell: str) -> Comparison | Run:
        """Is the second statement faster than the first? Both see the notebook's variables.

            %%compare precision=1% threads=1
            x.pow(2).sum().sqrt()
            torch.linalg.vector_norm(x)

        A line of --- parts blocks of several statements, whose last values are checked. The first
        line takes `benchlib.compare`'s settings.
        """
        return compare_cell(line, cell, shell.user_ns)

    shell.register_magic_function(compare, "cell")


def compare_cell(line: str, cell: str, namespace: dict[str, Any]) -> Comparison | Run:
    settings = _settings(line)
    tolerances = {name: settings.pop(name, None) for name in ("rtol", "atol")}
    try:
        Workload(int, **tolerances)
    except ValueError as error:
        raise InputError(str(error).removeprefix("Workload: ")) from None
    functions: dict[str, Callable[[], Any]] = {}
    for number, block in enumerate(_blocks(cell), 1):
        name = " ".join("; ".join(map(ast.unparse, block)).split())
        name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
        functions[f"{name} #{number}" if name in functions else name] = _function(block, namespace)

    def statement(variant: str) -> Workload:
        return Workload(functions[variant], **tolerances)

    cases = benchlib.grid(variant=list(functions))
    settings["compare"] = "variant"
    run = benchlib.measure({"compare": statement}, cases, **settings)
    return Comparison.of(run) if len(functions) == 2 else run


def _settings(line: str) -> dict[str, Any]:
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


def _blocks(cell: str) -> list[list[ast.stmt]]:
    texts = re.split(r"(?m)^[ \t]*-{3,}[ \t]*\r?$", cell)
    try:
        blocks = [ast.parse(textwrap.dedent(text)).body for text in texts]
    except SyntaxError as error:
        raise InputError(f"Can't read {(error.text or '').strip()!r}: {error.msg}.") from None
    if len(blocks) == 1:
        blocks = [[statement] for statement in blocks[0]]
        prepares = (
            len(blocks) == 2 and _uses(blocks[1])[0] & _uses(blocks[0])[1] - _uses(blocks[0])[0]
        )
        if prepares or (len(blocks) > 2 and not all(isinstance(b[0], ast.Expr) for b in blocks)):
            raise InputError(
                "Put a line of --- between the blocks to compare, and set-up in a cell above."
            )
    if len(blocks := [block for block in blocks if block]) < 2:
        raise InputError(_USAGE)
    return blocks


def _uses(block: list[ast.stmt]) -> tuple[set[str], set[str]]:
    """The variables that it reads before it assigns them, and all that it assigns."""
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
        first = ("value", "iter", "generators")  # which run before what is written ahead of them
        for _, field in sorted(ast.iter_fields(node), key=lambda item: item[0] not in first):
            for child in field if isinstance(field, list) else [field]:
                if isinstance(child, ast.AST):
                    visit(child)

    for statement in block:
        visit(statement)
    return read, written


def _function(block: list[ast.stmt], namespace: dict[str, Any]) -> Callable[[], Any]:
    """It returns the block's last value. A variable that it assigns starts as the notebook's."""
    lines, last = [ast.unparse(statement) for statement in block], block[-1]
    if isinstance(last, ast.Expr):
        lines[-1] = f"return ({lines[-1]})"
    elif isinstance(last, ast.Assign | ast.AugAssign):
        target = last.targets[0] if isinstance(last, ast.Assign) else last.target
        lines.append(f"return ({ast.unparse(target)})")
    read, written = _uses(block)
    assigned = sorted(read & written & namespace.keys())
    body = textwrap.indent("\n".join(lines), "    ")
    source = f"def statement({', '.join(f'{name}={name}' for name in assigned)}):\n{body}\n"
    file = f"<compare-{abs(hash(source))}>"
    linecache.cache[file] = (0, None, source.splitlines(keepends=True), file)
    made: dict[str, types.FunctionType] = {}
    exec(compile(source, file, "exec"), namespace, made)
    return made["statement"]
