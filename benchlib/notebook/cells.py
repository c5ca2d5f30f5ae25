"""Reads which parameters a notebook's cells declare, and which ones papermill has injected."""

import ast
from collections.abc import Collection, Sequence

from benchlib.errors import InputError, suggestion

_INJECTED_HEADING = "# Parameters\n"  # papermill's cell begins with this

Declarations = dict[str, str | None]  # each variable's name, and the source of its annotation


def declarations(source: str) -> Declarations:
    """The variables that a cell assigns at its top level."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    declared: Declarations = {}
    for statement in statements:
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
            declared[statement.target.id] = ast.unparse(statement.annotation)
        elif isinstance(statement, ast.Assign):
            declared |= {t.id: None for t in statement.targets if isinstance(t, ast.Name)}
    return declared


def names_read(source: str) -> set[str]:
    """The variables that a cell reads as it runs, and not only in the functions that it defines."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return set()
    nodes = (n for s in statements if not isinstance(s, ast.FunctionDef) for n in ast.walk(s))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def find_parameters_cell(history: Sequence[str]) -> Declarations | None:
    """The latest cell that sets `out` and annotates a variable. A kernel can't see cell tags."""
    for source in reversed(history):
        declared = declarations(source)
        if "out" in declared and any(declared.values()):
            return declared
    return None


def match_name(given: str, known: Collection[str]) -> str:
    """The parameter that a name means, whatever its letter case and hyphens."""
    if given in known:
        return given
    for name in known:
        if name.lower() == given.strip().lower().replace("-", "_"):
            return name
    raise InputError(f"There is no parameter {given!r}. {suggestion(given, known)}")


def respelled_names(history: Sequence[str], parameters: Collection[str]) -> dict[str, str]:
    """Maps injected names such as `Batch` to the parameters that they mean. Refuses unknown ones.

    papermill only warns about an unknown name, but its cell is in IPython's history.
    """
    headed = [i for i, source in enumerate(history) if source.startswith(_INJECTED_HEADING)]
    if not headed:
        return {}
    earlier = [name for source in history[: headed[-1]] for name in declarations(source)]
    injected = declarations(history[headed[-1]])
    # The notebook's own cell may have that heading too. It is the one that sets every default.
    if set(earlier) & set(parameters) <= injected.keys():
        return {}
    known = [*parameters, *earlier]
    respelled = {name: match_name(name, known) for name in injected if name not in known}
    for name, meant in respelled.items():
        if meant in injected:
            raise InputError(f"The parameter {meant!r} is given twice, once as {name!r}.")
    return respelled
