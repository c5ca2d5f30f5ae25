"""Finds times that keep rising or falling within the rounds."""

from collections.abc import Iterable, Sequence
from statistics import median

from benchlib.timing.stats.costs import Trials
from benchlib.timing.stats.estimate import ratio_of_totals
from benchlib.timing.stats.verdicts import verdict

# A smaller change from the start of a round to its end is not worth a warning.
_SMALLEST_TREND = 0.08
_MIN_ROUNDS = 3


def time_trend(trials: Trials) -> int:
    """+1 if the rounds clearly end slower than they begin, −1 if faster, and otherwise 0.

    A round's first sample is left out, since it finds the caches as other set-ups have left them.
    """
    return _trend(trial.seconds[1:] for trial in trials.values()) or 0


def has_steady_speedup(baseline: Trials, candidate: Trials) -> bool:
    """Whether there are enough turns to tell, and the ratio within a turn shows no trend."""
    rounds = []
    for number in baseline.keys() & candidate.keys():
        old, new = (
            dict(zip(trial.turns, trial.seconds, strict=True))
            for trial in (baseline[number], candidate[number])
        )
        rounds.append([old[turn] / new[turn] for turn in old if turn in new])
    return _trend(rounds) == 0


def _trend(rounds: Iterable[Sequence[float]]) -> int | None:
    """Sets the median of each round's last third against that of its first third."""
    ends = [
        (median(values[-third:]), median(values[:third]))
        for values in rounds
        if (third := len(values) // 3)
    ]
    if len(ends) < _MIN_ROUNDS:
        return None
    last_over_first = ratio_of_totals(ends).estimate()
    return {"faster": 1, "slower": -1}.get(verdict(last_over_first, _SMALLEST_TREND), 0)
