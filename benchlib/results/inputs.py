"""Analyses a run's inputs: how many were timed, where a candidate is slower, and caching."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from benchlib.results.records import PARTIAL_CACHE_FACTOR, Pilot, Signs
from benchlib.results.stats.costs import Trials

# A candidate loses on an input if each of its n timings is slower by _LOSING_SHARE / n, and by at
# least _SMALLEST_LOSS. Single calls are noisy, so a few timings need a wide margin.
_LOSING_SHARE = 0.5
_SMALLEST_LOSS = 0.05
# Branch prediction can make a call a few times faster on repeated values. A larger gain points to
# a cache.
_MAX_GAIN_WITHOUT_CACHE = 4
# A cached result matters only if it makes a variant at least this many times faster.
_CACHED_SPEEDUP = 2


class InputResult(NamedTuple):
    name: str  # the position in the data and the sizes; for drawn inputs, only the sizes
    baseline_s: float
    candidate_s: float
    timings: int
    loses: bool


def count_inputs(pilot: Pilot, trials: Trials) -> int | None:
    """Return the number of different inputs that were timed."""
    if pilot.inputs is None:
        return None
    count = sum(trial.inputs.count for trial in trials.values() if trial.inputs)
    if pilot.inputs.data:
        return min(count, pilot.inputs.data.checked)
    return count if pilot.inputs.vary else 1


def by_input(baseline: tuple[Pilot, Trials], candidate: tuple[Pilot, Trials]) -> list[InputResult]:
    """Return both variants' times on each input that they share, with the worst loss first."""
    old_pilot, old_trials = baseline
    new_pilot, new_trials = candidate
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for number in old_trials.keys() & new_trials.keys():
        old, new = old_trials[number].inputs, new_trials[number].inputs
        if old and new:
            for name in old.seconds.keys() & new.seconds.keys():
                pairs[name].append((old.seconds[name], new.seconds[name]))
    old_pilot_s, new_pilot_s = _pilot_seconds(old_pilot), _pilot_seconds(new_pilot)
    results = []
    for name, timings in pairs.items():
        baseline_s, candidate_s = map(fmean, zip(*timings, strict=True))
        # One timing proves nothing, so the pilot's timing is added to it.
        evidence = timings
        if len(timings) == 1 and name in old_pilot_s and name in new_pilot_s:
            evidence = [*timings, (old_pilot_s[name], new_pilot_s[name])]
        margin = 1 + max(_SMALLEST_LOSS, _LOSING_SHARE / len(evidence))
        loses = len(evidence) > 1 and all(new_s > margin * old_s for old_s, new_s in evidence)
        results.append(InputResult(name, baseline_s, candidate_s, len(timings), loses))
    return sorted(results, key=lambda result: (result.baseline_s / result.candidate_s, result.name))


def _pilot_seconds(pilot: Pilot) -> dict[str, float]:
    return pilot.inputs.data.seconds if pilot.inputs and pilot.inputs.data else {}


def has_cache(signs: Signs) -> bool:
    return signs.returns_old_result or signs.gain_from_repeats > _MAX_GAIN_WITHOUT_CACHE


def has_filled_its_cache(pilot: Pilot) -> bool:
    """Return whether the pilot has cached the user's data, so that later calls hit the cache."""
    has_data = bool(pilot.inputs and pilot.inputs.data)
    gains = pilot.signs.gain_from_repeats >= PARTIAL_CACHE_FACTOR
    return has_data and gains and pilot.process.leaves_changes


def may_be_won_by_a_cache(winner: tuple[Pilot, Trials], loser: Pilot, speedup: float) -> bool:
    """Return whether only the faster side has a cache, and was timed on inputs it had seen."""
    pilot, trials = winner
    if all(trial.inputs and trial.inputs.are_new for trial in trials.values()):
        # New inputs can't be in a cache, unless they are the user's data and were cached before the
        # run. If the pilot was much slower on its first use of an item, they were not.
        has_data = bool(pilot.inputs and pilot.inputs.data)
        if not has_data or pilot.signs.gain_from_repeats > _MAX_GAIN_WITHOUT_CACHE:
            return False
    return has_cache(pilot.signs) and not has_cache(loser.signs) and speedup >= _CACHED_SPEEDUP
