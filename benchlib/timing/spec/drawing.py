"""Which inputs a pilot or a round meets. All the variants of a round get the same plan."""

from collections.abc import Sequence
from typing import NamedTuple

# A pool of inputs takes at most this long to draw, and this much memory.
_POOL_S = 0.012
_POOL_BYTES = 64 << 20


class Drawing(NamedTuple):
    """An input is known by its number: that of a draw in a stream, or of an item in the data."""

    stream: int = 0  # each round has its own
    pool: Sequence[int] | None = (0,)  # the inputs that take turns. With None, each is a new one
    first: int = 0  # the input of the first call, and of the checks
    may_repeat: bool = True  # if not, the pool gets one pass, and untimed calls keep out of it
    are_new: bool = False  # whether no call could gain from having seen its input before
    calls: int = 1  # in each turn
    slowest_s: float = 0.0  # the mean call of the slowest variant
    fill_s: float = 0.0  # the time to draw the pool, which the round's turns give up
    turns: int = 1  # a round takes a multiple of this many


def pool_size(draw_s: float, size_bytes: int, least: int = 1) -> int:
    """How many inputs a pool may hold. `least` overrides the limit on time."""
    in_time = max(least, int(_POOL_S / max(draw_s, 1e-6)))
    return max(1, min(in_time, _POOL_BYTES // max(size_bytes, 1)))
