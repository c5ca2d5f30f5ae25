"""The progress bar: one line of plain text, in a terminal, a notebook or a log."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

# Work that ends sooner than this shows no bar.
_DELAY_S = 1.5
_REDRAW_S = 1.0
_LOG_INTERVAL_S = 60
# `benchlib run` forwards its kernel's stderr, and sets this variable to "terminal" or "log".
OUTLET_VARIABLE = "BENCHLIB_PROGRESS"
_WITH_TOTAL = "{desc:9} {percentage:3.0f}%|{bar:24}| {elapsed} elapsed, {remaining} left{postfix}"
_WITHOUT_TOTAL = "{desc:9} {elapsed} elapsed"


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own lock and monitor would start a helper process and a thread in the caller.
    _lock = threading.RLock()
    monitor_interval = 0


class _Log:
    """Writes the bar to a log at long intervals, because a log can't redraw a line."""

    encoding = "ascii"

    def __init__(self) -> None:
        self._written_at = -math.inf

    def write(self, text: str) -> None:
        if text.strip() and time.monotonic() - self._written_at >= _LOG_INTERVAL_S:
            self._written_at = time.monotonic()
            print(text.strip(), file=sys.stderr, flush=True)


class _NotebookLine:
    """Writes the bar to a notebook output that is updated in place.

    With stderr, JupyterLab would leave a red band behind.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        shown = {"text/plain": text.strip()}
        if self._handle:
            self._handle.update(shown, raw=True)
        elif text.strip():
            self._handle = display(shown, raw=True, display_id=True)  # type: ignore[no-untyped-call]


def own_outlet() -> str:
    """Return what this process's stderr is, as a value for OUTLET_VARIABLE."""
    return "terminal" if sys.stderr and sys.stderr.isatty() else "log"


def _outlet() -> Any:
    is_kernel = type(sys.stderr).__module__.startswith("ipykernel")
    kind = os.environ.get(OUTLET_VARIABLE) or ("notebook" if is_kernel else own_outlet())
    if kind == "notebook":
        return _NotebookLine()
    if kind == "log":
        return _Log()
    return sys.stderr


class Progress:
    """A progress bar that uses one line for all stages of a task, and is erased at the end.

    A thread draws it, so that it is also updated while the caller waits for an import or a fork.
    """

    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        self._outlet = _outlet()
        self._delay_s = math.inf  # tqdm draws nothing until the thread sets this to 0
        self._bar = _Bar(disable=True)
        self._report: Callable[[], str] = lambda: ""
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
            self._report = lambda: ""
            self._bar = _Bar(
                desc=stage,
                total=total,
                file=self._outlet,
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
        """Show `text()` after the bar. The function is called only when the bar is drawn."""
        self._report = text

    def _draw(self) -> None:
        pause_s = _DELAY_S
        while not self._has_ended.wait(pause_s):
            pause_s = _REDRAW_S
            with _Bar._lock:
                self._delay_s = self._bar.delay = 0
                self._bar.set_postfix_str(self._report())
