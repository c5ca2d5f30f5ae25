"""Reuses the memory of the CPU product's results. Page faults could cost a sixth of a call."""

import contextlib
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

# From this size on, glibc maps each block anew, so every result would pay for its page faults.
_LARGE_BYTES = 1 << 25
# No larger block than this is kept for the next result.
_MAX_SPARE_BYTES = 1 << 28
_ALIGNMENT = 64

_spare: deque[Any] = deque(maxlen=1)  # the memory of the last large result that was freed


def empty(rows: int, columns: int) -> torch.Tensor:
    if (size := 4 * rows * columns) < _LARGE_BYTES:
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")
    block = _block(size + _ALIGNMENT)
    array = np.ndarray((rows, columns), np.float32, block, -block.ctypes.data % _ALIGNMENT)
    if size <= _MAX_SPARE_BYTES:
        weakref.finalize(array, _spare.append, block)  # the tensor and its views hold the array
    return torch.from_numpy(array)


def _block(size: int) -> Any:
    """Return the spare block if it has this size, or else a new one.

    A new block comes from NumPy, whose huge pages cause fewer page faults.
    """
    with contextlib.suppress(IndexError):
        if len(block := _spare.pop()) == size:
            return block
    return np.empty(size, np.uint8)
