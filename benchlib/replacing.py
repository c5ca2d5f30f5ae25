"""Replaces an attribute for the length of a `with` block."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets `owner.name`. Afterwards, the old value is back, or the inherited one shows again."""
    own_values = dict(vars(owner))
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in own_values:
            setattr(owner, name, own_values[name])
        else:
            delattr(owner, name)
