"""How much cases changed between two runs, once the machine's own change is allowed for.

All figures are natural logarithms. docs/comparing-runs.md gives the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import stdtrit

from benchlib.analysis.stats import CROWDED
from benchlib.spec.records import Trial

_SLOPE, _SLOPE_DOUBT = 0.6, 0.4  # how times follow the pace, until the rounds tell
_SLOPE_SPREAD = 0.2  # between one case and the next
_CALM = math.log(1.25)  # a pace this near the machine's best
_SCATTER = 0.015  # what sets whole runs apart, case by case
_UNGAUGED = math.log(2)
_BORROWED_ROUNDS = 4
_SELDOM = 0.05

Array = Any
Sides = tuple[Sequence[Trial], Sequence[Trial]]  # a case's trials in the old run and the new


@dataclass(frozen=True)
class Shift:
    value: float
    bounds: tuple[float, float] | None  # None with too few rounds
    crowded: bool


@dataclass(frozen=True)
class Drift:
    """The new run's machine over the old one's. Without gauges, `pace` is None."""

    pace: float | None = None
    memory: float = 0.0


def _quick(values: Sequence[float], part: int) -> float:
    """Other work only ever adds time, so the quicker readings repeat best."""
    return math.log(sorted(values)[(len(values) - 1) // part])


def machine_drift(paces: Sequence[Sequence[float]], copies: Sequence[Sequence[float]]) -> Drift:
    """Each argument holds the old run's readings, then the new one's."""
    if not all(paces):
        return Drift()
    old, new = (fmean(map(math.log, readings)) for readings in paces)
    return Drift(new - old, _quick(copies[1], 4) - _quick(copies[0], 4) if all(copies) else 0.0)


def _uncrowded(sides: Sides) -> tuple[Sequence[Sequence[Trial]], bool]:
    """Less the rounds whose threads waited for cores; or all, and True, if too few are left."""
    kept = [[t for t in side if (t.waiting or 0) < CROWDED] for side in sides]
    crowded = any(len(some) < min(2, len(side)) for some, side in zip(kept, sides, strict=True))
    return sides if crowded else kept, crowded


class _Fit:
    """Each case's times as a line against the pace, with one level for each run.

    Slopes come from within the runs, so that no real change passes for the machine's.
    """

    def __init__(self, cell: Array, pace: Array, time: Array, weight: Array) -> None:
        """`cell` is twice a round's case, plus 1 in the new run."""
        case, totals = cell // 2, np.bincount(cell, weight)
        paces, times = (np.bincount(cell, weight * values) / totals for values in (pace, time))
        x, y = pace - paces[cell], time - times[cell]
        self.freedom = np.maximum(1, np.bincount(case) - 2 - pace.any())

        def noise(slopes: Array) -> Array:
            squares = np.bincount(case, weight * (y - slopes * x) ** 2)
            return np.maximum(squares / self.freedom, 1e-4)

        xx, xy = (np.bincount(case, weight * x * other) for other in (x, y))
        first = noise(_SLOPE)
        known = (xx / first).sum() + _SLOPE_DOUBT**-2
        usual = ((xy / first).sum() + _SLOPE / _SLOPE_DOUBT**2) / known
        spread, second = _SLOPE_SPREAD**2 + 1 / known, noise(usual)
        certainty = xx / second + 1 / spread
        slopes = (xy / second + usual / spread) / certainty

        self.noise = noise(slopes[case])
        leverage = np.maximum(1 - weight / totals[cell], 0.1)
        self.surprise = (y - slopes[case] * x) ** 2 / self.noise[case] / leverage
        self.per_noise = 1 / totals[::2] + 1 / totals[1::2]
        self.slopes, moved = slopes, paces[1::2] - paces[::2]
        self.change = times[1::2] - times[::2] - slopes * moved
        self.doubt = moved**2 / certainty


def _fitted(cases: list[Sequence[Sequence[Trial]]], gauged: bool) -> _Fit:
    cells = [side for sides in cases for side in sides]
    cell = np.repeat(np.arange(len(cells)), [len(side) for side in cells])
    time = np.array([_quick(trial.seconds, 10) for side in cells for trial in side])
    paces = [trial.pace_s for side in cells for trial in side]
    pace = np.log(np.array(paces)) if gauged and all(paces) else np.zeros(len(time))
    calm = pace < np.percentile(pace, 10) + _CALM
    fit = _Fit(cell, pace, time, np.ones(len(time)))
    # A slow machine is an erratic one too, so such rounds count as much less as they scatter more.
    for _ in range(2 * (not calm.all())):
        ratio = (fit.surprise[calm].mean() + 1e-9) / (fit.surprise[~calm].mean() + 1e-9)
        fit = _Fit(cell, pace, time, np.where(calm, 1, np.clip(ratio, 0.05, 1)))
    return fit


def shifts(cases: Sequence[Sides], drift: Drift, same_machine: bool, total: int) -> list[Shift]:
    """Each of the two bounds holds for `total` cases at once, 95 times in 100."""
    kept, crowded = zip(*map(_uncrowded, cases), strict=True)
    waits = [[(t.waiting or 0) >= CROWDED for side in sides for t in side] for sides in cases]
    # Other work would have met the other cases too. Where it did not, a case crowds itself.
    if np.median([fmean(some) for some in waits]) < _SELDOM:
        crowded = (False,) * len(cases)
    fit = _fitted(list(kept), drift.pace is not None)
    enough = np.array([min(map(len, sides)) > 1 for sides in kept])
    # A few rounds may agree by luck, so a variance below the usual one is drawn towards it.
    borrowed = min(_BORROWED_ROUNDS, max(0, enough.sum() - 1))
    usual = np.median(fit.noise[enough]) if enough.any() else 0.0
    pooled = (fit.freedom * fit.noise + borrowed * usual) / (fit.freedom + borrowed)
    variance = np.maximum(pooled, fit.noise) * fit.per_noise + fit.doubt + _SCATTER**2
    freedoms, which = np.unique(fit.freedom + borrowed, return_inverse=True)
    margin = stdtrit(freedoms, 1 - 0.05 / total)[which] * np.sqrt(variance)
    up, down = (_explicable(fit, drift, same_machine, sign) for sign in (1, -1))
    ends = zip(
        (fit.change - margin - up).tolist(), (fit.change + margin + down).tolist(), strict=True
    )
    return [
        Shift(value, bounds if known else None, waited)
        for value, bounds, known, waited in zip(
            fit.change.tolist(), ends, enough, crowded, strict=True
        )
    ]


def _explicable(fit: _Fit, drift: Drift, same_machine: bool, sign: int) -> Array:
    """How much more of a change in that direction may yet be the machine's doing."""
    shared = max(0.0, sign * float(np.median(fit.change)))
    if drift.pace is None:
        return min(shared, _UNGAUGED) * same_machine
    allowed = np.maximum(0, sign * fit.slopes * drift.pace)
    # Long calls follow the pace too, though readings between them are too few to show it.
    unseen = np.minimum(shared, sign * drift.pace - allowed)
    return np.maximum(0, np.maximum(sign * drift.memory - allowed, unseen))
