"""Pickles a set-up for compared revisions or environments, and refuses values they can't share.

A set-up may use what it imports, functions and classes, constants that are written as literals, and
its case's values. Any other value may have been computed by the working tree's code.
"""

import ast
import contextlib
import enum
import functools
import importlib
import importlib.util
import inspect
import io
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NoReturn

import torch

from benchlib.errors import InputError
from benchlib.machine.libraries import is_library
from benchlib.revisions import literals
from benchlib.revisions.own_copies import copy_of, is_importable
from benchlib.revisions.pickling import Pickler, Sources
from benchlib.revisions.same_code import require_same_code
from benchlib.revisions.source_code import (
    DEFINITIONS,
    Binding,
    bindings,
    definitions_around,
    parse,
    parse_file,
    targets_of,
    walk,
)
from benchlib.spec.job import Checkout
from benchlib.values.contents import is_array

Name = tuple[str, str]  # a module, and a name in it
_ABSENT = object()


class ComparedModules:
    """The imported modules that each compared revision has its own copy of."""

    def __init__(
        self, checkouts: Collection[Checkout], folders: Sequence[str], by_value: Collection[str]
    ) -> None:
        """`folders` are the folders in the sides' PYTHONPATH."""
        self.checkouts = checkouts
        self.modules: dict[str, types.ModuleType] = {}
        for name, module in sys.modules.copy().items():
            if is_library(name) or name in by_value or not is_importable(module):
                continue
            is_on_path = PathFinder.find_spec(name.partition(".")[0], list(folders)) is not None
            if is_on_path or any(copy_of(Path(module.__file__ or ""), each) for each in checkouts):
                self.modules[name] = module
        # The names under which these modules hold an object, by the object's id.
        self.names: dict[int, list[Name]] = defaultdict(list)
        for name, module in self.modules.items():
            for member, value in vars(module).items():
                if not member.startswith("__") and _has_own_identity(value):
                    self.names[id(value)].append((name, member))

    def is_code(self, value: Any) -> bool:
        """Return whether the value is a function, a class, or a compared module's callable.

        A bound method does not count as a function, because it holds its object.
        """
        is_function = inspect.isroutine(value) or isinstance(value, type)
        is_unbound = isinstance(getattr(value, "__self__", None), types.ModuleType | type | None)
        return (is_function and is_unbound) or (callable(value) and id(value) in self.names)

    def check_set_up(self, setup: Any) -> None:
        """Refuse a partial function, a method or a callable object that carries values."""
        while isinstance(setup, functools.partial) and not self.is_code(setup):
            arguments: dict[Any, Any] = dict(enumerate(setup.args)) | setup.keywords
            for position, value in arguments.items():
                if not (self.is_code(value) or literals.is_written_in_partial(value, position)):
                    name = f"`{position}`" if isinstance(position, str) else position + 1
                    _refuse(f"its argument {name}")
            setup = setup.func
        owner = getattr(setup, "__self__", setup)
        if not (self.is_code(setup) or type(owner).__module__.startswith("benchlib.")):
            attributes = list(getattr(owner, "__dict__", ()))
            if attributes:
                _refuse(f"`self.{attributes[0]}`")

    def new_pickler(self, file: io.BytesIO, sources: Sources) -> Pickler:
        return _SidePickler(file, sources, self)


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"The set-up uses {what}, a value that was made or changed outside it. Each compared "
        "revision must make its own values, so move that code into the set-up, or use the pytest "
        "plug-in. A set-up may use imports, functions, classes, literal constants and its case's "
        "values."
    )


def _has_own_identity(value: Any) -> bool:
    """Return whether this object's id shows that it came from the module that holds it.

    It does not for values such as small integers, because unrelated modules share those objects.
    """
    if isinstance(value, types.FunctionType | type):
        return not is_library(value.__module__)
    kinds = (dict, list, set, functools.partial, torch.nn.Module, torch.jit.ScriptFunction)
    is_instance = not (is_library(type(value).__module__) or isinstance(value, enum.Enum))
    return (
        isinstance(value, kinds)
        or is_array(value)
        or is_instance
        or hasattr(type(value), "cache_info")  # a function under `functools.cache`
    )


class _Imported:
    """A placeholder that each side replaces, on unpickling, by importing one of these names."""

    def __init__(self, *names: Name) -> None:
        self._names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_object, self._names


def _own_object(*names: Name) -> Any:
    """Import the object with these names. In the caller, they all refer to the same object.

    They must be one object here too, because it is unknown which name the set-up meant.
    """
    found = []
    last_error = None
    for module, name in names:
        try:
            found.append(getattr(importlib.import_module(module), name))
        except (ImportError, AttributeError) as error:
            last_error = error
    if not found:
        raise last_error or AssertionError
    if any(value is not found[0] for value in found):
        listed = " and ".join(sorted({".".join(name) for name in names}))
        raise InputError(
            f"{listed} are one object in the caller, but not on this side. "
            "Name the one that you mean inside the set-up."
        )
    return found[0]


