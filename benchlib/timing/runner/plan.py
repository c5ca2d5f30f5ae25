"""Chooses the number of rounds from the pilots, before any sample that counts is taken."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from benchlib.timing.runner.round_length import FIRST_ROUND_S
from benchlib.timing.spec.records import Pilot
from benchlib.timing.spec.settings import MIN_PRECISION_ROUNDS, Settings
from benchlib.timing.worker.trial import first_call_is_enough_warmup
from benchlib.timing.worker.warmup import SAMPLE_S

# Rounds differ more than the samples within one, so more time buys more rounds and not longer ones.
MAX_ROUND_S = 0.05
# With two rounds, Student's t makes an interval three times as wide as with three.
MIN_ROUNDS = 3
# Beyond this many, the cost of starting processes outweighs the little that the interval gains.
_MAX_ROUNDS = 100
# A comparison aims at this many rounds, which give four in each order of set-ups.
_COMPARISON_ROUNDS = 8
# Cases with no variants have no verdict to decide and come in thousands, so they get fewer rounds.
_SINGLE_CASE_ROUNDS = 5
# For the same reason, their default `seconds` is lower than a comparison's. CUDA gets it too, since
# a GPU's work is not interrupted as a CPU's is.
SINGLE_CASE_SECONDS = 0.25
# An expensive set-up gets fewer rounds, so that a case takes at most this many times `seconds`.
_MAX_WALL_TIME_FACTOR = 6
# About what it costs to fork a worker and end it.
_PROCESS_COST_S = 0.02
# With `precision`, a case may take about this long before benchlib gives up on it.
_PRECISION_BUDGET_S = 60.0
# It also gives up after this many rounds, where the interval has all but stopped narrowing.
_MAX_PRECISION_ROUNDS = 1000
# With `margin`, a round is made long enough for up to this many calls.
_MAX_TURNS_FOR_A_MARGIN = 12
# Samples this close in time have met the same machine. Comparing more distant ones gains nothing.
_REACH_S = 0.012
_MAX_REACH = 3


class Plan(NamedTuple):
    rounds: int  # with `precision`, this is the most that may be taken
    round_s: float  # the timed seconds for each case in each round


def trial_cost_s(pilot: Pilot, round_s: float) -> float:
    """The expected wall time of one trial."""
    warmup_s = pilot.first_call_s + pilot.warmup_calls * pilot.call_s
    sizing_s = 0 if first_call_is_enough_warmup(pilot.call_s, round_s) else pilot.call_s
    return _PROCESS_COST_S + pilot.setup_s + warmup_s + sizing_s + max(round_s, pilot.call_s)


def plan_group(pilots: Sequence[Pilot], settings: Settings) -> Plan:
    """The plan for one group of variants, given their pilots."""
    if settings.margin is not None:  # the schedule ends these at `margin_timeout`
        slowest_s = max(pilot.call_s for pilot in pilots)
        round_s = max(_preferred_round_s(settings), _turns_worth_a_round(pilots) * slowest_s)
        return Plan(settings.rounds or _MAX_PRECISION_ROUNDS, round_s)
    if settings.precision is None:
        rounds = count_rounds(pilots, settings)
        return Plan(rounds, settings.seconds / rounds)
    round_s = _preferred_round_s(settings)
    if adapts_round_length(settings):
        round_s = min(round_s, FIRST_ROUND_S)
    affordable = int(_PRECISION_BUDGET_S / _mean_trial_cost_s(pilots, round_s))
    rounds = max(MIN_PRECISION_ROUNDS, min(_MAX_PRECISION_ROUNDS, affordable))
    return Plan(settings.rounds or rounds, round_s)


def adapts_round_length(settings: Settings) -> bool:
    """With `precision`, the spread of the results chooses the length of the later rounds."""
    return settings.precision is not None and settings.margin is None


def reach_in_turns(calls_s: Sequence[float]) -> int:
    """How far apart two samples may lie and still be compared, for variants in one process."""
    turn_s = sum(max(SAMPLE_S, call_s) for call_s in calls_s)
    return min(_MAX_REACH, int(_REACH_S / turn_s)) if len(calls_s) > 1 else 0


def _turns_worth_a_round(pilots: Sequence[Pilot]) -> float:
    """A round that is dear to set up should have enough turns for a median, up to a limit."""
    turns = _mean_trial_cost_s(pilots, 0) / max(pilot.call_s for pilot in pilots)
    return min(_MAX_TURNS_FOR_A_MARGIN, turns)


def count_rounds(pilots: Sequence[Pilot], settings: Settings) -> int:
    """Many short rounds for a quick call, and few for a slow one."""
    if settings.rounds is not None:
        return settings.rounds
    round_s = _preferred_round_s(settings)
    wanted = settings.seconds / round_s
    affordable = _MAX_WALL_TIME_FACTOR * settings.seconds / _mean_trial_cost_s(pilots, round_s)
    rounds = math.floor(min(wanted, affordable) + 1e-9)  # 7.999... is 8 with a rounding error
    return max(MIN_ROUNDS, min(_MAX_ROUNDS, rounds))


def _preferred_round_s(settings: Settings) -> float:
    rounds = _COMPARISON_ROUNDS if settings.compare else _SINGLE_CASE_ROUNDS
    return min(MAX_ROUND_S, settings.seconds / rounds)


def _mean_trial_cost_s(pilots: Sequence[Pilot], round_s: float) -> float:
    return sum(trial_cost_s(pilot, round_s) for pilot in pilots) / len(pilots)
