"""Finds the batch size and thread count that serve the most examples within a budget."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchlib import api, units
from benchlib.calls.durations import LONG_CALL_S
from benchlib.files import subrun_settings
from benchlib.report.columns import interval_ends
from benchlib.report.phrases import throughput
from benchlib.results.stats.tails import calls_needed
from benchlib.spec.cases import grid
from benchlib.studies.model import costs
from benchlib.studies.model.changes import UNCHANGED, threads_of, with_threads
from benchlib.timing.fork_safety import system_can_fork

# A set-up function with the keyword arguments `changes`, `batch` and `mode`.
Setup = Callable[..., Any]

# For measuring a percentile.
_MIN_SECONDS = 0.8
_ROUNDS = 6
# A batch size is skipped if the recipe's expected latency is over this many times the budget.
_SKIP_FACTOR = 2
_SHOWN = (
    "mode",
    "changes",
    "batch",
    "threads",
    "items_per_s",
    "items",
    "mean_s",
    "low_s",
    "high_s",
)


@dataclass(frozen=True)
class Budget:
    latency_s: float | None
    percentile: float  # of single calls, to which the latency applies
    memory: int | None

    def __bool__(self) -> bool:
        return bool(self.latency_s or self.memory)

    @property
    def column(self) -> str:
        return f"p{self.percentile:g}_s"

    def in_words(self) -> str:
        parts = []
        if self.latency_s:
            latency = units.duration(self.latency_s, trim=True)
            parts.append(f"a p{self.percentile:g} latency of {latency}")
        if self.memory:
            parts.append(f"a peak memory of {units.size(self.memory, trim=True)}")
        return " and ".join(parts)

    def may_fit(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return the rows that short measurements don't rule out, the highest throughput first."""
        if not rows.empty:
            rows = rows[rows["status"] == "ok"]
        if rows.empty:
            return rows
        if self.latency_s:
            rows = rows[rows["median_s"] <= self.latency_s]
        if self.memory:
            rows = rows[costs.total_bytes(rows) <= self.memory]
        return rows.sort_values("items_per_s", ascending=False)

    def is_kept_by(self, row: pd.Series) -> bool:
        """Return whether the percentile's whole confidence interval lies within the budget."""
        if row["status"] != "ok":
            return False
        _, upper_end = interval_ends(self.column)
        return not self.latency_s or row[upper_end] <= self.latency_s


@dataclass(frozen=True)
class Serving:
    """The best unchanged and tuned settings within the budget. Each is None if none meets it."""

    mode: str
    budget: Budget
    unchanged: pd.Series | None
    tuned: pd.Series | None
    attempts: pd.DataFrame
    on_gpu: bool
    lacks_memory_figures: bool = False

    @property
    def recipe(self) -> str | None:
        """The tuned setting's changes, with its thread count."""
        return None if self.tuned is None else self.tuned["setting_changes"]

    def sentence(self) -> str:
        if self.lacks_memory_figures:
            return (
                f"The memory budget for {self.mode} can't be checked, because peak memory was not "
                "measured. It is measured only on Linux and on CUDA."
            )
        opening = f"Within {self.budget.in_words()}"
        if self.tuned is None:
            if self.unchanged is None:
                return f"No measured setting of {self.mode} stays within {self.budget.in_words()}."
            return f"{opening}, unchanged {self.mode} reaches {self._setting(self.unchanged)}."
        text = f"{opening}, {self.mode} with {self.tuned['changes']} reaches"
        text += f" {self._setting(self.tuned)}."
        if self.unchanged is None:
            return f"{text} The unchanged model is not clearly within this budget in any setting."
        scale = self.tuned["batch"] / self.unchanged["batch"]
        gain, low, high = (scale * self.tuned[f"speedup{end}"] for end in ("", "_low", "_high"))
        return (
            f"{text} That is {units.ratio(gain)} the throughput of the unchanged model "
            f"{units.interval(units.ratio(low), units.ratio(high))}, which at best reaches "
            f"{self._setting(self.unchanged)}."
        )

    def _setting(self, row: pd.Series) -> str:
        text = f"{throughput(row, row['item_name'])} at {costs.case_in_words(row, self.on_gpu)}"
        text += f", with a mean latency of {units.duration(row['mean_s'])}"
        if self.budget.latency_s:
            tail = units.duration(row[self.budget.column])
            text += f" and a p{self.budget.percentile:g} of {tail}"
        return text


def attempts(served: Mapping[str, Serving]) -> pd.DataFrame | None:
    """Return a table of the settings whose percentile was measured, in the order tried."""
    tables = []
    for mode, each in served.items():
        tail = [each.budget.column, *interval_ends(each.budget.column)]
        shown = [*_SHOWN, *tail, "within budget", "status", "reason"]
        tables.append(each.attempts.assign(mode=mode).reindex(columns=shown))
    return pd.concat(tables, ignore_index=True) if tables else None


