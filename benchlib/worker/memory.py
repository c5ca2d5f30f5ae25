"""A worker's memory: its peak, its cap, and the heap that it inherits."""

import contextlib
import ctypes
import gc
import os
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchlib.worker.limits import usable_memory

_M_MMAP_THRESHOLD = -3
_MADV_COLLAPSE, _HUGE = 25, 1 << 21
_CLEAR_REFS = Path("/proc/self/clear_refs")


def _status_bytes(field: str) -> int:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    raise OSError(f"/proc/self/status has no {field}")


def data_cap() -> int | None:
    """How far a worker's data segment may grow: by most of the memory that is free."""
    # GPU drivers map far more than they use, so a cap would stop them from starting.
    if sys.platform != "linux" or os.access("/dev/nvidiactl", os.F_OK):
        return None
    with contextlib.suppress(OSError, ValueError):
        return _status_bytes("VmData") + int(0.95 * usable_memory())
    return None


def cap_memory(cap: int | None) -> None:
    """Makes this process the first that the kernel kills, and lets it fail before that."""
    if sys.platform != "linux":
        return
    import resource

    with contextlib.suppress(OSError, ValueError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    if cap is not None:
        # Not RLIMIT_AS: the imports alone reserve gigabytes of address space.
        with contextlib.suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or cap < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (cap, hard))


def _mapped_data() -> int:
    """Resident bytes of mapped files that hold no code, such as a checkpoint's weights."""
    resident: Counter[bytes] = Counter()
    code, file = {b""}, b""
    for line in Path("/proc/self/smaps").read_bytes().splitlines():
        if mapping := re.match(rb"\w+-\w+ (\S+) \S+ \S+ \S+ +(/.*)?", line):
            file = mapping[2] or b""
            code |= {file} if b"x" in mapping[1] else set()
        elif line.startswith((b"Rss:", b"Anonymous:")):  # the second is in RssAnon already
            resident[file] += int(line.split()[1]) * (1024 if line[:1] == b"R" else -1024)
    return sum(size for file, size in resident.items() if file not in code)


class HostMeter:
    """Resident memory on Linux. It slows allocation for good, so never time after making one."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        # Freed blocks must go back to the kernel, or a later call would reuse them unseen.
        self._libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
        _CLEAR_REFS.write_text("5")

    def held(self) -> int:
        gc.collect()
        self._libc.malloc_trim(0)
        return _status_bytes("RssAnon") + _mapped_data()

    def peak(self, call: Callable[[], Any]) -> int:
        _CLEAR_REFS.write_text("5")
        start = _status_bytes("VmRSS")
        call()
        return max(0, _status_bytes("VmHWM") - start)


class CudaMeter:
    """Tensor memory in torch's allocator."""

    def held(self) -> int:
        gc.collect()
        return torch.cuda.memory_allocated()

    def peak(self, call: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - start


def open_meter(device: str) -> HostMeter | CudaMeter | None:
    """None where the platform keeps no peak that can be reset."""
    if device.startswith("cuda"):
        return CudaMeter()
    if device == "cpu" and sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            return HostMeter()
    return None


def collapse_heap() -> None:
    """Puts what the imports left on huge pages, which halves the cost of a fork and of its end."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, rights, _, _, _, *name = line.split()
            if rights == "rw-p" and name in ([], ["[heap]"]):
                start, end = (int(address, 16) for address in span.split("-"))
                for page in range(start + -start % _HUGE, end - _HUGE + 1, _HUGE):
                    madvise(page, _HUGE, _MADV_COLLAPSE)  # refused where nothing is resident
