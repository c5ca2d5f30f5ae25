"""Chooses the inputs of a round, from what the variants' pilots have found."""

import math
from collections.abc import Sequence

from benchlib.timing.checks.new_inputs import DATA_SECONDS_FACTOR
from benchlib.timing.sampling.warmup import SAMPLE_S
from benchlib.timing.schedule.plan import COMPARISON_ROUNDS, Plan
from benchlib.timing.spec.drawing import Drawing, pool_size
from benchlib.timing.spec.records import CACHE_FACTOR, DataUse, InputUse, Pilot
from benchlib.timing.spec.settings import Settings

# A shorter sample is mostly its cold start, so a far quicker variant lengthens the turns.
_SHORTEST_SAMPLE_S = 1e-4
_MIN_TURNS = 8
# If inputs differ in size, a few of them may miss the large ones, and all the rounds would agree.
_FEWEST_INPUTS = 64


def plan_drawing(
    pilots: Sequence[Pilot], plan: Plan, settings: Settings, number: int, in_caller: bool
) -> Drawing:
    """Chooses the inputs of the round with that number, and how its turns use them."""
    if not (fed := [(pilot, pilot.inputs) for pilot in pilots if pilot.inputs]):
        return Drawing()
    uses = [use for _, use in fed]
    # A cache of the user's changes their objects as it fills, however little it saves.
    is_cached = any(
        _gains_from_repeats(p) or p.process.writes.objects for p, use in fed if use.vary
    )
    times = [_mean_call_s(pilot, use) for pilot, use in fed]
    draw_s = max(use.draw_s for use in uses)
    data = [use.data for use in uses if use.data]
    is_pooled = bool(data) or not (is_cached or draw_s <= max(times))
    step_s = max(times) + max(use.prepare_s for use in uses) + (0 if is_pooled else draw_s)

    calls = max(SAMPLE_S, plan.turn_s) / step_s
    calls = max(calls, min(_SHORTEST_SAMPLE_S / min(times), plan.round_s / _MIN_TURNS / step_s))
    cycle = max(1, *(pilot.warmup.cycle_calls for pilot in pilots))
    calls = cycle * max(1, round(calls / cycle))
    drawing = Drawing(stream=number + 1, calls=calls, slowest_s=max(times))
    is_open_ended = settings.precision is not None or settings.margin is not None
    rounds = min(plan.rounds, COMPARISON_ROUNDS) if is_open_ended else plan.rounds
    affordable = DATA_SECONDS_FACTOR * settings.seconds / rounds / step_s  # calls in a round
    if data:
        pool = _part_of_data(data, number, rounds, math.inf if is_cached else affordable)
        if is_cached and len(pool) > 1:
            return _in_one_pass(drawing, pool, number)._replace(are_new=not in_caller)
        return _in_passes(drawing, pool)

    least = min(_FEWEST_INPUTS / rounds, affordable) if any(u.sizes_vary for u in uses) else 1
    drawing = drawing._replace(are_new=any(use.vary for use in uses))
    if not is_pooled:
        return drawing._replace(pool=None, turns=max(1, round(least / drawing.calls)))
    count = pool_size(draw_s, max(use.size_bytes for use in uses), math.ceil(least))
    count = min(count, max(math.ceil(least), round(plan.round_s / step_s)))
    count = count - count % drawing.calls or count
    return _in_passes(drawing._replace(fill_s=min(count * draw_s, plan.round_s / 4)), range(count))


def _gains_from_repeats(pilot: Pilot) -> bool:
    return pilot.signs.returns_old_result or pilot.signs.gain_from_repeats >= CACHE_FACTOR


def _mean_call_s(pilot: Pilot, use: InputUse) -> float:
    """The expected time of one call on the inputs of a round.

    The watched calls may have repeated inputs or compiled. Those on new inputs were cold.
    """
    if use.call_s and _gains_from_repeats(pilot):
        return use.call_s
    watched_s = max(pilot.warmup.mean_s, 1e-9)
    return min(watched_s, use.call_s or watched_s)


def _part_of_data(data: Sequence[DataUse], number: int, rounds: int, affordable: float) -> range:
    """A round takes all the items if it can afford a pass over the whole data.

    Otherwise the rounds share the items out, so that the interval includes how they differ. That
    would part equal items, from which a cache gains.
    """
    count = min(use.checked for use in data)
    is_whole = all(use.total == count for use in data)
    if (is_whole and count <= affordable) or count < rounds:
        return range(count)
    return range(number % rounds, count, rounds)


def _in_passes(drawing: Drawing, pool: Sequence[int]) -> Drawing:
    """Every input of the pool is to count alike, so a turn holds whole passes or an equal part."""
    if len(pool) <= drawing.calls:
        calls = len(pool) * round(drawing.calls / len(pool))
    else:
        near = range(math.ceil(drawing.calls / 2), 2 * drawing.calls)
        calls = min(near, key=lambda n: (-len(pool) % n, abs(n - drawing.calls)))
    return drawing._replace(pool=pool, first=pool[0], calls=calls, turns=-(-len(pool) // calls))


def _in_one_pass(drawing: Drawing, pool: Sequence[int], number: int) -> Drawing:
    """One input serves to warm up, and each of the others is timed once."""
    first = pool[number % len(pool)]
    others = [each for each in pool if each != first]
    most = max(1, min(drawing.calls, len(others)))
    calls = min(range(math.ceil(most / 2), most + 1), key=lambda n: (len(others) % n, -n))
    turns = len(others) // calls
    return drawing._replace(pool=others, first=first, may_repeat=False, calls=calls, turns=turns)
