"""Keeps chance effects of the memory allocator out of the results.

Each round gets its own random heap layout, and is timed only after the heap has stopped growing.
"""

import ctypes
import mmap
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

if sys.platform != "win32":
    import resource

# Padding of a random size below each limit shifts later small, medium and large allocations.
_PADDING_LIMITS = (512, 4096, 65536)
# This many small blocks are allocated, and half of them freed, to shuffle the free lists.
_SCRAMBLING_BLOCKS = 64
_MAX_SCRAMBLING_BYTES = 2048
# glibc takes new memory for each of a workload's first 7 to 15 large results, and only then reuses
# the old memory. Those calls can be ten times as slow, yet their times look steady. benchlib waits
# for this growth to end, but only up to these limits, because a workload may leak memory.
_MAX_GROWING_SAMPLES = 32
_MAX_GROWING_S = 0.25
# Growth has ended after this many samples without it. One or two may reuse a block by chance.
_STEADY_SAMPLES = 3
# Touching new memory costs about a microsecond for each page of 4 KiB.
_SECONDS_PER_NEW_BYTE = 0.25e-9
# Growth that takes less than this share of the time is not worth waiting for.
_MIN_GROWTH_SHARE = 0.05
# Freeing a large block makes glibc raise its mmap and trim thresholds, if it is smaller than this.
LARGEST_HEAP_BLOCK = 32 << 20
# Gaps in the heap are filled with blocks of this size, which is below glibc's mmap threshold.
_FILLING_BYTES = 64 << 10


class _HeapFigures(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = (
        ("others", ctypes.c_size_t * 8),
        ("free_bytes", ctypes.c_size_t),
        ("free_at_top_bytes", ctypes.c_size_t),
    )


def age_allocator() -> None:
    """Bring glibc into the state that it has in any program that has freed a large tensor.

    A new process returns the top of its heap to the system whenever a few results are freed there,
    and the next call then has page faults for that memory. Whether a variant's results are at the
    top is a matter of chance, and can triple its time. After this call, glibc returns memory only
    when 64 MiB or more are free.

    If the user has set `MALLOC_TRIM_THRESHOLD_` or a related variable, this call changes nothing.
    """
    # Allocate a large block and free it at once. It is never touched, so it takes no memory.
    bytes(LARGEST_HEAP_BLOCK - 4 * mmap.PAGESIZE)


def fill_heap_gaps() -> list[Any]:
    """Fill the heap's gaps, so that memory is free only at its top, as in a new script.

    A fork inherits the gaps that its parent has left. Results would be placed there, and would
    avoid the page faults that a script has. The gaps stay filled while the returned blocks exist.
    """
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return []
    mallinfo.restype = _HeapFigures
    figures = mallinfo()
    count = (figures.free_bytes - figures.free_at_top_bytes) // _FILLING_BYTES
    return [np.empty(_FILLING_BYTES, np.uint8) for _ in range(count)]


def shift_heap(rng: random.Random) -> list[bytearray]:
    """Randomise the heap's layout. The effect lasts as long as the returned blocks are kept."""
    padding = [bytearray(rng.randrange(16, limit)) for limit in _PADDING_LIMITS]
    sizes = [rng.randrange(16, _MAX_SCRAMBLING_BYTES) for _ in range(_SCRAMBLING_BLOCKS)]
    return padding + rng.sample([bytearray(size) for size in sizes], len(sizes) // 2)


def page_faults() -> int | None:
    """Return this process's minor page faults so far, or None on Windows."""
    if sys.platform == "win32":
        return None
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _resident_bytes() -> int:
    """Return this process's resident memory without mapped files, or 0 outside Linux.

    Only glibc grows its heap in the way that matters here, and psutil is too slow.
    """
    if sys.platform != "linux":
        return 0
    with open("/proc/self/statm", "rb", 0) as file:  # noqa: PTH123
        resident_pages, file_pages = map(int, file.read().split()[1:3])
    return (resident_pages - file_pages) * mmap.PAGESIZE


class HeapGrowth:
    """Watches the growth of the process's resident memory, starting when it is created."""

    def __init__(self) -> None:
        self._peak_bytes = _resident_bytes()

    def has_grown(self, during_s: float) -> bool:
        """Return whether peak memory has risen enough to slow work that took `during_s` seconds."""
        before = self._peak_bytes
        self._peak_bytes = max(before, _resident_bytes())
        page_fault_s = (self._peak_bytes - before) * _SECONDS_PER_NEW_BYTE
        return page_fault_s > _MIN_GROWTH_SHARE * during_s

    def wait_until_over(self, sample: Callable[[], float]) -> float:
        """Take samples until the heap stops growing, and return the shortest sample's time."""
        steady = 0
        shortest_s = float("inf")
        for count in range(1, _MAX_GROWING_SAMPLES + 1):
            shortest_s = min(shortest_s, sample())  # other work can only lengthen a sample
            steady = 0 if self.has_grown(shortest_s) else steady + 1
            if steady == _STEADY_SAMPLES or count * shortest_s >= _MAX_GROWING_S:
                break
        return shortest_s
