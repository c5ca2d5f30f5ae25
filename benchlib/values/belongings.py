"""Tells whether a benchmark has changed the objects that it holds."""

import contextlib
import operator
from collections import Counter
from typing import Any

import numpy as np

from benchlib.machine.quotas import usable_memory
from benchlib.results.records import Writes
from benchlib.values.contents import Array, digest, is_array, version_of
from benchlib.values.new_buffers import block_of
from benchlib.values.reach import Reached, parts_of, reach


class Belongings:
    """All that some roots can reach, as it is now."""

    def __init__(self, *roots: Any) -> None:
        reached = reach(*roots)
        arrays = [array for found in reached if (array := _as_array(found.value)) is not None]
        is_quick = _is_quick_to_read(arrays)
        self._arrays = [_WatchedArray(array, is_quick) for array in arrays]
        # Reading a tensor subclass may have filled its caches.
        self._reached = [found._replace(parts=parts_of(found.value)) for found in reached]

    def changed_arrays(self) -> list[Array]:
        return [watched.array for watched in self._arrays if watched.has_changed()]

    def changed_holders(self) -> list[Any]:
        """The objects that now hold other objects than they did."""
        return [found.value for found in self._reached if _has_other_parts(found)]

    def writes(self, changed_arrays: list[Array]) -> Writes:
        """What has changed since this record was made. Passing the arrays spares reading them."""
        changed = set(map(id, changed_arrays))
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


def has_lost_parts(found: Reached) -> bool:
    """Whether something that it held has been replaced or removed. Adding is what a cache does."""
    return bool(Counter(map(id, found.parts)) - Counter(map(id, parts_of(found.value))))


def _as_array(value: Any) -> Array | None:
    if issubclass(type(value), np.ndarray) and value.flags.writeable:
        value = np.asarray(value)  # of a subclass, such as a memmap
    return value if is_array(value) else None


def _is_quick_to_read(arrays: list[Array]) -> bool:
    """More than the free memory lies in mapped files, or has never been touched."""
    on_host = {block_of(array) for array in arrays if getattr(array, "is_cpu", True)}
    return sum(block.size for block in on_host if block) <= usable_memory()


def _has_other_parts(found: Reached) -> bool:
    parts = parts_of(found.value)
    return len(parts) != len(found.parts) or not all(map(operator.is_, parts, found.parts))


class _WatchedArray:
    def __init__(self, array: Array, reads_large_ones: bool) -> None:
        self.array, self.block = array, block_of(array)
        self._is_read = reads_large_ones or self.block is None
        self._version, self._digest = version_of(array), self._read()

    def was_written_by_torch(self) -> bool:
        """And in place: one that is resized or cast needs memory of torch's own."""
        return version_of(self.array) != self._version and block_of(self.array) == self.block

    def has_changed(self) -> bool:
        return version_of(self.array) != self._version or self._read() != self._digest

    def _read(self) -> Any:
        with contextlib.suppress(Exception):  # an unusual subclass, for which its version must do
            return digest(self.array) if self._is_read else block_of(self.array)
