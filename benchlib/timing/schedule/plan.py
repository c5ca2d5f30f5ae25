"""Chooses the number and length of rounds from the pilots, before any sample that counts."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from benchlib.timing.sampling.trial import first_call_is_enough_warmup
from benchlib.timing.spec.records import Pilot
from benchlib.timing.spec.settings import Settings

# Rounds differ more than the samples within one, so more time buys more rounds and not longer ones.
_MAX_ROUND_S = 0.05
# With two rounds, Student's t makes an interval three times as wide as with three.
MIN_ROUNDS = 3
# Beyond this many, the cost of starting processes outweighs the little that the interval gains.
_MAX_ROUNDS = 100
# A comparison aims at this many rounds, which give four in each order of set-ups.
COMPARISON_ROUNDS = 8
# Cases with no variants have no verdict to decide and come in thousands, so they get fewer rounds.
_SINGLE_CASE_ROUNDS = 5
# For the same reason, their default `seconds` is lower than a comparison's. CUDA gets it too, since
# a GPU's work is not interrupted as a CPU's is.
SINGLE_CASE_SECONDS = 0.25
# Work that runs ahead takes no turns, so its rounds differ more, and it gets at least this many.
_UNPAIRED_ROUNDS = 5
# An expensive set-up gets fewer rounds, so that a case takes at most this many times `seconds`.
_MAX_WALL_TIME_FACTOR = 6
# Six rounds more than halve the interval of three. A kept set-up gets them if they take this long,
# or no longer than new set-ups would have taken.
_KEPT_ROUNDS = 6
_KEPT_ROUNDS_S = 6.0
# About what it costs to fork a worker and end it.
_PROCESS_COST_S = 0.02
# With `precision` or `margin`, the interval has all but stopped narrowing after this many rounds.
_MAX_ADDED_ROUNDS = 1000
# With those, a round that is dear to set up is made long enough for up to this many calls.
_MAX_CALLS_FOR_A_DEAR_ROUND = 12


class Plan(NamedTuple):
    rounds: int  # with `precision` or `margin`, this is the most that may be taken
    round_s: float  # the timed seconds for each case in each round
    turn_s: float  # the longest cycle of any case, which all cases' turns should match


def plan_group(pilots: Sequence[Pilot], settings: Settings, is_kept: bool = False) -> Plan:
    """The plan for one group of variants, given their pilots.

    `is_kept` if the set-up runs once, and each round is a fork of its result.
    """
    turn_s = max(pilot.warmup.cycle_s for pilot in pilots)
    if settings.margin is None and settings.precision is None:
        rounds = count_rounds(pilots, settings)
        if settings.rounds is None and any(pilot.warmup.runs_ahead for pilot in pilots):
            rounds = max(rounds, _UNPAIRED_ROUNDS)
        if is_kept and settings.rounds is None:
            rounds = _count_kept_rounds(pilots[0], rounds, settings)
        return Plan(rounds, settings.seconds / rounds, turn_s)
    slowest_s = max(pilot.warmup.call_s for pilot in pilots)
    worthwhile_s = min(_mean_trial_cost_s(pilots, 0), _MAX_CALLS_FOR_A_DEAR_ROUND * slowest_s)
    round_s = max(_preferred_round_s(settings), worthwhile_s)
    return Plan(settings.rounds or _MAX_ADDED_ROUNDS, round_s, turn_s)


def count_rounds(pilots: Sequence[Pilot], settings: Settings) -> int:
    """Many short rounds for a quick call, and few for a slow one."""
    if settings.rounds is not None:
        return settings.rounds
    round_s = _preferred_round_s(settings)
    wanted = settings.seconds / round_s
    affordable = _MAX_WALL_TIME_FACTOR * settings.seconds / _mean_trial_cost_s(pilots, round_s)
    rounds = math.floor(min(wanted, affordable) + 1e-9)  # 7.999... is 8 with a rounding error
    return max(MIN_ROUNDS, min(_MAX_ROUNDS, rounds))


def _count_kept_rounds(pilot: Pilot, rounds: int, settings: Settings) -> int:
    """Spends the time that a kept set-up saves on more rounds than those."""
    round_s = _preferred_round_s(settings)
    allowed_s = max(rounds * trial_cost_s(pilot, round_s), _KEPT_ROUNDS_S)
    affordable = math.floor(allowed_s / trial_cost_s(pilot, round_s, is_kept=True))
    return max(rounds, min(affordable, _KEPT_ROUNDS))


def trial_cost_s(pilot: Pilot, round_s: float, is_kept: bool = False) -> float:
    """The expected wall time of one trial."""
    call_s = pilot.warmup.call_s
    warmup_s = pilot.first_call_s + pilot.warmup.calls * call_s
    sizing_s = 0 if first_call_is_enough_warmup(call_s, round_s) else call_s
    timed_s = max(round_s, call_s, pilot.warmup.cycle_s)
    setup_s = -(pilot.compilation.seconds or 0) if is_kept else pilot.setup_s
    return _PROCESS_COST_S + setup_s + warmup_s + sizing_s + timed_s


def _preferred_round_s(settings: Settings) -> float:
    rounds = COMPARISON_ROUNDS if settings.compare else _SINGLE_CASE_ROUNDS
    return min(_MAX_ROUND_S, settings.seconds / rounds)


def _mean_trial_cost_s(pilots: Sequence[Pilot], round_s: float) -> float:
    return fmean(trial_cost_s(pilot, round_s) for pilot in pilots)
