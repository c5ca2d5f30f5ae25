"""Stands in for nvidia-ml-py. A test checks these names against the real module."""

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
    return timeline.settings()


def nvmlDeviceGetClockInfo(handle, type):
    return handle["mhz"] if type == NVML_CLOCK_SM else 3000


def nvmlDeviceGetMaxClockInfo(handle, type):
    return timeline.MAX_MHZ


def nvmlDeviceGetTemperature(handle, sensor):
    return 60


def nvmlDeviceGetEnforcedPowerLimit(handle):
    return 700_000


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    raise NVMLError  # as an older driver does


def nvmlDeviceGetCurrentClocksThrottleReasons(handle):
    return handle["throttle_bits"]


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [object()] * (1 + handle["neighbours"]) * handle["listed"]


def nvmlDeviceGetComputeMode(handle):
    return NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if handle["exclusive"] else 0
