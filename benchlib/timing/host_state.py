"""What the sides in one process have in common."""

import time
from collections.abc import Callable
from typing import Literal

from benchlib.errors import Unsupported
from benchlib.machine.threads import ThreadPinner
from benchlib.machine.waits import WaitMeter, open_wait_meter
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import Job
from benchlib.timing.shared_objects import SharedObjects
from benchlib.timing.user_code import UserCode

# "own" is a process for one side, and "shared" is a process for all sides, as on CUDA. "caller" is
# the calling process. "debugged" is the calling process with `in_process=True`, where exceptions
# propagate and changes to the caller's objects remain.
HostKind = Literal["own", "shared", "caller", "debugged"]


class HostState:
    def __init__(
        self,
        job: Job,
        code: UserCode,
        kind: HostKind,
        clock: Callable[[], float] = time.perf_counter,
        open_wait_meter: Callable[[], WaitMeter] = open_wait_meter,
    ) -> None:
        self.job, self.code = job, code
        self.clock, self.open_wait_meter = clock, open_wait_meter  # tests replace these
        self.is_shared = kind != "own"
        self.is_caller = kind in ("caller", "debugged")
        self.objects = SharedObjects() if kind in ("shared", "caller") else None
        self.pinner = None if self.is_caller else ThreadPinner()
        self.new_buffers: set[int] = set()  # the addresses to which arrays have moved for a round
        # The exceptions that become a case's result.
        self.caught: tuple[type[BaseException], ...] = (BaseException,)
        if kind == "caller":  # Ctrl-C must still stop the measurement
            self.caught = (Exception, SystemExit)
        elif kind == "debugged":
            self.caught = (Unsupported, NotImplementedError, CaseFailed)
