"""Variants take turns, so that whatever the machine does meanwhile hits them alike."""

import random
import time
from collections.abc import Callable, Mapping

Player = Callable[[int], bool]  # takes the numbered turn; False once it has failed


def take_turns(
    players: Mapping[int, Player],
    seconds: float,
    rng: random.Random,
    clock: Callable[[], float] = time.perf_counter,
) -> None:
    """Whole cycles, each in a new random order, for about `seconds` a player."""
    active = list(players)
    start, turn = clock(), 0
    while active:
        rng.shuffle(active)
        active = [case for case in active if players[case](turn)]
        turn += 1
        elapsed = clock() - start
        if elapsed + elapsed / turn / 2 >= seconds * len(players):
            return
