"""Stands in for nvidia-ml-py. A test checks these names against the real module."""

import os
import types

import psutil
import timeline

NVML_CLOCK_SM = 1
NVML_CLOCK_MEM = 2
NVML_TEMPERATURE_GPU = 0
NVML_COMPUTEMODE_EXCLUSIVE_PROCESS = 3


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlDeviceGetHandleByUUID(uuid):
    if not uuid.startswith(timeline.settings()["prefix"]):
        raise NVMLError
    return timeline.settings()


def nvmlDeviceGetClockInfo(handle, type):
    return handle["mhz"] if type == NVML_CLOCK_SM else 3000


def nvmlDeviceGetMaxClockInfo(handle, type):
    return timeline.MAX_MHZ


def nvmlDeviceGetTemperatureV(handle, sensor, version=0x100000C):
    return 60


def nvmlDeviceGetEnforcedPowerLimit(handle):
    return 700_000


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    raise NVMLError  # as an older driver does


def nvmlDeviceGetCurrentClocksThrottleReasons(handle):
    return handle["throttle_bits"]


def nvmlDeviceGetComputeRunningProcesses(handle):
    siblings = [process.pid for process in psutil.Process().parent().children()]
    pids = [os.getppid(), *siblings, *range(10**7, 10**7 + handle["neighbours"])]
    return [types.SimpleNamespace(pid=pid) for pid in pids] * handle["listed"]


def nvmlSystemGetDriverVersion():
    return "600.1"


def nvmlDeviceGetComputeMode(handle):
    return NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if handle["exclusive"] else 0
