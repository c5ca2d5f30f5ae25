"""The one loop in which cases take turns, so that the machine's changes affect them alike."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Literal

# A round wants this share of its planned time to be undisturbed.
_UNDISTURBED_SHARE = 0.25

TurnOutcome = Literal["undisturbed", "disturbed", "failed"]
TurnTaker = Callable[[int], TurnOutcome]  # takes the turn with that number


def take_turns(
    cases: Mapping[int, TurnTaker],
    seconds: float,
    rng: random.Random,
    clock: Callable[[], float] = time.perf_counter,
    extra_s: float = 0.0,
) -> list[bool]:
    """Gives every case turn 0, then turn 1, and so on, each time in a new random order.

    It stops after about `seconds` for each case, or up to `extra_s` later if other work has
    disturbed most turns. A case that fails takes no more turns.
    Returns for each turn whether it was undisturbed.
    """
    planned_s, active = seconds * len(cases), list(cases)
    undisturbed: list[bool] = []
    start, elapsed_s, undisturbed_s = clock(), 0.0, 0.0
    while active:
        rng.shuffle(active)
        outcomes = {case: cases[case](len(undisturbed)) for case in active}
        active = [case for case in active if outcomes[case] != "failed"]
        undisturbed.append("disturbed" not in outcomes.values())

        turn_s = clock() - start - elapsed_s
        elapsed_s += turn_s
        undisturbed_s += turn_s if undisturbed[-1] else 0
        has_enough = undisturbed_s >= _UNDISTURBED_SHARE * planned_s
        limit_s = planned_s if has_enough else planned_s + extra_s
        # Stop if this is nearer to the limit than the end of another turn would be.
        if elapsed_s + elapsed_s / len(undisturbed) / 2 >= limit_s:
            break
    return undisturbed
