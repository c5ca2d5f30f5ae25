"""Decides which inputs each round times.

Inputs are either "drawn" by calling the user's `inputs` function, or are items of the user's data.
Input number i is the same for every variant, and all variants make the same calls in a turn.

A drawn input is reused only if drawing it takes longer than a call. Data is timed in whole passes.
If a variant may have a cache, no side is timed on the same input twice.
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
    vary: bool  # whether the inputs differ from each other
    items: int = 0  # the number of usable items in the user's data; 0 if inputs are drawn
    shares: int = 1  # the data is divided between this many rounds
    pool: int = 0  # the number of drawn inputs that a round reuses; 0 if each call gets a new one
    min_inputs: int = 1  # the minimum number of drawn inputs in a round
    are_large: bool = False  # whether a drawn input fills the CPU's L2 cache

    @property
    def is_one_pass(self) -> bool:
        """Whether a side may be timed on each item of the data only once."""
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
        numbers = range(start, start + _NUMBERS_IN_A_ROUND)
        turns = max(1, round(self.min_inputs / self.calls))
        return RoundInputs(numbers, is_pool=False, calls=self.calls, turns=turns)

    def _whole_passes(self, pool: range) -> RoundInputs:
        """Plan turns of whole passes, or of equal parts of a pass, so all inputs count equally."""
        if len(pool) <= self.calls:
            passes = round(self.calls / len(pool))
            # Repeating a large input keeps it in the CPU's caches, as a loop would. Small inputs
            # alternate, because the branch predictor could learn a repeated one.
            in_a_row = passes if self.are_large else 1
            calls = len(pool) * passes
            return RoundInputs(pool, is_pool=True, calls=calls, turns=1, in_a_row=in_a_row)
        # A pass takes several turns, and its last turn may run over into the next pass. Choose the
        # number of calls that runs over the least, and then the one closest to the plan.
        candidates = range(math.ceil(self.calls / 2), 2 * self.calls)
        calls = min(candidates, key=lambda count: (-len(pool) % count, abs(count - self.calls)))
        return RoundInputs(pool, is_pool=True, calls=calls, turns=math.ceil(len(pool) / calls))

    def _one_pass(self, share: range, spare: int) -> RoundInputs:
        """Plan a round that times each input once. All untimed calls use the `spare` input."""
        timed = [number for number in share if number != spare]
        most = min(self.calls, len(timed))
        # Choose the count that leaves the fewest inputs untimed, and then the largest one.
        candidates = range(math.ceil(most / 2), most + 1)
        calls = min(candidates, key=lambda count: (len(timed) % count, -count))
        return RoundInputs(timed, is_pool=True, calls=calls, turns=len(timed) // calls, first=spare)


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
    # If every nth call is slow, a turn must have a multiple of n calls.
    cycle = max(1, *(pilot.warmup.cycle_calls for pilot in pilots))
    plan = InputPlan(
        calls=cycle * max(1, round(timed_s / step_s / cycle)),
        changed=frozenset(index for pilot in pilots for index in pilot.signs.changed_inputs),
        may_repeat=may_repeat,
        vary=any(use.vary for use in uses),
    )
    max_calls_in_round = DATA_SECONDS_FACTOR * seconds / rounds / step_s
    if data:
        items = min(use.checked for use in data)
        is_all_checked = all(use.total == items for use in data)
        # With a cache, a round takes all the data however long that takes. Dividing it would
        # separate equal items, on which a cache really does save time.
        round_takes_all = is_all_checked and (items <= max_calls_in_round or not may_repeat)
        min_share = 1 if may_repeat else 2  # one pass needs a spare input too
        is_divided = not round_takes_all and items >= min_share * rounds
        return plan._replace(items=items, shares=rounds if is_divided else 1)

    if any(use.sizes_vary for use in uses):
        min_inputs = min(_FEWEST_INPUTS / rounds, max_calls_in_round)
        plan = plan._replace(min_inputs=math.ceil(min_inputs))
    if not is_reused:
        return plan
    size_bytes = max(use.size_bytes for use in uses)
    size = pool_size(draw_s, size_bytes, plan.min_inputs)
    if size > plan.calls:
        size -= size % plan.calls  # a pass is then a whole number of turns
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
