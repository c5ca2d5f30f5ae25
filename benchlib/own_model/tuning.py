"""Tries changes to a model one by one, and confirms the winners on fresh rounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

from benchlib import api
from benchlib.own_model.changes import SEPARATOR, UNCHANGED, recipe
from benchlib.own_model.profiling import subrun_settings
from benchlib.report import units
from benchlib.report.phrases import speedup
from benchlib.report.sections import Section
from benchlib.results import Run
from benchlib.timing.spec.cases import grid
from benchlib.timing.spec.records import FAILURES

# An inconclusive speed-up of this size is still worth the rounds of a confirmation.
_PROMISING_SPEEDUP = 1.05
# Changes run in separate processes, whose turns are longer, so a round needs this much time.
_ROUND_S = 0.1
_RANKING_COLUMNS = [
    *("changes", "speedup", "speedup_low", "speedup_high", "verdict", "median_s"),
    *("relative_error", "one_off_s", "break_even_calls", "page_faults", "reason"),
]


@dataclass(frozen=True)
class Tuning:
    """The outcome of `tune`.

    `trials` has each change alone. `tried` is the row of the last confirmation, if there was one,
    and `winner` is that row if it came out faster.
    """

    trials: Run
    tried: pd.Series | None

    @property
    def winner(self) -> pd.Series | None:
        return self.tried if self.tried is not None and self.tried["verdict"] == "faster" else None

    def ranking(self) -> pd.DataFrame:
        """`one_off_s` is what a change adds to the first call."""
        table = self.trials.table().reindex(
            columns=[*_RANKING_COLUMNS, "first_call_s", "compile_s"]
        )
        first = table["first_call_s"] - table["median_s"]
        table["one_off_s"] = table["compile_s"].fillna((first - first[0]).clip(lower=0))
        ranked = table[_RANKING_COLUMNS].sort_values("speedup", ascending=False, kind="stable")
        return ranked.rename(columns={"page_faults": "page faults a call"})

    def sentences(self, case: str) -> list[str]:
        rows = self.trials.table()
        if rows["status"][0] != "ok":
            return [f"No change could be tried on {case}. {rows['reason'][0]}"]
        if (best := self.winner) is not None:
            # This is the trial's compile time, because the confirmation found torch's cache warm.
            cost = rows["compile_s"].max() if pd.notna(best.get("compile_s")) else None
            compiling = f", after {units.duration(cost)} of compiling" if pd.notna(cost) else ""
            return [
                f"For {case}, {best['changes']} is {speedup(best)}, confirmed on fresh rounds"
                f"{compiling}. The outputs' largest relative error is {best['relative_error']:.1g}."
            ]
        if self.tried is not None and self.tried["status"] != "ok":
            return [f"{self.tried['changes']} could not be confirmed. {self.tried['reason']}"]
        timed = rows[1:].dropna(subset="speedup")
        sentences = [
            f"Nothing helps {case}, of the changes timed: {', '.join(timed['changes'])}."
            if len(timed)
            else f"No change could be timed on {case}."
        ]
        if failed := ", ".join(rows["changes"][rows["status"].isin(FAILURES)]):
            sentences.append(f"These failed, for the reasons in the table of trials: {failed}.")
        if self.tried is not None and pd.notna(self.tried["speedup"]):
            sentences.append(
                f"On fresh rounds, {self.tried['changes']} gave: {speedup(self.tried)}."
            )
        elif (highest := timed["speedup_high"].max()) > _PROMISING_SPEEDUP:
            sentences.append(
                f"A gain of up to {highest:.2f}x may hide in the noise; raise trial_rounds."
            )
        return sentences

    def recipe(self, mode: str, device: str) -> Section | None:
        if (best := self.winner) is None:
            return None
        code = recipe(best["changes"], mode, device)
        lead = "<p>Run these lines once, after building <code>model</code>:</p>"
        return Section(f'{lead}<pre class="benchlib-recipe">{escape(code)}</pre>', code)


def winners(table: pd.DataFrame) -> list[str]:
    """The changes worth combining, the best first, with one thread count at most."""
    rows = table[(table["verdict"] == "faster") | (table["speedup"] >= _PROMISING_SPEEDUP)]
    best_of_kind: dict[str, str] = {}
    for name in rows.sort_values("speedup", ascending=False)["changes"]:
        best_of_kind.setdefault(name.partition("=")[0], name)
    return list(best_of_kind.values())


def tune(
    setup: Callable[[str], Any], changes: list[str], settings: Mapping[str, Any], rounds: int
) -> Tuning:
    """`setup` takes `changes`. The confirmation has twice the `rounds` of a trial."""

    def against_unchanged(name: str, variants: list[str], rounds: int) -> Run:
        # The allocator's settings hold for a whole process, and no check would see them.
        options = subrun_settings(
            settings, name, rounds=rounds, seconds=_ROUND_S * rounds, apart=True
        )
        cases = grid(changes=[UNCHANGED, *variants])
        return api.measure(setup, cases, compare="changes", **options)

    trials = against_unchanged("trials", changes, rounds)
    table = trials.table()
    if not (chosen := winners(table)):
        return Tuning(trials, None)
    tried = against_unchanged("confirmation", [SEPARATOR.join(chosen)], 2 * rounds).table().iloc[1]
    best_alone = table.set_index("changes").loc[chosen[0]]
    falls_behind = tried["verdict"] != "faster" or tried["speedup_high"] < best_alone["speedup_low"]
    if len(chosen) > 1 and falls_behind:  # the best single change may still hold up
        tried = against_unchanged("confirmation-best_alone", chosen[:1], 2 * rounds).table().iloc[1]
    return Tuning(trials, tried)
