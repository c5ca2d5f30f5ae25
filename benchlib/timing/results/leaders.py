"""Finds the fastest variant of each group, and those that can't be told from it."""

import math
from dataclasses import dataclass

from benchlib.timing.results.run_data import RunData
from benchlib.timing.spec.cases import group_variants
from benchlib.timing.stats import estimate
from benchlib.timing.stats.verdicts import verdict


@dataclass(frozen=True)
class Lead:
    best: int  # the case with the highest speed-up
    tied: list[int]  # those that it is not clearly faster than
    beaten: list[int]
    gains: dict[int, estimate.Estimate]  # its speed-up over each of the others, the closest first

    @property
    def leaders(self) -> list[int]:
        return [self.best, *self.tied]


def find_leads(run: RunData) -> list[Lead]:
    """One for each group in which two or more variants have a time and agree in their output."""
    axis, results = run.manifest["settings"]["compare"], run.results
    groups = group_variants(run.manifest["cases"], axis) if axis else []
    leads = []
    for group in groups:
        timed = [case for case in group if results[case].speedup is not None]
        if len(timed) < 2:
            continue
        best, *others = sorted(timed, key=lambda case: -(results[case].speedup or 0))
        lead = Lead(best, [], [], {})
        for other in others:
            # Two intervals against the baseline may overlap though the pair's own turns are clear.
            if ratio := estimate.speedup(results[other].costs, results[best].costs):
                lead.gains[other] = ratio.estimate()
                is_clear = verdict(lead.gains[other]) == "faster"
            else:  # each has met only the baseline
                is_clear = (results[best].speedup_low or 0) > (
                    results[other].speedup_high or math.inf
                )
            (lead.beaten if is_clear else lead.tied).append(other)
        leads.append(lead)
    return leads
