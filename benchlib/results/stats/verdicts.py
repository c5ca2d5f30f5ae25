"""Turns a speed-up's confidence interval into a verdict."""

from typing import Literal

from benchlib.results.stats.estimate import Estimate

Verdict = Literal["faster", "slower", "same", "inconclusive"]

# Without a margin, a change below 1% does not count, because memory layout can cause that much.
_SMALLEST_CHANGE = 0.01
# Without a margin, an interval within 2% of 1 rules out any change that matters.
_SAME_WITHIN = 0.02


def verdict(speedup: Estimate, margin: float | None = None) -> Verdict:
    """Return `faster` or `slower` if the interval lies beyond the margin, or `same` if within.

    Any other interval is `inconclusive`. The table uses no margin. The gate and `diff` pass the
    user's margin, such as 0.03.
    """
    if speedup.low is None or speedup.high is None:
        return "inconclusive"
    beyond = 1 + (margin or 0)
    within = 1 + (_SAME_WITHIN if margin is None else margin)
    matters = margin is not None or max(speedup.value, 1 / speedup.value) >= 1 + _SMALLEST_CHANGE
    if matters and speedup.low > beyond:
        return "faster"
    if matters and speedup.high < 1 / beyond:
        return "slower"
    if speedup.low >= 1 / within and speedup.high <= within:
        return "same"
    return "inconclusive"


def is_no_slower(speedup: Estimate, margin: float) -> bool:
    """Return whether the interval rules out a slowdown beyond the margin, as a gate requires."""
    return speedup.low is not None and speedup.low >= 1 / (1 + margin)
