"""The arguments that `compare` passes to a function: their restoring, and new values for them."""

from collections.abc import Callable, Collection
from typing import Any

from benchlib.timing.machine.global_state import seed_everything
from benchlib.timing.values.contents import Contents, overwrite


class Inputs:
    """Arguments from the user's `inputs` function. They are named by their positions."""

    def __init__(self, make: Callable[[], Any], seed: int) -> None:
        self._make = make
        self._seed = seed
        self.arguments = self.make(seed)
        self._originals: dict[int, Contents] = {}
        self.restored: Collection[int] = ()
        self._must_remake = False

    def make(self, seed: int) -> list[Any]:
        seed_everything(seed)
        made = self._make()
        # Unpacking a lone tensor would pass its rows.
        return list(made) if isinstance(made, tuple | list) else [made]

    def remember(self, positions: Collection[int]) -> None:
        """Saves those arguments, before any call has had them."""
        self._originals = {i: Contents(self.arguments[i], restorable=True) for i in positions}

    def changed(self) -> list[int]:
        """Those of the remembered arguments that a call has changed or may have used up."""
        return [
            position
            for position, original in self._originals.items()
            if original.has_hidden_iterator
            or not original.equals(Contents(self.arguments[position]))
        ]

    def start_restoring(self, positions: Collection[int]) -> None:
        self.restored = positions
        self._must_remake |= any(self._originals[i].has_hidden_iterator for i in positions)

    def restore(self) -> None:
        """Works in place if it can, because `inputs` may be slow or return the same objects."""
        if not self._must_remake:
            try:
                for position in self.restored:
                    self.arguments[position] = self._originals[position].restore()
            except Exception:  # such as a read-only array, or one that has been resized
                self._must_remake = True
        if self._must_remake:
            self.arguments = self.make(self._seed)

    def vary_with_seed(self) -> bool:
        """Whether `inputs` gives new values. One that returns existing tensors does not."""
        first, second = (Contents(self.make(self._seed + offset)) for offset in (1, 2))
        return not first.equals(second)

    def write_new_values(self, seed: int) -> bool:
        """Writes other values into the same tensors. Returns False if they can't take them."""
        self.restore()
        current, new = Contents(self.arguments), Contents(self.make(seed))
        if not (current.arrays and current.differs_only_in_values(new)):
            return False
        for target, source in zip(current.arrays, new.arrays, strict=True):
            if target is not source:
                overwrite(target, source)
        return True
