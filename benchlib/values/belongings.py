"""Tells whether a benchmark has changed the objects that it was given, and can put them back."""

import collections
import contextlib
import operator
import threading
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchlib.machine.libraries import is_library
from benchlib.results.records import Writes
from benchlib.values.contents import Array, digest, is_array, overwrite
from benchlib.values.new_buffers import block_of
from benchlib.values.reach import Reached, globals_of, parts_of, reach


class Belongings:
    """All that some roots can reach, as it is now. With `restorable`, the arrays are copied too."""

    def __init__(self, *roots: Any, restorable: bool = False) -> None:
        reached = reach(*roots)
        arrays = (array for found in reached if (array := _as_array(found.value)) is not None)
        self._arrays = [_WatchedArray(array, restorable) for array in arrays]
        # Reading a tensor subclass may have filled its caches.
        self._reached = [found._replace(parts=parts_of(found.value)) for found in reached]
        self._saved = [
            (found, type(found.value), _saved_state(found.value))
            for found in self._reached
            if restorable and not found.is_internal
        ]

    def changed_arrays(self) -> list[Array]:
        return [watched.array for watched in self._arrays if watched.has_changed()]

    def changed_holders(self) -> list[Any]:
        """The objects that now hold other objects than they did."""
        return [found.value for found in self._reached if _has_other_parts(found)]

    def writes(self, changed_arrays: list[Array] | None = None) -> Writes:
        """What has changed since this record was made. Passing the arrays spares reading them."""
        changed = set(map(id, self.changed_arrays() if changed_arrays is None else changed_arrays))
        large = [each for each in self._arrays if each.block and id(each.array) in changed]
        return Writes(
            objects=bool(changed) or any(map(_has_other_parts, self._reached)),
            large_arrays=bool(large),
            past_torch=not all(array.was_written_by_torch() for array in large),
        )

    def shows_changes(self) -> bool:
        """Like `writes().objects`, but it is quick, since it reads no array's values."""
        is_written = any(watched.was_written_by_torch() for watched in self._arrays)
        return is_written or any(map(_has_other_parts, self._reached))

    def restore(self) -> None:
        """Puts back the arrays, variables, attributes and containers.

        It spares what another thread may have written, and an object that has changed its class,
        as a lazy module does.
        """
        others = [t for t in threading.enumerate() if t is not threading.current_thread()]
        roots = [part for thread in others for part in (*vars(thread).values(), type(thread))]
        roots += [found.value for found, kind, _ in self._saved if type(found.value) is not kind]
        spared = {id(found.value) for found in reach(*roots)}
        for watched in self._arrays:
            if id(watched.array) not in spared and watched.has_changed():
                watched.restore()
        for found, _, steps in self._saved:
            if steps and id(found.value) not in spared and _has_other_parts(found):
                for step in steps:
                    step()


def _as_array(value: Any) -> Array | None:
    if issubclass(type(value), np.ndarray) and value.flags.writeable:
        value = np.asarray(value)  # of a subclass, such as a memmap
    return value if is_array(value) else None


def _has_other_parts(found: Reached) -> bool:
    parts = parts_of(found.value)
    return len(parts) != len(found.parts) or not all(map(operator.is_, parts, found.parts))


def _saved_state(value: Any) -> list[Callable[[], Any]]:
    """The steps that make an object hold again what it holds now. Its `__dict__` has its own."""
    kind = type(value)
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        items = (partial(base.__setitem__, value, *item) for item in base.items(value))
        return [] if "__builtins__" in value else [partial(base.clear, value), *items]
    if issubclass(kind, list | collections.deque):
        return [value.clear, partial(value.extend, list(value))]
    if issubclass(kind, set):
        return [value.clear, partial(value.update, set(value))]
    if kind is types.FunctionType:
        known = [(names, name) for names, name in globals_of(value) if name in names]
        return [partial(operator.setitem, names, name, names[name]) for names, name in known]
    if kind is types.CellType:
        return [partial(setattr, value, "cell_contents", held) for held in parts_of(value)]
    if issubclass(kind, type):
        members = {} if is_library(value.__module__) else vars(value)
        return [partial(setattr, value, k, v) for k, v in members.items() if not k.startswith("__")]
    steps: list[Callable[[], Any]] = []
    for owner in (base for base in kind.__mro__ if "__slots__" in vars(base)):
        for slot in vars(owner).values():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):  # it has no value yet
                    steps.append(partial(slot.__set__, value, slot.__get__(value)))
    return steps


class _WatchedArray:
    def __init__(self, array: Array, restorable: bool) -> None:
        self.block = block_of(array)
        self.array, self._version, self._digest = array, _version(array), _digest(array)
        if restorable and isinstance(array, np.ndarray):
            self._values = array.copy()
        elif restorable:
            self._view = array.detach()  # it keeps the shape, the dtype and the device
            self._gradient = array.grad if array.is_leaf else None
            self._values = self._view.clone() if array.is_cpu or array.is_meta else self._view.cpu()

    def was_written_by_torch(self) -> bool:
        """And in place: one that is resized or cast needs memory of torch's own."""
        return _version(self.array) != self._version and block_of(self.array) == self.block

    def has_changed(self) -> bool:
        return _version(self.array) != self._version or _digest(self.array) != self._digest

    def restore(self) -> None:
        array = self.array
        with contextlib.suppress(RuntimeError, ValueError):  # an expanded or read-only view
            if isinstance(array, torch.Tensor) and array.is_leaf:
                array.data, array.grad = self._view, self._gradient
            overwrite(array, self._values)


def _version(array: Array) -> int | None:
    """torch counts the writes of its own operators."""
    is_counted = isinstance(array, torch.Tensor) and not array.is_inference()
    return array._version if is_counted else None


def _digest(array: Array) -> Any:
    with contextlib.suppress(Exception):  # an unusual subclass, for which its version must do
        return digest(array)
