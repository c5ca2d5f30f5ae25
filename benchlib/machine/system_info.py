"""Describes the hardware and software.

Reports get shared, so the description includes no host name, user name or path.
"""

import contextlib
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import threadpoolctl
import torch

from benchlib._version import __version__
from benchlib.machine.devices import open_device
from benchlib.machine.switches import recorded_flags
from benchlib.machine.waits import has_schedstat
from benchlib.results.manifest import SystemInfo

# Only these environment variables are recorded, because others may hold secrets.
_RECORDED_VARIABLES = (
    *("OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"),
    *("KMP_AFFINITY", "KMP_BLOCKTIME", "MKL_ENABLE_INSTRUCTIONS", "OPENBLAS_CORETYPE"),
    *("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES"),
    "THP_MEM_ALLOC_ENABLE",
    *("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_ARENA_MAX", "GLIBC_TUNABLES"),
    *("CUDA_LAUNCH_BLOCKING", "PYTORCH_CUDA_ALLOC_CONF", "NVIDIA_TF32_OVERRIDE"),
    "PYTORCH_ALLOC_CONF",
)
# What benchlib can't do about other programs' load on a system without `schedstat`.
_LIMITATIONS = {
    "darwin": "it sees only the main thread wait for a core, and can't pin threads to cores",
    "win32": "it can't see a thread wait for a core, or pin threads to cores",
    "linux": "it can't see each thread wait for a core",
}


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if name := name_from_cpuinfo(Path("/proc/cpuinfo").read_text()):
            return name
    if sys.platform == "darwin":  # where Python calls every Apple chip "arm"
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
    return platform.processor() or platform.machine()


def name_from_cpuinfo(text: str) -> str:
    """Return the CPU's name from the text of /proc/cpuinfo.

    Linux gives no name for an Arm CPU, only the numbers of its maker and of its cores.
    """

    def values(field: str) -> list[str]:
        return list(dict.fromkeys(re.findall(rf"(?m)^{field}\s*: *(.*\S)", text)))

    if parts := values("CPU part"):
        return f"Arm, implementer {'+'.join(values('CPU implementer'))}, part {'+'.join(parts)}"
    return next(iter(values("model name") or values("cpu")), "")


def _version(package: str) -> str | None:
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _blas() -> dict[str, str]:
    built_with = re.search(r"BLAS_INFO=(\w+)", torch.__config__.show())
    libraries = {"torch_blas": built_with[1] if built_with else "unknown"}
    for pool in threadpoolctl.threadpool_info():
        if pool["user_api"] == "blas" and "scipy.libs" not in pool["filepath"]:
            parts = (pool["internal_api"], pool["version"], pool.get("architecture"))
            libraries["numpy_blas"] = " ".join(filter(None, parts))
    return libraries


def system_info(device_name: str) -> SystemInfo:
    device = open_device(device_name)
    hardware: dict[str, Any] = {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "logical_cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }
    software: dict[str, Any] = {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "benchlib": __version__,
        **{name: _version(name) for name in ("torch", "torchvision", "numpy", "scipy")},
        **_blas(),
    }
    if not has_schedstat() and (lacking := _LIMITATIONS.get(sys.platform)):
        software["lacks"] = lacking
    return {
        "hardware": hardware | device.hardware(),
        "software": software | device.software(),
        "flags": recorded_flags(),
        "variables": {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ},
    }
