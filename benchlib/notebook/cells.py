"""Reads which parameters a notebook's cells declare, and which ones papermill has injected."""

import ast
import difflib
from collections.abc import Collection, Sequence

from benchlib.errors import InputError, suggestion

_INJECTED_HEADING = "# Parameters\n"  # papermill's cell begins with this
_NEAR_MISS = 0.8  # how alike two names are if one of five letters differs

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


def assigned_values(source: str) -> dict[str, str]:
    """The source of each value that a cell gives to a single name at its top level."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    values = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                values[name] = ast.unparse(value)
    return values


def refuse_misspelt_names(declared: Declarations, settings: Collection[str]) -> None:
    """A line without a type is a setting or the user's own variable, so only a near miss is one."""
    known = [*settings, *(name for name, annotation in declared.items() if annotation)]
    for name in (name for name in declared if name not in known):
        if close := difflib.get_close_matches(name.lower(), known, n=1, cutoff=_NEAR_MISS):
            raise InputError(
                f"There is no parameter {name!r}. Did you mean {close[0]!r}? If it is one of your "
                "own, give it a type."
            )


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
