"""Moves existing tensors and arrays to new memory for a round.

An array's address changes its speed by a few percent. If every round used the same address, that
chance effect would look like a real difference. New pages at the old address are not enough,
because the alignment matters too.
"""

import contextlib
import ctypes
import random
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.machine.heap import LARGEST_HEAP_BLOCK
from benchlib.machine.quotas import usable_memory
from benchlib.results.records import Writes
from benchlib.values.contents import Array, is_array, overwrite, version_of
from benchlib.values.reach import is_native

# Smaller blocks stay in the CPU's fastest caches, whatever their address.
_MIN_BYTES = 1 << 16
# The rest of the free memory is left for the workload.
_SHARE_OF_FREE_MEMORY = 0.25
_CACHE_LINE = 64
# A copy starts at a random offset below this. The range covers every set of the fastest caches.
_MAX_OFFSET = 1 << 17


class Block(NamedTuple):
    """The memory under a tensor or an array, and under all its views."""

    address: int
    size: int


def block_of(value: Any) -> Block | None:
    """Return the memory block of a large array, or None for any other value.

    For a sparse tensor, this is the block of its values.
    """
    if not is_array(value):
        return None
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        block = Block(value.ctypes.data, value.nbytes)
    else:
        try:
            if value.layout != torch.strided:
                value = value._values() if value.is_sparse else value.values()
            block = Block(value.untyped_storage().data_ptr(), value.untyped_storage().nbytes())
        except (RuntimeError, NotImplementedError):  # torch does not expose its memory
            block = Block(id(value), value.numel())  # a stand-in, which is never moved
    return block if block.size >= _MIN_BYTES and block.address else None


def blocks_on(device_name: str, values: Iterable[Any]) -> set[Block]:
    """Return the blocks of the large arrays that are on that device."""
    is_host = device_name == "cpu"
    blocks = {block: value for value in values if (block := block_of(value))}
    return {block for block, value in blocks.items() if getattr(value, "is_cpu", True) == is_host}


def addresses_of(values: Iterable[Any]) -> set[int]:
    """Return the addresses of the large arrays, and of native objects that may contain arrays."""
    addresses = set()
    for value in values:
        if block := block_of(value):
            addresses.add(block.address)
        elif is_native(type(value)):
            addresses.add(id(value))
    return addresses


def digest_of_addresses(addresses: set[int]) -> int | None:
    return zlib.crc32(repr(sorted(addresses)).encode()) if addresses else None


@contextlib.contextmanager
def in_new_buffers(
    values: Iterable[Any], writes: Writes, is_fork: bool, rng: random.Random
) -> Iterator[set[int]]:
    """Move the large arrays to new memory for a `with` statement, and yield the new addresses.

    Only arrays that are safe to move are moved. The old memory is kept, so a raw pointer or an
    unknown view can still read it. Such a reader would miss writes to the new memory, so fewer
    arrays are moved if the workload `writes` to them.
    """
    views = movable_blocks(values, writes, is_fork)
    with contextlib.ExitStack() as moves:
        blocks = rng.sample(list(views), len(views))
        yield {_move(block, views[block], moves, rng) for block in blocks}


def movable_blocks(
    values: Iterable[Any], writes: Writes, is_fork: bool
) -> dict[Block, list[Array]]:
    """Return the blocks that `in_new_buffers` moves, each with the arrays that use it."""
    if writes.past_torch or (writes.large_arrays and not is_fork):
        return {}
    views: dict[Block, list[Array]] = defaultdict(list)
    for value in values:
        if block := block_of(value):
            views[block].append(value)
    room = _SHARE_OF_FREE_MEMORY * usable_memory() if views else 0
    movable = {}
    for block, arrays in views.items():
        if block.size <= room and _can_move(arrays, writes, is_fork):
            room -= block.size
            movable[block] = arrays
    return movable


def _can_move(views: list[Array], writes: Writes, is_fork: bool) -> bool:
    tensors = [view for view in views if isinstance(view, torch.Tensor)]
    # NumPy has no safe way to move an array, so that is done only in a short-lived fork.
    if not all(_is_ordinary(view) and (is_fork or torch.is_tensor(view)) for view in views):
        return False
    if writes.large_arrays and tensors:
        # An unknown view would miss the writes, so every user of the storage must be known.
        # The variable `storage` is one more user.
        storage = tensors[0].untyped_storage()
        return torch._C._storage_Use_Count(storage._cdata) == len(tensors) + 1
    return True


def _is_ordinary(array: Array) -> bool:
    """Return whether the array's values are one plain block of the host's memory."""
    if isinstance(array, np.ndarray):
        while type(array.base) is np.ndarray:
            array = array.base
        is_whole = array.flags.forc and not isinstance(array.base, np.ndarray)
        return is_whole and _data_field(array).value == array.ctypes.data
    is_special = array.is_nested or array.is_quantized or array.is_conj() or array.is_neg()
    is_dense = type(array.detach()) is torch.Tensor and array.layout == torch.strided
    if is_special or not (is_dense and array.is_cpu):
        return False
    return not (torch.cuda.is_initialized() and array.is_pinned())


def _move(block: Block, views: list[Array], moves: contextlib.ExitStack, rng: random.Random) -> int:
    """Copy the block, point its views at the copy, and return the address of the copy."""
    old = np.ctypeslib.as_array((ctypes.c_uint8 * block.size).from_address(block.address))
    # An allocator may return the same free block in every round, so a random offset is added. A
    # very large block is newly mapped each time, and needs none.
    offset = rng.randrange(0, _MAX_OFFSET, _CACHE_LINE) if block.size < LARGEST_HEAP_BLOCK else 0
    size = offset + block.size + _CACHE_LINE
    if any(isinstance(view, np.ndarray) for view in views):
        buffer = np.empty(size, np.uint8)  # NumPy's own allocator asks for huge pages
    else:
        buffer = torch.empty(size, dtype=torch.uint8, device="cpu").numpy()
    start = offset + (block.address - buffer.ctypes.data) % _CACHE_LINE  # keep the user's alignment
    new = torch.from_numpy(buffer[start : start + block.size])
    new.copy_(torch.from_numpy(old))  # torch's threads share the cost of the page faults
    for view in views:
        if isinstance(view, np.ndarray):
            moves.enter_context(_array_moved(view, new, view.ctypes.data - block.address))
        else:
            moves.enter_context(_tensor_moved(view, new.untyped_storage()))
    return new.data_ptr()


@contextlib.contextmanager
def _tensor_moved(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Iterator[None]:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        old = tensor.data
        new = tensor.new_empty(0)
        tensor.data = new.set_(storage, old.storage_offset(), old.shape, old.stride())
    at_start = version_of(tensor)
    try:
        yield
    finally:
        if version_of(tensor) != at_start:  # another thread or a late call has written to it
            overwrite(old, new)
        if tensor.data_ptr() == new.data_ptr():
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = old


@contextlib.contextmanager
def _array_moved(array: Array, memory: torch.Tensor, offset: int) -> Iterator[None]:
    field = _data_field(array)
    old = array.ctypes.data
    field.value = memory.data_ptr() + offset
    try:
        yield
    finally:
        field.value = old


def _data_field(array: Array) -> ctypes.c_void_p:
    """Return the writable C field that holds the address of a NumPy array's data.

    In NumPy's C interface, that is the first field after the object's header.
    """
    return ctypes.c_void_p.from_address(id(array) + object.__basicsize__)
