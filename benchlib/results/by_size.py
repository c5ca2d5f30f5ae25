"""Computes the variants' times for each input size, when a comparison's inputs differ in size."""

import math
import re
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from benchlib.results.run_data import RunData
from benchlib.results.stats.estimate import Estimate, ratio_of_totals
from benchlib.spec.cases import group_variants

# An item of the user's data is stored under its position and its sizes, as in "#3 8×128".
_POSITION = re.compile(r"#\d+ ?")
# One size has few samples, so a winner must also be ahead by this factor.
_LEAST_LEAD = 1.02


class Size(NamedTuple):
    name: str
    times: dict[int, Estimate]  # by case
    winner: int | None  # the case that is clearly faster than all the others, if any


def times_by_size(run: RunData) -> list[Size]:
    """Return the times for each size, smallest first.

    The list is empty unless the run is a single comparison with several input sizes.
    """
    groups = group_variants(run.manifest["cases"], run.manifest["settings"]["compare"])
    cases = [case for case in groups[0] if run.results[case].speedup is not None]
    if len(groups) > 1 or len(cases) < 2:
        return []
    rounds = {case: _rounds_by_size(run, case) for case in cases}
    sizes = []
    for name in set.intersection(*map(set, rounds.values())):
        times = {case: _mean(rounds[case][name]) for case in cases}
        best = min(cases, key=lambda case: times[case].value)
        rivals = (rounds[case][name] for case in cases if case != best)
        is_clear = all(_is_ahead(rounds[best][name], rival) for rival in rivals)
        sizes.append(Size(name, times, best if is_clear else None))
    return sorted(sizes, key=_order) if len(sizes) > 1 else []


def _rounds_by_size(run: RunData, case: int) -> dict[str, dict[int, float]]:
    """Return the mean time of a call by size and then by round number."""
    sizes: dict[str, dict[int, float]] = defaultdict(dict)
    for number, trial in run.history.good_trials(case).items():
        if not trial.inputs:
            continue
        times = defaultdict(list)
        for name, seconds in trial.inputs.seconds.items():
            times[_POSITION.sub("", name, count=1)].append(seconds)
        for name, values in times.items():
            if name and (mean := fmean(values)) > 0:
                sizes[name][number] = mean
    return sizes


def _mean(rounds: dict[int, float]) -> Estimate:
    return ratio_of_totals([(seconds, 1) for seconds in rounds.values()]).estimate()


def _is_ahead(own: dict[int, float], rival: dict[int, float]) -> bool:
    pairs = [(rival[number], own[number]) for number in own.keys() & rival.keys()]
    if not pairs:
        return False
    lead = ratio_of_totals(pairs).estimate()
    return lead.value >= _LEAST_LEAD and lead.low is not None and lead.low > 1


def _order(size: Size) -> tuple[int, str]:
    """Return a key that sorts sizes by their total number of elements."""
    shapes = re.findall(r"\d+(?:×\d+)*", size.name)
    return sum(math.prod(map(int, shape.split("×"))) for shape in shapes), size.name
