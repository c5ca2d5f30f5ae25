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
    """A record of all the objects that some roots can reach, to detect later changes."""

    def __init__(self, *roots: Any) -> None:
        reached = reach(*roots)
        candidates = (_as_array(found.value) for found in reached)
        arrays = [array for array in candidates if array is not None]
        reads_large_ones = _is_quick_to_read(arrays)
        self._arrays = [_WatchedArray(array, reads_large_ones) for array in arrays]
        # Reading a tensor subclass may have filled its caches, so the parts are listed again.
        self._reached = [found._replace(parts=parts_of(found.value)) for found in reached]

    def changed_arrays(self) -> list[Array]:
        return [watched.array for watched in self._arrays if watched.has_changed()]

    def changed_holders(self) -> list[Any]:
        """Return the objects whose references to other objects have changed."""
        return [found.value for found in self._reached if _has_other_parts(found)]

    def writes(self, changed_arrays: list[Array]) -> Writes:
        """Return the kinds of changes since this record was made.

        The caller passes the result of `changed_arrays`, so that the arrays are not read twice.
        """
        changed = set(map(id, changed_arrays))
        large = [each for each in self._arrays if each.block and id(each.array) in changed]
        return Writes(
            objects=bool(changed) or any(map(_has_other_parts, self._reached)),
            large_arrays=bool(large),
            past_torch=not all(array.was_written_by_torch() for array in large),
        )

    def shows_changes(self) -> bool:
        """Return whether anything has changed, without reading any array's values.

        This is quicker than `changed_arrays`, but misses writes that torch has not counted.
        """
        is_written = any(watched.was_written_by_torch() for watched in self._arrays)
        return is_written or any(map(_has_other_parts, self._reached))


def has_lost_parts(found: Reached) -> bool:
    """Return whether something that the object held has been replaced or removed.

    Additions do not count, because a cache adds things too.
    """
    return bool(Counter(map(id, found.parts)) - Counter(map(id, parts_of(found.value))))


def _as_array(value: Any) -> Array | None:
    if issubclass(type(value), np.ndarray) and value.flags.writeable:
        value = np.asarray(value)  # of a subclass, such as a memmap
    return value if is_array(value) else None


def _is_quick_to_read(arrays: list[Array]) -> bool:
    """Return whether the arrays on the host are no larger than the free memory.

    Larger arrays are likely to be in mapped files or never to have been touched, so reading them
    would be slow.
    """
    on_host = {block_of(array) for array in arrays if getattr(array, "is_cpu", True)}
    return sum(block.size for block in on_host if block) <= usable_memory()


def _has_other_parts(found: Reached) -> bool:
    parts = parts_of(found.value)
    return len(parts) != len(found.parts) or not all(map(operator.is_, parts, found.parts))


class _WatchedArray:
    """Detects writes to one array. A large array's values are read only with `reads_large_ones`."""

    def __init__(self, array: Array, reads_large_ones: bool) -> None:
        self.array = array
        self.block = block_of(array)
        self._reads_values = reads_large_ones or self.block is None
        self._version = version_of(array)
        self._digest = self._read()

    def was_written_by_torch(self) -> bool:
        """Return whether a torch operator has written to the array within its existing memory.

        An array that was resized or cast does not count, because it now uses other memory.
        """
        return version_of(self.array) != self._version and block_of(self.array) == self.block

    def has_changed(self) -> bool:
        return version_of(self.array) != self._version or self._read() != self._digest

    def _read(self) -> Any:
        # If an unusual subclass can't be read, only its version is compared.
        with contextlib.suppress(Exception):
            return digest(self.array) if self._reads_values else block_of(self.array)
