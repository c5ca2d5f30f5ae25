"""Starts a worker that measures the machine's ceilings, at intervals during a run."""

import contextlib
import math
import time
import warnings
from collections.abc import Sequence

from benchlib.timing.runner.pool import Pool, ProcessConfig
from benchlib.timing.runner.processes import ProcessLost
from benchlib.timing.store import Journal
from benchlib.timing.worker.commands import Worker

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
        pilots = [p for p in self._journal.history.pilots.values() if p.flops or p.bytes]
        dtypes = {pilot.dtype for pilot in pilots if pilot.flops}
        if dtypes - {"float64"}:
            dtypes.add("float32")  # a 16-bit kernel may widen its operands and compute in float32
        max_bytes = max((pilot.traffic or pilot.bytes or 0 for pilot in pilots), default=0)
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
