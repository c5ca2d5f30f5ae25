"""A place that starts two new pytest processes for every round.

A process is lucky or unlucky with its memory for as long as it lives, by up to a few percent for
work that is bound by Python. Only new processes can average that out, which decides a close call.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from benchlib.pytest_plugin.other_pytest import OtherPytest
from benchlib.spec.failures import CaseFailed, Failure
from benchlib.spec.job import ProcessConfig
from benchlib.timing.meeting import Party, RelayedSide
from benchlib.timing.placement import job_for
from benchlib.timing.places import Place, SideHandle
from benchlib.timing.request import Request

PairStarter = Callable[[], Sequence[OtherPytest]]  # it starts the baseline's and the candidate's

_WHY_NO_FORK = "each round has new processes already"


class NewPairs(Place):
    """Each benchmark has two cases in a row. One pair serves a round of all the benchmarks."""

    keeps_sides = False
    separates_sides = True
    min_round_s = 0.1

    def __init__(
        self, names: Sequence[str], start: PairStarter, request: Request, scratch: Path
    ) -> None:
        super().__init__(job_for(request, scratch, None))
        self.name = "new"
        self._names, self._start, self._request = names, start, request
        self._pair: Sequence[OtherPytest] = ()
        self._served: set[int] = set()
        self._is_profiling = False

    def begin_profiling(self) -> None:
        self._is_profiling = True

    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle:
        if not self._pair or (case in self._served and not self._is_profiling):
            self._close_pair()
            self._pair = self._start()
        self._served.add(case)
        name, process = self._names[case // 2], self._pair[case % 2]
        if (arrival := process.run_until_fixture(name)).outcome != "arrived":
            reason = f"Its test could not be run again. {arrival.reason}".strip()
            raise CaseFailed(Failure(status="error", reason=reason, traceback=""))
        process.is_suspended_when_idle = True
        process.call(Party.prepare, self._request, self.job.scratch, _WHY_NO_FORK)
        process.call(Party.open_side, key, case, timeout)
        side = RelayedSide(self, process, key, on_close=process.finish_test)
        side.is_new_process = True
        return side

    def close(self) -> None:
        self.open_sides.clear()
        self._close_pair()

    def _close_pair(self) -> None:
        with contextlib.ExitStack() as stack:
            for process in self._pair:
                stack.callback(process.close)
                process.dismiss()
            self._pair, self._served = (), set()
