"""The arrays and the size of an input. It runs for every draw, so it must be quick."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# The items of a longer container are alike, and its first ones stand for them.
_MAX_ITEMS = 64
_MAX_NAMED_PARTS = 4


def _items(value: Any) -> list[Any] | None:
    """None unless this is a container."""
    if isinstance(value, Mapping):
        return list(itertools.islice(value.values(), _MAX_ITEMS))
    return list(value[:_MAX_ITEMS]) if isinstance(value, tuple | list) else None


def arrays_in(value: Any) -> Iterator[Any]:
    """Those of any library, which is all that has a shape and a size in bytes."""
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
    """Such as "8×128", "300 items" or a whole number itself. It is empty for anything else."""
    with contextlib.suppress(AttributeError, RuntimeError, TypeError):  # a nested tensor has none
        return "×".join(map(str, value.shape))
    items = _items(value)
    if items is not None and len(value) <= _MAX_NAMED_PARTS:
        return describe_sizes(items)
    if isinstance(value, Mapping | tuple | list | set | str | bytes):
        return f"{len(value)} items"
    return str(value) if type(value) is int else ""


def describe_sizes(values: Iterable[Any]) -> str:
    return ", ".join(dict.fromkeys(filter(None, map(describe_size, values))))
