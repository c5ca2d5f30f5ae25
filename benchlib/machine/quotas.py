"""Finds how many cores and how much memory this process may use."""

import contextlib
import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil
import threadpoolctl

_BINDING_VARIABLES = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}


def _cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """Yield this process's control group and its parents. A limit on any of them applies."""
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
    """Return the numbers in those files, or an empty list if one is missing or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def given_cores() -> set[int]:
    """Return the cores that this process was started with, on Linux.

    Under OMP_PROC_BIND, importing torch binds this thread to one core. OpenMP's list of places
    still has all the cores.
    """
    cores = os.sched_getaffinity(0)
    if _BINDING_VARIABLES & os.environ.keys():
        for pool in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
            for place in range(pool.dynlib.omp_get_num_places()):
                ids = (ctypes.c_int * pool.dynlib.omp_get_place_num_procs(place))()
                pool.dynlib.omp_get_place_proc_ids(place, ids)
                cores |= set(ids)
    return cores


def usable_cores(root: Path = Path("/")) -> float:
    """Return the number of cores in the affinity mask, or the CPU quota if that is lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = float(len(given_cores()) if has_affinity else os.cpu_count() or 1)
    for folder in _cgroup_folders("cpu", root):
        limit = _numbers(folder, "cpu.max") or _numbers(
            folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
        )
        if limit:
            quota_us, period_us = limit
            if quota_us > 0:  # -1 means that there is no quota
                cores = min(cores, quota_us / period_us)
    return cores


def default_threads(cores: float) -> int:
    """Return the default thread count for that many usable cores.

    A quota is rounded down, because one throttled thread holds up all the others.
    """
    choices = [int(cores), _performance_cores() or int(cores)]
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        choices.append(int(asked))
    return max(1, min(choices))


def _performance_cores() -> int | None:
    """Return the number of physical cores, without Apple's efficiency cores.

    Threads on the fast cores would have to wait for threads on those slower ones.
    """
    if sys.platform == "darwin":
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return psutil.cpu_count(logical=False)


def _memory_limit(folder: Path) -> list[int]:
    """Return a list that holds the control group's limit, or is empty if it has none."""
    return _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")


def _memory_in_use(folder: Path) -> int:
    """Return a control group's memory use, without cached files, which the kernel can drop."""
    used = sum(_numbers(folder, "memory.current") or _numbers(folder, "memory.usage_in_bytes"))
    with contextlib.suppress(OSError, ValueError):
        counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        for name in ("inactive_file", "active_file"):
            used -= int(counts.get(f"total_{name}", counts.get(name, 0)))
    return max(0, used)


def total_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or the control group's limit if that is lower."""
    limits = (
        limit for folder in _cgroup_folders("memory", root) for limit in _memory_limit(folder)
    )
    return min([psutil.virtual_memory().total, *limits])


def usable_memory(root: Path = Path("/")) -> int:
    """Return the bytes that are free both on the machine and under each control group's limit."""
    left = (
        max(0, limit - _memory_in_use(folder))
        for folder in _cgroup_folders("memory", root)
        for limit in _memory_limit(folder)
    )
    return min([psutil.virtual_memory().available, *left])
