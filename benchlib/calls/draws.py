"""One call's arguments, which can be restored after the call has changed them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.spec.workload import Arguments
from benchlib.values.contents import Contents, is_array
from benchlib.values.sizes import arrays_in, describe_sizes, size_in_bytes

_CACHE_LINE_BYTES = 64
# A larger array does not stay in the caches.
_MAX_TOUCHED_BYTES = 16 << 20


class Original(NamedTuple):
    value: Any
    contents: Contents  # the value's contents before any call


class Draw:
    """The arguments of one call. They are indexed by position, with keyword arguments last."""

    def __init__(self, arguments: Arguments, data_index: int | None = None) -> None:
        """Store the arguments. `data_index` is the item's index in the user's data."""
        self.values = [*arguments.positional, *arguments.keywords.values()]
        self.keywords = list(arguments.keywords)
        self.sizes = describe_sizes(self.values)
        self.name = self.sizes if data_index is None else f"#{data_index} {self.sizes}".strip()
        self.originals: dict[int, Original] = {}  # by position
        # The contents of the copies that `replace_by_copies` has made, by position. A copy can't
        # be compared with its original, because their pickles may differ.
        self._copies: dict[int, Contents] = {}
        self.set_own_arrays(list(arrays_in(self.values)))

    def set_own_arrays(self, arrays: list[Any]) -> None:
        """Set the arrays that this draw does not share with other draws."""
        self.arrays = arrays
        self.size_bytes = sum(map(size_in_bytes, arrays))
        self.host_bytes = sum(size_in_bytes(a) for a in arrays if getattr(a, "is_cpu", True))
        self._cache_lines: list[Any] | None = None

    def bind(
        self, function: Callable[..., Any], values: list[Any] | None = None
    ) -> Callable[[], Any]:
        """Return the function with these arguments bound, or with `values` in their place."""
        values = values or self.values
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        return functools.partial(function, *values[:count], **keywords)

    def touch(self) -> None:
        """Load the arrays into the CPU's caches, where freshly drawn ones would be."""
        if self._cache_lines is None:
            views = map(_cache_lines, self.arrays)
            self._cache_lines = [view for view in views if view is not None]
        for view in self._cache_lines:
            view.max()  # this reads every cache line

    def remember(
        self, positions: Collection[int], known: Mapping[int, Original], restorable: bool = True
    ) -> None:
        """Save the contents of the arguments at these positions.

        `known` has the saved originals, by id, of the user's objects that a call has changed.
        """
        for position, value in enumerate(self.values):
            if position in positions and position not in self.originals:
                original = known.get(id(value)) or Original(value, Contents(value, restorable))
                self.originals[position] = original

    def replace_by_copies(self, positions: Collection[int]) -> None:
        """Replace these saved arguments with new containers that hold the same arrays."""
        for position in positions:
            value, contents = self.originals[position]
            if not (is_array(value) or callable(value) or contents.has_hidden_iterator):
                with contextlib.suppress(Exception):  # pickle can't rebuild it
                    self.values[position] = contents.rebuild()
                    self._copies[position] = Contents(self.values[position])

    def changed(self) -> set[int]:
        """Return the positions of saved arguments that a call has changed or may have consumed."""
        positions = set()
        for position, (_, original) in self.originals.items():
            before = self._copies.get(position, original)
            if original.has_hidden_iterator or not before.equals(Contents(self.values[position])):
                positions.add(position)
        return positions

    def restore(self, positions: Collection[int]) -> bool:
        """Restore the arrays in place, and rebuild their containers. Return False if that fails."""
        try:
            for position in self.originals.keys() & positions:
                original = self.originals[position].contents
                if original.has_hidden_iterator or not original.is_restorable:
                    return False
                self.values[position] = original.restore()
        except Exception:  # such as a read-only array, or one that has been resized
            return False
        return True


def _cache_lines(array: Any) -> Any:
    """Return a view of one byte per cache line, or None if the array is large or not plain."""
    if size_in_bytes(array) > _MAX_TOUCHED_BYTES:
        return None
    is_plain = type(array) is torch.Tensor and array.layout == torch.strided
    if is_plain and array.is_cpu and not (array.is_quantized or array.is_nested):
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage())
        start = array.storage_offset() * array.element_size()
        # Unlike Tensor.numpy, this leaves the storage resizable.
        return np.from_dlpack(storage[start : start + array.nbytes : _CACHE_LINE_BYTES])
    if type(array) is np.ndarray and array.flags.forc and not array.dtype.hasobject:
        return array.ravel("K").view(np.uint8)[::_CACHE_LINE_BYTES]
    return None
