"""Finds the claims that a report can make about a run, with the rows that support each one."""

import itertools
from typing import Any, NamedTuple

import pandas as pd

from benchlib.results.leaders import Lead
from benchlib.results.run_data import RunData

_NO_WINNER = object()  # None can't mean that, because a variant may be called None


class Win(NamedTuple):
    """One case is faster than another. `row` is the case whose table row has that speed-up."""

    winner: int
    loser: int
    row: int


class Stretch(NamedTuple):
    """One variant is clearly the fastest at each of these neighbouring values of an axis."""

    cases: list[int]
    values: list[float]


class Split(NamedTuple):
    """A variant mostly wins at the value `best` of an axis, and mostly loses at `worst`."""

    axis: str
    best: Any
    worst: Any


def win_of(run: RunData, lead: Lead) -> Win | None:
    """Return the leader's win over the baseline.

    If the leader is the baseline, return its win over the next variant that it beats.
    """
    for loser in lead.beaten:
        if run.results[lead.best].baseline == loser:
            return Win(lead.best, loser, lead.best)
        if run.results[loser].baseline == lead.best:
            return Win(lead.best, loser, loser)
    return None


def winning_stretches(run: RunData, leads: list[Lead], axis: str) -> list[Stretch]:
    """Return the stretches of a numeric axis that each have one winner, if the winner changes.

    The `leads` must differ only in that axis.
    """
    cases, compared = run.manifest["cases"], run.manifest["settings"]["compare"]
    assert compared is not None

    def variant(case: int) -> Any:
        return cases[case][compared]

    def value(lead: Lead) -> Any:
        return cases[lead.best].get(axis)

    ordered = sorted((lead for lead in leads if type(value(lead)) in (int, float)), key=value)
    winners = {variant(lead.best) for lead in ordered if not lead.tied}

    def winner(lead: Lead) -> Any:
        """Return the clear winner, if it beat every variant that wins elsewhere.

        A variant that failed here does not count as beaten.
        """
        has_met_all = winners <= {variant(case) for case in (lead.best, *lead.beaten)}
        return variant(lead.best) if has_met_all and not lead.tied else _NO_WINNER

    stretches = []
    for who, group in itertools.groupby(ordered, winner):
        if who is not _NO_WINNER:
            wins = list(group)
            stretches.append(Stretch([lead.best for lead in wins], list(map(value, wins))))
    has_changed = len({variant(stretch.cases[0]) for stretch in stretches}) > 1
    return stretches if has_changed else []


def deciding_axis(rows: pd.DataFrame, axes: list[str]) -> Split | None:
    """Return the axis that best separates a variant's wins from its losses, if any does."""
    wins, losses = (rows["verdict"] == verdict for verdict in ("faster", "slower"))
    score = wins.astype(int) - losses.astype(int)
    splits = []
    for axis in axes:
        means = score.groupby(rows[axis], sort=False).mean()
        if means.max() > 0 > means.min():
            # This is the variance that the axis explains, for each of its values after the first.
            # Without the divisor, an axis with a value for each case would always be chosen.
            explained = score.groupby(rows[axis]).transform("mean").var() / (len(means) - 1)
            is_numeric = pd.api.types.is_numeric_dtype(rows[axis])  # this breaks a tie
            splits.append(((explained, is_numeric), Split(axis, means.idxmax(), means.idxmin())))
    return max(splits, key=lambda pair: pair[0])[1] if splits else None


def highest(rows: pd.DataFrame, rate: pd.Series) -> list[Any]:
    """Return the index of the row with the highest rate, then those whose intervals overlap it.

    These rows were not timed in turns with each other, so only their intervals can be compared. A
    rate's interval follows from that of the row's time, to which it is inversely proportional.
    """
    low, high = (rate * rows["mean_s"] / rows[end] for end in ("high_s", "low_s"))
    first, *others = rate.sort_values(ascending=False, kind="stable").index
    return [first, *(index for index in others if not high[index] < low[first])]
