"""Makes a group's plan from its pilots. This happens once, before any sample that counts."""

import math
from collections.abc import Sequence
from statistics import fmean

from benchlib.calls.durations import LONG_CALL_S, SLOW_CALL_S
from benchlib.results.records import Pilot, Writes
from benchlib.spec.settings import Settings
from benchlib.timing.input_plan import mean_call_s, plan_inputs
from benchlib.timing.plan import Plan, TurnPlan

# The untimed part of a turn. The CPU's caches refill in this time.
_SETTLE_S = 0.005
# The timed part of a turn.
_TIMED_S = 0.010
# Single-threaded work on at most this much memory is warm again after a call or two. With
# `precision` or `margin`, it takes these shorter turns, which cancel more of the machine's noise.
_LIGHT_BYTES = 4 << 20
_LIGHT_SETTLE_S = 0.0005
_LIGHT_TIMED_S = 0.002
# Background workers, such as a DataLoader's, need this long to use up what they have prefetched.
_BACKLOG_S = 0.3
# A new side warms up for this long, and then for as long as its heap grows.
_WARM_UP_S = 0.005

# Rounds differ more than the turns within one, so more time buys more rounds and not longer ones.
_MAX_ROUND_S = 0.05
# With two rounds, Student's t makes an interval three times as wide as with three.
MIN_ROUNDS = 3
_MAX_ROUNDS = 100
# A small `seconds` is divided into this many rounds. More would mostly add the cost of their forks.
_FEW_ROUNDS = 5
# A comparison starts from this many instead on CUDA, where rounds need no new fork, and with
# `precision` or `margin`.
_COMPARISON_ROUNDS = 8
# Cases without variants need no verdict and may number in the thousands, so they get less time.
SINGLE_CASE_SECONDS = 0.25
# Expensive cases get fewer rounds, so that a case takes at most this many times `seconds`.
_MAX_WALL_TIME_FACTOR = 6
# With `precision` or `margin`, the confidence interval hardly narrows after this many rounds.
_MAX_OPEN_ENDED_ROUNDS = 1000
# A comparison may spend this many times `seconds` on taking disturbed turns again.
_PATIENCE_FACTOR = 8

# Copying more than this takes longer than the rest of a round.
_CHEAP_TO_COPY_BYTES = 64 << 20
# The outputs are checked after every round if a call takes less than this share of a round.
_CHEAP_CHECK_SHARE = 0.02


def make_plan(
    pilots: Sequence[Pilot], settings: Settings, must_renew: bool, min_round_s: float, open_s: float
) -> Plan:
    """Return a group's plan.

    `must_renew` says that no side can be kept between rounds. `open_s` is the time that a new side
    needs before its set-up can begin.
    """
    has_variants = len(pilots) > 1
    is_open_ended = settings.precision is not None or settings.margin is not None
    usual_rounds = _FEW_ROUNDS
    if settings.compare and (is_open_ended or settings.on_cuda):
        usual_rounds = _COMPARISON_ROUNDS
    if settings.rounds and not is_open_ended:
        round_s = settings.seconds / settings.rounds
    else:
        round_s = max(min_round_s, min(_MAX_ROUND_S, settings.seconds / usual_rounds))
    settle_s, usual_timed_s = _SETTLE_S, _TIMED_S
    if is_open_ended and has_variants and settings.device == "cpu" and all(map(_is_light, pilots)):
        settle_s, usual_timed_s = _LIGHT_SETTLE_S, _LIGHT_TIMED_S
    turns = _plan_turns(pilots, round_s, settle_s, usual_timed_s)

    starts_s = [_start_s(pilot, turns[pilot.case]) for pilot in pilots]
    is_renewal_cheap = max(open_s, fmean(starts_s)) <= round_s
    renews_sides = must_renew or _should_renew(pilots, settings, is_renewal_cheap)
    round_cost_s = sum(max(round_s, t.settle_s + t.calls * t.call_s) for t in turns.values())
    if renews_sides:
        round_cost_s += sum(starts_s)
    else:
        round_cost_s += sum(t.call_s for t in turns.values() if t.warm_up_s and not t.settle_s)

    if is_open_ended:
        rounds = settings.rounds or _MAX_OPEN_ENDED_ROUNDS
        sharing_rounds = min(rounds, usual_rounds)
    else:
        rounds = settings.rounds or _count_rounds(settings, round_s, round_cost_s / len(pilots))
        sharing_rounds = rounds
        round_s = settings.seconds / rounds

    timed_s = max(min(_TIMED_S, round_s), *(_least_timed_s(pilot, round_s) for pilot in pilots))
    inputs = plan_inputs(pilots, timed_s, sharing_rounds, settings.seconds)
    writes = Writes(
        objects=any(pilot.process.writes.objects for pilot in pilots),
        large_arrays=any(pilot.process.writes.large_arrays for pilot in pilots),
        past_torch=any(pilot.process.writes.past_torch for pilot in pilots),
    )
    is_check_cheap = all(turn.call_s < _CHEAP_CHECK_SHARE * round_s for turn in turns.values())
    return Plan(
        rounds=rounds,
        round_s=round_s,
        round_cost_s=round_cost_s,
        patience_s=settings.seconds * (_PATIENCE_FACTOR if has_variants else 1),
        renews_sides=renews_sides or (inputs is not None and inputs.is_one_pass),
        turns=turns,
        inputs=inputs,
        writes=writes,
        moves_given_memory=writes.objects or not _read_the_same_large_memory(pilots),
        # With `precision` or `margin`, any round may turn out to be the last one.
        checks_every_round=is_check_cheap or (is_open_ended and not renews_sides),
    )


