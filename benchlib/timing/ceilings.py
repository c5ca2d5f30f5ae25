"""Measures the machine's peak FLOP rates and bandwidth at intervals during a run."""

import contextlib
import math
import time
import warnings

from benchlib.results.store import Journal
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import ProcessConfig
from benchlib.timing.machine_facts import TIMEOUT_S, find_ceilings
from benchlib.timing.places import NO_CASE, Place
from benchlib.timing.request import Request

# Measuring takes seconds, so at this interval it adds a few percent to a long run.
_INTERVAL_S = 180.0


class CeilingMonitor:
    """Measures the ceilings repeatedly, because one taken in a slow period would be too low."""

    def __init__(self, request: Request, place: Place, journal: Journal) -> None:
        self._request, self._place, self._journal = request, place, journal
        self._measured_at = -math.inf

    def measure_if_due(self) -> None:
        if time.monotonic() - self._measured_at >= _INTERVAL_S:
            self.measure()

    def measure(self) -> None:
        """Measure for the thread counts, dtypes and sizes of the cases that declare their work."""
        pilots = [p for p in self._journal.history.pilots.values() if p.work.flops or p.work.bytes]
        if not self._request.settings.ceilings:
            pilots = []
        dtypes = {pilot.work.dtype for pilot in pilots if pilot.work.flops}
        if dtypes - {"float64"}:
            dtypes.add("float32")  # a 16-bit kernel may widen its operands and compute in float32
        max_bytes = max((p.work.traffic or p.work.bytes or 0 for p in pilots), default=0)
        for threads in sorted({self._request.process_configs[p.case].threads for p in pilots}):
            try:
                side = self._place.open(NO_CASE, ProcessConfig(threads), TIMEOUT_S)
                with contextlib.closing(side):
                    self._journal.add(side.call(find_ceilings, sorted(dtypes), max_bytes))
            except CaseFailed as failed:
                warnings.warn(f"The machine's limits could not be measured: {failed}", stacklevel=1)
        self._measured_at = time.monotonic()
