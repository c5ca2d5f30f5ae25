"""How a group of variants is timed. `planner.py` makes the plan, and every side gets a copy."""

from dataclasses import dataclass
from typing import NamedTuple

from benchlib.results.records import HeldSampling, Writes
from benchlib.timing.input_plan import InputPlan


class TurnPlan(NamedTuple):
    """The plan for one variant's turn."""

    call_s: float  # the expected time of a call, with its reset
    warm_up_s: float  # the minimum duration of the warm-up after a set-up
    warm_up_calls: int  # the minimum number of warm-up calls
    settle_s: float  # the duration of the untimed calls at the start of a turn
    calls: int  # the number of timed calls; with `inputs`, `RoundInputs.calls` is used instead
    held_sampling: HeldSampling | None = None  # set if the GPU's clock can time the calls


@dataclass(frozen=True)
class Plan:
    rounds: int  # with `precision` or `margin`, this is the maximum
    round_s: float  # how long each variant's turns last in one round
    round_cost_s: float  # the expected wall time of a whole round, for the progress bar
    patience_s: float  # the time that may be spent on retaking disturbed turns
    renews_sides: bool  # whether each round gets new sides
    turns: dict[int, TurnPlan]  # by case
    inputs: InputPlan | None
    writes: Writes  # what any variant writes, so that all variants are treated alike
    moves_given_memory: bool  # whether the caller's arrays get new buffers too
    checks_every_round: bool  # if not, only the first and the last round are checked
