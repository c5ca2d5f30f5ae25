"""Variants take turns, so that whatever the machine does meanwhile affects them alike."""

import math
import random
import time
from collections.abc import Callable, Mapping

# A round that gets less than this share of its expected turns has too few for a good median.
_MIN_SHARE_OF_TURNS = 1 / 3
# Such a round goes on, but for no more than this many times its planned length.
_MAX_EXTENSION = 6
# A round should hold this many of a case's rare slow samples, so that every round shows them.
_SLOW_SAMPLES_PER_ROUND = 2
# For that, it may take up to this many times its planned length.
_MAX_EXTENSION_FOR_SLOW_SAMPLES = 20

TurnTaker = Callable[[int], bool]  # takes the turn with that number; returns False if it failed


def take_turns(
    cases: Mapping[int, TurnTaker],
    seconds: float,
    rng: random.Random | None,
    clock: Callable[[], float] = time.perf_counter,
    *,
    expected_turn_s: float = math.inf,
    slow_sample_every: int = 0,
    needs_more: Callable[[], bool] = bool,
) -> None:
    """Gives every case turn 0, then turn 1, and so on, with `rng` each time in a new order.

    It stops after about `seconds` for each case, or later if other work has cost it most of the
    turns that `expected_turn_s` leads one to expect, or for as long as `needs_more` says
    that it has left too few calm ones. A case that fails takes no more turns.
    With rare slow samples, it goes on until it should have met a few of them.
    """
    planned_s = seconds * len(cases)
    min_turns = _MIN_SHARE_OF_TURNS * seconds / expected_turn_s
    active = list(cases)
    start, turns = clock(), 0
    while active:
        if rng:
            rng.shuffle(active)
        active = [case for case in active if cases[case](turns)]
        turns += 1
        elapsed = clock() - start
        limit_s = planned_s * _MAX_EXTENSION if turns + 1 <= min_turns else planned_s
        if elapsed + elapsed / turns / 2 >= limit_s and needs_more():
            limit_s = planned_s * _MAX_EXTENSION
        if turns < _SLOW_SAMPLES_PER_ROUND * slow_sample_every:
            limit_s = planned_s * _MAX_EXTENSION_FOR_SLOW_SAMPLES
        # Stop if this is nearer to the limit than the end of another turn would be.
        if elapsed + elapsed / turns / 2 >= limit_s:
            return
