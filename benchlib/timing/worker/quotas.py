"""How many cores and how much memory this process may really use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's control group and its parents, since a limit on any of them applies."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(path.lstrip("/"))
            for folder in (relative, *relative.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _numbers(folder: Path, *names: str) -> list[int]:
    """The numbers in those files; nothing where one is absent or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def usable_cores(root: Path = Path("/")) -> float:
    """The smaller of the affinity mask and the CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = float(len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1)
    for folder in _cgroup_folders("cpu", root):
        quota = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if quota and quota[0] > 0:
            cores = min(cores, quota[0] / quota[1])
    return cores


def default_threads(cores: float) -> int:
    """A quota is rounded down, because one throttled thread holds up all the others."""
    choices = [int(cores), psutil.cpu_count(logical=False) or int(cores)]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        choices.append(int(asked))
    return max(1, min(choices))


def usable_memory(root: Path = Path("/")) -> int:
    """Bytes that are free, or the control group's limit where that is lower."""
    limits = [
        limit
        for folder in _cgroup_folders("memory", root)
        for limit in _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    ]
    return min([psutil.virtual_memory().available, *limits])
