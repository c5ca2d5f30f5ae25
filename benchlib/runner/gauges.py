"""The machine's load and the speed of its memory, read between rounds."""

import contextlib
import functools
import time

import psutil

_BYTES = 1 << 24
_EVERY_S = 0.5


def load() -> float | None:
    with contextlib.suppress(OSError):
        return round(psutil.getloadavg()[0], 2)
    return None


class MemoryGauge:
    def __init__(self) -> None:
        self._last = float("-inf")

    @functools.cached_property
    def _buffers(self) -> tuple[memoryview, memoryview]:
        return memoryview(bytearray(b"\1") * _BYTES), memoryview(bytearray(b"\2") * _BYTES)

    def read_if_due(self) -> float | None:
        """Seconds to copy 16 MiB."""
        if time.monotonic() - self._last < _EVERY_S:
            return None
        source, target = self._buffers
        start = time.perf_counter()
        target[:] = source
        self._last = time.monotonic()
        return float(f"{time.perf_counter() - start:.4g}")
