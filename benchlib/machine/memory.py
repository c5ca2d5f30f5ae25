"""Measures the memory that a workload holds, and the peak memory that one call adds."""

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
# glibc is told to return freed blocks of at least this size. Smaller ones barely affect the result.
_RETURNED_BLOCK_BYTES = 64 * 1024
# A tensor of this size tests whether freed memory goes back to the system.
_TRIAL_BLOCK_BYTES = 4 << 20
# A file's entry in /proc/self/smaps: its permissions and name, and its resident and anonymous KiB.
_FILE_MAPPING = re.compile(
    rb"\n\w+-\w+ (\S+) \S+ \S+ \S+ +(/.*)(?s:.*?)\nRss: +(\d+)(?s:.*?)\nAnonymous: +(\d+)"
)
# These take GPU memory from the driver themselves, so torch's allocator does not know of it.
LIBRARIES_WITH_ARENAS = ("onnxruntime", "tensorrt", "cupy", "jax", "tensorflow")


class MemoryMeter(Protocol):
    def held(self) -> int:
        """Return the bytes that are in use."""

    def peak(self, call: Callable[[], Any]) -> int:
        """Make the call, and return the peak number of bytes that it adds."""

    def misses_other_processes(self) -> bool:
        """Return whether the workload has started processes whose memory is not counted."""

    def release_workspace(self) -> int | None:
        """Free a library's scratch memory until the next call, and return its size."""


def status_bytes(field: str) -> int:
    """Return a size from Linux's /proc/self/status, such as "VmRSS"."""
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return int(line.split()[1]) * 1024
    raise OSError(f"/proc/self/status has no {field}")


def _reset_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def _mapped_data_bytes() -> int:
    """Return the resident bytes of mapped files without code, such as a checkpoint's weights."""
    resident: Counter[bytes] = Counter()
    with_code = set()
    for permissions, file, rss, anonymous in _FILE_MAPPING.findall(
        Path("/proc/self/smaps").read_bytes()
    ):
        if b"x" in permissions:
            with_code.add(file)
        # Modified pages are anonymous, and RssAnon counts them already.
        resident[file] += (int(rss) - int(anonymous)) * 1024
    return sum(size for file, size in resident.items() if file not in with_code)


def _faults_of_ended_children() -> int:
    """Return the page faults of finished children. An increase shows that a child has ended."""
    import resource

    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


class HostMeter:
    """Measures resident memory on Linux.

    Creating a meter slows allocation for the rest of the process, so nothing may be timed
    afterwards. It raises OSError if the system can't give a correct figure.
    """

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        # Freed blocks must go back to the kernel, or a later call could reuse them without being
        # counted.
        self._libc.mallopt(_M_MMAP_THRESHOLD, _RETURNED_BLOCK_BYTES)
        self._libc.mallopt(_M_TRIM_THRESHOLD, _RETURNED_BLOCK_BYTES)
        # A huge page would make free memory resident, which a call could use without being counted.
        self._libc.prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
        self._children_ended_in_call = False
        _reset_peak()
        self._require_returned_blocks()

    def _require_returned_blocks(self) -> None:
        """Raise OSError if the allocator keeps freed blocks, which would hide a peak.

        torch's mimalloc does that on Arm.
        """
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
        mapped_bytes = _mapped_data_bytes()  # this allocates megabytes, so it precedes the trimming
        # Allocate a block and free it at once. That trims the top of this thread's heap, which
        # malloc_trim does only for the main thread.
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
    """Free the tens of MiB that cuBLAS takes from torch's allocator at its first product."""
    torch._C._cuda_clearCublasWorkspaces()


class CudaMeter:
    """Measures the memory of tensors in torch's CUDA allocator."""

    def release_workspace(self) -> int:
        before = self.held()
        release_workspaces()
        return before - self.held()

    def misses_other_processes(self) -> bool:
        return False  # a DataLoader's workers, the usual children, stay on the CPU

    def held(self) -> int:
        gc.collect()
        # A CUDA graph reserves a private pool, so its free blocks count as held. The id of the
        # default pool is (0, 0).
        pools = (s for s in torch.cuda.memory_snapshot() if any(s.get("segment_pool_id", ())))
        in_graphs = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
        return int(torch.cuda.memory_allocated() + in_graphs)

    def peak(self, call: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - start
