"""What a report may say of a run, as data. Each claim names the rows that bear it out."""

import itertools
from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd

from benchlib.results.leaders import Lead
from benchlib.results.run_data import RunData


class Win(NamedTuple):
    """One case is faster than another. `row` is the one whose speed-up in the table says so."""

    winner: int
    loser: int
    row: int


class Stretch(NamedTuple):
    """One variant is clearly the fastest at each of these neighbouring values of an axis."""

    cases: list[int]
    values: list[float]


class Region(NamedTuple):
    """All rows with these values of some axes have one verdict."""

    values: dict[str, Any]
    rows: list[int]


def win_of(run: RunData, lead: Lead) -> Win | None:
    """The leader against the baseline. If it is the baseline, against the next that it beats."""
    for loser in lead.beaten:
        if run.results[lead.best].baseline == loser:
            return Win(lead.best, loser, lead.best)
        if run.results[loser].baseline == lead.best:
            return Win(lead.best, loser, loser)
    return None


def course(run: RunData, leads: list[Lead], axis: str) -> list[Stretch]:
    """How the winner changes along a numeric axis, in leads that differ in that axis alone."""
    cases, compared = run.manifest["cases"], run.manifest["settings"]["compare"]
    assert compared is not None

    def variant(case: int) -> Any:
        return cases[case][compared]

    def value(lead: Lead) -> Any:
        return cases[lead.best].get(axis)

    ordered = sorted((lead for lead in leads if type(value(lead)) in (int, float)), key=value)
    winners = {variant(lead.best) for lead in ordered if not lead.tied}

    def winner(lead: Lead) -> Any:
        """A rival that has only failed here has not lost."""
        has_met_all = winners <= {variant(case) for case in (lead.best, *lead.beaten)}
        return (variant(lead.best),) if has_met_all and not lead.tied else None

    groups = [(who, list(own)) for who, own in itertools.groupby(ordered, winner) if who]
    if len({who for who, _ in groups}) < 2:
        return []
    return [Stretch([lead.best for lead in own], list(map(value, own))) for _, own in groups]


def regions(rows: pd.DataFrame, axes: list[str], verdict: str) -> list[Region]:
    """The largest groups first, each described by one or two axes and with a row of its own."""
    found: dict[tuple[tuple[str, Any], ...], list[int]] = defaultdict(list)
    for names in (*itertools.combinations(axes, 1), *itertools.combinations(axes, 2)):
        for index, *values in rows[list(names)].dropna().itertuples():
            found[tuple(zip(names, values, strict=True))].append(index)
    left = set(rows.index[rows["verdict"] == verdict])
    pure = [Region(dict(key), own) for key, own in found.items() if left.issuperset(own)]
    chosen = []
    while pure and left & set((best := max(pure, key=lambda r: len(left & set(r.rows)))).rows):
        chosen.append(best)
        left -= set(best.rows)
    return chosen


def highest(rows: pd.DataFrame, rate: pd.Series) -> list[Any]:
    """The row with the highest rate, then those whose intervals overlap its own.

    Such rows took no turns with each other. A rate is inversely proportional to the row's time.
    """
    low, high = (rate * rows["mean_s"] / rows[end] for end in ("high_s", "low_s"))
    first, *others = rate.sort_values(ascending=False, kind="stable").index
    return [first, *(index for index in others if not high[index] < low[first])]
