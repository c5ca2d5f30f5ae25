"""The progress bar. It is plain text, so that it works in a terminal and in any notebook."""

import math
import threading
from collections.abc import Callable

from tqdm import tqdm

# Quicker work needs no bar.
_DELAY_S = 1.5
_REDRAW_S = 1.0
_WITH_TOTAL = "{desc:9} {percentage:3.0f}%|{bar:24}| {elapsed} elapsed, {remaining} left{postfix}"
_WITHOUT_TOTAL = "{desc:9} {elapsed} elapsed"


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own lock and monitor would start a helper process and a thread in the caller.
    _lock = threading.RLock()
    monitor_interval = 0


class Progress:
    """One line for all the stages of some work, which is erased at the end.

    A thread draws it, so that it also shows while the caller waits for an import or a worker.
    """

    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._delay_s = math.inf  # tqdm draws nothing until the thread has lifted this
        self._bar = _Bar(disable=True)
        self._report: Callable[[], str] = str
        self._has_ended = threading.Event()
        self._drawer = threading.Thread(target=self._draw, daemon=True)

    def __enter__(self) -> "Progress":
        self.begin("Starting")
        if self._shown:
            self._drawer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._has_ended.set()
        if self._shown:
            self._drawer.join()
        self._bar.close()

    def begin(self, stage: str, total: float | None = None) -> None:
        with _Bar._lock:
            self._bar.close()
            self._report = str
            self._bar = _Bar(
                desc=stage,
                total=total,
                bar_format=_WITH_TOTAL if total else _WITHOUT_TOTAL,
                disable=not self._shown,
                delay=self._delay_s,
                leave=False,
                smoothing=0,
            )

    def advance(self, amount: float = 1) -> None:
        with _Bar._lock:
            self._bar.n = max(0, min(self._bar.n + amount, self._bar.total or 0))

    def report(self, text: Callable[[], str]) -> None:
        """Shows a result after the bar. It is computed only when the bar is drawn."""
        self._report = text

    def _draw(self) -> None:
        pause_s = _DELAY_S
        while not self._has_ended.wait(pause_s):
            pause_s = _REDRAW_S
            with _Bar._lock:
                self._delay_s = self._bar.delay = 0
                self._bar.set_postfix_str(self._report())
