"""Finds cases whose median hides their cost, because a few calls are much slower than the rest."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from benchlib.timing.analysis import pairing, stats
from benchlib.timing.spec.records import Trial

# A busy neighbour on the same core slows a sample by less than this factor.
_SLOW_SAMPLE_FACTOR = 2
# Slow samples matter if they add this share to the cost, beyond what waiting for a core explains.
_SMALLEST_EXCESS = 0.15
# The machine can stall in one or two rounds, but seldom in this share of them.
_SHARE_OF_ROUNDS = 1 / 3
_MIN_ROUNDS = 2
# Means are noisier than medians, so they contradict "same" only from this factor on.
_CONTRADICTS_SAME = 1.1


def _excess(trial: Trial) -> float:
    """What slow samples add to a round's time, as a share of what its median accounts for."""
    typical, total = median(trial.seconds), sum(trial.seconds)
    added = sum(s - typical for s in trial.seconds if s > _SLOW_SAMPLE_FACTOR * typical)
    # Only the longest wait of any thread is known, and each thread's wait can hold up a call.
    waited = (trial.waiting or 0) * (trial.active_threads or 1) * total
    return (added - waited) / (typical * len(trial.seconds))


def has_slow_calls(trials: Sequence[Trial]) -> bool:
    excesses = [_excess(trial) for trial in trials]
    rounds = sum(excess > _SMALLEST_EXCESS for excess in excesses)
    is_repeated = rounds >= max(_MIN_ROUNDS, _SHARE_OF_ROUNDS * len(trials))
    return is_repeated and fmean(excesses) > _SMALLEST_EXCESS


def contradicting_speedup(
    verdict: stats.Verdict, baseline: Mapping[int, Trial], candidate: Mapping[int, Trial]
) -> float | None:
    """The ratio of the mean times, if it contradicts the verdict by more than noise explains.

    That takes slow calls on one side, or a gap between the two ratios that repeats across rounds.
    """
    pairs = [(baseline[number], candidate[number]) for number in baseline.keys() & candidate.keys()]
    means = [(fmean(old.seconds), fmean(new.seconds)) for old, new in pairs]
    of_means = sum(old for old, _ in means) / sum(new for _, new in means)
    is_contradicted = {
        "faster": of_means < 1,
        "slower": of_means > 1,
        "same": abs(math.log(of_means)) > math.log(_CONTRADICTS_SAME),
    }.get(verdict, False)
    if not is_contradicted:
        return None
    if any(has_slow_calls(side) for side in zip(*pairs, strict=True)):
        return of_means
    gaps = [
        old / new / pairing.round_speedup(*p) for (old, new), p in zip(means, pairs, strict=True)
    ]
    is_repeated = stats.verdict(stats.mean_over_rounds(gaps)) in ("faster", "slower")
    return of_means if is_repeated else None
