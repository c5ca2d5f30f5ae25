"""How a group of variants is timed. `planner.py` makes the plan, and every side gets a copy."""

from dataclasses import dataclass
from typing import NamedTuple

from benchlib.results.records import HeldSampling, Writes
from benchlib.timing.input_plan import InputPlan


class TurnPlan(NamedTuple):
    """One variant's turn."""

    call_s: float  # the expected time of a call, with its reset
    warm_up_s: float  # after a set-up, it is called for at least this long
    warm_up_calls: int  # and at least this often
    settle_s: float  # of untimed calls
    calls: int  # the timed ones. With `inputs`, the round's inputs give that number instead
    held_sampling: HeldSampling | None = None  # if the GPU's own clock can time it


@dataclass(frozen=True)
class Plan:
    rounds: int  # with `precision` or `margin`, this is the most that may be taken
    round_s: float  # how long each variant's turns last in one round
    round_cost_s: float  # the expected wall time of a whole round, for the progress bar
    patience_s: float  # how long disturbed turns may be taken again
    renews_sides: bool  # whether each round gets new sides
    turns: dict[int, TurnPlan]  # by case
    inputs: InputPlan | None
    writes: Writes  # of any variant, so that all are treated alike
    moves_given_memory: bool  # whether the caller's arrays get new buffers too
    checks_every_round: bool  # if not, only the first and the last round are checked
