"""How much cases changed between two runs, once the machine's own change is allowed for.

All figures are natural logarithms. docs/comparing-runs.md gives the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, median

from scipy.special import stdtrit

from benchlib.analysis.stats import CROWDED
from benchlib.spec.records import Trial

_SLOPE, _SLOPE_DOUBT = 0.7, 0.4  # how a time follows the pace, until a case's rounds tell
_LEAST_SCATTER, _MOST_SCATTER = 0.01, 0.03
_UNGAUGED = math.log(2)
_BORROWED_ROUNDS = 4


@dataclass(frozen=True)
class Shift:
    value: float
    variance: float | None = None  # None with too few rounds
    freedom: float = 0.0
    doubt: float = 0.0  # the variance that the allowance for pace adds
    crowded: bool = False


@dataclass(frozen=True)
class Drift:
    """The new run's machine over the old one's. Without gauges, `pace` is None."""

    pace: float | None = None
    memory: float = 0.0


def _quartile(values: Sequence[float]) -> float:
    """Other work only ever adds time, so the quicker samples repeat best."""
    return math.log(sorted(values)[len(values) // 4])


def machine_drift(paces: Sequence[Sequence[float]], copies: Sequence[Sequence[float]]) -> Drift:
    """Each argument holds the old run's readings, then the new one's."""
    if not all(paces):
        return Drift()
    old, new = (fmean(map(math.log, readings)) for readings in paces)
    return Drift(new - old, _quartile(copies[1]) - _quartile(copies[0]) if all(copies) else 0.0)


def shift(old: Sequence[Trial], new: Sequence[Trial], gauged: bool) -> Shift:
    calm = [[t for t in side if (t.waiting or 0) < CROWDED] for side in (old, new)]
    crowded = any(
        len(kept) < min(2, len(side)) for kept, side in zip(calm, (old, new), strict=True)
    )
    sides = [old, new] if crowded else calm
    times = [[_quartile(trial.seconds) for trial in side] for side in sides]
    doubt = 0.0
    if gauged and all(trial.pace_s for side in sides for trial in side):
        paces = [[math.log(trial.pace_s or 1) for trial in side] for side in sides]
        slope, variance = _slope(paces, times)
        doubt = variance * (fmean(paces[1]) - fmean(paces[0])) ** 2
        times = [
            [y - slope * x for x, y in zip(xs, ys, strict=True)]
            for xs, ys in zip(paces, times, strict=True)
        ]
    if min(map(len, times)) < 2:
        return Shift(fmean(times[1]) - fmean(times[0]), crowded=crowded)
    (before, a, m), (after, b, n) = map(_trimmed, times)
    freedom = (a + b) ** 2 / (a * a / m + b * b / n) if a + b else m + n
    return Shift(after - before, a + b, freedom, doubt, crowded)


def _slope(paces: list[list[float]], times: list[list[float]]) -> tuple[float, float]:
    """From within each run, so that no real change passes for the machine's. With its variance."""
    xx = xy = yy = 0.0
    for xs, ys in zip(paces, times, strict=True):
        mean_x, mean_y = fmean(xs), fmean(ys)
        for x, y in zip(xs, ys, strict=True):
            xx += (x - mean_x) ** 2
            xy += (x - mean_x) * (y - mean_y)
            yy += (y - mean_y) ** 2
    freedom = sum(map(len, paces)) - 3
    if freedom < 1 or xx < 1e-12:
        return _SLOPE, _SLOPE_DOUBT**2
    noise = max((yy - xy * xy / xx) / freedom, 1e-6)
    # The pace itself is read with an error of a few percent, which a flat slope would only mirror.
    signal = max(0.0, xx - 0.03**2 * (freedom + 1)) / noise
    weight = signal + _SLOPE_DOUBT**-2
    return (signal * xy / xx + _SLOPE / _SLOPE_DOUBT**2) / weight, 1 / weight


def _trimmed(values: list[float]) -> tuple[float, float, int]:
    """Yuen's 20% trimmed mean, its variance and its degrees of freedom."""
    cut, ordered = len(values) // 5, sorted(values)
    kept = ordered[cut : len(ordered) - cut]
    clipped = kept + [kept[0], kept[-1]] * cut
    centre = fmean(clipped)
    squares = sum((value - centre) ** 2 for value in clipped)
    return fmean(kept), squares / (len(kept) * (len(kept) - 1)), len(kept) - 1


@cache
def _quantile(freedom: int, cases: int) -> float:
    return float(stdtrit(freedom, 1 - 0.025 / cases))


def intervals(
    shifts: Sequence[Shift], drift: Drift, same_machine: bool, cases: int
) -> list[tuple[float, float] | None]:
    """Bounds that hold for that many cases at once, 95 times in 100."""
    known = [found for found in shifts if found.variance is not None]
    if not known:
        return [None] * len(shifts)
    common = median(found.value for found in known)
    usual = median(found.variance or 0 for found in known)
    spread = 1.4826 * median(abs(found.value - common) for found in known)
    # What sets whole runs apart, case by case. Capped, or many real changes would hide each other.
    scatter = min(max(spread**2 - usual, _LEAST_SCATTER**2), _MOST_SCATTER**2)
    if drift.pace is None:
        # With no gauge, whatever the cases share may be the machine's doing.
        explicable = max(-_UNGAUGED, min(_UNGAUGED, common)) if same_machine else 0.0
    else:
        explicable = drift.memory
    borrowed = min(_BORROWED_ROUNDS, len(known) - 1)

    def bounds(found: Shift) -> tuple[float, float] | None:
        if found.variance is None:
            return None
        # A few rounds may agree by luck, so a variance below the usual one is drawn towards it.
        pooled = (found.freedom * found.variance + borrowed * usual) / (found.freedom + borrowed)
        variance = max(pooled, found.variance) + found.doubt + scatter
        margin = _quantile(max(1, int(found.freedom + borrowed)), cases) * math.sqrt(variance)
        return found.value - margin - max(explicable, 0), found.value + margin - min(explicable, 0)

    return list(map(bounds, shifts))
