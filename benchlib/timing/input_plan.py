"""Which inputs a round times. There is one policy:

Input number i is the same for every variant, and in a turn all variants make the same calls.
A drawn input is used again only if drawing takes longer than a call. The user's data is timed in
whole passes. If a variant may have a cache, no side meets an input twice.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchlib.calls.feed import BURST_BYTES, pool_size
from benchlib.checks.new_inputs import DATA_SECONDS_FACTOR
from benchlib.results.records import CACHE_FACTOR, Pilot

# If inputs differ in size, a few of them may miss the large ones, and all the rounds would agree.
_FEWEST_INPUTS = 64
# Each round's drawn inputs have their own range of numbers, above those that the checks use.
_NUMBERS_IN_A_ROUND = 1 << 32


class RoundInputs(NamedTuple):
    numbers: Sequence[int]  # of the timed inputs, in their order
    is_pool: bool  # whether they are kept, and the calls go round them
    calls: int  # in each turn
    turns: int  # the round takes a multiple of this many
    first: int = 0  # the input of a new side's first call
    in_a_row: int = 1  # so many calls in a row get the same input


class InputPlan(NamedTuple):
    calls: int  # about as many as a turn should make
    changed: frozenset[int]  # the arguments that any variant changes, so that all restore them
    may_repeat: bool  # False if a variant may have a cache
    vary: bool
    items: int = 0  # of the user's data that may be timed; 0 if a function draws the inputs
    shares: int = 1  # the data is divided between this many rounds
    pool: int = 0  # how many drawn inputs a round uses again and again; 0 if each call gets its own
    least: int = 1  # the fewest drawn inputs in a round
    are_large: bool = False  # whether a drawn input fills the CPU's second cache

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
        """Every input is to count alike, so a turn holds whole passes or an equal part of one."""
        if len(pool) <= self.calls:
            passes = round(self.calls / len(pool))
            # A loop keeps its input in the caches. A branch predictor could learn a small one.
            in_a_row = passes if self.are_large else 1
            return RoundInputs(pool, True, len(pool) * passes, 1, in_a_row=in_a_row)
        near = range(math.ceil(self.calls / 2), 2 * self.calls)
        calls = min(near, key=lambda count: (-len(pool) % count, abs(count - self.calls)))
        return RoundInputs(pool, True, calls, math.ceil(len(pool) / calls))

    def _one_pass(self, share: range, spare: int) -> RoundInputs:
        """The spare input serves all the untimed calls, and each of the others is timed once."""
        timed = [number for number in share if number != spare]
        most = min(self.calls, len(timed))
        near = range(math.ceil(most / 2), most + 1)
        calls = min(near, key=lambda count: (len(timed) % count, -count))
        return RoundInputs(timed, True, calls, len(timed) // calls, spare)


def plan_inputs(
    pilots: Sequence[Pilot], timed_s: float, rounds: int, seconds: float
) -> InputPlan | None:
    """`timed_s` is the wanted length of a turn's timed part. None if no variant has `inputs`."""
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
        # Dividing the data would part equal items, from which a cache rightly gains.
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
    """The expected time of a call and its reset. The pilot's watch has repeated its inputs."""
    if pilot.inputs and pilot.inputs.call_s and _gains_from_repeats(pilot):
        return pilot.inputs.call_s + pilot.warmup.untimed_s
    return max(pilot.warmup.mean_s + pilot.warmup.untimed_s, 1e-9)


def _gains_from_repeats(pilot: Pilot) -> bool:
    return pilot.signs.returns_old_result or pilot.signs.gain_from_repeats >= CACHE_FACTOR


def _may_have_a_cache(pilot: Pilot) -> bool:
    """A cache of the user's changes their objects as it fills, however little it saves."""
    is_suspect = _gains_from_repeats(pilot) or pilot.process.writes.objects
    return is_suspect and pilot.inputs is not None and pilot.inputs.vary
