"""Reads in the caller's source how its variables got their values.

A number or a tensor does not show which code has made it. The statement that assigned it does.
"""

import ast
import contextlib
import importlib.util
import inspect
import linecache
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


class Origins:
    """The variables that some code can see, as the statements around it have left them."""

    def __init__(
        self, code: types.CodeType, names: dict[str, Any], is_compared: Callable[[str], bool]
    ) -> None:
        """`names` are its globals. `is_compared` says if each side has its own form of a module."""
        self.assigned: set[str] = set()  # all that the source binds
        self.imported: dict[str, tuple[str, str]] = {}  # by `from module import name`
        self.derived: set[str] = set()  # computed from a compared module, or changed after import
        self.lent: set[str] = set()  # given to a compared function that is called for its effect
        self._modules: set[str] = set()  # names of compared modules
        self._users: set[str] = set()  # functions and classes whose code uses a compared module
        self._is_compared, self._names = is_compared, names
        self._file = code.co_filename
        if isinstance(cells := names.get("In"), list):
            self._program = [statement for cell in cells for statement in parse(cell)]
            self._read(self._program)
        else:
            self._program = parse_file(self._file)
            self._read(self._statements_so_far(self._program, "<module>"))
        around = definitions_around(code)
        self.node = around[-1] if around else None
        for outer in around[:-1]:
            self.enter(outer)

    def enter(self, function: ast.AST | None) -> None:
        """Adds the variables of a function."""
        if isinstance(function, _FUNCTIONS):
            self._read_parameters(function)
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
            self._read(self._statements_so_far(function.body, function.name))

    def is_tainted(self, *nodes: ast.AST | None) -> bool:
        """Whether the code uses a compared module, or anything that came from one."""
        tainted = self._modules | self._users | self.derived | self.imported.keys()
        return any(tainted & _free_names(node) for node in nodes if node)

    def computes(self, node: ast.AST) -> bool:
        """Whether the code calls a compared module's code, or uses a result of that."""
        calls = (part.func for part in ast.walk(node) if isinstance(part, ast.Call))
        is_called = self.is_tainted(*(ast.Name(_owner(each), ast.Load()) for each in calls))
        return is_called or bool(self.derived & _free_names(node))

    def _statements_so_far(self, statements: list[ast.stmt], scope: str) -> list[ast.stmt]:
        """If that scope is still running, its later statements have not."""
        own = (
            f
            for f in running_frames()
            if (f.f_code.co_filename, f.f_code.co_name) == (self._file, scope)
        )
        line = next((frame.f_lineno for frame in own), math.inf)
        return [statement for statement in statements if statement.lineno <= line]

    def _read(
        self, statements: Iterable[ast.AST], is_sure: bool = True, is_steered: bool = False
    ) -> None:
        """Without `is_sure`, they may not have run. With `is_steered`, compared code chose so."""
        for node in statements:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node, is_sure)
            elif isinstance(node, _DEFINITIONS):
                self._read_definition(node, is_sure)
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                self._read_call(node.value)
            else:
                targets, source = _assignment(node)
                self._assign(targets, is_steered or self.is_tainted(source), is_sure)
                condition = getattr(node, "test", None) or getattr(node, "subject", None)
                inner = (child for block in _BLOCKS for child in getattr(node, block, ()))
                self._read(inner, False, is_steered or self.is_tainted(condition))

    def _read_import(self, node: ast.Import | ast.ImportFrom, is_sure: bool) -> None:
        for alias in node.names:
            self._bind(name := alias.asname or alias.name.partition(".")[0], False, is_sure)
            if isinstance(node, ast.Import):
                self._modules |= {name} if self._is_compared(alias.name) else set()
                self.assigned.discard(name)  # a call of a library's function changes no data
                continue
            with contextlib.suppress(ImportError):
                relative = "." * node.level + (node.module or "")
                module = importlib.util.resolve_name(relative, self._names.get("__package__"))
                if self._is_compared(module):
                    self.imported[name] = module, alias.name

    def _read_definition(self, node: Any, is_sure: bool) -> None:
        self._bind(node.name, False, is_sure)
        if self.uses_compared_code(node):
            self._users.add(node.name)
            shared = (part for part in ast.walk(node) if isinstance(part, ast.Global))
            self.derived.update(name for part in shared for name in part.names)
        if isinstance(node, ast.ClassDef):
            values = [part for part in node.body if isinstance(part, ast.Assign | ast.AnnAssign)]
            self.derived |= {node.name} if self.is_tainted(*values) else set()

    def uses_compared_code(self, definition: ast.AST) -> bool:
        imports = (p for p in ast.walk(definition) if isinstance(p, ast.Import | ast.ImportFrom))
        modules = (getattr(each, "module", None) or a.name for each in imports for a in each.names)
        return self.is_tainted(definition) or any(map(self._is_compared, modules))

    def _read_call(self, call: ast.Call) -> None:
        """One whose result is not used, as in `pkg.optimize(model)` or `model.load(pkg.DATA)`."""
        owner, arguments = _owner(call.func), [*call.args, *(each.value for each in call.keywords)]
        if owner in self._modules | self._users | self.imported.keys():
            self.lent.update(map(_owner, arguments))
        elif isinstance(call.func, ast.Attribute) and owner in self.assigned:
            self.derived |= {owner} if self.is_tainted(*arguments) else set()

    def _read_parameters(self, function: Any) -> None:
        """A parameter is derived if a call passes such a value, or if a fixture may give it."""
        parts = (part for statement in self._program for part in ast.walk(statement))
        calls = [part for part in parts if isinstance(part, ast.Call)]
        own = [call for call in calls if _owner(call.func) == getattr(function, "name", None)]
        is_passed = any(self.is_tainted(*call.args, *call.keywords) for call in own)
        for name in (part.arg for part in ast.walk(function.args) if isinstance(part, ast.arg)):
            self._bind(
                name, is_passed or name in self._users or self._is_shared_fixture(name), True
            )

    def _is_shared_fixture(self, name: str) -> bool:
        """Whether a conftest.py has a function of that name, which uses a compared module."""
        for module_name, module in sys.modules.copy().items():
            if module_name.endswith("conftest") and name in vars(module):
                code = getattr(inspect.unwrap(vars(module)[name]), "__code__", None)
                origins = code and Origins(code, vars(module), self._is_compared)
                if origins and origins.node and origins.uses_compared_code(origins.node):
                    return True
        return False

    def _assign(self, targets: Iterable[ast.expr], is_derived: bool, is_sure: bool) -> None:
        for target in targets:
            if isinstance(target, ast.Name):
                self._bind(target.id, is_derived, is_sure)
            elif isinstance(target, ast.Tuple | ast.List):
                self._assign(target.elts, is_derived, is_sure)
            elif is_derived or _owner(target) in self._modules | self.imported.keys():
                self.derived.add(_owner(target))

    def _bind(self, name: str, is_derived: bool, is_sure: bool) -> None:
        self.assigned.add(name)
        if is_sure:
            self.imported.pop(name, None)
            for names in (self.derived, self.lent, self._modules, self._users):
                names.discard(name)
        if is_derived:
            self.derived.add(name)


