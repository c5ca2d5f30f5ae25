"""Gives a side each case's set-up."""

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
from benchlib.values.new_buffers import places_of
from benchlib.values.reach import reach


class CaseCode(NamedTuple):
    setup: Setup  # with the case's arguments bound
    own_check: Check | None


class UserCode(Protocol):
    def load(self, case: int) -> CaseCode: ...

    def is_inherited(self, place: int) -> bool:
        """Whether the memory at that address is the same in every round."""


class OwnCode:
    """The objects that the caller has passed to `measure`. A fork inherits them."""

    def __init__(
        self,
        setups: Sequence[Setup],
        arguments: Sequence[Mapping[str, Any]],
        own_check: Check | None,
    ) -> None:
        """Takes a set-up and its arguments for each case."""
        self.setups, self.arguments, self.own_check = setups, arguments, own_check

    def load(self, case: int) -> CaseCode:
        return CaseCode(
            functools.partial(self.setups[case], **self.arguments[case]), self.own_check
        )

    def is_inherited(self, place: int) -> bool:
        return True


class PickledCode:
    """The file that `pickling.write_code` has written. Each case gets its own copy from it."""

    def __init__(self, path: Path, variables: Mapping[tuple[str, str], Any]) -> None:
        """`variables` are the caller's values, by the name of a module and of a variable in it."""
        self._path, self._variables = path, variables
        self._preloaded: list[Any] = []
        self._inherited: set[int] = set()

    def preload(self) -> list[Any]:
        """In a template: imports what the code needs, and returns the objects that it reaches."""
        self._preloaded = [found.value for found in reach(self.load(0))]
        self._inherited = places_of(self._preloaded)
        return self._preloaded

    def load(self, case: int) -> CaseCode:
        with self._path.open("rb") as file:
            sources, cases = pickle.load(file)
            linecache.cache.update(
                {name: (0, None, lines, name) for name, lines in sources.items()}
            )
            setups, own_check = _Unpickler(file).load()
        name, arguments = cases[case]
        code = CaseCode(
            functools.partial(setups[name], **_Unpickler(io.BytesIO(arguments)).load()), own_check
        )
        for (module, variable), value in self._variables.items():
            if module in sys.modules:
                setattr(sys.modules[module], variable, value)
        _publish_globals(code)
        return code

    def is_inherited(self, place: int) -> bool:
        """Memory that an imported module holds is the same in every fork of the template."""
        return place in self._inherited


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, value: Any) -> Any:
        """A pickler may have put another object in a value's place."""
        return value


def _publish_globals(code: CaseCode) -> None:
    """torch.compile may look up a function's globals in the module that the function names."""
    main = vars(sys.modules["__main__"])
    functions = (found.value for found in reach(code) if type(found.value) is types.FunctionType)
    for function in functions:
        if function.__globals__.get("__name__") == "__main__":
            for name, value in function.__globals__.items():
                if isinstance(value, types.ModuleType | types.FunctionType | type):
                    main.setdefault(name, value)
