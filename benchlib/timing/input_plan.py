"""Decides which inputs each round times.

Input number i is the same for every variant, and all variants make the same calls in a turn. A
drawn input is reused only if drawing it takes longer than a call. The user's data is timed in whole
passes. If a variant may have a cache, no side is timed on the same input twice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchlib.calls.feed import BURST_BYTES, pool_size
from benchlib.checks.new_inputs import DATA_SECONDS_FACTOR
from benchlib.results.records import CACHE_FACTOR, Pilot

# If inputs differ in size, a small sample may miss the large ones in every round, and the
# confidence interval would not show it.
_FEWEST_INPUTS = 64
# Each round's drawn inputs have their own range of numbers, above those that the checks use.
_NUMBERS_IN_A_ROUND = 1 << 32


class RoundInputs(NamedTuple):
    numbers: Sequence[int]  # the numbers of the timed inputs, in order
    is_pool: bool  # whether the inputs are kept in memory and the calls cycle through them
    calls: int  # the number of timed calls in each turn
    turns: int  # the round's number of turns is a multiple of this
    first: int = 0  # the input of a new side's first call
    in_a_row: int = 1  # the number of consecutive calls that get the same input


class InputPlan(NamedTuple):
    calls: int  # the approximate number of calls in a turn
    changed: frozenset[int]  # the arguments that any variant changes; all variants restore them
    may_repeat: bool  # False if a variant may have a cache
    vary: bool
    items: int = 0  # the number of usable items in the user's data; 0 if inputs are drawn
    shares: int = 1  # the data is divided between this many rounds
    pool: int = 0  # the number of drawn inputs that a round reuses; 0 if each call gets a new one
    least: int = 1  # the minimum number of drawn inputs in a round
    are_large: bool = False  # whether a drawn input fills the CPU's L2 cache

    @property
    def is_one_pass(self) -> bool:
        return self.items > 1 and not self.may_repeat

    def of_round(self, number: int) -> RoundInputs:
        if self.items:
            share = range(number % self.shares, self.items, self.shares)
            if self.is_one_pass:
                return self._one_pass(share, spare=share[number % len(share)])
            return self._whole_passes(share)
        start = (number + 1) * _NUMBERS_IN_A_ROUND
        if self.pool:
            return self._whole_passes(range(start, start + self.pool))
        turns = max(1, round(self.least / self.calls))
        return RoundInputs(range(start, start + _NUMBERS_IN_A_ROUND), False, self.calls, turns)

    def _whole_passes(self, pool: range) -> RoundInputs:
        """Plan turns of whole passes, or of equal parts of a pass, so all inputs count equally."""
        if len(pool) <= self.calls:
            passes = round(self.calls / len(pool))
            # Repeating a large input keeps it in the CPU's caches, as a loop would. Small inputs
            # alternate, because the branch predictor could learn a repeated one.
            in_a_row = passes if self.are_large else 1
            return RoundInputs(pool, True, len(pool) * passes, 1, in_a_row=in_a_row)
        # Choose the count that overshoots a pass the least, and then the one closest to the plan.
        candidates = range(math.ceil(self.calls / 2), 2 * self.calls)
        calls = min(candidates, key=lambda count: (-len(pool) % count, abs(count - self.calls)))
        return RoundInputs(pool, True, calls, math.ceil(len(pool) / calls))

    def _one_pass(self, share: range, spare: int) -> RoundInputs:
        """Plan a round that times each input once. All untimed calls use the `spare` input."""
        timed = [number for number in share if number != spare]
        most = min(self.calls, len(timed))
        # Choose the count that leaves the fewest inputs untimed, and then the largest one.
        candidates = range(math.ceil(most / 2), most + 1)
        calls = min(candidates, key=lambda count: (len(timed) % count, -count))
        return RoundInputs(timed, True, calls, len(timed) // calls, spare)


def plan_inputs(
    pilots: Sequence[Pilot], timed_s: float, rounds: int, seconds: float
) -> InputPlan | None:
    """Return a group's input plan, or None if no variant has `inputs`.

    `timed_s` is the target length of a turn's timed part.
    """
    uses = [pilot.inputs for pilot in pilots if pilot.inputs]
    if not uses:
        return None
    slowest_s = max(map(mean_call_s, pilots))
    draw_s = max(use.draw_s for use in uses)
    data = [use.data for use in uses if use.data]
    may_repeat = not any(map(_may_have_a_cache, pilots))
    is_reused = bool(data) or (may_repeat and draw_s > slowest_s)

    step_s = slowest_s + max(use.prepare_s for use in uses) + (0.0 if is_reused else draw_s)
    cycle = max(1, *(pilot.warmup.cycle_calls for pilot in pilots))
    plan = InputPlan(
        calls=cycle * max(1, round(timed_s / step_s / cycle)),
        changed=frozenset(index for pilot in pilots for index in pilot.signs.changed_inputs),
        may_repeat=may_repeat,
        vary=any(use.vary for use in uses),
    )
    affordable = DATA_SECONDS_FACTOR * seconds / rounds / step_s  # calls in a round
    if data:
        items = min(use.checked for use in data)
        is_whole = all(use.total == items for use in data)
        # Dividing the data would separate equal items, on which a cache gains legitimately.
        fits_a_round = is_whole and (items <= affordable or not may_repeat)
        least_share = 1 if may_repeat else 2  # one pass needs a spare input too
        is_divided = not fits_a_round and items >= least_share * rounds
        return plan._replace(items=items, shares=rounds if is_divided else 1)

    if any(use.sizes_vary for use in uses):
        plan = plan._replace(least=math.ceil(min(_FEWEST_INPUTS / rounds, affordable)))
    if not is_reused:
        return plan
    size_bytes = max(use.size_bytes for use in uses)
    size = pool_size(draw_s, size_bytes, plan.least)
    if size > plan.calls:
        size -= size % plan.calls
    return plan._replace(pool=size, are_large=size_bytes >= BURST_BYTES)


def mean_call_s(pilot: Pilot) -> float:
    """Return the expected time of a call and its reset.

    The warm-up calls repeat their input, so their time is too short for a variant with a cache.
    """
    if pilot.inputs and pilot.inputs.call_s and _gains_from_repeats(pilot):
        return pilot.inputs.call_s + pilot.warmup.untimed_s
    return max(pilot.warmup.mean_s + pilot.warmup.untimed_s, 1e-9)


def _gains_from_repeats(pilot: Pilot) -> bool:
    return pilot.signs.returns_old_result or pilot.signs.gain_from_repeats >= CACHE_FACTOR


def _may_have_a_cache(pilot: Pilot) -> bool:
    """Return whether the variant may cache results for inputs that vary.

    Any change to the user's objects counts as a sign, since a cache that saves little time still
    changes them as it fills.
    """
    is_suspect = _gains_from_repeats(pilot) or pilot.process.writes.objects
    return is_suspect and pilot.inputs is not None and pilot.inputs.vary