def _is_light(pilot: Pilot) -> bool:
    process = pilot.process
    return process.active_threads == 1 and process.array_bytes <= _LIGHT_BYTES and not pilot.inputs


def _plan_turns(
    pilots: Sequence[Pilot], round_s: float, usual_settle_s: float, usual_timed_s: float
) -> dict[int, TurnPlan]:
    times = [mean_call_s(pilot) for pilot in pilots]
    timed_s = max(
        min(round_s, max(usual_timed_s, *times)),
        *(_least_timed_s(pilot, round_s) for pilot in pilots),
    )
    background_s = max(
        max(_BACKLOG_S, timed_s) if pilot.warmup.runs_ahead else pilot.warmup.spinning_s
        for pilot in pilots
    )
    turns = {}
    for pilot, call_s in zip(pilots, times, strict=True):
        # Among variants of similar cost, either all get untimed calls or none does.
        warms_itself = min(times) >= LONG_CALL_S or call_s >= max(LONG_CALL_S, 2 * min(times))
        settle_s = max(background_s, 0.0 if warms_itself else usual_settle_s)
        cycle = max(1, pilot.warmup.cycle_calls)
        calls = cycle * max(1, round(timed_s / call_s / cycle))
        warm_up_s = 0.0 if call_s >= SLOW_CALL_S else min(_WARM_UP_S, round_s)
        turns[pilot.case] = TurnPlan(
            call_s, warm_up_s, pilot.warmup.calls, settle_s, calls, pilot.gpu.held_sampling
        )
    return turns


def _least_timed_s(pilot: Pilot, round_s: float) -> float:
    """Return the minimum length of a turn's timed part.

    It covers a whole cycle of slow calls, and is long enough to justify the wait for spinning
    threads.
    """
    return max(pilot.warmup.cycle_calls * mean_call_s(pilot), min(pilot.warmup.spinning_s, round_s))


def _should_renew(pilots: Sequence[Pilot], settings: Settings, is_cheap: bool) -> bool:
    """Return whether each round gets new sides, instead of keeping one side for all rounds.

    A side's memory layout affects its speed, and only new sides can average that out. If a side is
    kept, the confidence interval allows about 1% for this effect.
    """
    processes = [pilot.process for pilot in pilots]
    if settings.fresh_processes or settings.cold_allocator or any(p.wears_out for p in processes):
        return True
    if not any(process.has_own_luck for process in processes):
        return False
    if settings.precision is not None or settings.margin is not None:
        return True
    holds_fixed_memory = any(process.holds_fixed_memory for process in processes)
    if len(pilots) == 1:  # there is no verdict that the memory layout could change
        return is_cheap and holds_fixed_memory
    return is_cheap or holds_fixed_memory or settings.rounds is not None


def _start_s(pilot: Pilot, turn: TurnPlan) -> float:
    """Return the time that a new side needs for its set-up and warm-up."""
    warm_up_calls = max(turn.warm_up_calls, 1 if turn.warm_up_s else 0)
    return pilot.setup_s + pilot.first_call_s + max(turn.warm_up_s, warm_up_calls * turn.call_s)


def _count_rounds(settings: Settings, round_s: float, cost_s: float) -> int:
    """Return the number of rounds, which is lower for slow calls. `cost_s` is per variant."""
    affordable = math.floor(_MAX_WALL_TIME_FACTOR * settings.seconds / cost_s)
    return max(MIN_ROUNDS, min(round(settings.seconds / round_s), affordable, _MAX_ROUNDS))


def _read_the_same_large_memory(pilots: Sequence[Pilot]) -> bool:
    """Return whether all variants read the same large arrays of the caller.

    The layout of those arrays then affects all variants equally, so an expensive copy would gain
    nothing.
    """
    is_same = len({pilot.process.given_memory for pilot in pilots}) == 1
    return is_same and pilots[0].process.given_bytes > _CHEAP_TO_COPY_BYTES
