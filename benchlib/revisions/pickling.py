"""Pickles functions from a notebook cell, a script or a test, for another process to run."""

import contextlib
import functools
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from benchlib.errors import InputError
from benchlib.machine.libraries import is_library
from benchlib.spec.failures import ScratchFull
from benchlib.spec.workload import Functions
from benchlib.values.reach import ATOMS, globals_of, reach

Sources = dict[str, list[str]]  # the source lines of the pickled code, by file name


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that also collects the source lines that tracebacks need."""

    def __init__(self, file: io.BytesIO, sources: Sources) -> None:
        super().__init__(file)
        self.sources = sources

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            self.sources.setdefault(value.co_filename, linecache.getlines(value.co_filename))
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle drops the file's name
        if isinstance(value, types.ModuleType) and type(value) is not types.ModuleType:
            return pkgutil.resolve_name, (value.__name__,)  # such as torch.backends.cudnn
        return super().reducer_override(value)


def entry_points(setups: Iterable[Any], others: Iterable[Any]) -> list[Any]:
    """Return the user's functions among the set-ups and other values, without their wrappers."""
    found = [value for value in others if callable(value)]
    for setup in setups:
        if isinstance(setup, Functions):
            found += filter(callable, [*setup.functions.values(), setup.inputs])
        elif callable(setup):
            found.append(setup)
    functions: list[Any] = []
    for function in found:
        while isinstance(function, functools.partial):
            function = function.func
        module = getattr(function, "__module__", None)
        if module in sys.modules and not is_library(module):
            functions.append(function)
    return functions


def write_code(
    path: Path,
    setups: Mapping[str, Any],
    own_check: Any,
    cases: Sequence[tuple[str, Mapping[str, Any]]],
    by_value: Collection[str],
    new_pickler: Callable[[io.BytesIO, Sources], Pickler] = Pickler,
) -> None:
    """Write the file that `PickledCode` reads.

    Each case is the name of a set-up and its arguments. The modules in `by_value` are pickled with
    their code, because importing a script would run it.
    """
    sources: Sources = {}

    def dumps(value: Any) -> bytes:
        file = io.BytesIO()
        new_pickler(file, sources).dump(value)
        return file.getvalue()

    def dumps_or_explain(value: Any) -> bytes:
        try:
            return dumps(value)
        except InputError:
            raise
        except Exception as error:
            name = _unpicklable_variable(value, dumps)
            what = f"`{name}`" if name else "the benchmark"
            raise InputError(
                f"Can't send {what} to another Python process: {str(error).rstrip('.')}. "
                "Create it inside a set-up function of `measure`."
            ) from None

    with _modules_by_value(by_value), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about pickling, which the user did not ask for
        code = dumps_or_explain((setups, own_check))
        pickled_cases = [(name, dumps_or_explain(arguments)) for name, arguments in cases]
    try:
        with path.open("wb") as file:
            file.writelines([pickle.dumps((sources, pickled_cases)), code])
    except OSError as error:
        raise ScratchFull.of(path.parent, error) from None


def module_variables(root: Any) -> dict[tuple[str, str], Any]:
    """Return the numbers and strings that the code reads from the user's modules.

    The keys are (module, name). A new process imports those modules from their files, so it would
    not see values that the caller has changed since.
    """
    variables: dict[tuple[str, str], Any] = {}
    functions = (found.value for found in reach(root) if type(found.value) is types.FunctionType)
    for function in functions:
        for namespace, name in globals_of(function):
            if name not in namespace or type(namespace[name]) not in ATOMS or name.startswith("__"):
                continue
            module = namespace.get("__name__", "")
            if getattr(sys.modules.get(module), "__dict__", None) is namespace:
                variables[module, name] = namespace[name]
    return variables


def lost_in_pickling(value: Any) -> str:
    """Describe what pickling would silently drop from this object that affects the timed work.

    The result is empty if nothing would be lost.
    """
    if isinstance(value, torch.Tensor):
        has_state = not value.is_leaf or value.grad is not None or value._backward_hooks
        return "a tensor's gradient, graph or hooks" if has_state else ""
    if isinstance(value, np.ndarray):
        return "" if value.flags.forc else "an array's strides"
    if isinstance(value, torch.nn.Module) and vars(value).get("_compiled_call_impl"):
        return "a module's compiled code"
    return "an optimizer's hooks" if isinstance(value, torch.optim.Optimizer) else ""


def _unpicklable_variable(root: Any, dumps: Callable[[Any], bytes]) -> str:
    """Return the name of an unpicklable variable, from the innermost function that has one."""
    name = ""
    for function in (found.value for found in reach(root)):
        if type(function) is types.FunctionType and not is_library(function.__module__):
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            variables = {key: names[key] for names, key in globals_of(function) if key in names}
            for key, value in (variables | dict(cells)).items():
                try:
                    dumps(value)
                except Exception:
                    name = key
    return name


@contextlib.contextmanager
def _modules_by_value(names: Collection[str]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in {*names} - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
