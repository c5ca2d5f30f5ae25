"""Adds up the samples that count to a cost for each case and round."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from benchlib.results.records import Trial

Trials = Mapping[int, Trial]  # one case's, by the number of their round


class Cost(NamedTuple):
    """What one case took in one round."""

    call_s: float  # the mean time of a call
    weight: float  # the number of turns that count, or the number of different inputs
    fixed_memory: int | None = None  # as in its Trial
    keeps_luck: bool = False  # as in its Trial
    waiting_share: float = 0.0  # as in its Trial


Costs = Mapping[int, Cost]  # one case's, by the number of their round


def costs(trials: Trials, phases: Sequence[str] = ()) -> Costs:
    """The cost of the whole call, or of those phases, in each round that has a turn that counts."""
    found = {}
    for number, trial in trials.items():
        turns = len(set(trial.counted(trial.turns)))
        if turns and all(name in trial.phases for name in phases):
            parts = [trial.phases[name] for name in phases] or [trial.seconds]
            call_s = sum(fmean(trial.counted(part)) for part in parts)
            # A round of cheap inputs fits more passes into its time, and must not weigh more.
            weight = trial.inputs.count if trial.inputs else turns
            found[number] = Cost(
                call_s, weight, trial.fixed_memory, trial.keeps_luck, trial.waiting_share
            )
    return found
