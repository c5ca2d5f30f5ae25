"""Pickles a benchmark for sides that have their own code, so that each takes its own objects.

What the caller has imported travels as a name. What the working tree has built can't, and is
reported, so that those sides get no time and a gate fails as unjudged.
"""

import ast
import contextlib
import enum
import functools
import importlib
import io
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchlib.errors import InputError
from benchlib.machine.libraries import is_library, is_users_file
from benchlib.revisions.origins import (
    Origins,
    definitions_around,
    parse,
    parse_file,
    running_frames,
)
from benchlib.revisions.own_copies import copy_of, is_importable
from benchlib.revisions.pickling import Pickler, Sources
from benchlib.spec.job import Checkout
from benchlib.values.contents import is_array
from benchlib.values.reach import ATOMS

Name = tuple[str, str]  # a module, and a name in it


class Sides:
    """What differs between the sides, and what has been found that they would share."""

    def __init__(
        self, checkouts: Collection[Checkout], by_value: Collection[str], any_folder: bool
    ) -> None:
        """With `any_folder`, a side may have its own form of a module outside the repository."""
        self.problem = ""
        self.checkouts = checkouts
        self.modules = {
            name: module
            for name, module in sys.modules.copy().items()
            if not is_library(name) and name not in by_value and is_importable(module)
            if any_folder or any(copy_of(Path(module.__file__ or ""), c) for c in checkouts)
        }
        self._packages = {name.partition(".")[0] for name in self.modules}
        self.names: dict[int, list[Name]] = defaultdict(list)  # by an object's id
        for name, module in self.modules.items():
            for member, value in vars(module).items():
                if not member.startswith("__") and _has_an_owner(value):
                    self.names[id(value)].append((name, member))

    def is_compared(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def check_arguments(self, setups: Iterable[Any], values: Iterable[Any]) -> None:
        """Looks at the call of `measure`, if it passes data that no variable's name stands for.

        A case's number or text is harmless, since it names that case on every side.
        """
        data = [value for value in values if _has_an_owner(value)]
        for setup in setups:
            data += (
                [*setup.args, *setup.keywords.values()] if type(setup) is functools.partial else []
            )
        if all(callable(value) or id(value) in self.names for value in data):
            return
        for frame in (f for f in running_frames() if is_users_file(f.f_code.co_filename)):
            origins = Origins(frame.f_code, frame.f_globals, self.is_compared)
            origins.enter(origins.node)
            if any(map(origins.computes, _arguments_in_progress(frame))):
                self.refuse(_built("An argument of the set-up"))

    def new_pickler(self, file: io.BytesIO, sources: Sources) -> Pickler:
        return _SidePickler(file, sources, self)


def _arguments_in_progress(frame: types.FrameType) -> Iterator[ast.AST]:
    for statement in parse_file(frame.f_code.co_filename):
        for node in ast.walk(statement):
            if isinstance(node, ast.Call) and node.lineno <= frame.f_lineno <= (
                node.end_lineno or 0
            ):
                yield from (*node.args, *node.keywords)


def _has_an_owner(value: Any) -> bool:
    """Whether a module that holds this very object must be where the caller has got it."""
    if isinstance(value, types.FunctionType | type):
        return not is_library(value.__module__)
    kinds = (dict, list, set, functools.partial, torch.nn.Module, torch.jit.ScriptFunction)
    is_instance = not (is_library(type(value).__module__) or isinstance(value, enum.Enum))
    return (
        isinstance(value, kinds)
        or is_array(value)
        or is_instance
        or hasattr(type(value), "cache_info")
    )


class _Imported:
    """It unpickles as each side's own object of these names."""

    def __init__(self, *names: Name) -> None:
        self._names = names

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_object, self._names


def _own_object(*names: Name) -> Any:
    """The caller's object has all these names, and there is no telling which one it meant."""
    found, absence = [], None
    for module, name in names:
        try:
            found.append(getattr(importlib.import_module(module), name))
        except (ImportError, AttributeError) as error:
            absence = error
    if not found:
        raise absence or AssertionError
    if any(value is not found[0] for value in found):
        listed = " and ".join(sorted({".".join(name) for name in names}))
        raise InputError(
            f"{listed} are one object in the caller, but not on this side. "
            "Name the one that you mean inside the set-up."
        )
    return found[0]


class _SidePickler(Pickler):
    def __init__(self, file: io.BytesIO, sources: Sources, sides: Sides) -> None:
        super().__init__(file, sources)
        self._sides = sides

    def persistent_id(self, value: Any) -> Any:
        """Unlike `reducer_override`, this also sees plain dicts and lists."""
        names = self._sides.names.get(id(value))
        return _Imported(*names) if names else None

    def reducer_override(self, value: Any) -> Any:
        sides, kind = self._sides, type(value)
        if kind.__module__ in sides.modules and not isinstance(value, enum.Enum | type):
            sides.refuse(_built(f"The caller's {kind.__name__}"))
        if kind is types.ModuleType and value.__name__ not in sys.modules:
            self._require_same(vars(value).get("__file__") or "", None)
        reduced = super().reducer_override(value)
        travels = kind is types.FunctionType and reduced is not NotImplemented
        if travels and not is_library(value.__globals__.get("__name__")):
            self._send_own_variables(value, reduced[2][1])
        return reduced

    def _send_own_variables(self, function: types.FunctionType, state: dict[str, Any]) -> None:
        """Edits the state in which cloudpickle has put the variables of a travelling function."""
        origins, code = (
            Origins(function.__code__, function.__globals__, self._sides.is_compared),
            function.__code__,
        )
        variables = state["__globals__"]
        own = {name: self._own(name, value, origins) for name, value in variables.items()}
        cells = list(function.__closure__ or ())
        for index, name in enumerate(code.co_freevars):
            with contextlib.suppress(ValueError):  # it has no value yet
                if isinstance(
                    new := self._own(name, cells[index].cell_contents, origins), _Imported
                ):
                    cells[index] = types.CellType(new)
        state.update(__globals__=own, __closure__=tuple(cells) or None)

        if arguments := getattr(origins.node, "args", None):
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            written = [*arguments.defaults, *filter(None, arguments.kw_defaults)]
            for value, node in zip(defaults, written, strict=False):
                if id(value) not in self._sides.names and origins.is_tainted(node):
                    self._sides.refuse(_built(f"The default `{ast.unparse(node)}`"))
        self._require_same(code.co_filename, function, [n for n in own if own[n] is variables[n]])

    def _own(self, name: str, value: Any, origins: Origins) -> Any:
        """The variable's value, or what stands for each side's own."""
        is_built = name in origins.derived or (name in origins.lent and _may_have_changed(value))
        if is_built and not isinstance(value, types.FunctionType):
            self._sides.refuse(_built(f"`{name}`"))
        if isinstance(value, types.ModuleType):
            return value
        if name in origins.imported:
            module, member = origins.imported[name]
            if getattr(sys.modules.get(module), member, self) is not value:
                self._sides.refuse(_built(f"`{name}`"))
                return value
            return _Imported((module, member))
        if name not in origins.assigned and not name.startswith("__"):  # as after `import *`
            modules = self._sides.modules.items()
            names = [(m, name) for m, module in modules if vars(module).get(name, self) is value]
            return _Imported(*names) if names else value
        return value

    def _require_same(
        self, file: str, function: types.FunctionType | None, variables: Iterable[str] = ()
    ) -> None:
        """Code that travels is the working tree's, so no revision may have another form of it."""
        for checkout in self._sides.checkouts if Path(file).is_file() else ():
            if not ((copy := copy_of(Path(file), checkout)) and copy.is_file()):
                continue  # it is new, and the only form that there is
            if (old := copy.read_bytes()) == (new := Path(file).read_bytes()):
                continue
            if function is None or _differs(parse(old), parse(new), function, set(variables)):
                self._sides.refuse(
                    f"The benchmark's code in {Path(file).name} differs in {checkout.name}, but "
                    "only the working tree's can be sent there. Keep it in a module, and import it "
                    "by name."
                )


def _may_have_changed(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_inference() or value._version > 0
    return type(value) not in ATOMS and not isinstance(value, types.ModuleType | type)


def _built(what: str) -> str:
    return (
        f"{what} was built or changed with the working tree's code, so this side would not run "
        "its own. Do that inside the set-up."
    )


def _differs(
    old: list[ast.stmt], new: list[ast.stmt], function: types.FunctionType, variables: set[str]
) -> bool:
    """Whether the function, or one of its global variables, has another definition in `old`."""
    for name in variables:
        before, after = (list(_assignments(program, name)) for program in (old, new))
        if before and before != after:
            return True
    if not (around := definitions_around(function.__code__)):
        return False
    # A factory has also made the variables of its closure. A running function is the benchmark's.
    is_running = function.__globals__.get("__name__") in {
        "__main__",
        *(frame.f_globals.get("__name__") for frame in running_frames()),
    }
    node = around[-1] if is_running else around[0]
    kin = [part for line in old for part in ast.walk(line) if _label(part) == _label(node)]
    outermost = [line for line in old if _label(line) == _label(around[0])]
    is_new = not kin or (isinstance(around[0], ast.FunctionDef | ast.ClassDef) and not outermost)
    return not is_new and ast.dump(node) not in map(ast.dump, kin)


def _label(node: ast.AST) -> tuple[type, str]:
    return type(node), getattr(node, "name", "")


def _assignments(program: list[ast.stmt], name: str) -> Iterator[str]:
    for line in program:
        targets = getattr(line, "targets", None) or [getattr(line, "target", None)]
        parts = (part for target in targets if target for part in ast.walk(target))
        if any(getattr(part, "id", "") == name for part in parts):
            yield ast.dump(line)
