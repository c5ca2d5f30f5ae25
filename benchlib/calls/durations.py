"""Which calls count as long or slow, and two helpers for lists of times."""

from collections.abc import Sequence

# Cold caches and sleeping threads add a noticeable share only to calls that are shorter than this.
LONG_CALL_S = 0.02
# A call this slow is too expensive to repeat without need.
SLOW_CALL_S = 0.25
# A coarse clock can measure zero, which has no logarithm.
_SMALLEST_TIME_S = 1e-12


def rounded(seconds: float) -> float:
    """Round to six significant digits, which is enough and keeps the stored files small."""
    return max(float(f"{seconds:.6g}"), _SMALLEST_TIME_S)


def lower_quartile(times: Sequence[float]) -> float:
    """Return the lower quartile, which a burst of other work affects less than the median."""
    return sorted(times)[len(times) // 4]
