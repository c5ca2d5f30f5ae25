"""The `%%compare` cell magic."""

import ast
import contextlib
import itertools
import re
import shlex
import textwrap
from collections.abc import Callable
from typing import Any

import psutil
import torch

from benchlib import api
from benchlib.calls.user_data import as_one_argument
from benchlib.comparing import data_of, unique_names
from benchlib.errors import InputError, NoTime, suggestion
from benchlib.machine.quotas import usable_cores
from benchlib.notebook.blocks import ITEM, as_function, as_loop, variables_of
from benchlib.run import Comparison, Run, no_time
from benchlib.spec.cases import grid
from benchlib.spec.workload import Statements, check_tolerances
from benchlib.values.leaves import leaves
from benchlib.values.named_tensors import is_float_tensor

_USAGE = "%%compare needs a statement to time, or several to compare."
_MAX_NAME_LENGTH = 60  # a variant is named by its code, which must fit into a table's cell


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
    texts = _split_at_rules(cell)
    blocks, source = _parse_blocks(texts), "".join(["\n", *texts])
    functions: dict[str, Callable[..., Any]] = {}
    named: dict[str, set[str]] = {}
    loops = {}
    names = unique_names(map(_name, blocks))
    blocks = [[*_unpacking(loop), *block] for block in blocks]
    inputs = _differentiable_variables(blocks, namespace) if settings.get("backward") else {}
    for name, block in zip(names, blocks, strict=True):
        functions[name] = as_function(block, source, namespace, loop is not None, inputs)
        loops[name] = None if loop else as_loop(block, source, namespace)
        named[name] = variables_of(block).read

    if isinstance(check := settings.get("check"), str) and callable(namespace.get(check)):
        settings["check"] = namespace[check]

    cases = grid(variant=list(functions))
    compared = "variant" if len(functions) > 1 else None
    settings = {"threads": _chosen_threads(), **settings, "compare": compared}
    data = data_of(_evaluate(loop.iter, namespace), settings, as_one_argument) if loop else None
    differentiated = [leaf for _, leaf in leaves(inputs) if is_float_tensor(leaf) and leaf.is_leaf]
    setups = {"compare": Statements(functions, loops, named, data, tolerances, differentiated)}
    run = api.measure(setups, cases, **settings)
    for result in run.results:
        if unknown := re.fullmatch(r"NameError: name '(\w+)' is not defined", result.reason):
            raise NoTime(_not_defined(unknown[1], namespace))
    if len(functions) == 2:
        return Comparison.of(run)
    if not any(result.status == "ok" for result in run.results):
        raise no_time(run.results[0])
    return run


def _differentiable_variables(
    blocks: list[list[ast.stmt]], namespace: dict[str, Any]
) -> dict[str, Any]:
    """The variables that hold the tensors to differentiate by."""
    found = {}
    for name in sorted({name for block in blocks for name in variables_of(block).read}):
        value: Any = namespace.get(name)
        if is_float_tensor(value):
            found[name] = value if value.is_leaf else value.detach()
        elif type(value) in (list, tuple, dict):
            found[name] = value
    return found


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
    return ast.parse(f"{ast.unparse(loop.target)} = {ITEM}").body if loop else []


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


def _split_at_rules(cell: str) -> list[str]:
    return list(map(textwrap.dedent, re.split(r"(?m)^[ \t]*-{3,}[ \t]*\r?$", cell)))


def _parse_blocks(texts: list[str]) -> list[list[ast.stmt]]:
    """The variants: the texts between lines of ---, or of only one, its single statements.

    Their lines are numbered as in the cell, whose first line is `%%compare`.
    """
    starts = itertools.accumulate((text.count("\n") for text in texts[:-1]), initial=1)
    try:
        blocks = [ast.parse("\n" * n + text).body for n, text in zip(starts, texts, strict=True)]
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
        first, second = map(variables_of, statements)
        return bool(second.read & (first.written - first.read))
    return len(statements) > 2 and not all(isinstance(only, ast.Expr) for (only,) in statements)
