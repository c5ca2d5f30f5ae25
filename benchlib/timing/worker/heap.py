"""Gives each round its own memory layout. Forks inherit one, whose luck every round would share."""

import random

# One block of random size below each limit moves the allocator's small, medium and large blocks.
_PADDING_LIMITS = (512, 4096, 65536)
# So many small blocks are made, and half of them freed, to scramble the allocator's free lists.
_SCRAMBLING_BLOCKS = 64
_MAX_SCRAMBLING_BYTES = 2048


def shift_heap(rng: random.Random) -> list[bytearray]:
    """Returns blocks that must be kept for as long as the shift is to last."""
    padding = [bytearray(rng.randrange(16, limit)) for limit in _PADDING_LIMITS]
    sizes = [rng.randrange(16, _MAX_SCRAMBLING_BYTES) for _ in range(_SCRAMBLING_BLOCKS)]
    return padding + rng.sample([bytearray(size) for size in sizes], len(sizes) // 2)
