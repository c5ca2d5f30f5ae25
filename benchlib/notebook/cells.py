"""Reads which parameters a notebook's cells declare, and which ones papermill has injected."""

import ast
import re
from collections.abc import Collection, Sequence

from benchlib.errors import InputError, suggestion

_INJECTED_HEADING = "# Parameters\n"  # papermill's cell begins with this

Declarations = dict[str, str | None]  # each variable's name, and the source of its annotation


def declarations(source: str) -> Declarations:
    """Return the variables that a cell assigns at its top level."""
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


def find_parameters_cell(history: Sequence[str], settings: Collection[str]) -> Declarations | None:
    """Return what the latest parameters cell declares, or None if no cell looks like one.

    A kernel can't see cell tags. So the cell is recognised by having an annotated variable,
    together with `out` or several other settings.
    """
    for source in reversed(history):
        declared = declarations(source)
        has_settings = "out" in declared or len(declared.keys() & set(settings)) > 1
        if has_settings and any(declared.values()):
            return declared
    return None


def refuse_unknown_names(declared: Declarations, settings: Collection[str]) -> None:
    """Raise an error for a variable that has no type and is not a setting.

    Otherwise it would be silently ignored.
    """
    known = [*settings, *(name for name, annotation in declared.items() if annotation)]
    for name in declared:
        if name not in known and not name.startswith("_"):
            parts = [
                f"There is no parameter {name!r}.",
                suggestion(name, known, or_list=False),
                f"If it is a parameter of your own, give it a type, as in `{name}: int = 1`.",
            ]
            raise InputError(" ".join(filter(None, parts)))


def uses_latest_value(history: Sequence[str], name: str) -> bool:
    """Return whether a function reads the variable, or a cell has read it since its last change."""
    is_used = False
    for source in history:
        try:
            statements = ast.parse(source).body
        except SyntaxError:
            continue
        for statement in statements:
            nodes = list(ast.walk(statement))
            mentions = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
            if mentions and any(isinstance(node, ast.FunctionDef | ast.Lambda) for node in nodes):
                arguments = {node.arg for node in nodes if isinstance(node, ast.arg)}
                if name not in arguments:
                    return True
            elif mentions:
                # A statement that starts with the name changes it, as in `n = 2` or `n.append(2)`.
                is_used = not re.match(rf"{name}\b", ast.unparse(statement))
    return is_used


def match_name(given: str, known: Collection[str]) -> str:
    """Return the parameter that a name means, ignoring letter case and hyphens."""
    if given in known:
        return given
    for name in known:
        if name.lower() == given.strip().lower().replace("-", "_"):
            return name
    raise InputError(f"There is no parameter {given!r}. {suggestion(given, known)}")


def respelled_names(history: Sequence[str], parameters: Collection[str]) -> dict[str, str]:
    """Map injected names such as `Batch` to the parameters they mean, and refuse unknown ones.

    papermill only warns about an unknown name, but the cell that it injects is in IPython's
    history.
    """
    headed = [i for i, source in enumerate(history) if source.startswith(_INJECTED_HEADING)]
    if not headed:
        return {}
    earlier = [name for source in history[: headed[-1]] for name in declarations(source)]
    injected = declarations(history[headed[-1]])
    # The notebook's own parameters cell may have the same heading. Unlike papermill's cell, it sets
    # every parameter.
    if set(earlier) & set(parameters) <= injected.keys():
        return {}
    known = [*parameters, *earlier]
    respelled = {name: match_name(name, known) for name in injected if name not in known}
    for name, meant in respelled.items():
        if meant in injected:
            raise InputError(f"The parameter {meant!r} is given twice, once as {name!r}.")
    return respelled
