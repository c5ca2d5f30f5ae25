"""Replaces an attribute for the duration of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value`, and restore the old or inherited value afterwards."""
    own_values = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own_values:
            setattr(owner, name, own_values[name])
        else:
            delattr(owner, name)
