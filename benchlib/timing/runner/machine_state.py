"""The machine's load and the speed of its memory, recorded between rounds."""

import contextlib
import functools
import math
import time

import psutil

# This much data does not fit in a core's own caches.
_COPY_BYTES = 16 << 20
# A copy takes milliseconds, so at this interval it adds about 1% to a run.
_INTERVAL_S = 0.5


def load_average() -> float | None:
    with contextlib.suppress(OSError):
        return round(psutil.getloadavg()[0], 2)
    return None


class MemorySpeedProbe:
    def __init__(self) -> None:
        self._measured_at = -math.inf

    @functools.cached_property
    def _buffers(self) -> tuple[memoryview, memoryview]:
        # Both are filled, so that the copy meets no page faults.
        source, target = bytearray(b"\1") * _COPY_BYTES, bytearray(b"\2") * _COPY_BYTES
        return memoryview(source), memoryview(target)

    def measure_if_due(self) -> float | None:
        """The seconds that a fixed copy takes, or None if the last one was too recent."""
        if time.monotonic() - self._measured_at < _INTERVAL_S:
            return None
        source, target = self._buffers
        start = time.perf_counter()
        target[:] = source
        self._measured_at = time.monotonic()
        return float(f"{time.perf_counter() - start:.4g}")
