"""Prepares a notebook's parameters for a report: the values in effect, without local paths."""

import ast

from nbformat import NotebookNode

_INJECTED = "injected-parameters"  # papermill's tag for the cell that it adds


def _assignments(source: str) -> dict[str, ast.Assign | ast.AnnAssign]:
    try:
        statements = ast.parse(source).body
    except SyntaxError:
        return {}
    found: dict[str, ast.Assign | ast.AnnAssign] = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            found[ast.unparse(target)] = statement
    return found


def _with_values(source: str, values: dict[str, str]) -> str:
    """Return the cell's source with these values assigned, keeping its comments."""
    lines = source.encode().split(b"\n")  # ast gives column offsets in bytes
    own = _assignments(source)
    # Replacing from the end keeps the positions of the earlier values valid.
    in_order = sorted(own.items(), key=lambda item: (item[1].lineno, item[1].col_offset))
    for name, statement in reversed(in_order):
        if name in values and (old := statement.value) and old.end_lineno:
            before = lines[old.lineno - 1][: old.col_offset]
            after = lines[old.end_lineno - 1][old.end_col_offset :]
            lines[old.lineno - 1 : old.end_lineno] = [before + values[name].encode() + after]
    added = [f"{name} = {value}" for name, value in values.items() if name not in own]
    return "\n".join([b"\n".join(lines).decode(), *added])


def with_values_in_effect(cells: list[NotebookNode]) -> list[NotebookNode]:
    """Merge the cell that papermill injects into the parameters cell."""
    injected = [cell for cell in cells if _INJECTED in cell.metadata.tags]
    values = {
        name: ast.get_source_segment(cell.source, statement.value) or ""
        for cell in injected
        for name, statement in _assignments(cell.source).items()
        if statement.value and name != "out"
    }
    if not any("parameters" in cell.metadata.tags for cell in cells):
        return cells
    return [
        NotebookNode(cell | {"source": _with_values(cell.source, values)})
        if "parameters" in cell.metadata.tags
        else cell
        for cell in cells
        if _INJECTED not in cell.metadata.tags or cell.outputs
    ]


def forget_folders(notebook: NotebookNode) -> None:
    """Remove the local paths that papermill records in the notebook."""
    notes = notebook.metadata.get("papermill", {})
    for name in ("input_path", "output_path"):
        notes.pop(name, None)
    notes.get("parameters", {}).pop("out", None)
    for cell in notebook.cells:
        if _INJECTED in cell.metadata.tags:
            lines = cell.source.split("\n")
            cell.source = "\n".join(line for line in lines if not line.startswith("out = "))
