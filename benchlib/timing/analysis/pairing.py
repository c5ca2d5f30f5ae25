"""One round's speed-up: which samples are set against each other, and which are left out."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median, median_low

from benchlib.timing.spec.records import CROWDED_SHARE, Trial

# In a crowded round, a turn this much slower than the quickest has lost a time slice.
_INTERRUPTED_FACTOR = 1.5
# Lost time slices explain slow turns only up to this many times the wait of the worst-hit thread.
_LOST_OVER_WAITING = 3
# Calm turns stand for a round if each side has at least this share of the other's number of them.
_ALIKE_SHARE = 0.6
# A time slice is no shorter than this. A machine's own speed moves a short sample by less.
_SHORTEST_SLICE_S = 0.0015
# Rounds are left out only if this many remain, since fewer give a very wide interval.
_MIN_ROUNDS_LEFT = 3


def is_crowded(trial: Trial) -> bool:
    return (trial.waiting or 0) >= CROWDED_SHARE


def time_by_turn(trial: Trial) -> dict[int, float]:
    samples = defaultdict(list)
    for turn, seconds in zip(trial.turns, trial.seconds, strict=True):
        samples[turn].append(seconds)
    return {turn: median(times) for turn, times in samples.items()}


def calm_speedups(pairs: Sequence[tuple[Trial, Trial]]) -> list[list[float]]:
    """For each round that has any, the speed-ups of neighbouring turns that were both calm.

    Other work hits both alike. A variant that waits far more often is in its own way, which is
    part of its time, and then nothing is returned.
    """
    fewer, more = sorted(sum(len(pair[side].calm_turns or ()) for pair in pairs) for side in (0, 1))
    if fewer < _ALIKE_SHARE * more:
        return []
    rounds = []
    for baseline, candidate in pairs:
        old, new = _calm_times(baseline), _calm_times(candidate)
        # They alternate in the order of their set-ups, so each turn has two neighbours.
        steps = (0, 1 if was_set_up_first(candidate, baseline) else -1)
        rounds.append([old[t] / new[t + step] for t in old for step in steps if t + step in new])
    return list(filter(None, rounds))


def _calm_times(trial: Trial) -> dict[int, float]:
    calm = set(trial.calm_turns or ())
    return {turn: seconds for turn, seconds in time_by_turn(trial).items() if turn in calm}


def rounds_to_compare(
    baseline: Mapping[int, Trial], candidate: Mapping[int, Trial], allow_for_load: bool = True
) -> list[int]:
    """The rounds that both took part in, without those in which other work hit all of a side.

    Such a round sets a lost time slice against a calm sample, or against another lost slice.
    It can be told only for calls that are short beside a slice, which are those that have a reach.
    """
    shared = sorted(baseline.keys() & candidate.keys())
    crowded = [n for n in shared if candidate[n].reach and is_crowded(candidate[n])]
    if not (allow_for_load and crowded):
        return shared
    ruined = set()
    for side in (baseline, candidate):
        best = {number: min(side[number].seconds) for number in shared}
        usual = median_low(best.values())
        ruined |= {n for n in crowded if best[n] >= _interrupted_from(usual, side[n].loops or 1)}
    left = [number for number in shared if number not in ruined]
    return left if len(left) >= _MIN_ROUNDS_LEFT else shared


def _interrupted_from(calm_s: float, loops: int) -> float:
    return max(calm_s * _INTERRUPTED_FACTOR, calm_s + _SHORTEST_SLICE_S / loops)


def round_speedup(baseline: Trial, candidate: Trial, allow_for_load: bool = True) -> float:
    """The median ratio of samples that were taken at about the same time."""
    find_ratios = _nearby_speedups if candidate.reach else turn_speedups
    return math.exp(median(map(math.log, find_ratios(baseline, candidate, allow_for_load))))


def _nearby_speedups(baseline: Trial, candidate: Trial, allow_for_load: bool) -> list[float]:
    """Sets each sample against all the other side's within reach, as Hodges and Lehmann do.

    An interrupted sample then costs only itself, and not also the good one of its turn.
    """
    trials = baseline, candidate
    old, new = map(time_by_turn, trials)
    if allow_for_load and any(map(is_crowded, trials)):
        quick_old, lost_old_s = _uninterrupted(baseline)
        quick_new, lost_new_s = _uninterrupted(candidate)
        spent_s = sum(sum(trial.seconds) * (trial.loops or 1) for trial in trials)
        if _waiting_explains((lost_old_s + lost_new_s) / spent_s, *trials):
            old, new = quick_old, quick_new
    reach = min(candidate.reach, len(candidate.turns))
    steps = range(-reach, reach + 1)
    ratios = [old[turn] / new[turn + step] for turn in old for step in steps if turn + step in new]
    return ratios or [min(old.values()) / min(new.values())]


def _uninterrupted(trial: Trial) -> tuple[dict[int, float], float]:
    """The times of the turns that have lost no time slice, and the seconds that the rest lost."""
    times, loops = time_by_turn(trial), trial.loops or 1
    best = min(times.values())
    limit = _interrupted_from(best, loops)
    lost_s = loops * sum(time - best for time in times.values() if time >= limit)
    return {turn: time for turn, time in times.items() if time < limit}, lost_s


def _waiting_explains(lost_share: float, baseline: Trial, candidate: Trial) -> bool:
    return lost_share <= _LOST_OVER_WAITING * max(baseline.waiting or 0, candidate.waiting or 0)


def turn_speedups(baseline: Trial, candidate: Trial, allow_for_load: bool = True) -> list[float]:
    """Baseline time / candidate time, for each turn of a round that counts.

    The two times of a turn are taken milliseconds apart, so a slow period of the machine cancels.
    """
    if allow_for_load and (calm := calm_speedups([(baseline, candidate)])):
        return calm[0]
    old, new = time_by_turn(baseline), time_by_turn(candidate)
    turns = list(old.keys() & new.keys())
    if allow_for_load and (is_crowded(baseline) or is_crowded(candidate)):
        # If most turns lose a time slice to other work, the median would be one of those.
        best_old, best_new = min(old[t] for t in turns), min(new[t] for t in turns)
        quick = [
            t for t in turns if max(old[t] / best_old, new[t] / best_new) < _INTERRUPTED_FACTOR
        ]
        old_loops, new_loops = baseline.loops or 1, candidate.loops or 1
        best = best_old * old_loops + best_new * new_loops
        spent = {t: old[t] * old_loops + new[t] * new_loops for t in turns}
        lost_share = sum(spent[t] - best for t in spent.keys() - set(quick)) / sum(spent.values())
        if _waiting_explains(lost_share, baseline, candidate):
            if not quick:
                return [best_old / best_new]
            turns = quick
    return [old[t] / new[t] for t in turns]


def was_set_up_first(candidate: Trial, baseline: Trial) -> bool:
    return (candidate.place or 0) < (baseline.place or 0)
