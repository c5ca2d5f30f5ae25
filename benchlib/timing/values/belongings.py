"""Tells whether a benchmark has changed the objects that it was given, and can put them back."""

import contextlib
import operator
import types
from typing import Any

import numpy as np
import torch

from benchlib.timing.spec.records import Writes
from benchlib.timing.values.contents import Array, digest, is_array, overwrite
from benchlib.timing.values.new_buffers import block_of
from benchlib.timing.values.reach import Reached, globals_of, parts_of, reach

_ABSENT = object()


class Belongings:
    """All that some roots can reach, as it is now. With `restorable`, the arrays are copied too."""

    def __init__(self, *roots: Any, restorable: bool = False) -> None:
        reached = reach(*roots)
        self._arrays = [
            _WatchedArray(found.value, restorable) for found in reached if is_array(found.value)
        ]
        # Reading a tensor subclass may have filled its caches.
        self._reached = [found._replace(parts=parts_of(found.value)) for found in reached]
        self._variables = [
            (names, name, names.get(name, _ABSENT))
            for found in self._reached
            if type(found.value) is types.FunctionType
            for names, name in globals_of(found.value)
        ]
        self._contents = [
            (found, _copy_of_contents(found.value))
            for found in self._reached
            if restorable and not found.is_internal and isinstance(found.value, dict | list | set)
        ]

    def changed_arrays(self) -> list[Array]:
        return [watched.array for watched in self._arrays if watched.has_changed()]

    def writes(self, changed_arrays: list[Array] | None = None) -> Writes:
        """What has changed since this record was made. Passing the arrays spares reading them."""
        changed = set(map(id, self.changed_arrays() if changed_arrays is None else changed_arrays))
        large = [each for each in self._arrays if each.block and id(each.array) in changed]
        return Writes(
            objects=bool(changed) or any(map(_has_other_parts, self._reached)),
            large_arrays=bool(large),
            past_torch=not all(array.was_written_by_torch() for array in large),
        )

    def restore(self) -> None:
        """Puts back the arrays, the variables and the containers, but no library's own state."""
        for array in self._arrays:
            if array.has_changed():
                array.restore()
        for names, name, value in self._variables:
            if value is not _ABSENT:
                names[name] = value
        for found, contents in self._contents:
            if _has_other_parts(found):
                found.value.clear()
                (found.value.extend if isinstance(contents, list) else found.value.update)(contents)
        for found in self._reached:
            if type(found.value) is types.CellType and found.parts and not found.is_internal:
                found.value.cell_contents = found.parts[0]


def _has_other_parts(found: Reached) -> bool:
    parts = parts_of(found.value)
    return len(parts) != len(found.parts) or not all(map(operator.is_, parts, found.parts))


def _copy_of_contents(container: Any) -> Any:
    return next(kind for kind in (dict, list, set) if isinstance(container, kind))(container)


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
