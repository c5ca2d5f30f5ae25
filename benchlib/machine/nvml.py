"""Reads a GPU's sensors through NVML. A reading that is not available is None."""

import contextlib
import os
from typing import Any

import psutil

from benchlib.machine.global_state import is_worker

try:
    import pynvml
except ImportError:  # another Python environment need not have it
    pynvml = None

# The bits of nvmlClocksEventReasons that mean throttling which the user has not asked for.
_THROTTLE_REASONS = {
    0x04: "power limit",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}


class Sensors:
    def __init__(self, uuid: object) -> None:
        """Find the GPU by its UUID, because NVML and CUDA number the GPUs differently."""
        self._handle = None
        self.driver: str | None = None
        if pynvml is None or uuid is None:
            return
        for prefix in ("GPU", "MIG"):
            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self.driver = str(pynvml.nvmlSystemGetDriverVersion())
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
                break

    def sm_mhz(self) -> int | None:
        return self._read("nvmlDeviceGetClockInfo", "NVML_CLOCK_SM")

    def max_sm_mhz(self) -> int | None:
        return self._read("nvmlDeviceGetMaxClockInfo", "NVML_CLOCK_SM")

    def memory_mhz(self) -> int | None:
        return self._read("nvmlDeviceGetClockInfo", "NVML_CLOCK_MEM")

    def temperature_c(self) -> int | None:
        sensor = "NVML_TEMPERATURE_GPU"
        found = self._read("nvmlDeviceGetTemperatureV", sensor)
        return found or self._read("nvmlDeviceGetTemperature", sensor)  # for older drivers

    def power_limit_w(self) -> float | None:
        milliwatts = self._read("nvmlDeviceGetEnforcedPowerLimit")
        return None if milliwatts is None else milliwatts / 1000

    def throttle_reasons(self) -> set[str]:
        bits = self._read("nvmlDeviceGetCurrentClocksEventReasons")
        if bits is None:  # its name before driver 535
            bits = self._read("nvmlDeviceGetCurrentClocksThrottleReasons")
        return {reason for bit, reason in _THROTTLE_REASONS.items() if (bits or 0) & bit}

    def other_processes(self) -> int | None:
        """Return how many other processes use the GPU, or None if that is unknown.

        In a worker, its ancestors and its parent's other children are not counted.
        """
        listed = {each.pid for each in self._read("nvmlDeviceGetComputeRunningProcesses") or ()}
        if os.getpid() not in listed:  # the ids are the host's, and mean nothing in a container
            return None
        with contextlib.suppress(psutil.Error):
            if is_worker() and (parents := psutil.Process().parents()):
                listed -= {process.pid for process in (*parents, *parents[0].children())}
        return len(listed - {os.getpid()})

    def is_exclusive(self) -> bool:
        mode = self._read("nvmlDeviceGetComputeMode")
        return mode is not None and mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS

    def _read(self, function: str, *constants: str) -> Any:
        if self._handle is not None and hasattr(pynvml, function):
            with contextlib.suppress(pynvml.NVMLError):
                arguments = (getattr(pynvml, name) for name in constants)
                return getattr(pynvml, function)(self._handle, *arguments)
        return None
