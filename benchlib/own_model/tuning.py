"""Tries changes to a model one by one, combines the best, and confirms them on fresh rounds."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from benchlib import api
from benchlib.files import subrun_settings
from benchlib.own_model import combining
from benchlib.own_model.advice import Tuning, outcomes
from benchlib.own_model.changes import UNCHANGED
from benchlib.own_model.search import Search
from benchlib.run import Run
from benchlib.spec.cases import grid
from benchlib.timing.fork_safety import system_can_fork

# Changes run in separate processes, whose turns are longer, so a round needs this much time.
_MIN_ROUND_S = 0.1
# Setting a round up takes seconds, so it may as well hold this many calls, up to the longest time.
_CALLS_PER_ROUND = 8
_MAX_ROUND_S = 0.5


def tune(
    setup: Callable[[str], Any],
    changes: list[str],
    settings: Mapping[str, Any],
    rounds: int,
    search: Search,
    call_s: float = 0.0,
) -> Tuning:
    """`setup` takes `changes`. The confirmation has twice the `rounds` of a trial.

    `search` is the one behind `setup`, and `call_s` about what the unchanged model takes.
    """
    round_s = min(max(_MIN_ROUND_S, _CALLS_PER_ROUND * call_s), _MAX_ROUND_S)

    def against_unchanged(name: str, variants: list[str], rounds: int, **more: Any) -> Run:
        # The allocator's settings hold for a whole process, so they can be tried only apart.
        # Without forks, that would start a new Python for every change and round.
        options = subrun_settings(
            settings, name, rounds=rounds, seconds=round_s * rounds, apart=system_can_fork(), **more
        )
        cases = grid(changes=[UNCHANGED, *dict.fromkeys(variants)])
        return api.measure(setup, cases, compare="changes", **options)

    trials = against_unchanged("trials", changes, rounds)
    table = latest = outcomes(trials)

    # A mismatch gets no time, but the plot should show what a larger budget would buy.
    too_lossy = list(table["changes"][(table["status"] == "mismatch") & table["is_over_budget"]])
    over_budget = None
    if too_lossy:
        over_budget = against_unchanged("over_budget", too_lossy, rounds, check=False)

    combinations = None
    contenders = [name for rows in _all_and_lossless(table) for name in combining.contenders(rows)]
    if not set(contenders) <= set(changes):
        combinations = against_unchanged("combinations", contenders, rounds)
        latest = outcomes(combinations)

    chosen = [name for rows in _all_and_lossless(latest) if (name := combining.best(rows))]
    confirmation = against_unchanged("confirmation", chosen, 2 * rounds) if chosen else None
    return Tuning.of(trials, over_budget, combinations, confirmation, search)


def _all_and_lossless(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return table, table[table["lossless"]]
