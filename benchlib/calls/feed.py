"""Provides each call's inputs, and prepares them outside the timed part."""

import itertools
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from benchlib.calls.completion import wait_for_arrays
from benchlib.calls.draws import Draw, Original
from benchlib.calls.seeding import SeededFunction
from benchlib.spec.workload import Arguments, Data
from benchlib.values.contents import HUGE_BYTES, copy_of, is_array, is_dense

# A burst is a series of calls that run back to back. Its inputs have at most this total size, so
# that they stay in the CPU's L2 cache.
BURST_BYTES = 1 << 18
# On a GPU, only the memory use limits the size of a burst.
_GPU_BURST_BYTES = 64 << 20
# A pool of inputs takes at most this long to draw, and this much memory.
_POOL_S = 0.012
_POOL_BYTES = 64 << 20


def pool_size(draw_s: float, size_bytes: int, least: int = 1) -> int:
    """Return how many drawn inputs may be kept for reuse. `least` overrides the time limit."""
    in_time = max(least, int(_POOL_S / max(draw_s, 1e-6)))
    return max(1, min(in_time, _POOL_BYTES // max(size_bytes, 1)))


def _identity(value: Any) -> int:
    """Return an id that is the same for all views of an array."""
    while isinstance(value, np.ndarray) and value.base is not None:
        value = value.base
    if isinstance(value, torch.Tensor) and is_array(value) and is_dense(value):
        return value.untyped_storage().data_ptr()
    return id(value)


class Feed:
    """A variant's source of inputs. The same number gives the same input in every variant's feed.

    For the user's data, the number is an index into the sample. For a function, it determines the
    seed.
    """

    def __init__(
        self,
        source: Callable[[], Any] | Data,
        seed: int,
        first: int = 0,
        changed: Collection[int] = (),
    ) -> None:
        """`changed` lists the positions of the arguments to restore after each call."""
        self.first = first  # the input of the first call, and of the checks
        self.pool: list[int] = []  # the inputs that are kept for reuse
        self.data = source if isinstance(source, Data) else None
        self._function = None if isinstance(source, Data) else SeededFunction(source)
        self._held = set(map(_identity, self._function.held)) if self._function else set()
        self._seed = seed
        self.changed = set(changed)
        self.watches_data = False  # whether to `watch` every input
        self.sizes: set[str] = set()  # the size descriptions of all inputs so far
        self.largest_bytes = 0
        self.draw_times: list[float] = []
        self.prepare_s = 0.0  # the time spent in `take`, apart from drawing
        self.prepared_count = 0  # the number of inputs that `take` has returned
        self._kept: dict[int, Draw] = {}  # by number
        self._known: dict[int, Original] = {}  # the user's objects that a call has changed, by id
        self._shared: dict[int, Any] = {}  # the arrays that several inputs hold, by id
        self._lent: list[Draw] = []  # the inputs that `put_back` must restore
        self._to_keep = {first}
        self._numbers: Iterator[int] = itertools.repeat(first)
        self._waiting_number: int | None = None  # an input that did not fit into the last burst
        self.get(first)

    def forget(self) -> None:
        """Drop the kept inputs. The first one stays unless it is huge."""
        self.put_back()
        first = self._kept.get(self.first)
        self._kept = {self.first: first} if first and first.size_bytes <= HUGE_BYTES else {}
        self.keep(())

    def keep(self, pool: Sequence[int]) -> list[Draw]:
        """Make and keep these inputs. The next calls cycle through them."""
        self.pool = list(pool)
        self._to_keep = {self.first, *pool}
        if self.data is not None:  # a function may rely on neighbouring items being similar
            self.pool.sort(key=self.data.positions.__getitem__)
        self.serve(itertools.cycle(self.pool or [self.first]))
        return list(map(self.get, self.pool))

    def serve(self, numbers: Iterator[int]) -> None:
        """Use the inputs with these numbers for the next calls."""
        self._numbers = numbers
        self._waiting_number = None

    def get(self, number: int) -> Draw:
        """Return the input with that number. Pass it to `lend` before a call."""
        if (draw := self._kept.get(number)) is None:
            draw = self._ready(self.make(number))
            if number in self._to_keep:
                self._kept[number] = draw
        return draw

    def make(self, number: int) -> Draw:
        """Return a new `Draw`, without keeping it or saving its contents."""
        start = time.perf_counter()
        if self.data is not None:
            draw = Draw(self.data.items[number], self.data.positions[number])
        else:
            assert self._function is not None
            seed = zlib.crc32(f"{self._seed} {number}".encode()) >> 1
            try:
                made = self._function(seed)
            except StopIteration:
                raise TypeError(
                    "The `inputs` function has run out of items. Pass the data itself as inputs."
                ) from None
            # Unpacking a lone tensor would pass its rows.
            draw = Draw(Arguments(made if isinstance(made, tuple | list) else [made], {}))
        wait_for_arrays(draw.arrays)
        self._leave_out_shared_arrays(draw)
        self.sizes.add(draw.sizes)
        # The first input is not counted, because its shared arrays are not known yet.
        self.largest_bytes = max(self.largest_bytes, draw.size_bytes) if self._kept else 0
        self.draw_times.append(time.perf_counter() - start)
        return draw

    def copy_of(self, number: int) -> Draw:
        """Return an input without keeping it. An item of the user's data gets new arrays."""
        draw = self.make(number)
        if self.data is not None:
            own = set(map(id, draw.arrays))
            draw.values = tree_map(
                lambda leaf: copy_of(leaf) if id(leaf) in own and is_array(leaf) else leaf,
                draw.values,
            )
        return self._ready(draw)

    def take(self, most: int) -> list[Draw]:
        """Return the inputs for the next calls: at least one, and as many as fit in the caches."""
        start = time.perf_counter()
        drawn = len(self.draw_times)
        self.put_back()
        draws: list[Draw] = []
        host_bytes = all_bytes = 0
        while len(draws) < most:
            number = self._next_number()
            is_full = host_bytes >= BURST_BYTES or all_bytes >= _GPU_BURST_BYTES
            # Repeating the last input needs no more room, so that does not end the burst.
            if is_full and self._kept.get(number) is not draws[-1]:
                self._waiting_number = number
                break
            was_kept = number in self._kept
            draw = self.get(number)
            is_repeat = len(self.pool) == 1 or (bool(draws) and draw is draws[-1])
            draws.append(draw)
            if self.changed:  # restore it before the next call, whose input may share an array
                break
            if not is_repeat:
                host_bytes += draw.host_bytes
                all_bytes += draw.size_bytes
                # The inputs of a large pool push each other out of the caches.
                if was_kept and self.largest_bytes * len(self.pool) > BURST_BYTES:
                    draw.touch()
        self._lent = draws.copy()
        self.prepare_s += time.perf_counter() - start - sum(self.draw_times[drawn:])
        self.prepared_count += len(draws)
        return draws

    def lend(self, draw: Draw) -> None:
        """Register the input of the next call, so that `put_back` restores it."""
        self.put_back()
        self._lent = [draw]

    def put_back(self) -> None:
        """Undo the changes that the last calls made to their inputs."""
        lent, self._lent = self._lent, []
        if self.changed:
            self._restore(lent)

    def watch(self, draw: Draw) -> None:
        """Save all the input's arguments, so that `find_changes` can compare them."""
        is_new = not draw.originals
        # Copying a huge input is slow, so it is drawn again instead if a call changes it.
        is_huge = draw.size_bytes > HUGE_BYTES
        restorable = not is_huge or any(map(self.is_users, [*draw.values, *draw.arrays]))
        draw.remember(range(len(draw.values)), self._known, restorable)
        if is_new:  # a call may change the user's own objects in a way that can't be undone
            draw.replace_by_copies([i for i, v in enumerate(draw.values) if self.is_users(v)])

    def is_users(self, value: Any) -> bool:
        """Return whether the object, or an array's memory, existed before the input was drawn."""
        return self.data is not None or _identity(value) in self._held

    def find_changes(self, draws: Iterable[Draw] | None = None) -> None:
        """Add to `changed` the arguments that calls have changed in `draws`.

        Without `draws`, examine all kept inputs, and also restore them.
        """
        for draw in list(self._kept.values() if draws is None else draws):
            changed = draw.changed()
            originals = (draw.originals[position] for position in changed)
            self._known |= {id(each.value): each for each in originals if self.is_users(each.value)}
            if changed - self.changed and self.data is None:
                # An input whose arguments were not saved can't be restored, so it is drawn again.
                self._kept = {n: d for n, d in self._kept.items() if d.originals.keys() >= changed}
            self.changed |= changed
            if changed and draws is None:
                self._restore([draw])

    def _next_number(self) -> int:
        waiting, self._waiting_number = self._waiting_number, None
        return next(self._numbers) if waiting is None else waiting

    def _ready(self, draw: Draw) -> Draw:
        """Save the arguments that a call may change, and return the draw."""
        draw.remember(self.changed, self._known)
        if self.watches_data:
            self.watch(draw)
        draw.restore(self.changed)  # this gives the call new containers, which it may change
        return draw

    def _restore(self, draws: Iterable[Draw]) -> None:
        for draw in draws:
            if not draw.restore(self.changed):
                if self.data is not None:
                    raise TypeError(
                        f"A call uses up input {draw.name}, which can't be put back. Pass a "
                        "function that creates a new input for each call as `inputs`."
                    )
                self._kept = {n: kept for n, kept in self._kept.items() if kept is not draw}

    def _leave_out_shared_arrays(self, draw: Draw) -> None:
        """Stop counting arrays that several inputs share, such as a weight.

        Such an array needs no extra memory, and stays in the caches.
        """
        if (first := self._kept.get(self.first)) is not None:
            self._shared |= {id(a): a for a in first.arrays if any(a is b for b in draw.arrays)}
        if self._shared:
            for each in filter(None, (first, draw)):
                if any(id(array) in self._shared for array in each.arrays):
                    each.set_own_arrays([a for a in each.arrays if id(a) not in self._shared])
