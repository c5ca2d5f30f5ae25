"""Finds the objects that a function can reach: its variables, and all that those hold."""

import collections
import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Callable, Iterator
from importlib.machinery import ExtensionFileLoader
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from benchlib.machine.libraries import is_library, is_users_file
from benchlib.spec.workload import Workload

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_PLAIN_CONTAINERS = frozenset({dict, list, tuple, set, collections.OrderedDict})
# The objects of these packages hold no data of a benchmark, and some lead to the whole process.
_MACHINERY = (
    *("IPython.", "ipykernel.", "_pytest.", "logging.", "asyncio.", "threading.", "tqdm."),
    *("torch._dynamo.", "torch._inductor.", "torch._ops.", "torch._library.", "torch.fx."),
    *("numba.", "triton.", "_abc."),
)
# An object that holds one of these shares its state with a thread, a process or native code.
_LIVE = ("threading.", "_thread.", "queue.", "_queue.", "multiprocessing.", "socket.", "_io.")

Place = tuple[dict[str, Any], str]  # a module's namespace, and a name in it


def _cached_by_type(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """A model has thousands of objects, but only a few types."""
    return cast(Callable[[type], bool], functools.lru_cache(maxsize=1024)(test))


class Reached(NamedTuple):
    value: Any
    parts: list[Any]  # the objects that it held when it was found
    is_internal: bool  # whether it lies within an object that threads or native code also use


def reach(*roots: Any) -> list[Reached]:
    """Every object but numbers and texts. It runs none of their code."""
    found: dict[int, Reached] = {}
    plain: list[Any] = list(roots)
    internal: list[Any] = []
    # The plain ones come first, so that an object is internal only if no other path leads to it.
    for waiting in (plain, internal):
        while waiting:
            if id(value := waiting.pop()) in found or type(value) in ATOMS:
                continue
            parts = parts_of(value)
            found[id(value)] = Reached(value, parts, waiting is internal)
            if not ATOMS.issuperset(map(type, parts)):
                (internal if _is_live(value) else waiting).extend(parts)
    return list(found.values())


def reached_by_calls(workload: Workload) -> list[Any]:
    """What a workload's timed steps and its reset can reach, which leaves out its `inputs`."""
    steps = (workload.call, workload.reset, *(workload.phases or {}).values())
    return [found.value for found in reach(*steps)]


def parts_of(value: Any) -> list[Any]:
    """The objects that this one holds directly."""
    kind = type(value)
    if kind is types.FunctionType:
        held = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        return [*held, *(names[name] for names, name in globals_of(value) if name in names)]
    if issubclass(kind, type):
        if is_library(value.__module__):
            return []
        # pickle adds this member to a class, which is no change.
        members = [member for name, member in vars(value).items() if name != "__slotnames__"]
        return [*members, *value.__bases__]
    if issubclass(kind, types.ModuleType | types.FrameType | np.ndarray) or _is_machinery(kind):
        return []
    if kind is dict:
        return [] if "__builtins__" in value else [*value, *value.values()]
    attributes = _attributes(value)  # once this has been read, it is the only part that holds them
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [attributes, value._base, value.grad if value.is_leaf else None]
    if issubclass(kind, torch.jit.ScriptModule):  # it keeps its tensors outside Python
        return [*value.parameters(), *value.buffers()]
    return gc.get_referents(value)


def globals_of(function: types.FunctionType) -> Iterator[Place]:
    """The global variables that a function of the user's names, also in the user's modules."""
    if not is_users_file(function.__code__.co_filename):
        return
    variables, all_names, _ = names_in(function.__code__)
    yield from ((function.__globals__, name) for name in variables)
    named = [*map(function.__globals__.get, variables), *map(sys.modules.get, all_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            named.append(cell.cell_contents)
    modules: list[types.ModuleType] = []
    while named:
        module = named.pop()
        if type(module) is types.ModuleType and not (
            module in modules or is_library(module.__name__)
        ):
            modules.append(module)
            members = [name for name in all_names if name in vars(module)]
            yield from ((vars(module), name) for name in members)
            named += map(vars(module).get, members)


class Names(NamedTuple):
    variables: list[str]  # the global ones
    all: list[str]  # with those of attributes
    imported: list[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """The names that the code uses, also in the functions that it defines."""
    steps, uses = list(dis.get_instructions(code)), ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    variables = {step.argval for step in steps if step.opname in uses}
    imported = {step.argval for step in steps if step.opname == "IMPORT_NAME"}
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner = names_in(constant)
            variables.update(inner.variables)
            names.update(inner.all)
            imported.update(inner.imported)
    return Names(sorted(variables), sorted(names), sorted(imported))


@_cached_by_type
def _is_machinery(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_MACHINERY) and not issubclass(kind, torch.nn.Module)


@_cached_by_type
def is_native(kind: type) -> bool:
    """Whether it is a compiled class of another library, such as an ONNX Runtime session."""
    if (package := str(kind.__module__).partition(".")[0]) in ("torch", "numpy"):
        return kind is torch.ScriptObject  # such as a quantized layer's packed weights
    loader = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__loader__")
    return package not in sys.stdlib_module_names and isinstance(loader, ExtensionFileLoader)


def _is_live(value: Any) -> bool:
    """Whether it is a library's object whose state is not all in its attributes."""
    if (kind := type(value)) in _PLAIN_CONTAINERS:
        return False
    if issubclass(kind, Iterator) or is_native(kind):
        return True
    if kind.__module__ == "builtins" or issubclass(kind, torch.nn.Module):
        return False
    held = set(map(type, (_attributes(value) or {}).values()))
    has_live_part = any(f"{part.__module__}.".startswith(_LIVE) or is_native(part) for part in held)
    return has_live_part and is_library(kind.__module__)


def _attributes(value: Any) -> Any:
    with contextlib.suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
