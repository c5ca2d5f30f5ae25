"""The `%%compare` cell magic."""

import ast
import contextlib
import itertools
import os
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import torch

from benchlib import api
from benchlib.calls.user_data import as_one_argument
from benchlib.comparing import data_of, unique_names
from benchlib.errors import InputError, NoTime, suggestion
from benchlib.machine.quotas import usable_cores
from benchlib.notebook.blocks import ITEM, as_function, as_loop, undefined_names, variables_of
from benchlib.run import Comparison, Run, no_time_error
from benchlib.spec.cases import grid
from benchlib.spec.workload import Data, Statements, check_tolerances
from benchlib.values.leaves import leaves
from benchlib.values.named_tensors import is_float_tensor

_USAGE = "%%compare needs a statement to time, or several to compare."
# A token of the first line is a quoted text, the `name=` of a setting, a word or one character.
_TOKEN = r"""'[^']*'|"[^"]*"|\w+\s*=(?!=)|\w+|."""
_MAX_NAME_LENGTH = 60  # a variant is named by its code, which must fit into a table's cell


def register(shell: Any) -> None:
    def compare(line: str, cell: str) -> Comparison | Run:
        """Compare the speed of statements, which can use the notebook's variables.

            %%compare precision=1% threads=1
            x.pow(2).sum().sqrt()
            torch.linalg.vector_norm(x)

        A line of --- separates blocks of several statements, whose last values are compared. The
        first line takes a loop such as `for batch in batches`, and `benchlib.compare`'s settings.
        """
        return compare_cell(line, cell, shell.user_ns)

    shell.register_magic_function(compare, "cell")


def compare_cell(line: str, cell: str, namespace: dict[str, Any]) -> Comparison | Run:
    loop, setting_texts = _parse_first_line(line)
    settings = {name: _setting_value(name, text, namespace) for name, text in setting_texts.items()}
    tolerances = {name: settings.pop(name, None) for name in ("rtol", "atol")}
    check_tolerances(**tolerances)
    texts = _split_at_rules(cell)
    blocks = _parse_blocks(texts)
    source = "".join(["\n", *texts])  # the first line of the cell is `%%compare`
    functions: dict[str, Callable[..., Any]] = {}
    reads: dict[str, set[str]] = {}
    loops = {}
    names = unique_names(map(_name, blocks))
    blocks = [[*_unpacking(loop), *block] for block in blocks]
    inputs = _differentiable_variables(blocks, namespace) if settings.get("backward") else {}
    for name, block in zip(names, blocks, strict=True):
        functions[name] = as_function(block, source, namespace, loop is not None, inputs)
        loops[name] = None if loop else as_loop(block, source, namespace)
        reads[name] = variables_of(block).read

    cases = grid(variant=list(functions))
    compared = "variant" if len(functions) > 1 else None
    settings = {"threads": _chosen_threads(), **settings, "compare": compared}
    data = _read_data(loop, namespace, settings) if loop else None
    differentiated = [leaf for _, leaf in leaves(inputs) if is_float_tensor(leaf) and leaf.is_leaf]
    setups = {"compare": Statements(functions, loops, reads, data, tolerances, differentiated)}
    run = api.measure(setups, cases, **settings)
    # Only failed statements are searched, because an undefined name may be in an unused branch.
    failed = [str(result.axes["variant"]) for result in run.results if result.status == "error"]
    for name in failed:
        if undefined := list(undefined_names(functions[name].__code__, namespace)):
            raise NoTime(_not_defined(undefined[0], namespace))
    if len(functions) == 2:
        return Comparison.of(run)
    if not any(result.status == "ok" for result in run.results):
        raise no_time_error(run.results[0])
    return run


def _differentiable_variables(
    blocks: list[list[ast.stmt]], namespace: dict[str, Any]
) -> dict[str, Any]:
    """Return the variables that may hold tensors whose gradients `backward` should compute."""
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


@contextlib.contextmanager
def _short_errors(text: str, namespace: dict[str, Any]) -> Iterator[None]:
    """Turn any error in `text`, a part of the first line, into a one-line `InputError`."""
    try:
        yield
    except InputError:
        raise
    except NameError as error:
        raise InputError(_not_defined(error.name or "", namespace)) from None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"`{text}` failed with {type(error).__name__}: {cause}") from None


def _read_data(loop: ast.For, namespace: dict[str, Any], settings: dict[str, Any]) -> Data:
    text = ast.unparse(loop.iter)
    with _short_errors(text, namespace):
        return data_of(eval(text, namespace), settings, as_one_argument)


