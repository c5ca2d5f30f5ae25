"""Estimates and verdicts. The round is the unit: samples in one process share its luck."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median

from scipy.special import stdtrit

from benchlib.spec.records import Trial

NOISE = 1.01  # a smaller change is never called one
SAME = 1.02  # an interval inside this factor of 1 means "same"
DRIFTING = 1.05
CROWDED = 0.1  # the share of a round for which a thread waited for a core
_INTERRUPTED = 1.5
_ROUNDS_AN_ORDER = 3


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval. One round gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


@cache
def _t_quantile(rounds: int) -> float:
    return float(stdtrit(rounds - 1, 0.975))


def over_rounds(values: Sequence[float]) -> Estimate:
    """The geometric mean of one positive value a round, with a t interval on the log scale."""
    logs = [math.log(value) for value in values]
    centre, count = fmean(logs), len(logs)
    if count < 2:
        return Estimate(math.exp(centre))
    variance = sum((value - centre) ** 2 for value in logs) / (count - 1)
    margin = _t_quantile(count) * math.sqrt(variance / count)
    return Estimate(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def _turn_times(trial: Trial) -> dict[int, float]:
    samples = defaultdict(list)
    for turn, seconds in zip(trial.turns, trial.seconds, strict=True):
        samples[turn].append(seconds)
    return {turn: median(times) for turn, times in samples.items()}


def round_speedup(baseline: Trial, candidate: Trial) -> float:
    """The median ratio of neighbouring turns, in which slow spells of the machine cancel."""
    before, after = _turn_times(baseline), _turn_times(candidate)
    turns = list(before.keys() & after.keys())
    if max(baseline.waiting or 0, candidate.waiting or 0) >= CROWDED:
        # Where most turns lose a time slice to other work, the median would be one of those.
        least = [min(times[t] for t in turns) for times in (before, after)]
        turns = [t for t in turns if max(before[t] / least[0], after[t] / least[1]) < _INTERRUPTED]
        if not turns:
            return least[0] / least[1]
    return math.exp(median(math.log(before[t] / after[t]) for t in turns))


def over_orders(values: Sequence[float], orders: Sequence[bool]) -> Estimate:
    """Like `over_rounds`, for rounds of two kinds, whose difference is no noise and cancels."""
    pairs = list(zip(values, orders, strict=True))
    kinds = [[math.log(v) for v, order in pairs if order == kind] for kind in (False, True)]
    if min(map(len, kinds)) < _ROUNDS_AN_ORDER:
        return over_rounds(values)
    means = [fmean(logs) for logs in kinds]
    squares = sum((v - mean) ** 2 for logs, mean in zip(kinds, means, strict=True) for v in logs)
    variance = squares / (len(values) - 2) * sum(1 / len(logs) for logs in kinds) / 4
    centre, margin = fmean(means), _t_quantile(len(values) - 1) * math.sqrt(variance)
    return Estimate(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin))


def came_first(baseline: Trial, candidate: Trial) -> bool:
    """Whether the candidate was set up first, which changes what the caches keep of its data."""
    return (candidate.place or 0) < (baseline.place or 0)


def speedup(baseline: Mapping[int, Trial], candidate: Mapping[int, Trial]) -> Estimate | None:
    """From the rounds, given by number, in which both took turns."""
    pairs = [(baseline[n], candidate[n]) for n in sorted(baseline.keys() & candidate.keys())]
    ratios = [round_speedup(*pair) for pair in pairs]
    return over_orders(ratios, [came_first(*pair) for pair in pairs]) if pairs else None


def verdict(ratio: Estimate) -> str:
    if ratio.low is None or ratio.high is None:
        return "inconclusive"
    if ratio.low > 1 and ratio.value >= NOISE:
        return "faster"
    if ratio.high < 1 and ratio.value <= 1 / NOISE:
        return "slower"
    return "same" if ratio.low >= 1 / SAME and ratio.high <= SAME else "inconclusive"


def trend(trials: Sequence[Trial]) -> int:
    """+1 or -1 if round after round ends clearly slower, or faster, than it began."""
    ratios = [
        median(trial.seconds[-third:]) / median(trial.seconds[:third])
        for trial in trials
        if (third := len(trial.seconds) // 3)
    ]
    if len(ratios) < 3:
        return 0
    change = over_rounds(ratios)
    rises = change.value > DRIFTING and (change.low or 0) > NOISE
    falls = change.value < 1 / DRIFTING and (change.high or math.inf) < 1 / NOISE
    return rises - falls
