"""Side commands that collect facts about the machine and run no case."""

import torch

from benchlib.errors import InputError
from benchlib.machine.system_info import system_info
from benchlib.profiling.ceilings import measure_ceilings
from benchlib.results.manifest import SystemInfo
from benchlib.results.records import Ceilings
from benchlib.revisions.imports import shows_new_benchmark
from benchlib.spec.failures import describe_failure
from benchlib.timing.side import Side

# Only a hang takes this long. The user's timeout is meant for their cases and may be too short.
TIMEOUT_S = 300.0


def describe_system(side: Side) -> SystemInfo | InputError:
    """Return a description of the system.

    If the device is missing or the code cannot be loaded, return an error for the caller to raise.
    """
    try:
        system = system_info(side.job.device)
    except InputError as error:
        return error
    try:
        side.host.code.load(0)
    except Exception as error:
        # A compared environment is refused here only for a broken import. The pilots report its
        # other errors, such as an old revision's lack of a name that the benchmark imports.
        is_new_benchmark = side.job.checkout and shows_new_benchmark(error, side.job.checkout)
        is_broken_import = isinstance(error, ImportError) and not is_new_benchmark
        if is_broken_import or not side.job.compares_environments:
            return InputError(describe_failure(error)["reason"])
    return system


def find_ceilings(side: Side, dtypes: list[str], max_bytes: float) -> Ceilings:
    with torch.autocast(side.job.device.partition(":")[0], enabled=False):
        return measure_ceilings(side.job.device, dtypes, max_bytes)
