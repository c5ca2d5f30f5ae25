"""Decisions taken from the pilots, before any sample that counts: rounds, and who may share."""

import math
from collections.abc import Sequence

from benchlib.spec.records import Pilot
from benchlib.spec.settings import Settings
from benchlib.worker.bench import SLOW_CALL_S

ROUND_S = 0.05
MIN_ROUNDS, MAX_ROUNDS = 3, 100
PATIENCE = 5  # a case's wall time may be this many times its `seconds`
DISTURBED = 1.2


def round_cost(pilot: Pilot, round_s: float) -> float:
    """The expected wall time of one trial."""
    warm_up = pilot.first_call_s + pilot.warmup_calls * pilot.call_s
    extra_calls = pilot.call_s if pilot.call_s < SLOW_CALL_S else 0
    return 0.02 + pilot.setup_s + warm_up + extra_calls + max(round_s, pilot.call_s)


def plan_rounds(pilots: Sequence[Pilot], settings: Settings) -> int:
    """Many short rounds for a quick call, three for a slow one."""
    if settings.rounds is not None:
        return settings.rounds
    cost = sum(round_cost(pilot, ROUND_S) for pilot in pilots) / len(pilots)
    affordable = min(settings.seconds / ROUND_S, PATIENCE * settings.seconds / cost)
    return max(MIN_ROUNDS, min(MAX_ROUNDS, math.floor(affordable + 1e-9)))


def reason_to_part(pilots: Sequence[Pilot], settings: Settings) -> str:
    """Why these variants need a process each; empty if they may try sharing one."""
    if len(pilots) < 2 or settings.in_process:
        return ""
    if settings.apart:
        return "asked for"
    first = pilots[0].flags
    names = {name for pilot in pilots for name in first.keys() | pilot.flags.keys()}
    if differing := sorted(n for n in names if any(p.flags.get(n) != first.get(n) for p in pilots)):
        return f"they differ in {', '.join(differing)}"
    if max(pilot.call_s for pilot in pilots) >= SLOW_CALL_S:
        return "calls this slow gain nothing from sharing"
    return ""


def disturbance(in_turns: float, alone: float) -> int:
    """+1 if a call is clearly slower in turns than alone, -1 if clearly faster."""
    return (in_turns > alone * DISTURBED) - (in_turns < alone / DISTURBED)
