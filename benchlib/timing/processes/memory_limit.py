"""Limits a host's memory, so that a case that needs too much fails and harms nothing else."""

import contextlib
import os
import sys

from benchlib.machine.memory import status_bytes
from benchlib.machine.quotas import usable_memory

# The rest is left for the caller and the system.
_SHARE_OF_FREE_MEMORY = 0.95


def _current_limit() -> int | None:
    """Return the size to which a host's data segment may grow, or None for no limit."""
    # GPU drivers map far more memory than they use, so a limit would stop them from starting.
    if os.access("/dev/nvidiactl", os.F_OK):
        return None
    with contextlib.suppress(OSError, ValueError):
        return status_bytes("VmData") + int(_SHARE_OF_FREE_MEMORY * usable_memory())
    return None


def limit_memory(caps_allocations: bool) -> None:
    """Make this process the first that Linux kills when memory runs out.

    With `caps_allocations`, also limit its allocations to the free memory.
    """
    if sys.platform != "linux":
        return
    import resource

    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "wb", 0) as file:  # noqa: PTH123
        file.write(b"1000")
    if caps_allocations and (limit := _current_limit()) is not None:
        # RLIMIT_AS would not do, because the imports alone reserve gigabytes of address space.
        with contextlib.suppress(OSError, ValueError):
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            if soft == resource.RLIM_INFINITY or limit < soft:
                resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
