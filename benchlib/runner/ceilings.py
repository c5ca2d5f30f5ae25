"""Has the machine's limits measured for a run, in a process of their own."""

import contextlib
import time
import warnings
from collections.abc import Sequence

from benchlib.runner.pool import Pool
from benchlib.runner.processes import Lost
from benchlib.spec.environments import Venue
from benchlib.spec.records import Ceilings
from benchlib.store import Journal

_AGAIN_AFTER_S = 180.0
_TIMEOUT_S = 300.0


class CeilingWatch:
    """A limit taken in one slow spell would be too low, so it is taken at intervals."""

    def __init__(self, pool: Pool, journal: Journal, venues: Sequence[Venue]) -> None:
        self._pool = pool
        self._journal = journal
        self._venues = venues
        self._last = float("-inf")

    def measure_if_due(self) -> None:
        if time.monotonic() - self._last >= _AGAIN_AFTER_S:
            self.measure()

    def measure(self) -> None:
        pilots = [p for p in self._journal.history.pilots.values() if p.flops or p.bytes]
        for threads in sorted({self._venues[pilot.case].threads for pilot in pilots}):
            dtypes = {pilot.dtype for pilot in pilots if pilot.flops}
            # A 16-bit kernel may widen its operands and compute in float32.
            dtypes |= {"float32"} if dtypes - {"float64"} else set()
            most_bytes = max(pilot.traffic or pilot.bytes or 0 for pilot in pilots)
            try:
                with contextlib.closing(self._pool.worker(Venue(threads), _TIMEOUT_S)) as worker:
                    found: Ceilings = worker.call("ceilings", sorted(dtypes), most_bytes)
            except Lost as lost:
                warnings.warn(f"The machine's limits could not be measured: {lost}", stacklevel=1)
            else:
                self._journal.add(found)
        self._last = time.monotonic()
