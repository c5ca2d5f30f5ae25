"""The commands that ask a side about its machine, and run no case."""

import torch

from benchlib.errors import InputError
from benchlib.machine.system_info import system_info
from benchlib.profiling.ceilings import measure_ceilings
from benchlib.results.manifest import SystemInfo
from benchlib.results.records import Ceilings
from benchlib.revisions.imports import shows_new_benchmark
from benchlib.spec.failures import describe_failure
from benchlib.timing.side import Side

# Only a hang takes this long. The user's timeout is meant for their cases, and may be short.
TIMEOUT_S = 300.0


def describe_system(side: Side) -> SystemInfo | InputError:
    """Returns an error, for the caller to raise, if the device is absent or the code can't load."""
    try:
        system = system_info(side.job.device)
    except InputError as error:
        return error
    try:
        side.host.code.load(0)
    except Exception as error:
        # For a revision that merely lacks a name, each pilot gives the reason.
        is_new = side.job.checkout and shows_new_benchmark(error, side.job.checkout)
        if (isinstance(error, ImportError) and not is_new) or not side.job.compares_environments:
            return InputError(describe_failure(error)["reason"])
    return system


def find_ceilings(side: Side, dtypes: list[str], max_bytes: float) -> Ceilings:
    with torch.autocast(side.job.device.partition(":")[0], enabled=False):
        return measure_ceilings(side.job.device, dtypes, max_bytes)
