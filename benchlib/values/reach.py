"""Finds the objects that a function can reach: its variables, and everything that they hold."""

import collections
import contextlib
import dis
import functools
import gc
import itertools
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
_LONG_CONTAINERS = frozenset(
    {dict, list, tuple, set, collections.OrderedDict, collections.defaultdict, collections.deque}
)
# Objects from these packages hold no benchmark data, and some of them refer to the whole process.
_MACHINERY = (
    *("IPython.", "ipykernel.", "_pytest.", "logging.", "asyncio.", "threading.", "tqdm."),
    *("torch._dynamo.", "torch._inductor.", "torch._ops.", "torch._library.", "torch.fx."),
    *("numba.", "triton.", "_abc."),
)
# The attributes of these classes are their whole state, as they are for pickle.
HOLDS_STATE = (
    *(torch.nn.Module, torch.optim.Optimizer),
    *(torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler),
)
# In a longer container, only this many items are searched, half at each end.
MAX_SEARCHED_ITEMS = 10_000
# If this many items of one type hold only plain data, the other items of that type are skipped.
_SAMPLED_ITEMS = 128
_SAMPLED_DEPTH = 6  # the levels of those items that are looked at
# After this many objects in a row without an array, the search goes no deeper into a tree or a
# graph of such objects. It still searches the first few levels below the roots.
_MAX_PLAIN_STRETCH = 5_000
_ALWAYS_SEARCHED_DEPTH = 6

Place = tuple[dict[str, Any], str]  # a module's namespace, and a name in it


def _cached_by_type(test: Callable[[type], bool]) -> Callable[[type], bool]:
    """Cache a test on types. A model has thousands of objects, but only a few types."""
    return cast(Callable[[type], bool], functools.lru_cache(maxsize=1024)(test))


class Reached(NamedTuple):
    value: Any
    parts: list[Any]  # the objects that it held when it was found
    is_internal: bool  # whether it is a private part of another library's object


def reach(*roots: Any) -> list[Reached]:
    """Return the objects that the roots can reach, without running any of their code.

    Numbers, strings and most of any large collection of plain data are left out.
    """
    found: dict[int, Reached] = {}
    public = [(root, 0) for root in roots]
    internal: list[tuple[Any, int]] = []
    stretch = _PlainStretch()
    while public or internal:
        if public:
            value, depth = public.pop()
            is_internal = False
        else:
            value, depth = internal.pop()
            is_internal = not issubclass(type(value), HOLDS_STATE)
        # An object is internal only if no public path leads to it.
        known = found.get(id(value))
        if type(value) in ATOMS or (known and (is_internal or not known.is_internal)):
            continue
        if not known and stretch.count_and_is_bulk(type(value)) and depth > _ALWAYS_SEARCHED_DEPTH:
            continue
        parts = parts_of(value)
        found[id(value)] = Reached(value, parts, is_internal)
        if not ATOMS.issuperset(map(type, parts)):
            waiting = internal if is_internal or is_foreign(type(value)) else public
            searched = parts if len(parts) <= _SAMPLED_ITEMS else _without_bulk(parts)
            waiting += [(part, depth + 1) for part in searched if type(part) not in ATOMS]
    return list(found.values())


class _PlainStretch:
    """Counts the objects since the last array, so that the search can skip bulk data.

    Searching all of a large syntax tree, for example, would take seconds.
    """

    def __init__(self) -> None:
        self._counts: collections.Counter[type] = collections.Counter()
        self._total = 0

    def count_and_is_bulk(self, kind: type) -> bool:
        """Count an object of this type, and return whether it is one of very many plain ones."""
        if issubclass(kind, (torch.Tensor, np.ndarray, *HOLDS_STATE)) or is_native(kind):
            self._counts.clear()
            self._total = 0
            return False
        self._counts[kind] += 1
        self._total += 1
        is_common = self._total > _MAX_PLAIN_STRETCH and self._counts[kind] > _SAMPLED_ITEMS
        return is_common and kind.__module__ not in ("builtins", "collections")


