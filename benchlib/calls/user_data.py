"""Reads the user's own inputs, or a random sample of them."""

import heapq
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchlib.errors import InputError
from benchlib.machine.global_state import GlobalState, seed_everything
from benchlib.spec.workload import Arguments, Data
from benchlib.values.contents import version_of
from benchlib.values.item_copies import ItemKeeper
from benchlib.values.sizes import arrays_in, size_in_bytes

# A sample holds at most this many inputs, and this much memory.
_MAX_ITEMS = 2000
_MAX_BYTES = 256 << 20
# Reading stops after this time. Data without a length may be endless, so it has lower limits.
_READING_S = 10.0
_ENDLESS_READING_S = 2.0
_MAX_ENDLESS_ITEMS = 20_000
# Each round of a comparison needs an input of its own, however slow or large they are.
_MIN_ITEMS = 8


def as_arguments(item: Any) -> Arguments:
    if isinstance(item, Mapping) and all(isinstance(name, str) for name in item):
        return Arguments((), item)
    return Arguments(item if isinstance(item, tuple | list) else (item,), {})


def as_one_argument(item: Any) -> Arguments:
    return Arguments((item,), {})


def read_data(source: Any, seed: int, convert: Callable[[Any], Arguments] = as_arguments) -> Data:
    """Return a sample of a sequence, dataset or iterable. The global random state is restored."""
    if type(source) is list:  # it is in memory already, and every process must get the same sample
        positions = random.Random(seed).sample(range(len(source)), min(len(source), _MAX_ITEMS))
        return _data(_first_that_fit((i, source[i]) for i in positions), len(source), convert)
    state = GlobalState()
    try:
        seed_everything(seed)  # a loader may shuffle
        return _read(source, random.Random(seed), convert)
    finally:
        state.restore()


def _read(source: Any, rng: random.Random, convert: Callable[[Any], Arguments]) -> Data:
    try:
        total: int | None = len(source)
    except TypeError:
        total = None
    deadline = time.monotonic() + (_ENDLESS_READING_S if total is None else _READING_S)
    keeper = ItemKeeper()
    is_dataset = not isinstance(source, Iterable) and hasattr(source, "__getitem__")
    if total is not None and (is_dataset or isinstance(source, Sequence)):
        positions = rng.sample(range(total), min(total, _MAX_ITEMS))
        entries = ((i, source[i]) for i in positions)
        sample = _first_that_fit(_until(deadline, entries), keeper.save)
        return _data([(i, keeper.resolve(item)) for i, item in sample], total, convert)

    # Reservoir sampling: each item gets a random rank, and the items with the highest ranks stay.
    kept: list[tuple[float, int, int, Any]] = []  # rank, position, size and item
    sizes = _Sizes()
    size = read = 0
    lowest_rank = 0.0
    for read, item in enumerate(source, 1):
        if (rank := rng.random()) > lowest_rank:
            item_size = sizes.of(item)
            heapq.heappush(kept, (rank, read - 1, item_size, keeper.save(item)))
            size += item_size
        while len(kept) > _MAX_ITEMS or (size > _MAX_BYTES and len(kept) > _MIN_ITEMS):
            lowest_rank, _, dropped_size, _ = heapq.heappop(kept)
            size -= dropped_size
        is_late = read >= _MIN_ITEMS and time.monotonic() > deadline
        if is_late or (total is None and read >= _MAX_ENDLESS_ITEMS):
            break
    else:
        total = read
    sample = [(position, keeper.resolve(item)) for _, position, _, item in sorted(kept)]
    return _data(sample, total, convert, read)


def _until(deadline: float, entries: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    for count, entry in enumerate(entries, 1):
        yield entry
        if count >= _MIN_ITEMS and time.monotonic() > deadline:
            return


def _first_that_fit(
    entries: Iterable[tuple[int, Any]], save: Callable[[Any], Any] = lambda item: item
) -> list[tuple[int, Any]]:
    sample: list[tuple[int, Any]] = []
    sizes = _Sizes()
    size = 0
    for position, item in entries:
        size += sizes.of(item)
        if size > _MAX_BYTES and len(sample) >= _MIN_ITEMS:
            break
        sample.append((position, save(item)))
    return sample


def _data(
    sample: Sequence[tuple[int, Any]],
    total: int | None,
    convert: Callable[[Any], Arguments],
    read: int = 0,
) -> Data:
    if not sample:
        raise InputError(
            "The inputs are empty. If they are an iterator, it may have been used up already."
        )
    positions, items = zip(*sample, strict=True)
    return Data(list(map(convert, items)), positions, read or total or 0, total)


class _Sizes:
    """Measures the sizes of items. An array that they all hold, such as a weight, counts once."""

    def __init__(self) -> None:
        # The first item's arrays, by id and version. A buffer that was refilled counts again.
        self._first: dict[tuple[int, int | None], Any] = {}

    def of(self, item: Any) -> int:
        arrays = {(id(array), version_of(array)): array for array in arrays_in(item)}
        size = sum(size_in_bytes(array) for key, array in arrays.items() if key not in self._first)
        self._first = self._first or arrays
        return size
