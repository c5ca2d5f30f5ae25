"""The number of rounds, fixed from the pilots before any sample that counts."""

import math
from collections.abc import Sequence

from benchlib.spec.records import Pilot
from benchlib.spec.settings import Settings
from benchlib.worker.bench import first_call_suffices

ROUND_S = 0.05
MIN_ROUNDS, USUAL_ROUNDS, MAX_ROUNDS = 3, 8, 100
# With no variants there is no verdict to sharpen, and such cases come in thousands.
LONE_ROUNDS, LONE_SECONDS = 5, 0.25
_SHARPENING_ROUNDS, _SHARPENING_S = (12, 1000), 60.0
PATIENCE = 6  # a case's wall time may be this many times its `seconds`


def round_cost(pilot: Pilot, round_s: float) -> float:
    """The expected wall time of one trial."""
    warm_up = pilot.first_call_s + pilot.warmup_calls * pilot.call_s
    extra_calls = 0 if first_call_suffices(pilot.call_s, round_s) else pilot.call_s
    return 0.02 + pilot.setup_s + warm_up + extra_calls + max(round_s, pilot.call_s)


def _usual_round(pilots: Sequence[Pilot], settings: Settings) -> tuple[float, float]:
    """Its timed seconds, and its wall time, for each case."""
    round_s = min(ROUND_S, settings.seconds / (USUAL_ROUNDS if settings.compare else LONE_ROUNDS))
    return round_s, sum(round_cost(pilot, round_s) for pilot in pilots) / len(pilots)


def plan(pilots: Sequence[Pilot], settings: Settings) -> tuple[int, float]:
    """The rounds, of which `precision` may spare some, and the timed seconds of each."""
    if settings.precision is None:
        rounds = plan_rounds(pilots, settings)
        return rounds, settings.seconds / rounds
    round_s, cost = _usual_round(pilots, settings)
    affordable = max(_SHARPENING_ROUNDS[0], min(_SHARPENING_ROUNDS[1], int(_SHARPENING_S / cost)))
    return settings.rounds or affordable, round_s


def plan_rounds(pilots: Sequence[Pilot], settings: Settings) -> int:
    """Many short rounds for a quick call, three for a slow one."""
    if settings.rounds is not None:
        return settings.rounds
    round_s, cost = _usual_round(pilots, settings)
    affordable = min(settings.seconds / round_s, PATIENCE * settings.seconds / cost)
    return max(MIN_ROUNDS, min(MAX_ROUNDS, math.floor(affordable + 1e-9)))
