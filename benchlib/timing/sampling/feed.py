"""Hands each call its inputs, and prepares them off the clock."""

import contextlib
import itertools
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from benchlib.timing.sampling.completion import wait_for_arrays
from benchlib.timing.sampling.draws import Draw, Original
from benchlib.timing.sampling.seeding import SeededFunction
from benchlib.timing.spec.drawing import Drawing
from benchlib.timing.spec.workload import Arguments, Data

# Calls run back to back on inputs of up to this size, which stay in the CPU's second cache.
_BURST_BYTES = 1 << 18
# On a GPU, only its memory limits them.
_GPU_BURST_BYTES = 64 << 20


class Feed:
    """Each variant has its own, and equal numbers give equal inputs in all of them."""

    def __init__(
        self,
        source: Callable[[], Any] | Data,
        seed: int,
        drawing: Drawing,
        changed: Collection[int] = (),
    ) -> None:
        """`changed` are the positions of the arguments to restore after each call."""
        self.data = source if isinstance(source, Data) else None
        self._function = None if isinstance(source, Data) else SeededFunction(source)
        self._seed = seed
        self.changed = set(changed)
        self.watches_data = False  # whether to `watch` every input
        self.sizes: set[str] = set()  # of all the inputs so far
        self.largest_bytes = 0
        self.draw_times: list[float] = []
        self.prepare_s, self.prepared_count = 0.0, 0  # of all that `take` has done but drawing
        self._kept: dict[int, Draw] = {}
        self._known: dict[int, Original] = {}  # the objects that a call has changed, by id
        self._shared: dict[int, Any] = {}  # the arrays that several inputs hold, by id
        self._handed: list[Draw] = []
        self.follow(drawing)
        self.get(drawing.first)

    def follow(self, drawing: Drawing) -> None:
        self.drawing, self._pool = drawing, list(drawing.pool or ())
        if self.data is not None:  # neighbours may be alike, and a function may count on that
            self._pool.sort(key=self.data.positions.__getitem__)
        self._to_keep = {drawing.first, *self._pool}
        self._numbers: Iterator[int] = itertools.count(-1, -1)
        if self._pool:
            self._numbers = itertools.cycle(self._pool if drawing.may_repeat else [drawing.first])

    def fill_pool(self) -> list[Draw]:
        """Draws every input of the pool now.

        A call that follows a drawing is colder, so the first pass would differ from the rest.
        """
        return list(map(self.get, self._pool))

    @contextlib.contextmanager
    def timed_from(self, call: int) -> Iterator[None]:
        """Within this block, the calls get the round's timed inputs, from that call on."""
        untimed, numbers, pool = self._numbers, itertools.count(call), self._pool
        self._numbers = (pool[n % len(pool)] for n in numbers) if pool else (n + 1 for n in numbers)
        try:
            yield
        finally:
            self._numbers = untimed

    def get(self, number: int) -> Draw:
        """The input with that number. Pass it to `lend` before a call."""
        if (draw := self._kept.get(number)) is None:
            draw = self.make(number)
            draw.remember(self.changed, self._known)
            if self.watches_data:
                self.watch(draw)
            draw.restore(self.changed)  # the call must not get a container that others share
            if number in self._to_keep:
                self._kept[number] = draw
        return draw

    def make(self, number: int) -> Draw:
        """A new `Draw`, of which nothing is remembered."""
        start = time.perf_counter()
        if self.data is not None:
            draw = Draw(self.data.items[number], self.data.positions[number])
        else:
            assert self._function is not None
            seed = zlib.crc32(f"{self._seed} {self.drawing.stream} {number}".encode()) >> 1
            try:
                made = self._function(seed)
            except StopIteration:
                raise TypeError("`inputs` has run out. Pass the data itself as inputs.") from None
            # Unpacking a lone tensor would pass its rows.
            draw = Draw(Arguments(made if isinstance(made, tuple | list) else [made], {}))
        wait_for_arrays(draw.arrays)
        self._leave_out_shared_arrays(draw)
        self.sizes.add(draw.sizes)
        # The first one's shared arrays are not known yet.
        self.largest_bytes = max(self.largest_bytes, draw.size_bytes) if self._kept else 0
        self.draw_times.append(time.perf_counter() - start)
        return draw

    def take(self, most: int) -> list[Draw]:
        """The inputs for the next calls: at least one, and as many as stay in the caches."""
        start, drawn = time.perf_counter(), len(self.draw_times)
        self.put_back()
        draws: list[Draw] = []
        host_bytes = all_bytes = 0
        while len(draws) < most and host_bytes < _BURST_BYTES and all_bytes < _GPU_BURST_BYTES:
            was_kept = (number := next(self._numbers)) in self._kept
            draws.append(draw := self.get(number))
            if self.changed:  # two draws may share an array
                break
            if len(self._pool) != 1:
                host_bytes, all_bytes = host_bytes + draw.host_bytes, all_bytes + draw.size_bytes
                if was_kept and self.largest_bytes * len(self._pool) > _BURST_BYTES:
                    draw.touch()
        self._handed = draws.copy()
        self.prepare_s += time.perf_counter() - start - sum(self.draw_times[drawn:])
        self.prepared_count += len(draws)
        return draws

    def lend(self, draw: Draw) -> None:
        """Like `take`, for one call on that input."""
        self.put_back()
        self._handed = [draw]

    def put_back(self) -> None:
        """Undoes what the last calls have changed."""
        handed, self._handed = self._handed, []
        if self.changed:
            self._restore(handed)

    def watch(self, draw: Draw) -> None:
        """Remembers all its arguments, for `find_changes`."""
        is_new = not draw.originals
        draw.remember(range(len(draw.values)), self._known)
        if is_new and self.data is not None:  # the user's own containers are to stay as they are
            draw.restore(
                [i for i, value in enumerate(draw.values) if type(value) in (list, dict, set)]
            )

    def find_changes(self, draws: Iterable[Draw] | None = None) -> None:
        """Adds to `changed` what calls have changed in those inputs, or in all that are kept."""
        for draw in list(self._kept.values() if draws is None else draws):
            changed = draw.changed()
            self._known |= {id(draw.originals[i].value): draw.originals[i] for i in changed}
            if changed - self.changed:  # what was not remembered can't be put back
                self._kept = {
                    n: kept
                    for n, kept in self._kept.items()
                    if kept.originals.keys() >= changed or self.data
                }
            self.changed |= changed
            if changed and draws is None:
                self._restore([draw])

    def _restore(self, draws: Iterable[Draw]) -> None:
        for draw in draws:
            if not draw.restore(self.changed):
                if self.data is not None:
                    raise TypeError(
                        f"A call uses up input {draw.name}, which can't be put back. Pass a "
                        "function that makes it."
                    )
                draw.is_spent = True
                self._kept = {n: kept for n, kept in self._kept.items() if kept is not draw}

    def _leave_out_shared_arrays(self, draw: Draw) -> None:
        """An array that every input holds, such as a weight, takes no more room and stays warm."""
        if (first := self._kept.get(self.drawing.first)) is not None:
            self._shared |= {id(a): a for a in first.arrays if any(a is b for b in draw.arrays)}
        if self._shared:
            for each in filter(None, (first, draw)):
                if any(id(array) in self._shared for array in each.arrays):
                    each.keep_arrays([a for a in each.arrays if id(a) not in self._shared])
