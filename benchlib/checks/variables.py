"""Tells whether a statement changes one of the notebook's variables."""

from collections.abc import Iterable
from typing import Any

import torch

from benchlib.values.contents import Array, Contents

# Objects from these packages hold the compiler's own bookkeeping, which is not the user's data.
_COMPILERS = ("torch._dynamo.", "torch.fx.")


class WatchedVariable:
    """Detects changes to one variable's value.

    An attribute that a call adds does not count as a change, because it is usually a cache such as
    a `cached_property`.
    """

    def __init__(self, value: Any) -> None:
        self._value = value
        # Each object and its original attribute names, by id. Keeping the object alive keeps its id
        # unique.
        self._first_attributes: dict[int, tuple[Any, set[str]]] = {}
        self._at_first = self._structure()

    def has_changed(self, changed_arrays: Iterable[Array]) -> bool:
        """Return whether the value has changed.

        `changed_arrays` are the arrays whose values have changed. The pilot has read them all
        already, so they are not read again here.
        """
        is_written = not set(map(id, changed_arrays)).isdisjoint(map(id, self._at_first.arrays))
        return is_written or not self._at_first.equals(self._structure())

    def _structure(self) -> Contents:
        return Contents(self._value, take_apart=self._take_apart, with_values=False)

    def _take_apart(self, value: Any) -> Any:
        """Return what `__reduce_ex__` does, but without the attributes that calls have added."""
        reduced: Any
        if isinstance(value, torch.nn.Module):
            reduced = type(value), (), vars(value)
        elif type(value).__module__.startswith(_COMPILERS):
            return type(value), ()
        else:
            reduced = value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced
        state = reduced[2] if len(reduced) > 2 else None
        if isinstance(state, dict | None):
            _, names = self._first_attributes.setdefault(id(value), (value, set(state or ())))
            state = {name: part for name, part in (state or {}).items() if name in names}
        return *reduced[:2], state, *reduced[3:]
