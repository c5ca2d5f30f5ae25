"""The one loop in which cases take turns, so that the machine's changes affect them alike."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Literal

# A round wants this share of its planned time to be undisturbed.
_UNDISTURBED_SHARE = 0.25

TurnOutcome = Literal["undisturbed", "disturbed", "failed", "compiled"]
TurnTaker = Callable[[int], TurnOutcome]  # takes the turn with that number


def take_turns(
    cases: Mapping[int, TurnTaker],
    seconds: float,
    rng: random.Random,
    clock: Callable[[], float] = time.perf_counter,
    extra_s: float = 0.0,
    step: int = 1,
) -> list[bool]:
    """Gives every case turn 0, then turn 1, and so on, each time in a new random order.

    It stops after about `seconds` for each case, or up to `extra_s` later if other work has
    disturbed most turns, and only after a multiple of `step` turns. A case that fails takes no more
    turns. One that compiles takes its turn again, and that time is not counted.
    Returns for each turn whether it was undisturbed.
    """
    planned_s, active = seconds * len(cases), list(cases)
    undisturbed: list[bool] = []
    start, elapsed_s, undisturbed_s = clock(), 0.0, 0.0

    def take_turn(case: int) -> TurnOutcome:
        nonlocal start
        began = clock()
        while (outcome := cases[case](len(undisturbed))) == "compiled":
            start, began = start + (now := clock()) - began, now
        return outcome

    while active:
        rng.shuffle(active)
        outcomes = {case: take_turn(case) for case in active}
        active = [case for case in active if outcomes[case] != "failed"]
        undisturbed.append("disturbed" not in outcomes.values())

        turn_s = clock() - start - elapsed_s
        elapsed_s += turn_s
        undisturbed_s += turn_s if undisturbed[-1] else 0
        has_enough = undisturbed_s >= _UNDISTURBED_SHARE * planned_s
        limit_s = planned_s if has_enough else planned_s + extra_s
        # Stop if this is nearer to the limit than the end of another step would be.
        is_due = elapsed_s + step * elapsed_s / len(undisturbed) / 2 >= limit_s
        if is_due and len(undisturbed) % step == 0:
            break
    return undisturbed
