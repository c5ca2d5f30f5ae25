"""Writes the memory of the caller's tensors and arrays to a file, each block only once."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchlib.timing.spec.failures import ScratchFull
from benchlib.timing.transfer import rebuilding
from benchlib.timing.transfer.data_file import NUMPY, PINNED, Block, load_block, memory_at
from benchlib.timing.transfer.reducers import Call, Reduced

# A smaller array goes into the pickle, unless that would change its strides.
_MIN_ARRAY_BYTES = 1 << 16
# Blocks begin where torch would put them, in case the file is mapped.
_ALIGNMENT = 64


class BlockWriter:
    def __init__(self, path: Path) -> None:
        self.used: set[Block] = set()  # by the current pickle
        self._path = path
        # By place, address and size. The owner is held so that nothing else gets its address.
        self._written: dict[tuple[str, int, int], tuple[Block, Any]] = {}

    def reduce(self, value: Any) -> Reduced:
        """What `__reduce__` would return, or None if the value has no block."""
        if type(value) is np.ndarray:
            return self._array(value)
        if isinstance(value, torch.storage.TypedStorage):
            return rebuilding.typed_storage, (value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage) and value.device.type in ("cpu", "cuda"):
            return self._storage(value)
        return None

    def _storage(self, storage: Any) -> Reduced:
        if not (size := storage.nbytes()):
            return rebuilding.empty_storage, (storage.device,)
        place = str(storage.device)
        if place == "cpu" and torch.cuda.is_initialized() and storage.is_pinned():
            place = PINNED
        if (key := (place, storage.data_ptr(), size)) not in self._written:
            on_cpu = storage.cpu()
            self._written[key] = self._write(on_cpu.data_ptr(), size, place), storage
        return load_block, (self._use(key),)

    def _array(self, array: Any) -> Reduced:
        """All the memory that it spans is written, since a view's strides decide its speed."""
        is_plain = array.flags.forc and array.nbytes < _MIN_ARRAY_BYTES
        if is_plain or array.dtype.hasobject or array.dtype.kind == "T" or not array.nbytes:
            return None
        reaches = [(n - 1) * step for n, step in zip(array.shape, array.strides, strict=True)]
        offset = -sum(reach for reach in reaches if reach < 0)
        start, size = array.ctypes.data - offset, sum(map(abs, reaches)) + array.itemsize
        if (key := (NUMPY, start, size)) not in self._written:
            self._written[key] = self._write(start, size, NUMPY), array
        layout = array.shape, array.dtype, offset, array.strides
        return rebuilding.array, (Call(load_block, self._use(key)), layout, array.flags.writeable)

    def _use(self, key: tuple[str, int, int]) -> Block:
        self.used.add(block := self._written[key][0])
        return block

    def _write(self, address: int, size: int, place: str) -> Block:
        try:
            with self._path.open("ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                file.write(memory_at(address, size))
        except OSError as error:
            raise ScratchFull.of(self._path.parent, error) from None
        return Block(offset, size, place)
