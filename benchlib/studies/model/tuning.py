"""Tries changes to a model one by one, combines the best, and confirms them in a new run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from benchlib import api
from benchlib.files import subrun_settings
from benchlib.run import Run
from benchlib.spec.cases import grid
from benchlib.studies.model import combining
from benchlib.studies.model.advice import Tuning, outcomes
from benchlib.studies.model.changes import UNCHANGED, threads_of, with_threads
from benchlib.studies.model.search import Search
from benchlib.timing.fork_safety import system_can_fork
from benchlib.timing.planner import MIN_ROUNDS

# Changes run in separate processes, whose turns are longer, so a round needs this much time.
_MIN_ROUND_S = 0.1
# A round's set-up takes seconds, so each round times this many calls, for at most _MAX_ROUND_S.
_CALLS_PER_ROUND = 8
_MAX_ROUND_S = 0.5


def tune(
    setup: Callable[[str], Any],
    changes: list[str],
    settings: Mapping[str, Any],
    rounds: int,
    search: Search,
    call_s: float = 0.0,
    thread_counts: Sequence[int] = (),
) -> Tuning:
    """Find the changes that make the model fastest, and confirm them in a new run.

    `setup` takes the argument `changes`, and builds its workload with `search`. Each trial has
    `rounds` rounds, and the confirmation twice as many. `call_s` is the approximate time of one
    call of the unchanged model. The best recipes and the unchanged model are each confirmed with
    their best thread count from `thread_counts`.
    """
    round_s = min(max(_MIN_ROUND_S, _CALLS_PER_ROUND * call_s), _MAX_ROUND_S)

    def compare(name: str, variants: list[str], rounds: int, **more: Any) -> Run:
        """Time the variants in a run of their own, with the first as the baseline."""
        # The allocator's settings affect a whole process, so each variant gets its own. That is
        # too slow without forks, where it would start Python for every change and round.
        options = subrun_settings(
            settings, name, rounds=rounds, seconds=round_s * rounds, apart=system_can_fork(), **more
        )
        cases = grid(changes=list(dict.fromkeys(variants)))
        return api.measure(setup, cases, compare="changes", **options)

    trials = compare("trials", [UNCHANGED, *changes], rounds)
    table = latest = outcomes(trials)

    # A mismatch is not timed, but the plot should show the speed-up that a larger budget allows.
    too_lossy = list(table["changes"][(table["status"] == "mismatch") & table["is_over_budget"]])
    over_budget = None
    if too_lossy:
        over_budget = compare("over_budget", [UNCHANGED, *too_lossy], rounds, check=False)

    combinations = None
    contenders = [name for rows in _all_and_lossless(table) for name in combining.contenders(rows)]
    if not set(contenders) <= set(changes):
        combinations = compare("combinations", [UNCHANGED, *contenders], rounds)
        latest = outcomes(combinations)

    chosen = [name for rows in _all_and_lossless(latest) if (name := combining.best(rows))]

    # A recipe that is only a thread count is itself the best unchanged setting.
    baseline, by_threads = UNCHANGED, None
    recipes = [name for each in chosen if (name := with_threads(each, None)) != UNCHANGED]
    counts = {*thread_counts, *map(threads_of, changes)} - {None, settings.get("threads")}
    if recipes and counts:
        variants = [
            with_threads(name, count)
            for name in (UNCHANGED, *recipes)
            for count in (None, *sorted(filter(None, counts)))
        ]
        by_threads = compare("threads", variants, max(MIN_ROUNDS, rounds // 2))
        best = functools.partial(combining.with_best_threads, outcomes(by_threads))
        baseline, chosen = best(UNCHANGED), list(map(best, recipes))

    confirmation = compare("confirmation", [baseline, *chosen], 2 * rounds) if chosen else None
    further = [run for run in (combinations, by_threads) if run]
    return Tuning.of(trials, over_budget, further, confirmation, search)


def _all_and_lossless(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    return table, table[table["lossless"]]
