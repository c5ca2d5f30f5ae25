"""Paths as users type them."""

import os
from pathlib import Path
from typing import Any


def expanded(path: str | os.PathLike[Any]) -> Path:
    """With `~` replaced. Path.expanduser would raise for a name such as `~draft`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
