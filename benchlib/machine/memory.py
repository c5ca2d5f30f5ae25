"""Measures the memory that a workload holds, and the most that one call adds."""

import ctypes
import gc
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch

_PR_SET_THP_DISABLE = 41  # from Linux's headers
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
# glibc returns a freed block of this size or more to the kernel. Smaller ones hardly count.
_RETURNED_BLOCK_BYTES = 64 * 1024
# A tensor of this size tests whether freed memory goes back to the system.
_TRIAL_BLOCK_BYTES = 4 << 20
# These take GPU memory from the driver themselves, so torch's allocator does not know of it.
LIBRARIES_WITH_ARENAS = ("onnxruntime", "tensorrt", "cupy", "jax", "tensorflow")


class MemoryMeter(Protocol):
    def held(self) -> int:
        """The bytes that are in use now."""

    def peak(self, call: Callable[[], Any]) -> int:
        """The most bytes that the call adds while it runs."""

    def misses_other_processes(self) -> bool:
        """Whether the workload has started processes whose memory the figures leave out."""

    def release_workspace(self) -> int | None:
        """Frees the scratch memory that a library holds, and gives its size. It comes last."""


def status_bytes(field: str) -> int:
    """A size from Linux's /proc/self/status, such as "VmRSS"."""
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    raise OSError(f"/proc/self/status has no {field}")


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _mapped_data_bytes() -> int:
    """The resident bytes of mapped files that hold no code, such as a checkpoint's weights."""
    resident: Counter[bytes] = Counter()
    excluded, file = {b""}, b""  # the empty name stands for memory that belongs to no file
    for line in Path("/proc/self/smaps").read_bytes().splitlines():
        if mapping := re.match(rb"\w+-\w+ (\S+) \S+ \S+ \S+ +(/.*)?", line):
            rights, file = mapping[1], mapping[2] or b""
            if b"x" in rights:
                excluded.add(file)
        elif line.startswith(b"Rss:"):
            resident[file] += int(line.split()[1]) * 1024
        elif line.startswith(b"Anonymous:"):  # modified pages, which RssAnon counts already
            resident[file] -= int(line.split()[1]) * 1024
    return sum(size for file, size in resident.items() if file not in excluded)


def _faults_of_ended_children() -> int:
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


class HostMeter:
    """Resident memory on Linux. It slows allocation for good, so never time after making one.

    Making it raises OSError if the system can't give a right figure.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        # Freed blocks must go back to the kernel, or a later call would reuse them unseen.
        self._libc.mallopt(_M_MMAP_THRESHOLD, _RETURNED_BLOCK_BYTES)
        self._libc.mallopt(_M_TRIM_THRESHOLD, _RETURNED_BLOCK_BYTES)
        # A huge page would make free memory resident, for a call to use unseen.
        self._libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
        self._children_ended_in_call = False
        _reset_peak()
        self._require_returned_blocks()

    def _require_returned_blocks(self) -> None:
        """An allocator that keeps freed blocks, as torch's mimalloc does on Arm, hides a peak."""
        block = torch.ones(_TRIAL_BLOCK_BYTES, dtype=torch.uint8, device="cpu")
        self._libc.malloc_trim(0)
        with_block = status_bytes("RssAnon")
        del block
        self._libc.malloc_trim(0)
        if with_block - status_bytes("RssAnon") < _TRIAL_BLOCK_BYTES / 2:
            raise OSError("The allocator keeps freed memory.")

    def misses_other_processes(self) -> bool:
        return self._children_ended_in_call or bool(psutil.Process().children())

    def release_workspace(self) -> None:
        return None

    def held(self) -> int:
        gc.collect()
        mapped_bytes = _mapped_data_bytes()  # first, since it leaves megabytes of free memory
        # malloc_trim leaves out the top of a further thread's heap. Freeing a block trims that.
        bytearray(_RETURNED_BLOCK_BYTES)
        self._libc.malloc_trim(0)
        return status_bytes("RssAnon") + mapped_bytes

    def peak(self, call: Callable[[], Any]) -> int:
        _reset_peak()
        start = status_bytes("VmRSS")
        faults = _faults_of_ended_children()
        call()
        self._children_ended_in_call = _faults_of_ended_children() > faults
        return max(0, status_bytes("VmHWM") - start)


def release_workspaces() -> None:
    """cuBLAS takes some tens of MiB from torch's allocator at its first product, and keeps them."""
    torch._C._cuda_clearCublasWorkspaces()


class CudaMeter:
    """The memory of tensors in torch's CUDA allocator."""

    def release_workspace(self) -> int:
        before = self.held()
        release_workspaces()
        return before - self.held()

    def misses_other_processes(self) -> bool:
        return False  # a DataLoader's workers, the usual children, stay on the CPU

    def held(self) -> int:
        gc.collect()
        # A CUDA graph works in freed blocks of a pool of its own, which nothing else can use.
        pools = (s for s in torch.cuda.memory_snapshot() if any(s.get("segment_pool_id", ())))
        in_graphs = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
        return int(torch.cuda.memory_allocated() + in_graphs)

    def peak(self, call: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - start
