"""Chooses the length of rounds that narrows an interval most for the time spent.

A round's result varies with its process (variance b), and with its samples (variance w / t, for t
timed seconds). If starting it costs c seconds, a given precision takes a time proportional to
(b + w / t) · (c + t), which is least at t = √(c · w / b). That follows Kalibera and Jones,
"Rigorous Benchmarking in Reasonable Time" (2013). It uses the results' spread, never their value.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, variance
from typing import NamedTuple

from benchlib.timing.spec.records import Trial
from benchlib.timing.spec.settings import MIN_PRECISION_ROUNDS

# Rounds begin at this length.
FIRST_ROUND_S = 0.02
# A later round is shorter than that only if it keeps this many samples, for its median.
_MIN_SAMPLES = 8
# A shorter round has too few samples even of a quick call. A longer one gains little.
_SHORTEST_S = 0.01
_LONGEST_S = 0.2
# Fewer rounds tell too little of the two variances.
_MIN_ROUNDS = 6
# b is a difference of two noisy estimates, so it is taken to be at least this share of their sum.
_MIN_PROCESS_SHARE = 0.2
# An interval reaches 2.2 standard errors to either side, and must be narrow some rounds early.
_ERRORS_IN_A_PRECISION = 3


class _Spread(NamedTuple):
    total: float  # the variance of a round's logarithm
    of_samples: float  # the part that its samples cause


def _log_times(trial: Trial) -> dict[int, float]:
    return dict(zip(trial.turns, map(math.log, trial.seconds), strict=True))


def _spread(trials: Mapping[int, Trial], baseline: Mapping[int, Trial] | None) -> _Spread | None:
    """The two halves of a round share their process, so only their samples set them apart."""
    halves = []
    for number, trial in trials.items():
        logs = _log_times(trial)
        if baseline is not None:
            others = _log_times(baseline[number]) if number in baseline else {}
            logs = {turn: logs[turn] - others[turn] for turn in logs if turn in others}
        if middle := len(values := list(logs.values())) // 2:
            halves.append((median(values[:middle]), median(values[middle:])))
    if len(halves) < _MIN_ROUNDS:
        return None
    return _Spread(variance(map(fmean, halves)), fmean((a - b) ** 2 for a, b in halves) / 4)


def best_round_s(
    cases: Sequence[Mapping[int, Trial]], round_s: float, start_s: float, precision: float
) -> float:
    """For the variant that is least precise. The baseline comes first, and trials are by round.

    `round_s` is the mean length of the rounds so far, and `start_s` the cost of starting one, both
    for one case.
    """
    first, *others = cases
    spreads = [_spread(other, first) for other in others] if others else [_spread(first, None)]
    worst = max(filter(None, spreads), default=None)
    if worst is None or not worst.total:
        return round_s
    of_process = max(worst.total - worst.of_samples, _MIN_PROCESS_SHARE * worst.total)
    best_s = math.sqrt(start_s * worst.of_samples * round_s / of_process)
    # Some rounds are taken in any case, and need be no longer than the precision calls for.
    allowed = MIN_PRECISION_ROUNDS * (precision / _ERRORS_IN_A_PRECISION) ** 2
    if allowed > of_process:
        best_s = min(best_s, worst.of_samples * round_s / (allowed - of_process))
    call_s = max(median(min(trial.seconds) for trial in case.values()) for case in cases if case)
    shortest_s = max(_SHORTEST_S, min(FIRST_ROUND_S, _MIN_SAMPLES * call_s))
    return max(shortest_s, min(_LONGEST_S, best_s))
