"""The caller's tensors and arrays, which lie in one file beside the pickled code.

Each round reads them into new memory from the usual allocators. Mapping the file would be quicker,
but all rounds would then share the luck of the same pages, and the intervals would be too narrow.
"""

import ctypes
import functools
import io
import math
import mmap
import pickle
import random
import sys
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from benchlib.timing.machine.quotas import usable_cores

# Variants may share blocks from this size on. Smaller ones cost too little to be worth the risk.
_MIN_SHARED_BYTES = 1 << 20
# The file is read, and compared with the memory, in pieces of this size, which stay in the cache.
_PIECE_BYTES = 1 << 19
# Page faults take most of the time of a read, and threads share them out. Each gets this much.
_MIN_BYTES_PER_READER = 1 << 22
_MAX_READERS = 4
_MADV_POPULATE_WRITE = 23  # from Linux's headers

NUMPY = "numpy"
PINNED = "pinned"


class Block(NamedTuple):
    """The memory under a tensor or an array, and under all its views."""

    offset: int  # in the file
    size: int
    place: str  # NUMPY, PINNED or the name of a torch device

    @property
    def is_plain(self) -> bool:
        """Whether it lies in the host's ordinary memory."""
        return self.place in (NUMPY, "cpu")

    @property
    def is_large(self) -> bool:
        return self.size >= _MIN_SHARED_BYTES and self.is_plain


class _Piece(NamedTuple):
    offset: int  # in the file
    memory: memoryview


def memory_at(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_ubyte * size).from_address(address)).cast("B")


def load_block(block: Block) -> Any:
    """Stands in a pickle for a block's storage or array of bytes. `DataFile.load` replaces it."""
    raise NotImplementedError


class DataFile:
    """Unpickles the code of a worker's cases."""

    def __init__(self, path: Path) -> None:
        self.is_mapped = False  # whether large blocks stay in the file until they are written to
        self._path = path
        self._large: dict[Block, Any] = {}  # each as it was loaded first

    def load(self, pickles: list[bytes], share: bool) -> list[Any]:
        """The pickles are those of one case. With `share`, it gets the large blocks of others.

        Each has three parts: a list of its blocks, its value, and calls that complete the value.
        """
        files = [io.BytesIO(data) for data in pickles]
        blocks = dict(self._large) if share else {}
        missing = {block for file in files for block in pickle.load(file)} - blocks.keys()
        mapped = {block for block in missing if self.is_mapped and block.is_large}
        blocks |= {block: self._map(block) for block in mapped} | self._read(missing - mapped)
        self._large = {block: blocks[block] for block in missing if block.is_large} | self._large

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                is_block = (module, name) == (__name__, load_block.__name__)
                return blocks.__getitem__ if is_block else super().find_class(module, name)

        values = []
        for file in files:
            unpickler = Unpickler(file)
            values.append(unpickler.load())
            unpickler.load()
        blocks.clear()  # the class is freed only by the garbage collector
        return values

    def unchanged_bytes(self) -> int:
        """The size of all the large blocks, if each still holds what the file does. Otherwise 0."""
        for block, loaded in self._large.items():
            if len(loaded) != block.size:
                return 0
            with self._path.open("rb") as file:
                file.seek(block.offset)
                for _, piece in _pieces(block, loaded):
                    if not file.read(len(piece)).startswith(piece):  # `==` would go byte by byte
                        return 0
        return sum(block.size for block in self._large)

    def forget(self) -> None:
        self._large.clear()

    def _map(self, block: Block) -> Any:
        with self._path.open("rb") as file:
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        array = np.frombuffer(whole, np.uint8, block.size, block.offset)
        return array if block.place == NUMPY else torch.from_numpy(array).untyped_storage()

    def _read(self, blocks: Collection[Block]) -> dict[Block, Any]:
        """Reads in a new order each time, since a process's first pages can be slower."""
        rng = random.Random()
        order = rng.sample(list(blocks), len(blocks))
        loaded = {block: _allocate(block) for block in order if block.is_plain}
        self._fill(_interleaved_pieces(loaded, rng))
        for block in order:
            if not block.is_plain:  # one at a time, as the host needs room for a copy
                copy = _allocate(block)
                self._fill(list(_pieces(block, copy)))
                loaded[block] = _moved(copy, block.place)
        return loaded

    def _fill(self, pieces: list[_Piece]) -> None:
        if not pieces:
            return
        most = sum(len(piece.memory) for piece in pieces) // _MIN_BYTES_PER_READER
        readers = min(most, _MAX_READERS, math.ceil(usable_cores())) if most > 1 else 1

        def read(part: int) -> None:
            start, end = (len(pieces) * edge // readers for edge in (part, part + 1))
            with self._path.open("rb") as file:
                for offset, memory in pieces[start:end]:
                    _map_pages(memory)
                    file.seek(offset)
                    file.readinto(memory)

        with ThreadPoolExecutor(readers) as pool:  # it starts a thread only when it gets work
            others = pool.map(read, range(1, readers))
            read(0)
            list(others)


def _allocate(block: Block) -> Any:
    if block.place == NUMPY:
        return np.empty(block.size, np.uint8)
    return torch.UntypedStorage(block.size, device="cpu")


def _moved(storage: Any, place: str) -> Any:
    if place == PINNED:
        return storage.pin_memory()
    return torch.UntypedStorage(len(storage), device=place).copy_(storage)


def _pieces(block: Block, loaded: Any) -> Iterator[_Piece]:
    memory = _memory_of(loaded)
    for start in range(0, block.size, _PIECE_BYTES):
        yield _Piece(block.offset + start, memory[start : start + _PIECE_BYTES])


def _interleaved_pieces(loaded: Mapping[Block, Any], rng: random.Random) -> list[_Piece]:
    """Blocks take random turns, so that each gets its share of the quick and the slow pages."""
    pieces = {block: _pieces(block, memory) for block, memory in loaded.items()}
    turns = [block for block in loaded for _ in range(0, block.size, _PIECE_BYTES)]
    rng.shuffle(turns)
    return [next(pieces[block]) for block in turns]


def _map_pages(memory: memoryview) -> None:
    """One call for all its pages is quicker than a fault for each. An older Linux refuses it."""
    if sys.platform == "linux" and len(memory) == _PIECE_BYTES:
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(memory))
        first_page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        _libc().madvise(first_page, ctypes.c_size_t(len(memory)), _MADV_POPULATE_WRITE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _memory_of(loaded: Any) -> memoryview:
    is_array = isinstance(loaded, np.ndarray)
    return memory_at(loaded.ctypes.data if is_array else loaded.data_ptr(), len(loaded))
