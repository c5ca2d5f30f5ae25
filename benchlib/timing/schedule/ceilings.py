"""Starts a worker that measures the machine's ceilings, at intervals during a run."""

import contextlib
import math
import time
import warnings
from collections.abc import Sequence

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig
from benchlib.timing.store import Journal

# Measuring takes seconds, so at this interval it adds a few percent to a long run.
_INTERVAL_S = 180.0
# Only a hang takes this long. The user's timeout is meant for their cases, and may be short.
_TIMEOUT_S = 300.0


class CeilingMonitor:
    """Measures at intervals, because a ceiling from one slow period would be too low."""

    def __init__(
        self, pool: Pool, journal: Journal, process_configs: Sequence[ProcessConfig]
    ) -> None:
        self._pool = pool
        self._journal = journal
        self._process_configs = process_configs
        self._measured_at = -math.inf

    def measure_if_due(self) -> None:
        if time.monotonic() - self._measured_at >= _INTERVAL_S:
            self.measure()

    def measure(self) -> None:
        """Covers the thread counts, dtypes and sizes of the cases that declare their work."""
        pilots = [p for p in self._journal.history.pilots.values() if p.work.flops or p.work.bytes]
        works = [pilot.work for pilot in pilots]
        dtypes = {work.dtype for work in works if work.flops}
        if dtypes - {"float64"}:
            dtypes.add("float32")  # a 16-bit kernel may widen its operands and compute in float32
        max_bytes = max((work.traffic or work.bytes or 0 for work in works), default=0)
        for threads in sorted({self._process_configs[pilot.case].threads for pilot in pilots}):
            try:
                worker = self._pool.start_worker(ProcessConfig(threads), _TIMEOUT_S)
                with contextlib.closing(worker):
                    ceilings = worker.call(Worker.measure_ceilings, sorted(dtypes), max_bytes)
            except ProcessLost as lost:
                warnings.warn(f"The machine's limits could not be measured: {lost}", stacklevel=1)
            else:
                self._journal.add(ceilings)
        self._measured_at = time.monotonic()
