"""Reads in the caller's source how a function's variables got their values.

A number or a tensor does not show which code has made it. The statement that assigned it does.
"""

import ast
import contextlib
import importlib.util
import linecache
import types
from collections.abc import Callable, Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


class Origins:
    """The variables that one function can see, as the statements around it have left them."""

    def __init__(self, function: types.FunctionType, is_compared: Callable[[str], bool]) -> None:
        """`is_compared` tells by a module's name whether each side has its own form of it."""
        self.assigned: set[str] = set()  # all that the source binds
        self.imported: dict[str, tuple[str, str]] = {}  # by `from module import name`
        self.derived: set[str] = set()  # computed from a compared module, or changed after import
        self._modules: set[str] = set()  # names of compared modules
        self._users: set[str] = set()  # functions and classes whose code uses a compared module
        self._is_compared, self._package = is_compared, function.__globals__.get("__package__")
        program = _program_of(function)
        self._read(program)
        around = definitions_around(function.__code__)
        self.node = around[-1] if around else None
        for outer in around[:-1]:
            if isinstance(outer, _FUNCTIONS):
                self._read_parameters(outer, program)
                self._read(outer.body if isinstance(outer.body, list) else [])

    def is_tainted(self, *nodes: ast.AST | None) -> bool:
        """Whether the code uses a compared module, or anything that came from one."""
        tainted = self._modules | self._users | self.derived | self.imported.keys()
        return any(name in tainted for node in nodes if node for name in _names(node))

    def _read(self, statements: Iterable[ast.AST]) -> None:
        for node in statements:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._read_import(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._read_definition(node)
            elif isinstance(node, ast.Assign):
                self._assign(node.targets, self.is_tainted(node.value))
            elif isinstance(node, ast.AnnAssign) and node.value:
                self._assign([node.target], self.is_tainted(node.value))
            elif isinstance(node, ast.AugAssign):
                self._assign([node.target], self.is_tainted(node))
            elif isinstance(node, ast.For):
                self._assign([node.target], self.is_tainted(node.iter))
            elif isinstance(node, ast.With):
                for item in node.items:
                    self._assign(
                        filter(None, [item.optional_vars]), self.is_tainted(item.context_expr)
                    )
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                # As in `model.load_state_dict(pkg.WEIGHTS)`
                is_own = (owner := _owner(call.func)) not in self._modules | self.imported.keys()
                if is_own and isinstance(call.func, ast.Attribute) and owner in self.assigned:
                    self.derived |= (
                        {owner} if self.is_tainted(*call.args, *call.keywords) else set()
                    )
            if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                self._read(child for block in _BLOCKS for child in getattr(node, block, ()))

    def _read_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self._bind(name := alias.asname or alias.name.partition(".")[0])
            if isinstance(node, ast.Import):
                self._modules |= {name} if self._is_compared(alias.name) else set()
                self.assigned.discard(name)  # a call of a library's function changes no data
                continue
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), self._package
                )
                if self._is_compared(module):
                    self.imported[name] = module, alias.name

    def _read_definition(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self._bind(node.name)
        imports = (part for part in ast.walk(node) if isinstance(part, ast.Import | ast.ImportFrom))
        names = (getattr(each, "module", None) or a.name for each in imports for a in each.names)
        if self.is_tainted(node) or any(map(self._is_compared, names)):
            self._users.add(node.name)
        if isinstance(node, ast.ClassDef):
            values = [part for part in node.body if isinstance(part, ast.Assign | ast.AnnAssign)]
            self.derived |= {node.name} if self.is_tainted(*values) else set()

    def _read_parameters(self, function: ast.AST, program: list[ast.stmt]) -> None:
        """A parameter is derived if a call passes such a value, or if a fixture may give it."""
        calls = (part for line in program for part in ast.walk(line) if isinstance(part, ast.Call))
        own = [call for call in calls if _owner(call.func) == getattr(function, "name", None)]
        is_passed = any(self.is_tainted(*call.args, *call.keywords) for call in own)
        for parameter in ast.walk(vars(function)["args"]):
            if isinstance(parameter, ast.arg):
                self._bind(parameter.arg, is_passed or parameter.arg in self._users)

    def _assign(self, targets: Iterable[ast.expr], is_derived: bool) -> None:
        for target in targets:
            if isinstance(target, ast.Name):
                self._bind(target.id, is_derived)
            elif isinstance(target, ast.Tuple | ast.List):
                self._assign(target.elts, is_derived)
            elif is_derived or _owner(target) in self._modules | self.imported.keys():
                self.derived.add(_owner(target))

    def _bind(self, name: str, is_derived: bool = False) -> None:
        self.assigned.add(name)
        self.imported.pop(name, None)
        for names in (self.derived, self._modules, self._users):
            names.discard(name)
        if is_derived:
            self.derived.add(name)


def definitions_around(code: types.CodeType) -> list[ast.AST]:
    """The functions and classes in which that code stands, from the outermost to its own."""
    found: list[ast.AST] = []
    for statement in parse("".join(linecache.getlines(code.co_filename))):
        for node in ast.walk(statement):
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                first = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
                if first <= code.co_firstlineno <= (node.end_lineno or 0):
                    found.append(node)
                    if (first, getattr(node, "name", "<lambda>")) == (
                        code.co_firstlineno,
                        code.co_name,
                    ):
                        return found
    return []


def parse(source: str | bytes) -> list[ast.stmt]:
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(source).body
    return []


def _program_of(function: types.FunctionType) -> list[ast.stmt]:
    """The statements of its file, or of the notebook's cells in the order in which they ran."""
    if isinstance(cells := function.__globals__.get("In"), list):
        return [statement for cell in cells for statement in parse(cell)]
    return parse("".join(linecache.getlines(function.__code__.co_filename)))


def _names(node: ast.AST) -> Iterator[str]:
    return (part.id for part in ast.walk(node) if isinstance(part, ast.Name))


def _owner(node: ast.AST) -> str:
    """The variable with which an expression such as `a.b[0]` begins."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""
