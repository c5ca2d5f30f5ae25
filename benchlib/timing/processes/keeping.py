"""Keeps what a slow set-up has built in a pilot, so that each round can be a fork of that."""

import threading

from benchlib.timing.checks import decay
from benchlib.timing.machine import compiling
from benchlib.timing.sampling.disturbance import child_processes
from benchlib.timing.spec.workload import Workload
from benchlib.timing.transfer.user_code import CaseCode
from benchlib.timing.values.belongings import Belongings


class KeptCode:
    """One case, whose set-up only returns what it has built before."""

    def __init__(self, code: CaseCode) -> None:
        self._code = code

    def load(self, case: int) -> CaseCode:
        return self._code

    def is_inherited(self, place: int) -> bool:
        return True


class Keeper:
    """Watches a workload from right after its set-up."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._belongings = workload, Belongings(workload)
        self._had_helpers, self._compiled = _has_helpers(), compiling.activity()
        self._special_values = decay.find_special_values(workload, None)

    def kept_code(self) -> KeptCode | None:
        """None if a fork would lack some of the work, or would inherit spoilt data."""
        workload = self._workload
        # torch.compile's own helpers only compile.
        has_compiled = compiling.activity().since(self._compiled).graphs
        if self._had_helpers or (_has_helpers() and not has_compiled):
            return None
        if decay.find_decay(self._special_values, decay.find_special_values(workload, None)):
            return None
        return KeptCode(CaseCode(lambda: workload, None, self._belongings.writes()))


def _has_helpers() -> bool:
    return threading.active_count() > 1 or bool(child_processes())
