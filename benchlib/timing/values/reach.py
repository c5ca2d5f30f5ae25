"""Finds the objects that a function can reach: its variables, and all that those hold."""

import contextlib
import dis
import functools
import gc
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.timing.machine.libraries import is_library, is_users_file

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
# The objects of these packages hold no data of a benchmark, and some lead to the whole process.
_MACHINERY = (
    *("IPython.", "ipykernel.", "_pytest.", "logging.", "asyncio.", "threading.", "tqdm."),
    *("torch._dynamo.", "torch._inductor.", "torch._ops.", "torch._library.", "torch.fx."),
    *("numba.", "triton.", "_abc."),
)
_PLAIN_TYPES = (
    *(dict, list, tuple, set, frozenset, functools.partial, types.SimpleNamespace),
    *(type, types.FunctionType, types.MethodType, types.BuiltinMethodType, types.CellType),
    *(torch.Tensor, torch.nn.Module, torch.optim.Optimizer),
)

Place = tuple[dict[str, Any], str]  # a module's namespace, and a name in it


class Reached(NamedTuple):
    value: Any
    parts: list[Any]  # the objects that it held when it was found
    is_internal: bool  # whether it lies within an object of a library, other than torch's models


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
                (waiting if _is_plain(type(value)) else internal).extend(parts)
    return list(found.values())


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
    attributes = None
    with contextlib.suppress(AttributeError, TypeError):
        attributes = object.__getattribute__(value, "__dict__")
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
    variables, all_names = _names_in(function.__code__)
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


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The global variables that the code uses; and all its names, with those of attributes."""
    uses = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    variables = {step.argval for step in dis.get_instructions(code) if step.opname in uses}
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_variables, inner_names = _names_in(constant)
            variables.update(inner_variables)
            names.update(inner_names)
    return sorted(variables), sorted(names)


def _is_machinery(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_MACHINERY) and not issubclass(kind, torch.nn.Module)


def _is_plain(kind: type) -> bool:
    is_wrapper = str(kind.__module__).startswith("benchlib.")
    return issubclass(kind, _PLAIN_TYPES) or is_wrapper or not is_library(kind.__module__)
