"""Prepares a process's memory for its forks. Linux only."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Forking takes longer with each library whose pages are inherited, so GPU libraries are left out.
_LIBRARY = re.compile(r"\.so[.\d]*$")
_GPU_LIBRARY = re.compile(r"-packages/nvidia/|(cuda|libcu(dnn|blas|fft|solver|sparse))[^/]*$")
# Small libraries are left out too. Linux maps 64 KiB around each page that is read, so a fork soon
# has their pages anyway.
_MIN_CONSTANTS_BYTES = 1 << 20


class Mapping(NamedTuple):
    """One line of /proc/self/maps."""

    start: int
    end: int
    rights: str  # the permissions, such as "r-xp"
    offset: int
    inode: int
    name: str


def mappings() -> Iterator[Mapping]:
    for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines():
        span, rights, offset, _, inode, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        yield Mapping(start, end, rights, int(offset, 16), int(inode), "".join(name))


def pass_on_library_pages() -> None:
    """Make forks inherit the library pages that this process has mapped.

    A fork usually maps a library's page only when it first reads from it. A masked vector load (a
    SIMD instruction) is slow on a page that is not mapped. If its mask selects nothing, it reads
    nothing, so the page stays unmapped and every such load is slow. That makes `sigmoid` 25 times
    as slow on AMD's Zen 5.

    Linux copies the page table of a mapped file to a fork only if one of its pages was written to.
    This function therefore rewrites one byte, with the same value, in each large mapping that holds
    a CPU library's constants.
    """
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", 0) as memory:  # noqa: PTH123
        for start, end, rights, offset, _, name in mappings():
            # The constants are either in a read-only mapping after the first one, or in the first
            # one together with the code. A first mapping that is not executable has only symbols.
            has_constants = rights == ("r-xp" if offset == 0 else "r--p")
            is_large = end - start >= _MIN_CONSTANTS_BYTES
            is_cpu_library = _LIBRARY.search(name) and not _GPU_LIBRARY.search(name)
            if has_constants and is_large and is_cpu_library:
                with contextlib.suppress(OSError):
                    first_byte = os.pread(memory.fileno(), 1, start)
                    os.pwrite(memory.fileno(), first_byte, start)
