"""Decides when a measurement with `precision` or `margin` has enough rounds.

Each interim look at the results is another chance to stop wrongly, so both rules are stricter than
the reported interval. `tests/results/stats/test_stopping.py` simulates their error rates.
"""

import itertools
from collections.abc import Mapping

from benchlib.results.stats import estimate
from benchlib.results.stats.costs import Costs, Trials, costs
from benchlib.results.stats.verdicts import is_no_slower, verdict

# With `precision` and no `rounds`, the rounds of a comparison take at most this long.
PRECISION_TIMEOUT_S = 60.0
# The variance of fewer rounds than this is too often far below the true one.
MIN_PRECISION_ROUNDS = 12
# The first narrow interval is often narrow by chance, so this many in a row must be narrow.
_CONFIRMING_ROUNDS = 5
# A margin is judged after these numbers of rounds.
MARGIN_LOOKS = (8, 12, 18, 26, 38, 56, 84, 126, 190, 284, 426, 640)
# Stopping early requires a much higher confidence level, as in the Haybittle–Peto rule. The final
# verdict can then use the ordinary 95% interval, and a change exactly at the margin still passes in
# under 5% of runs.
_LOOK_MISS_RATE = 0.003


def cases_with_enough(
    trials: Mapping[int, Trials],
    baseline: int | None,
    precision: float | None,
    margin: float | None,
) -> set[int]:
    """Return the cases of a group that meet the targets for precision and margin.

    The targets apply to the speed-ups, or to the times if there is no baseline.
    """

    def is_due(case: int) -> bool:
        """Return whether to look at the case's results after this round."""
        rounds = len(trials[case])
        if margin is not None:
            return rounds in MARGIN_LOOKS or (baseline is None and rounds > MARGIN_LOOKS[0])
        # Look less often as the rounds add up, since each look takes longer.
        return rounds % (1 + rounds // 50) == 0

    due = [case for case in trials if case != baseline and is_due(case)]
    if not due:
        return set()
    old = None if baseline is None else costs(trials[baseline])
    enough = set()
    for case in due:
        new = costs(trials[case])
        if precision is not None and not is_precise(old, new, precision):
            continue
        if margin is None or old is None or is_decided(old, new, margin):
            enough.add(case)
    return enough


def is_precise(baseline: Costs | None, candidate: Costs, precision: float) -> bool:
    """Return whether the interval has been narrow enough for the last few rounds.

    Only the interval's width is used, and never its position.
    """

    def half_width(rounds: int) -> float:
        first = dict(itertools.islice(candidate.items(), rounds))
        ratio = estimate.time(first) if baseline is None else estimate.speedup(baseline, first)
        if ratio is None:
            return float("inf")
        # More rounds can't reduce the interval's fixed part. Ignore it if it exceeds the target.
        if ratio.least_half_width > precision:
            ratio = ratio._replace(fixed_luck=0)
        return ratio.estimate().half_width

    rounds = len(candidate)
    last_few = range(rounds, rounds - _CONFIRMING_ROUNDS, -1)
    return rounds >= MIN_PRECISION_ROUNDS and all(half_width(n) <= precision for n in last_few)


def is_decided(baseline: Costs, candidate: Costs, margin: float) -> bool:
    """Return whether a slowdown beyond the margin is either ruled out or certain."""
    if (ratio := estimate.speedup(baseline, candidate)) is None:
        return False
    speedup = ratio.estimate(_LOOK_MISS_RATE)
    return is_no_slower(speedup, margin) or verdict(speedup, margin) == "slower"
