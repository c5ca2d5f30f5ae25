"""Variants take turns, so that whatever the machine does meanwhile hits them alike."""

import math
import random
import time
from collections.abc import Callable, Mapping

_PATIENCE = 6

Player = Callable[[int], bool]  # takes the numbered turn; False once it has failed


def take_turns(
    players: Mapping[int, Player],
    seconds: float,
    rng: random.Random,
    clock: Callable[[], float] = time.perf_counter,
    *,
    turn_s: float = math.inf,
) -> None:
    """Whole cycles, each in a new random order, for about `seconds` a player.

    If other work leaves under a third of the turns that `turn_s` promises, it goes on for longer.
    """
    active = list(players)
    start, turn = clock(), 0
    while active:
        rng.shuffle(active)
        active = [case for case in active if players[case](turn)]
        turn += 1
        elapsed = clock() - start
        patience = _PATIENCE if turn + 1 <= seconds / turn_s / 3 else 1
        if elapsed + elapsed / turn / 2 >= patience * seconds * len(players):
            return