def _without_bulk(parts: list[Any]) -> Iterator[Any]:
    """Yield the parts, but only a sample of those types that hold plain data.

    Searching a dict of 100,000 lists, for example, would take seconds in every round.
    """
    for kind in set(map(type, parts)) - ATOMS:
        items = [part for part in parts if type(part) is kind]
        sample = items[: _SAMPLED_ITEMS // 2] + items[-_SAMPLED_ITEMS // 2 :]
        is_bulk = len(items) > _SAMPLED_ITEMS and _is_plain_data(sample)
        yield from sample if is_bulk else items


def _is_plain_data(values: list[Any]) -> bool:
    """Return whether these objects hold no array, function or native object."""
    for _ in range(_SAMPLED_DEPTH):
        for kind in set(map(type, values)):
            if issubclass(kind, torch.Tensor | np.ndarray | types.FunctionType) or is_native(kind):
                return False
        holders = (value for value in values if not issubclass(type(value), type))
        values = [part for value in holders for part in parts_of(value) if type(part) not in ATOMS]
        values = values[:MAX_SEARCHED_ITEMS]
    return not values


def reached_by_calls(workload: Workload) -> list[Any]:
    """Return what a workload's timed steps and its reset can reach. `inputs` is not searched."""
    return [found.value for found in reach(*workload.steps, workload.reset)]


def parts_of(value: Any) -> list[Any]:
    """Return the objects that this value holds directly."""
    kind = type(value)
    if kind is types.FunctionType:
        held = [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
        return [*held, *(names[name] for names, name in globals_of(value) if name in names)]
    if issubclass(kind, type):
        if is_library(value.__module__):
            return []
        # pickle adds this member to a class, and that must not count as a change.
        members = [member for name, member in vars(value).items() if name != "__slotnames__"]
        return [*members, *value.__bases__]
    if issubclass(kind, types.ModuleType | types.FrameType | np.ndarray) or _is_machinery(kind):
        return []
    if kind is dict and "__builtins__" in value:  # a module's namespace
        return []
    if kind in _LONG_CONTAINERS and len(value) > MAX_SEARCHED_ITEMS:
        return _ends_of(value) + (_ends_of(value.values()) if isinstance(value, dict) else [])
    if kind is dict:
        return [*value, *value.values()]
    # Reading `__dict__` makes Python create it, so `gc.get_referents` gives the same parts later.
    attributes = _attributes(value)
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunctionSubclass():
            return [attributes, value._base, value.grad if value.is_leaf else None]
    if issubclass(kind, torch.jit.ScriptModule):  # it keeps its tensors outside Python
        return [*value.parameters(False), *value.buffers(False), *value.children()]
    return gc.get_referents(value)


def _ends_of(items: Any) -> list[Any]:
    count = MAX_SEARCHED_ITEMS // 2
    last = () if isinstance(items, set) else itertools.islice(reversed(items), count)
    return [*itertools.islice(items, count), *last]


def globals_of(function: types.FunctionType) -> Iterator[Place]:
    """Yield the global variables that a user's function names.

    That includes the attributes that it reads from the user's other modules.
    """
    if not is_users_file(function.__code__.co_filename):
        return
    variables, all_names, _ = names_in(function.__code__)
    yield from ((function.__globals__, name) for name in variables)
    # `sys.modules` gives the modules that the function imports in its own body.
    named = [*map(function.__globals__.get, variables), *map(sys.modules.get, all_names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it has no value yet
            named.append(cell.cell_contents)
    modules: list[types.ModuleType] = []
    while named:
        module: Any = named.pop()
        is_new_module = type(module) is types.ModuleType and module not in modules
        if is_new_module and not is_library(module.__name__):
            modules.append(module)
            members = [name for name in all_names if name in vars(module)]
            yield from ((vars(module), name) for name in members)
            named += map(vars(module).get, members)


class Names(NamedTuple):
    variables: list[str]  # global variables
    all: list[str]  # global variables and attributes
    imported: list[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    """Return the names that the code uses, including those in its nested functions."""
    steps = list(dis.get_instructions(code))
    global_opnames = ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
    variables = {step.argval for step in steps if step.opname in global_opnames}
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
    """Return whether this is a compiled class of another library, as in ONNX Runtime."""
    package = str(kind.__module__).partition(".")[0]
    if package in ("torch", "numpy"):
        return kind is torch.ScriptObject  # such as a quantized layer's packed weights
    loader = getattr(sys.modules.get(kind.__module__), "__dict__", {}).get("__loader__")
    return package not in sys.stdlib_module_names and isinstance(loader, ExtensionFileLoader)


@_cached_by_type
def is_foreign(kind: type) -> bool:
    """Return whether this class keeps state that only its own library understands.

    A DataFrame is an example. A mapping is not, because its items are public.
    """
    if issubclass(kind, Iterator) or is_native(kind):
        return True
    if issubclass(kind, (*HOLDS_STATE, torch.Tensor, dict, collections.UserDict)):
        return False
    for module in (str(base.__module__) for base in kind.__mro__):
        package = module.partition(".")[0]
        if package not in {*sys.stdlib_module_names, "torch", "benchlib"} and is_library(module):
            return True
    return False


def _attributes(value: Any) -> Any:
    with contextlib.suppress(AttributeError, TypeError):
        return object.__getattribute__(value, "__dict__")
