"""Chooses, from the table of trials, which changes and combinations get further rounds."""

import math
from collections.abc import Collection

import pandas as pd

from benchlib.studies.model.catalogue import BUILT_IN
from benchlib.studies.model.changes import SEPARATOR, split, with_threads
from benchlib.studies.model.search import can_combine

# An inconclusive speed-up of this size is still worth more rounds.
PROMISING_SPEEDUP = 1.05
# Combinations start from this many of the best changes, since the very best may exclude the rest.
_STARTS = 3
# Each further change in a recipe must seem to bring this much, or the shorter recipe wins.
_COST_OF_A_CHANGE = 1.01


def _promising(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["verdict"] == "faster") | (table["speedup"] >= PROMISING_SPEEDUP)]


def winners(table: pd.DataFrame) -> list[str]:
    """The changes worth combining, the best first, with one thread count at most."""
    rows = _promising(table)
    best_of_kind: dict[str, str] = {}
    for name in rows.sort_values("speedup", ascending=False)["changes"]:
        best_of_kind.setdefault(name.partition("=")[0], name)
    return list(best_of_kind.values())


def contenders(trials: pd.DataFrame) -> list[str]:
    """The best trial, and each combination that might beat it if its gains multiply."""
    if not (names := winners(trials)):
        return []
    rows = trials.set_index("changes")
    own = [name for name in names if not split(name).keys() & BUILT_IN.keys()]
    engines = [name for name in own if not rows["is_module"][name]]
    found = [names[0]]
    for start in names[:_STARTS]:
        members = _combination(start, names, engines)
        if len(members) > 1 and math.prod(rows["speedup"][members]) > rows["speedup"][names[0]]:
            found.append(SEPARATOR.join(members))
    by_parts = {frozenset(name.split(SEPARATOR)): name for name in reversed([*names, *found])}
    return list(dict.fromkeys(by_parts[frozenset(name.split(SEPARATOR))] for name in found))


def _combination(start: str, names: list[str], engines: Collection[str]) -> list[str]:
    members = [start]
    for name in names:
        parts, new = split(SEPARATOR.join(members)), split(name)
        if not parts.keys() & new.keys() and can_combine(parts | new, engines):
            members.append(name)
    return members


def best(table: pd.DataFrame) -> str | None:
    return _shortest_of_the_fastest(_promising(table))


def with_best_threads(table: pd.DataFrame, recipe: str) -> str:
    """The recipe, with the thread count at which it was fastest."""
    is_recipe = table["changes"].map(lambda name: with_threads(name, None)) == recipe
    return _shortest_of_the_fastest(table[is_recipe].dropna(subset="speedup")) or recipe


def _shortest_of_the_fastest(rows: pd.DataFrame) -> str | None:
    lengths = rows["changes"].map(lambda name: len(split(name))).astype(int)
    scores = rows["speedup"] / _COST_OF_A_CHANGE**lengths
    return None if rows.empty else rows["changes"][scores.idxmax()]
