"""Starts two new pytest processes for every round of a comparison.

A process keeps its memory layout for as long as it lives, and the layout changes the speed of
Python-bound work by up to a few percent. Only new processes can average that out, so a comparison
that is close to the margin is measured again in new processes.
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

PairStarter = Callable[[], Sequence[OtherPytest]]  # starts the baseline, then the candidate

_WHY_NO_FORK = "each round has new processes already"


class NewPairs(Place):
    """Runs each round in a new pair of pytest processes, which all the benchmarks share.

    Each benchmark has two consecutive cases: the baseline and the candidate.
    """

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
        self._served: set[int] = set()  # the cases that this pair of processes has run
        self._is_profiling = False

    def begin_profiling(self) -> None:
        self._is_profiling = True

    def _open(self, key: int, case: int, config: ProcessConfig, timeout: float) -> SideHandle:
        is_new_round = case in self._served and not self._is_profiling
        if is_new_round or not self._pair:
            self._close_pair()
            self._pair = self._start()
        self._served.add(case)
        benchmark, position = divmod(case, 2)
        process = self._pair[position]
        arrival = process.run_until_fixture(self._names[benchmark])
        if arrival.outcome != "arrived":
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
            self._pair = ()
            self._served = set()
