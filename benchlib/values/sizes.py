"""Finds the arrays in an input, and its size. This runs for every draw, so it must be quick."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# In a longer container, the first items are assumed to be typical of the rest.
_MAX_ITEMS = 64
# A container with up to this many items is described by their sizes, and not by its length.
_MAX_NAMED_PARTS = 4


def _items(value: Any) -> list[Any] | None:
    """Return the first items of a container, or None for any other value."""
    if isinstance(value, Mapping):
        return list(itertools.islice(value.values(), _MAX_ITEMS))
    return list(value[:_MAX_ITEMS]) if isinstance(value, tuple | list) else None


def arrays_in(value: Any) -> Iterator[Any]:
    """Yield the arrays in a nested value. Anything with `shape` and `nbytes` counts as an array."""
    if (items := _items(value)) is not None:
        for item in items:
            yield from arrays_in(item)
    elif size_in_bytes(value):
        yield value


def size_in_bytes(array: Any) -> int:
    try:
        return int(array.nbytes) if array.shape else 0
    except (AttributeError, RuntimeError, TypeError):  # a sparse tensor raises RuntimeError
        return 0


def describe_size(value: Any) -> str:
    """Return a size such as "8×128" or "300 items".

    An int is taken to be a size. For a value without a size, the result is empty.
    """
    # A nested tensor has no shape.
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):
        return "×".join(map(str, value.shape))
    items = _items(value)
    if items is not None and len(value) <= _MAX_NAMED_PARTS:
        return describe_sizes(items)
    if isinstance(value, Mapping | tuple | list | set | str | bytes):
        return f"{len(value)} items"
    return str(value) if type(value) is int else ""


def describe_sizes(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(filter(None, map(describe_size, values))))
