"""Protects the caller's objects in a process that several sides share.

Each side that changes the objects gets its own version of them, which is swapped in while its
commands run. The side therefore sees what it would see in a fork, and does not affect the other
sides. The originals are restored at the end.
"""

import copy
import threading
import types
from collections import defaultdict
from collections.abc import Hashable, Iterable

from benchlib.errors import InputError
from benchlib.machine.quotas import usable_memory
from benchlib.values.reach import Reached, reach
from benchlib.values.saved_state import Saved, SavedValues, restorable_state

# The copies of the values may take this share of the free memory. The work needs the rest.
_SHARE_OF_FREE_MEMORY = 0.5
# Copies up to this total size are cheap. It is enough for a large model's normalization weights and
# running statistics.
_SMALL_COPIES_BYTES = 64 << 20

_TOO_LARGE = (
    "The calls change tensors that are too large to copy into the free memory, so benchlib can't "
    "restore them. One call has already changed them. Create these tensors in a set-up function, "
    "or pass in_process=True to keep the changes."
)


class SharedObjects:
    def __init__(self) -> None:
        self._originals: dict[Hashable, Saved] = {}  # by `Saved.key`, as are the sets below
        self._changed_by: dict[int, set[Hashable]] = defaultdict(set)  # by case
        self._used_by: dict[int, set[Hashable]] = {}  # by case, for cases with an open side
        self._owners: dict[Hashable, int] = {}  # the case whose changed version is swapped in
        self._versions: dict[tuple[int, Hashable], Saved] = {}  # by case and key

    def lend(self, case: int, reached: Iterable[Reached]) -> None:
        """Save the state that a new side can reach, unless it is saved already."""
        pieces = restorable_state(reached)
        if not self._used_by:  # do not keep objects alive that the user's code has dropped
            self._originals = {k: piece for k, piece in self._originals.items() if k in pieces}
        if new := pieces.keys() - self._originals.keys():
            new -= _used_by_other_threads()
            _save([pieces[key] for key in new])
            self._originals |= {key: pieces[key] for key in new}
        self._used_by[case] = pieces.keys() & self._originals.keys()
        self.hand_to(case)

    def has_lent_to(self, case: int) -> bool:
        return case in self._used_by

    def narrow(self, case: int, reached: Iterable[Reached]) -> None:
        """After a set-up, stop swapping the objects that the case's calls cannot reach."""
        self._used_by[case] &= restorable_state(reached).keys()

    def hand_to(self, case: int) -> None:
        """Swap in this case's version of the objects."""
        if case not in self._used_by:
            return
        changed = self._changed_by[case] & self._originals.keys()
        to_swap_in = {key for key in changed if self._owners.get(key) != case}
        owned_by_others = {key for key, owner in self._owners.items() if owner != case}
        to_swap_out = owned_by_others & (changed | self._used_by[case])
        # All are saved before any is restored, since two arrays may overlap.
        for key in to_swap_out:
            self._keep_version(self._owners[key], key)
        for key in to_swap_out:
            del self._owners[key]
            if (case, key) not in self._versions:
                self._originals[key].restore()
        for key in to_swap_in:
            self._owners[key] = case
            if version := self._versions.get((case, key)):
                version.restore()

    def note_changes(self, case: int) -> bool:
        """Record what the case has changed, and return whether it has ever changed anything."""
        for key, original in self._originals.items():
            if key not in self._owners and original.has_changed():
                self._changed_by[case].add(key)
                self._owners[key] = case
        return bool(self._changed_by[case])

    def require_copies(self) -> None:
        """Raise InputError if a call has changed values of which there is no copy."""
        for piece in self._originals.values():
            if isinstance(piece, SavedValues) and piece.copy is None and piece.has_changed():
                piece.only_watch()  # so that later cases are not blamed for this change
                raise InputError(_TOO_LARGE)

    def beyond_restoring(self, reached: Iterable[Reached]) -> list[Reached]:
        """Return the objects whose changes cannot be undone."""
        restored = {id(holder) for piece in self._originals.values() for holder in piece.holders()}
        return [
            found
            for found in reached
            if id(found.value) not in restored and type(found.value) is not types.FunctionType
        ]

    def drop_large_copies(self) -> None:
        """Free the large copies before the rounds, unless some case has changed an object."""
        if any(self._changed_by.values()):
            return
        values = [piece for piece in self._originals.values() if isinstance(piece, SavedValues)]
        large = _not_fitting(values, _SMALL_COPIES_BYTES)
        self._originals = {k: piece for k, piece in self._originals.items() if piece not in large}

    def take_back(self, case: int) -> None:
        """Undo the case's changes when its side is closed."""
        if self._used_by.pop(case, None) is None:
            return
        self.note_changes(case)
        for key in self._changed_by[case]:
            self._versions.pop((case, key), None)
            if self._owners.get(key) == case:
                del self._owners[key]
                self._restore(key)

    def restore_all(self) -> None:
        """Restore every original at the end, in case it changed only after many calls."""
        for key in self._originals:
            self._restore(key)

    def _restore(self, key: Hashable) -> None:
        if (original := self._originals[key]).has_changed():
            original.restore()

    def _keep_version(self, case: int, key: Hashable) -> None:
        if (case, key) not in self._versions:
            self._versions[case, key] = _new_version(self._originals[key])
        self._versions[case, key].save()


def _new_version(original: Saved) -> Saved:
    version = copy.copy(original)
    if isinstance(version, SavedValues):
        if version.size_bytes > _SHARE_OF_FREE_MEMORY * usable_memory():
            raise InputError(
                "A variant changes tensors that another one uses, and the free memory can't hold "
                "a copy for each variant. Pass in_process=True to let them share the changes."
            )
        version.copy = None
        version.may_stay_on_gpu = True
    return version


def _save(pieces: list[Saved]) -> None:
    """Save the pieces. Values that are not copied are only watched for changes.

    If the values do not all fit into memory, only small ones are copied, because a slow copy of
    some large ones would protect little.
    """
    values = [piece for piece in pieces if isinstance(piece, SavedValues)]
    room = _SHARE_OF_FREE_MEMORY * usable_memory() if values else 0
    if sum(piece.size_bytes for piece in values) > room:
        room = min(room, _SMALL_COPIES_BYTES)
    large = _not_fitting(values, room)
    for piece in pieces:
        if isinstance(piece, SavedValues) and piece in large:
            piece.only_watch()
        else:
            piece.save()


def _not_fitting(values: Iterable[SavedValues], room: float) -> set[SavedValues]:
    """Fill `room` bytes with the smallest values, and return the others."""
    left_over = set()
    for piece in sorted(values, key=lambda piece: piece.size_bytes):
        room -= piece.size_bytes
        if room < 0:
            left_over.add(piece)
    return left_over


def _used_by_other_threads() -> set[Hashable]:
    """Return the keys of the state that other threads can reach.

    Restoring that state would undo what the user's threads have done in the meantime.
    """
    others = [
        thread for thread in threading.enumerate() if thread is not threading.current_thread()
    ]
    roots = [part for thread in others for part in (*vars(thread).values(), type(thread))]
    return set(restorable_state(reach(*roots)))
