"""In a live notebook, refuses a cell that would use what was made from older parameters or code.

A parameter's or a function's *version* is its source. Each variable remembers the versions that it
was made from, directly or through other variables.
"""

import ast
from collections.abc import Collection, Iterator
from typing import Any

from IPython.core.error import InputRejected

from benchlib.errors import WithoutTraceback
from benchlib.notebook.cells import assigned_values, declarations

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WITHOUT_EFFECT = ("out", "resume")  # on what is measured


class StaleResult(WithoutTraceback, InputRejected):
    """A cell was not run, since it needs a variable that is out of date."""


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, context)}


def _reads(statement: ast.AST) -> set[str]:
    """What it takes from outside. That leaves out what it updates, as in `runs += [run]`."""
    arguments = {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
    return _names(statement, ast.Load) - _names(statement, ast.Store) - arguments


def _measures(statement: ast.AST) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    return any(isinstance(call, ast.Attribute) and call.attr == "settings" for call in calls)


class _Tracker(ast.NodeTransformer):
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.parameters: dict[str, str] = {}  # their versions
        self._namespace = namespace
        self._definitions: dict[str, ast.stmt] = {}
        self._made_from: dict[str, dict[str, str]] = {}
        # For each cell, the variables that were up to date when it first ran. One that was old
        # then is kept on purpose, as `before` is in `benchlib.diff(before, run)`.
        self._guarded: dict[str, set[str]] = {}
        self._running: ast.Module | None = None
        self._identities: dict[str, int] = {}

    def visit_Module(self, cell: ast.Module) -> ast.Module:
        """IPython calls this before it runs a cell."""
        needed = set(self._needs(cell))
        if (key := ast.dump(cell)) not in self._guarded:
            allowed = () if _measures(cell) else self._made_from
            self._guarded[key] = {
                name
                for name in needed & self._made_from.keys()
                if not self._changes(name)
                or (name not in allowed and self.parameters.keys() & self._changes(name))
            }
        for name in sorted(needed & self._guarded[key]):
            if changes := self._changes(name):
                raise StaleResult(
                    f"{name!r} was made before {changes[0]!r} changed. Run the cells again, from "
                    "the one after that change."
                )
        self.begin(cell)
        return cell

    def begin(self, cell: ast.Module) -> None:
        self._running = cell
        self._identities = {name: id(value) for name, value in self._namespace.items()}

    def after_cell(self, result: Any) -> None:
        cell, self._running = self._running, None
        if cell is None or result is None:
            return
        source = result.info.raw_cell
        values, declared = assigned_values(source), declarations(source)
        is_parameters_cell = "out" in declared and any(declared.values())
        if is_parameters_cell or (
            len(values) == len(cell.body) and values.keys() <= self.parameters.keys()
        ):
            self.parameters |= values
            return
        for statement in cell.body:
            if isinstance(statement, _DEFINITIONS):
                self._definitions[statement.name] = statement
                self._made_from.pop(statement.name, None)
                continue
            sources = set(self.parameters) if _measures(statement) else set()
            for name in self._with_functions(_reads(statement)):
                sources |= {name, *self._made_from.get(name, ())}
            versions = {
                s: v for s in sources if s not in _WITHOUT_EFFECT and (v := self._version(s))
            }
            for name in _names(statement, ast.Store) - self.parameters.keys():
                if result.success or id(self._namespace.get(name)) != self._identities.get(name):
                    self._made_from[name] = versions

    def _needs(self, cell: ast.Module) -> Iterator[str]:
        own: set[str] = set()
        for statement in cell.body:
            if not isinstance(statement, _DEFINITIONS):
                yield from self._with_functions(_reads(statement) - own) - own
                own |= _names(statement, ast.Store)
            else:
                own.add(statement.name)

    def _with_functions(self, names: set[str]) -> set[str]:
        """A function reads its variables when it is called."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += _reads(self._definitions[name]) if name in self._definitions else ()
        return found

    def _version(self, name: str) -> str | None:
        definition = self._definitions.get(name)
        return self.parameters.get(name) or (ast.dump(definition) if definition else None)

    def _changes(self, name: str) -> list[str]:
        versions = self._made_from.get(name, {})
        return sorted(source for source, old in versions.items() if self._version(source) != old)


def watch(namespace: Any, parameters: Collection[str]) -> None:
    """Starts with the cell that is running, if `namespace` is that of a kernel."""
    shell = namespace["get_ipython"]() if "get_ipython" in namespace else None
    if shell is None or shell.user_ns is not namespace:
        return
    if any(isinstance(each, _Tracker) for each in shell.ast_transformers):
        return
    *earlier, running = namespace["In"]
    tracker = _Tracker(namespace)
    for source in earlier:
        tracker.parameters |= {n: v for n, v in assigned_values(source).items() if n in parameters}
    tracker.begin(ast.parse(running))
    shell.ast_transformers.append(tracker)
    shell.events.register("post_run_cell", tracker.after_cell)