def serve(
    setup: Setup,
    plain: pd.DataFrame,
    budget: Budget,
    settings: Mapping[str, Any],
    winner: pd.Series | None = None,
) -> Serving:
    """Find the unchanged and the tuned setting with the highest throughput within the budget.

    `plain` has the unchanged model's rows for one mode, and `winner` is the tuner's best row.

    The most promising unchanged and tuned settings are timed in turns, for enough calls to estimate
    the percentile. A setting that misses the budget is replaced by the next, until both meet it.
    """
    mode, most_threads = plain["mode"].iloc[0], settings["threads"]
    on_gpu = settings.get("device", "cpu") != "cpu"
    if budget.memory and plain["peak_bytes"].isna().all():
        return Serving(mode, budget, None, None, pd.DataFrame(), on_gpu, lacks_memory_figures=True)

    # The remaining settings of each kind, the highest throughput first.
    queues = {"unchanged": budget.may_fit(plain.assign(changes=UNCHANGED))}
    if winner is not None and (recipe := with_threads(winner["changes"], None)) != UNCHANGED:
        tuned = _measure_recipe(setup, plain, budget, settings, recipe, winner["speedup"])
        queues["tuned"] = budget.may_fit(tuned)

    measured: list[pd.DataFrame] = []
    best: dict[str, pd.Series] = {}
    while heads := {kind: queue.iloc[0] for kind, queue in queues.items() if len(queue)}:
        chosen = pd.DataFrame(heads.values()).reset_index(drop=True)
        chosen["setting_changes"] = [
            with_threads(row.changes, None if row.threads == most_threads else row.threads)
            for row in chosen.itertuples()
        ]
        options = subrun_settings(settings, f"serving-{mode}-{len(measured) + 1}")
        rows = _measure_tails(setup, chosen, mode, budget, options)
        rows["within budget"] = [budget.is_kept_by(row) for _, row in rows.iterrows()]
        measured.append(rows)
        if rows["within budget"].all():
            best = {kind: rows.iloc[index] for index, kind in enumerate(heads)}
            break
        for kind, fits in zip(heads, rows["within budget"], strict=True):
            if not fits:
                queues[kind] = queues[kind][1:]

    table = pd.concat(measured, ignore_index=True) if measured else pd.DataFrame()
    return Serving(mode, budget, best.get("unchanged"), best.get("tuned"), table, on_gpu)


def _measure_recipe(
    setup: Setup,
    plain: pd.DataFrame,
    budget: Budget,
    settings: Mapping[str, Any],
    recipe: str,
    speedup: float,
) -> pd.DataFrame:
    """Time the recipe, and check its outputs, at each batch size and thread count."""
    expected_s = plain.groupby("batch")["mean_s"].min() / speedup
    batches = expected_s.index[expected_s <= _SKIP_FACTOR * (budget.latency_s or math.inf)].tolist()
    if not batches:
        return pd.DataFrame()
    most = settings["threads"]
    counts = plain["threads"].unique().tolist()
    variants = [with_threads(recipe, None if count == most else count) for count in counts]
    cases = grid(mode=plain["mode"].iloc[0], batch=batches, changes=[UNCHANGED, *variants])
    options = subrun_settings(settings, "settings", apart=system_can_fork(), rounds=3, seconds=0.6)
    run = api.measure(setup, cases, compare="changes", memory=bool(budget.memory), **options)
    rows = run.table().query("changes != @UNCHANGED")
    return rows.assign(
        threads=[threads_of(name) or most for name in rows["changes"]], changes=recipe
    )


def _measure_tails(
    setup: Setup, chosen: pd.DataFrame, mode: str, budget: Budget, options: dict[str, Any]
) -> pd.DataFrame:
    """Measure the chosen settings' percentile. Batch sizes differ, so outputs are not compared."""
    arguments = {
        f"{row.setting_changes}, batch {row.batch}": (row.setting_changes, int(row.batch))
        for row in chosen.itertuples()
    }

    def serving(setting: str) -> Any:
        changes, batch = arguments[setting]
        return setup(changes=changes, batch=batch, mode=mode)

    seconds = _MIN_SECONDS
    if budget.latency_s:
        # Time 2.5 times the minimum number of calls, or one slow call would decide the percentile.
        # Short calls need twice that time, because about half of them are not timed.
        slowest_s = chosen["mean_s"].max()
        reserve = 2.5 if slowest_s >= 2 * LONG_CALL_S else 5
        seconds = max(seconds, reserve * calls_needed(budget.percentile / 100) * slowest_s)
    options |= {"rounds": _ROUNDS, "seconds": seconds, "apart": system_can_fork(), "check": False}
    run = api.measure(serving, grid(setting=list(arguments)), compare="setting", **options)
    known = chosen[["changes", "setting_changes", "batch", "threads"]]
    return costs.with_tails(run, [budget.percentile]).assign(**known)
