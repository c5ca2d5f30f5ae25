"""How a worker treats the objects that it finds in its process, and has not made itself."""

import contextlib
import random
from typing import Any

from benchlib.errors import InputError
from benchlib.timing.spec.records import Writes
from benchlib.timing.spec.workload import Functions, Statements
from benchlib.timing.transfer.user_code import CaseCode, UserCode
from benchlib.timing.values.belongings import Belongings
from benchlib.timing.values.new_buffers import block_of, digest_of_places, in_new_buffers, places_of
from benchlib.timing.values.reach import reach


class Borrower:
    def __init__(self, code: UserCode, in_caller: bool, restores: bool) -> None:
        """With `restores`, `give_back` undoes what the cases have changed."""
        self._code, self._in_caller, self._restores = code, in_caller, restores
        self._loans = contextlib.ExitStack()
        self._moved: set[int] = set()  # the addresses of the new buffers
        self._fixed: set[int] = set()  # and of the memory that is the same in every round

    def watch(self, loaded: CaseCode) -> Belongings:
        """For calls that may change anything."""
        belongings = Belongings(loaded, restorable=self._restores)
        if self._restores:
            self._loans.callback(belongings.restore)
        return belongings

    def require_unchanged(self, loaded: CaseCode, belongings: Belongings) -> None:
        """After a variant's set-up. In the caller, no other variant could be spared its changes."""
        is_users = not isinstance(getattr(loaded.setup, "func", None), Functions | Statements)
        if self._restores and is_users and belongings.writes().objects:
            raise InputError(
                "The set-up changes objects that the variants must share, since no other process "
                "can serve. Copy them in the set-up."
            )

    def protect(self, loaded: CaseCode) -> None:
        """Like `watch`, where nobody asks what has changed."""
        if self._restores:
            self.watch(loaded)

    def prepare_round(
        self, loaded: CaseCode, writes: Writes, moves: bool, rng: random.Random
    ) -> None:
        """Moves the arrays to new memory. Variants that share an array share its new memory too."""
        writes = loaded.writes or writes
        if writes.objects:
            self.protect(loaded)
        # In a fork, this walk also copies the objects' pages, which the calls would otherwise do.
        values = [found.value for found in reach(loaded.setup)]
        old = [
            value for value in values if (block := block_of(value)) and self._is_old(block.address)
        ]
        self._moved |= self._loans.enter_context(
            in_new_buffers(old if moves else [], writes, not self._in_caller, rng)
        )
        self._fixed |= set(filter(self._is_old, places_of(values)))

    def fixed_memory(self, workload: Any) -> int | None:
        """A digest of the addresses that a workload uses, and that are the same in every round."""
        if not self._fixed:
            return None
        used = self._fixed & places_of(found.value for found in reach(workload))
        return digest_of_places(used)

    def give_back(self) -> None:
        self._loans.close()
        self._moved.clear()
        self._fixed.clear()

    def _is_old(self, place: int) -> bool:
        return place not in self._moved and self._code.is_inherited(place)
