"""Keeps the allocator's luck out of the rounds: each gets its own layout, and a grown heap."""

import ctypes
import mmap
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

if sys.platform != "win32":
    import resource

# One block of random size below each limit moves the allocator's small, medium and large blocks.
_PADDING_LIMITS = (512, 4096, 65536)
# So many small blocks are made, and half of them freed, to scramble the allocator's free lists.
_SCRAMBLING_BLOCKS = 64
_MAX_SCRAMBLING_BYTES = 2048
# glibc takes new memory for each of a workload's first 7 to 15 large results, and only then
# reuses the old. That plateau can be ten times as slow, and looks steady. A leak never ends.
_MAX_GROWING_SAMPLES = 32
_MAX_GROWING_S = 0.25
# A call or two within that stretch may happen to reuse a block.
_STEADY_SAMPLES = 3
# Touching new memory costs about a microsecond for each page of 4 KiB.
_NEW_BYTE_S = 0.25e-9
# Growth that takes less than this share of the time is not worth waiting for.
_MIN_GROWTH_SHARE = 0.05
# glibc's limits rise with each large block that is freed, up to a block of just under this size.
LARGEST_HEAP_BLOCK = 32 << 20
# Gaps in the heap are filled with blocks of this size, which glibc never maps on their own.
_FILLING_BYTES = 64 << 10


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("others", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("free_at_top_bytes", ctypes.c_size_t),
    )


def age_allocator() -> None:
    """Brings glibc to the state of any program that has once freed a large tensor.

    A young process gives the top of its heap back whenever a few results are freed there, and the
    next call then faults those pages in again. Whether a variant's results lie at the top is luck,
    which can triple its time. After this, only 64 MiB or more go back. `MALLOC_TRIM_THRESHOLD_`
    and its kin switch that rise off, and so keep their meaning.
    """
    bytes(LARGEST_HEAP_BLOCK - 4 * mmap.PAGESIZE)  # it is never touched, so it takes no memory


def fill_heap_gaps() -> list[Any]:
    """Leaves free memory only at the top of the heap, as in a script that has just started.

    A fork inherits the gaps that its parent has left. Results would go there, and be spared the
    page faults that a script pays. Returns blocks that must be kept. They are never touched.
    """
    read = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if read is None:
        return []
    read.restype = _HeapFigures
    figures = read()
    count = (figures.free_bytes - figures.free_at_top_bytes) // _FILLING_BYTES
    return [np.empty(_FILLING_BYTES, np.uint8) for _ in range(count)]


def shift_heap(rng: random.Random) -> list[bytearray]:
    """Returns blocks that must be kept for as long as the shift is to last."""
    padding = [bytearray(rng.randrange(16, limit)) for limit in _PADDING_LIMITS]
    sizes = [rng.randrange(16, _MAX_SCRAMBLING_BYTES) for _ in range(_SCRAMBLING_BLOCKS)]
    return padding + rng.sample([bytearray(size) for size in sizes], len(sizes) // 2)


def page_faults() -> int | None:
    """This process's minor faults so far, or None on Windows."""
    if sys.platform == "win32":
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _resident_bytes() -> int:
    """This process's resident memory, or 0 outside Linux.

    Without the pages of libraries' files. Only Linux has glibc's habit, and psutil is slow.
    """
    if sys.platform != "linux":
        return 0
    with open("/proc/self/statm", "rb", 0) as file:  # noqa: PTH123
        resident, of_files = map(int, file.read().split()[1:3])
    return (resident - of_files) * mmap.PAGESIZE


def _slows(new_bytes: int, work_s: float) -> bool:
    """Whether touching this much new memory adds noticeably to work of that length."""
    return new_bytes * _NEW_BYTE_S > _MIN_GROWTH_SHARE * work_s


class HeapGrowth:
    """Watches the process's resident memory from the moment that it is made."""

    def __init__(self) -> None:
        self._most = _resident_bytes()

    def has_grown(self, during_s: float) -> bool:
        """Whether it has passed its highest mark by enough to slow work of that length."""
        before, self._most = self._most, max(self._most, _resident_bytes())
        return _slows(self._most - before, during_s)

    def wait_until_over(self, sample: Callable[[], float]) -> float:
        """Takes samples for as long as they make the heap grow. Returns the shortest one's time."""
        steady, shortest_s = 0, float("inf")
        for count in range(1, _MAX_GROWING_SAMPLES + 1):
            shortest_s = min(shortest_s, sample())  # other work can only lengthen a sample
            steady = 0 if self.has_grown(shortest_s) else steady + 1
            if steady == _STEADY_SAMPLES or count * shortest_s >= _MAX_GROWING_S:
                break
        return shortest_s
