"""What a run says about its inputs: how many were timed, and on which a candidate loses."""

from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from benchlib.results.records import PARTIAL_CACHE_FACTOR, Pilot, Signs
from benchlib.results.stats.costs import Trials

# A candidate loses on an input if it is slower in each of n timings, by this share over n. Single
# calls are noisy, so two timings need a wide margin.
_LOSING_SHARE = 0.5
_SMALLEST_LOSS = 0.05
# A branch predictor can make a call a few times quicker on old values. More takes a cache.
_MAX_HONEST_GAIN = 4
# A result that is handed back matters only if that makes a variant this much faster.
_CACHED_SPEEDUP = 2


class InputResult(NamedTuple):
    name: str  # its place in the data and its sizes; or for drawn inputs, their sizes
    baseline_s: float
    candidate_s: float
    timings: int
    loses: bool


def count_inputs(pilot: Pilot, trials: Trials) -> int | None:
    """The number of different inputs that were timed."""
    if pilot.inputs is None:
        return None
    count = sum(trial.inputs.count for trial in trials.values() if trial.inputs)
    if pilot.inputs.data:
        return min(count, pilot.inputs.data.checked)
    return count if pilot.inputs.vary else 1


def by_input(baseline: tuple[Pilot, Trials], candidate: tuple[Pilot, Trials]) -> list[InputResult]:
    """Both variants' times on each input that both have met in a round, the worst loss first."""
    pairs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for number in baseline[1].keys() & candidate[1].keys():
        old, new = baseline[1][number].inputs, candidate[1][number].inputs
        for name in old.seconds.keys() & new.seconds.keys() if old and new else ():
            assert old and new
            pairs[name].append((old.seconds[name], new.seconds[name]))
    uses = (side[0].inputs for side in (baseline, candidate))
    old_pilot, new_pilot = (use.data.seconds if use and use.data else {} for use in uses)
    results = []
    for name, timings in pairs.items():
        means = map(fmean, zip(*timings, strict=True))
        evidence = timings
        if len(timings) == 1 and name in old_pilot and name in new_pilot:
            evidence = [*timings, (old_pilot[name], new_pilot[name])]
        margin = 1 + max(_SMALLEST_LOSS, _LOSING_SHARE / len(evidence))
        loses = len(evidence) > 1 and all(new_s > margin * old_s for old_s, new_s in evidence)
        results.append(InputResult(name, next(means), next(means), len(timings), loses))
    return sorted(results, key=lambda result: (result.baseline_s / result.candidate_s, result.name))


def has_cache(signs: Signs) -> bool:
    return signs.returns_old_result or signs.gain_from_repeats > _MAX_HONEST_GAIN


def has_filled_its_cache(pilot: Pilot) -> bool:
    """Whether its pilot has left the user's data in a cache, so that the rounds time only hits."""
    has_data = bool(pilot.inputs and pilot.inputs.data)
    gains = pilot.signs.gain_from_repeats >= PARTIAL_CACHE_FACTOR
    return has_data and gains and pilot.process.leaves_changes


def may_be_won_by_a_cache(winner: tuple[Pilot, Trials], loser: Pilot, speedup: float) -> bool:
    """Whether only the faster side has a cache, and was timed on inputs that it had seen."""
    pilot, trials = winner
    if all(trial.inputs and trial.inputs.are_new for trial in trials.values()):
        # The user's data may have been in the cache before the pilot came to it.
        is_shown = pilot.signs.gain_from_repeats > _MAX_HONEST_GAIN
        if is_shown or not (pilot.inputs and pilot.inputs.data):
            return False
    return has_cache(pilot.signs) and not has_cache(loser.signs) and speedup >= _CACHED_SPEEDUP