def running_frames() -> Iterator[types.FrameType]:
    """From the innermost one outwards."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def definitions_around(code: types.CodeType) -> list[ast.AST]:
    """The functions and classes in which that code stands, from the outermost to its own."""
    found: list[ast.AST] = []
    for node in (part for line in parse_file(code.co_filename) for part in ast.walk(line)):
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            if first <= code.co_firstlineno <= (node.end_lineno or 0):
                found.append(node)
                if (
                    first == code.co_firstlineno
                    and getattr(node, "name", "<lambda>") == code.co_name
                ):
                    return found
    return []


def parse(source: str | bytes) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(source).body
    return []


def parse_file(name: str) -> list[ast.stmt]:
    """It may also be a notebook's cell."""
    return parse("".join(linecache.getlines(name)))


def _assignment(node: ast.AST) -> tuple[list[ast.expr], ast.AST | None]:
    """What a statement binds, and the code from which the values come."""
    if isinstance(node, ast.Assign):
        return node.targets, node.value
    if isinstance(node, ast.AnnAssign) and node.value:
        return [node.target], node.value
    if isinstance(node, ast.AugAssign):
        return [node.target], ast.Tuple([ast.Name(_owner(node.target), ast.Load()), node.value])
    if isinstance(node, ast.For):
        return [node.target], node.iter
    if isinstance(node, ast.With):
        targets = [item.optional_vars for item in node.items if item.optional_vars]
        return targets, ast.Tuple([item.context_expr for item in node.items])
    return [], None


def _free_names(node: ast.AST) -> set[str]:
    """The names that it reads, without those that it binds itself."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    own = {part.arg for part in parts if isinstance(part, ast.arg)}
    own |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return {name.id for name in names} - own


def _owner(node: ast.AST) -> str:
    """The variable with which an expression such as `a.b[0]` begins."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