def _setting_value(name: str, text: str, namespace: dict[str, Any]) -> Any:
    """Return a setting's value.

    The text is a literal, a word such as cuda or 1%, or an expression of the notebook's variables.
    """
    if name in ("setup", "cases", "inputs"):
        raise InputError(f"%%compare has no setting {name!r}. For inputs, write `for x in data`.")
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    first_name = re.match(r"[^\W\d]\w*", text)
    is_expression = first_name and (first_name[0] in namespace or first_name[0] == "lambda")
    if name == "clock" and text in ("wall", "device"):
        return text
    is_path = name == "out" and not isinstance(namespace.get(text), str | os.PathLike)
    if is_path or not is_expression:
        return text
    with _short_errors(f"{name}={text}", namespace):
        value = eval(text, namespace)
    if name == "device" and not isinstance(value, str):  # `cuda` may also be an imported module
        return str(value) if isinstance(value, torch.device) else text
    return value


def _name(block: list[ast.stmt]) -> str:
    name = " ".join("; ".join(map(ast.unparse, block)).split())
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"


def _unpacking(loop: ast.For | None) -> list[ast.stmt]:
    """Return the statement that assigns an item of the data to the loop's variables."""
    return ast.parse(f"{ast.unparse(loop.target)} = {ITEM}").body if loop else []


def _parse_first_line(line: str) -> tuple[ast.For | None, dict[str, str]]:
    """Return the first line's loop, if it has one, and the text of each setting.

    Settings may come before or after the loop. The loop ends at the first setting or comment before
    which it is valid Python.
    """
    if not (start := re.search(r"(?:^|\s)for\s", line)):
        return None, _parse_settings(line)
    before, rest = line[: start.start()], line[start.start() :].strip()
    possible_ends = [match.start() for match in re.finditer(r"\s+\w+\s*=|\s*#", rest)]
    for end in [*possible_ends, len(rest)]:
        with contextlib.suppress(SyntaxError):
            (loop,) = ast.parse(f"{rest[:end].rstrip(':, ')}: pass").body
            assert isinstance(loop, ast.For)
            return loop, _parse_settings(f"{before} {rest[end:]}")
    raise InputError(f"Can't read {rest!r}. Write a loop such as `for batch in batches`.")


def _chosen_threads() -> int | None:
    """Return the kernel's thread count, or None if it is a default that exceeds the usable cores.

    torch's own default ignores a CPU quota.
    """
    count = torch.get_num_threads()
    defaults = (psutil.cpu_count(logical=False), psutil.cpu_count())
    return None if count in defaults and count > usable_cores() else count


def _parse_settings(line: str) -> dict[str, str]:
    """Return the text of each value, which ends at the next `name=` outside brackets and quotes."""
    settings: dict[str, str] = {}
    name = ""
    depth = 0
    for token in re.findall(_TOKEN, line):
        if token.startswith("#"):
            break
        if depth == 0 and (start := re.fullmatch(r"(\w+)\s*=", token)):
            name = start[1]
            settings[name] = ""
        elif name:
            settings[name] += token
            if token in "([{":
                depth += 1
            elif token in ")]}":
                depth -= 1
        elif token.strip():
            raise InputError(
                f"The first line takes settings such as threads=1, not {line.strip()!r}."
            )
    return {name: text.strip().removesuffix(",").strip() for name, text in settings.items()}


def _split_at_rules(cell: str) -> list[str]:
    return list(map(textwrap.dedent, re.split(r"(?m)^[ \t]*-{3,}[ \t]*\r?$", cell)))


def _parse_blocks(texts: list[str]) -> list[list[ast.stmt]]:
    """Parse the variants, which are the texts between lines of ---.

    If there is only one text, each of its statements is a variant. Lines are numbered as in the
    cell, whose first line is `%%compare`.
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
                "These statements look like steps of one program. Put a line of --- between the "
                "blocks to compare, and put any set-up in a cell above."
            )
    blocks = [block for block in blocks if block]
    if not blocks:
        raise InputError(_USAGE)
    return blocks


def _looks_like_one_program(statements: list[list[ast.stmt]]) -> bool:
    """Return whether some statements only prepare others, so that comparing them makes no sense."""
    if len(statements) == 2:
        first, second = map(variables_of, statements)
        return bool(second.read & (first.written - first.read))
    return len(statements) > 2 and not all(isinstance(only, ast.Expr) for (only,) in statements)
