"""Takes a nested output apart."""

import dataclasses
import numbers
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

# Looking at each item of a longer list of numbers or strings on its own would take seconds.
_MAX_SEPARATE_ITEMS = 64


def is_scipy_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def _is_long_and_flat(items: Any) -> bool:
    if len(items) <= _MAX_SEPARATE_ITEMS:
        return False
    kinds = set(map(type, items))
    return all(issubclass(kind, numbers.Number) for kind in kinds) or kinds <= {str, bytes}


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each leaf in nested containers.

    These are tuples, lists, dicts, namespaces and dataclasses. A long list of numbers or strings is
    a single leaf.
    """
    if is_scipy_sparse(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list) and _is_long_and_flat(value):
        yield path, list(value)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif isinstance(value, types.SimpleNamespace):
        yield from leaves(vars(value), path)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}[{field.name!r}]")
    else:
        yield path, value
