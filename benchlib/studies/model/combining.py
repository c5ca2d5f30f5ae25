"""Chooses, from the table of trials, which changes and combinations get further rounds."""

import math
from collections.abc import Collection

import pandas as pd

from benchlib.studies.model.catalogue import BUILT_IN
from benchlib.studies.model.changes import SEPARATOR, split, with_threads
from benchlib.studies.model.search import can_combine

# An inconclusive speed-up of this size is still worth more rounds.
PROMISING_SPEEDUP = 1.05
# A combination is started from each of this many top changes, since the best may exclude the rest.
_STARTS = 3
# Each additional change in a recipe must give this speed-up, or the shorter recipe wins.
_COST_OF_A_CHANGE = 1.01


def _promising(table: pd.DataFrame) -> pd.DataFrame:
    return table[(table["verdict"] == "faster") | (table["speedup"] >= PROMISING_SPEEDUP)]


def winners(table: pd.DataFrame) -> list[str]:
    """Return the changes worth combining, the best first, with at most one thread count."""
    rows = _promising(table)
    best_of_kind: dict[str, str] = {}
    for name in rows.sort_values("speedup", ascending=False)["changes"]:
        best_of_kind.setdefault(name.partition("=")[0], name)
    return list(best_of_kind.values())


def contenders(trials: pd.DataFrame) -> list[str]:
    """Return the best trial, and a few combinations that may beat it.

    A combination's speed-up is predicted as the product of its members' speed-ups.
    """
    if not (names := winners(trials)):
        return []
    rows = trials.set_index("changes")
    users_changes = [name for name in names if not split(name).keys() & BUILT_IN.keys()]
    # Like compile and onnxruntime, these replace the module, so a recipe can have only one.
    engines = [name for name in users_changes if not rows["is_module"][name]]
    # The same changes in another order are one combination, which keeps its first name.
    first_names = {frozenset(name.split(SEPARATOR)): name for name in names}
    found = [names[0]]
    for start in names[:_STARTS]:
        members = _combination(start, names, engines)
        if len(members) > 1 and math.prod(rows["speedup"][members]) > rows["speedup"][names[0]]:
            name = SEPARATOR.join(members)
            found.append(first_names.setdefault(frozenset(name.split(SEPARATOR)), name))
    return list(dict.fromkeys(found))


def _combination(start: str, names: list[str], engines: Collection[str]) -> list[str]:
    """Return `start` and each of the `names` that can be combined with those before it."""
    members = [start]
    for name in names:
        parts, new = split(SEPARATOR.join(members)), split(name)
        if not parts.keys() & new.keys() and can_combine(parts | new, engines):
            members.append(name)
    return members


def best(table: pd.DataFrame) -> str | None:
    return _best_recipe(_promising(table))


def with_best_threads(table: pd.DataFrame, recipe: str) -> str:
    """Return the recipe with the thread count at which it was fastest."""
    is_recipe = table["changes"].map(lambda name: with_threads(name, None)) == recipe
    return _best_recipe(table[is_recipe].dropna(subset="speedup")) or recipe


def _best_recipe(rows: pd.DataFrame) -> str | None:
    """Return the fastest recipe, after a small penalty for each change in it."""
    lengths = rows["changes"].map(lambda name: len(split(name))).astype(int)
    scores = rows["speedup"] / _COST_OF_A_CHANGE**lengths
    return None if rows.empty else rows["changes"][scores.idxmax()]