class _SidePickler(Pickler):
    def __init__(self, file: io.BytesIO, sources: Sources, compared: ComparedModules) -> None:
        super().__init__(file, sources)
        self._compared = compared

    def persistent_id(self, value: Any) -> Any:
        """Replace an object of a compared module by a placeholder, which each side imports.

        Unlike `reducer_override`, this hook also sees plain dicts and lists.
        """
        names = self._compared.names.get(id(value))
        return _Imported(*names) if names else None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind.__module__ in self._compared.modules and not isinstance(value, enum.Enum | type):
            _refuse(f"a {kind.__name__}")
        if kind is types.ModuleType and value.__name__ not in sys.modules:
            require_same_code(self._compared.checkouts, vars(value).get("__file__") or "")
        reduced = super().reducer_override(value)
        if reduced is NotImplemented:  # the value is pickled by name
            return reduced
        if kind is types.FunctionType and not is_library(value.__globals__.get("__name__")):
            _, state = reduced[2]  # the function's `__dict__`, and its other attributes
            self._check_function(value, state)
        elif isinstance(value, type) and not is_library(value.__module__):
            self._check_class(value)
        return reduced

    def _check_function(self, function: types.FunctionType, state: dict[str, Any]) -> None:
        """Check a pickled function's variables, and replace imported ones by placeholders.

        `state` is cloudpickle's state for the function. It is changed in place.
        """
        code, namespace = function.__code__, function.__globals__
        around = definitions_around(code)  # the last is the function's own definition
        if not around and function.__name__.startswith("__"):  # as generated for a dataclass
            return
        programs = _programs(namespace, code.co_filename)

        def to_send(name: str, value: Any) -> Any:
            found = _find_bindings(name, around[:-1], programs)
            return self._value_to_send(name, value, found, namespace)

        variables = state["__globals__"]
        state["__globals__"] = {name: to_send(name, value) for name, value in variables.items()}
        cells = list(function.__closure__ or ())
        for index, name in enumerate(code.co_freevars):
            try:
                value = cells[index].cell_contents
            except ValueError:  # it has no value yet
                continue
            if (imported := to_send(name, value)) is not value:
                cells[index] = types.CellType(imported)
        state["__closure__"] = tuple(cells) or None

        # Default values are pickled too, so they must be constants or code.
        arguments: Any = getattr(around[-1], "args", None) if around else None
        written = [*arguments.defaults, *filter(None, arguments.kw_defaults)] if arguments else []
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for value, node in zip(defaults, written, strict=False):
            # `to_send` refuses a computed variable, and returns a placeholder for an imported one.
            # An imported default can't be used, since it has the value of the caller's revision.
            is_constant = isinstance(node, ast.Name) and to_send(node.id, value) is value
            is_code = self._compared.is_code(value)
            if not (is_constant or is_code or literals.is_written_as(node, value)):
                _refuse(f"the default `{ast.unparse(node)}`")
        sent = [name for name, value in variables.items() if state["__globals__"][name] is value]
        require_same_code(self._compared.checkouts, code.co_filename, function, sent)

    def _check_class(self, kind: type) -> None:
        """Check the class's attributes, which are pickled with it."""
        namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        files = [namespace.get("__file__") or "", *self.sources]
        programs = (program for file in files for program in _programs(namespace, file))
        nodes = (node for program in programs for node in walk(program))
        classes = (node for node in nodes if isinstance(node, ast.ClassDef))
        body = next((node.body for node in classes if node.name == kind.__name__), [])
        for name, value in vars(kind).items():
            found = bindings(body, name)
            is_generated = name.startswith("_") and not found
            is_descriptor = hasattr(type(value), "__get__")
            if not (is_generated or is_descriptor or isinstance(value, enum.Enum)):
                self._value_to_send(name, value, found, namespace)

    def _value_to_send(
        self, name: str, value: Any, found: list[Binding], namespace: dict[str, Any]
    ) -> Any:
        """Return the variable's value, or a placeholder if each side should import it.

        Raise an error if the value can't be shared.
        """
        statements = [binding.statement for binding in found]
        is_assigned = any(map(targets_of, statements))
        is_changed = any(
            isinstance(target, ast.Attribute | ast.Subscript)
            for statement in statements
            for target in targets_of(statement)
        )
        if isinstance(value, types.ModuleType):
            if is_changed and value.__name__ in self._compared.modules:
                _refuse(f"`{name}`")
            return value
        for module, member in _imports(name, statements, namespace.get("__package__")):
            is_imported = getattr(sys.modules.get(module), member, _ABSENT) is value
            if is_imported and not is_changed:
                return _Imported((module, member))
        is_defined = not is_assigned and any(isinstance(each, DEFINITIONS) for each in statements)
        is_code = (is_defined or self._compared.is_code(value)) and not is_changed
        if not (is_code or name.startswith("__") or literals.is_constant(name, value, found)):
            _refuse(f"`{name}`")
        return value


def _programs(namespace: dict[str, Any], file: str) -> list[list[ast.stmt]]:
    """Return the statements of a module, or those of each cell of a notebook, the latest first."""
    cells = namespace.get("In")  # IPython's history of inputs
    return list(map(parse, reversed(cells))) if isinstance(cells, list) else [parse_file(file)]


def _find_bindings(
    name: str, around: list[ast.AST], programs: list[list[ast.stmt]]
) -> list[Binding]:
    """Return the statements that bind a name.

    The enclosing functions are searched from the innermost one, and then the module.
    """
    for function in reversed(around):
        if isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            if name in (getattr(node, "arg", "") for node in ast.walk(function.args)):
                return []  # it is a parameter
            if isinstance(function.body, list) and (found := bindings(function.body, name)):
                return found
    for bound in (name, "*"):  # "*" finds `from module import *`
        for program in programs:
            if found := bindings(program, bound):
                return found
    return []


def _imports(name: str, statements: list[ast.AST], package: str | None) -> Iterator[Name]:
    """Yield what the statements import under this name, the latest first."""
    for statement in (each for each in reversed(statements) if isinstance(each, ast.ImportFrom)):
        for alias in statement.names:
            if (alias.asname or alias.name) in (name, "*"):
                with contextlib.suppress(ImportError):
                    relative = "." * statement.level + (statement.module or "")
                    module = importlib.util.resolve_name(relative, package)
                    yield module, name if alias.name == "*" else alias.name
