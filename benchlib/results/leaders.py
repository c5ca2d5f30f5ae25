"""Finds the fastest variant of each group, and the variants that are tied with it."""

import math
from dataclasses import dataclass

from benchlib.results.run_data import RunData
from benchlib.results.stats import estimate
from benchlib.results.stats.verdicts import verdict
from benchlib.spec.cases import group_variants


@dataclass(frozen=True)
class Lead:
    best: int  # the case with the highest speed-up
    tied: list[int]  # the cases that are not clearly slower than the best
    beaten: list[int]

    @property
    def leaders(self) -> list[int]:
        return [self.best, *self.tied]


def find_leads(run: RunData) -> list[Lead]:
    """Return a Lead for each group in which at least two variants have a speed-up."""
    axis = run.manifest["settings"]["compare"]
    results = run.results
    groups = group_variants(run.manifest["cases"], axis) if axis else []
    leads = []
    for group in groups:
        timed = [case for case in group if results[case].speedup is not None]
        if len(timed) < 2:
            continue
        best, *others = sorted(timed, key=lambda case: -(results[case].speedup or 0))
        beaten = [other for other in others if beats(run, best, other)]
        leads.append(Lead(best, [other for other in others if other not in beaten], beaten))
    return leads


def beats(run: RunData, case: int, other: int) -> bool:
    """Return whether one variant of a group is clearly faster than another."""
    one, rival = run.results[case], run.results[other]
    if one.baseline == other:
        return one.verdict == "faster"
    if rival.baseline == case:
        return rival.verdict == "slower"
    # The two intervals against the baseline may overlap even if a direct comparison is clear.
    if ratio := estimate.speedup(rival.costs, one.costs):
        return verdict(ratio.estimate()) == "faster"
    return (one.speedup_low or 0) > (rival.speedup_high or math.inf)
