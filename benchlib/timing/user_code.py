"""Provides each case's set-up to a side, either directly or from a pickle."""

import functools
import io
import linecache
import pickle
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from benchlib.spec.workload import Check, Setup
from benchlib.values.new_buffers import addresses_of
from benchlib.values.reach import reach


class CaseCode(NamedTuple):
    setup: Setup  # with the case's arguments bound
    own_check: Check | None


class UserCode(Protocol):
    def load(self, case: int) -> CaseCode: ...

    def is_inherited(self, address: int) -> bool:
        """Return whether an array at that address predates the side, so all sides inherit it."""


class OwnCode:
    """The objects that the caller has passed to `measure`. A fork inherits them."""

    def __init__(
        self,
        setups: Sequence[Setup],
        arguments: Sequence[Mapping[str, Any]],
        own_check: Check | None,
    ) -> None:
        """Store one set-up and one mapping of arguments for each case."""
        self.setups, self.arguments, self.own_check = setups, arguments, own_check

    def load(self, case: int) -> CaseCode:
        setup = functools.partial(self.setups[case], **self.arguments[case])
        return CaseCode(setup, self.own_check)

    def is_inherited(self, address: int) -> bool:
        return True


class PickledCode:
    """The code in a file from `pickling.write_code`. Each case loads its own copy."""

    def __init__(self, path: Path, variables: Mapping[tuple[str, str], Any]) -> None:
        """Store the path, and the caller's `variables`, keyed by module name and variable name."""
        self._path, self._variables = path, variables
        self._preloaded: list[Any] = []  # kept alive, so that no new array gets their addresses
        self._inherited: set[int] = set()

    def preload(self) -> list[Any]:
        """Import what the code needs into a template, and return the objects that it reaches."""
        self._preloaded = [found.value for found in reach(self.load(0))]
        self._inherited = addresses_of(self._preloaded)
        return self._preloaded

    def load(self, case: int) -> CaseCode:
        with self._path.open("rb") as file:
            sources, cases = pickle.load(file)
            for name, lines in sources.items():  # so that tracebacks can show a notebook's code
                linecache.cache[name] = (0, None, lines, name)  # size, mtime, lines, full name
            setups, own_check = _Unpickler(file).load()
        benchmark, pickled_arguments = cases[case]
        arguments = _Unpickler(io.BytesIO(pickled_arguments)).load()
        code = CaseCode(functools.partial(setups[benchmark], **arguments), own_check)
        for (module, variable), value in self._variables.items():
            if module in sys.modules:
                setattr(sys.modules[module], variable, value)
        _publish_globals(code)
        return code

    def is_inherited(self, address: int) -> bool:
        """Return whether an imported module holds that memory. All forks then share it."""
        return address in self._inherited


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        """Return the object that the pickler stored as a substitute for the original value."""
        return value


def _publish_globals(code: CaseCode) -> None:
    """Add the modules, functions and classes that unpickled functions use to `__main__`.

    torch.compile may look up a function's globals in the module that the function names.
    """
    main = vars(sys.modules["__main__"])
    functions = (found.value for found in reach(code) if type(found.value) is types.FunctionType)
    for function in functions:
        if function.__globals__.get("__name__") == "__main__":
            for name, value in function.__globals__.items():
                if isinstance(value, types.ModuleType | types.FunctionType | type):
                    main.setdefault(name, value)
