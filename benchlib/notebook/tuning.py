"""Tries changes to a model one by one, and confirms the winners on fresh rounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import pandas as pd

import benchlib
from benchlib.analysis.run import Run
from benchlib.notebook.phrases import speedup
from benchlib.notebook.profiling import beside
from benchlib.notebook.sections import Section
from benchlib.own_model.changes import JOINT, UNCHANGED, recipe
from benchlib.report import units
from benchlib.spec.records import FAILURES

_PROMISING = 1.05  # an unclear gain this large is worth the fresh rounds
_SHOWN = [
    *("changes", "speedup", "speedup_low", "speedup_high", "verdict", "median_s"),
    *("relative_error", "one_off_s", "break_even_calls", "page_faults", "reason"),
]


@dataclass(frozen=True)
class Tuning:
    """`winner` is the confirmed row, if any change was confirmed; `tried` is the last one tried."""

    trials: Run
    tried: pd.Series | None

    @property
    def winner(self) -> pd.Series | None:
        return self.tried if self.tried is not None and self.tried["verdict"] == "faster" else None

    def ranking(self) -> pd.DataFrame:
        """`one_off_s` is what a change adds to the first call."""
        table = self.trials.table().reindex(columns=[*_SHOWN, "first_call_s", "compile_s"])
        first = table["first_call_s"] - table["median_s"]
        table["one_off_s"] = table["compile_s"].fillna((first - first[0]).clip(lower=0))
        ranked = table[_SHOWN].sort_values("speedup", ascending=False, kind="stable")
        return ranked.rename(columns={"page_faults": "page faults a call"})

    def sentences(self, case: str) -> list[str]:
        rows = self.trials.table()
        if rows["status"][0] != "ok":
            return [f"No change could be tried on {case}. {rows['reason'][0]}"]
        if (best := self.winner) is not None:
            # The trial's, since the confirmation found torch's cache warm.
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
        elif (reach := timed["speedup_high"].max()) > _PROMISING:
            sentences.append(
                f"A gain of up to {reach:.2f}x may hide in the noise; raise trial_rounds."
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
    rows = table[(table["verdict"] == "faster") | (table["speedup"] >= _PROMISING)]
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
        options = beside(settings, name, rounds=rounds, seconds=0.1 * rounds, apart=True)
        cases = benchlib.grid(changes=[UNCHANGED, *variants])
        return benchlib.measure(setup, cases, compare="changes", **options)

    trials = against_unchanged("trials", changes, rounds)
    table = trials.table()
    if not (chosen := winners(table)):
        return Tuning(trials, None)
    tried = against_unchanged("confirmation", [JOINT.join(chosen)], 2 * rounds).table().iloc[1]
    alone = table.set_index("changes").loc[chosen[0]]
    if len(chosen) > 1 and (
        tried["verdict"] != "faster" or tried["speedup_high"] < alone["speedup_low"]
    ):
        tried = against_unchanged("confirmation-alone", chosen[:1], 2 * rounds).table().iloc[1]
    return Tuning(trials, tried)
