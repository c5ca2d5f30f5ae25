"""Prepares a process's memory for its forks. Linux only."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

# Each library that is passed on slows down every fork, so GPU libraries are left out.
_CPU_LIBRARY = re.compile(r"(?!.*/nvidia/).*/(?![^/]*cuda)[^/]*\.so[.\d]*$")
# Small libraries are left out too, since any read also maps the 64 KiB around it.
_MIN_CONSTANTS_BYTES = 1 << 20


class Mapping(NamedTuple):
    start: int
    end: int
    rights: str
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

    A fork usually maps a library's pages only when it reads them. A masked vector load may read
    nothing, and is slow for as long as its page is not mapped. That makes `sigmoid` 25 times as
    slow on AMD's Zen 5. Linux copies a file mapping's page table to a fork if one of its pages was
    written to, so this function rewrites one byte in each mapping.
    """
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", 0) as memory:  # noqa: PTH123
        for start, end, rights, offset, _, name in mappings():
            # A library's first part has only symbols, unless it also has the code.
            has_constants = rights == ("r--p" if offset else "r-xp")
            is_large = end - start >= _MIN_CONSTANTS_BYTES
            if has_constants and is_large and _CPU_LIBRARY.match(name):
                os.pwrite(memory.fileno(), os.pread(memory.fileno(), 1, start), start)
