"""Tells whether a statement changes one of the notebook's variables."""

from collections.abc import Iterable
from typing import Any

import torch

from benchlib.values.contents import Array, Contents

# Their objects keep notes on their own work, which are no data of the user's.
_COMPILERS = ("torch._dynamo.", "torch.fx.")


class WatchedVariable:
    """An attribute that a call adds is no change: that is a cache, such as `cached_property`."""

    def __init__(self, value: Any) -> None:
        self._value = value
        # By id. Holding the object keeps that unique.
        self._first_attributes: dict[int, tuple[Any, set[str]]] = {}
        self._at_first = self._structure()

    def has_changed(self, changed_arrays: Iterable[Array]) -> bool:
        """Takes the arrays whose values have changed, since a pilot has read them all already."""
        is_written = not set(map(id, changed_arrays)).isdisjoint(map(id, self._at_first.arrays))
        return is_written or not self._at_first.equals(self._structure())

    def _structure(self) -> Contents:
        return Contents(self._value, take_apart=self._take_apart, with_values=False)

    def _take_apart(self, value: Any) -> Any:
        reduced: Any
        if isinstance(value, torch.nn.Module):
            reduced = type(value), (), vars(value)
        elif type(value).__module__.startswith(_COMPILERS):
            return type(value), ()
        elif isinstance(reduced := value.__reduce_ex__(4), str):
            return reduced
        state = reduced[2] if len(reduced) > 2 else None
        if isinstance(state, dict | None):
            _, names = self._first_attributes.setdefault(id(value), (value, set(state or ())))
            state = {name: part for name, part in (state or {}).items() if name in names}
        return *reduced[:2], state, *reduced[3:]
