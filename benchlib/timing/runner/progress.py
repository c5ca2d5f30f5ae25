"""The progress bar. It is plain text, so that it works in a terminal and in any notebook."""

import threading
from typing import Any

from tqdm import tqdm

# Quick work needs no bar, which would stay behind in the notebook's output.
_DELAY_S = 3


class _Bar(tqdm):  # type: ignore[type-arg]
    # tqdm's own lock and monitor would start a helper process and a thread in the caller.
    _lock = threading.RLock()
    monitor_interval = 0


def progress_bar(title: str, total: float, shown: bool) -> Any:
    return _Bar(
        desc=title,
        total=total,
        bar_format="{desc} {percentage:3.0f}%|{bar:24}| {elapsed} gone, {remaining} left",
        disable=not (shown and total),
        delay=_DELAY_S,
        mininterval=1,
        miniters=0,
        smoothing=0,
    )
