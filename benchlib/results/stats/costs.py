"""Reduces a case's samples to one cost for each round."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from benchlib.results.records import Trial

Trials = Mapping[int, Trial]  # the trials of one case, by round number


class Cost(NamedTuple):
    """What one case took in one round."""

    call_s: float  # the mean time of a call
    weight: float  # the number of turns that count, or the number of different inputs
    fixed_memory: int | None = None  # identifies any memory that could not be moved
    keeps_luck: bool = False  # whether it has the same process and memory layout as other rounds
    waiting_share: float = 0.0  # the share of its time spent waiting for a core


Costs = Mapping[int, Cost]  # the costs of one case, by round number


def costs(trials: Trials, phases: Sequence[str] = ()) -> Costs:
    """Return each round's cost of the whole call, or of the given phases.

    A round in which no turn counts is left out.
    """
    found = {}
    for number, trial in trials.items():
        turns = len(set(trial.counted(trial.turns)))
        if turns and all(name in trial.phases for name in phases):
            parts = [trial.phases[name] for name in phases] or [trial.seconds]
            call_s = sum(fmean(trial.counted(part)) for part in parts)
            # A round with cheap inputs makes more passes over them, but must not get more weight.
            weight = trial.inputs.count if trial.inputs else turns
            found[number] = Cost(
                call_s, weight, trial.fixed_memory, trial.keeps_luck, trial.waiting_share
            )
    return found
