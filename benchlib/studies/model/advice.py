"""Presents the result of tuning: as sentences, as code to paste and as a table."""

from dataclasses import dataclass
from html import escape

import pandas as pd

from benchlib import units
from benchlib.report import sections
from benchlib.report.phrases import speedup
from benchlib.report.sections import Section
from benchlib.results.records import FAILURES
from benchlib.run import Run
from benchlib.studies.model.catalogue import BUILT_IN
from benchlib.studies.model.changes import UNCHANGED, split, threads_of, with_threads
from benchlib.studies.model.combining import PROMISING_SPEEDUP
from benchlib.studies.model.search import Search, is_lossy

_SPEEDUP_COLUMNS = ["speedup", "speedup_low", "speedup_high"]
_RANKING_COLUMNS = [
    "changes",
    *_SPEEDUP_COLUMNS,
    "verdict",
    "mean_s",
    "error",
    "cosine",
    "top_agreement",
    "relative_error",
    "one_off_s",
    "break_even_calls",
    "page_faults",
    "reason",
]
_MAX_UNFOLDED_LINES = 25
_CACHED = "it returns a cached result instead of computing the output"


def outcomes(run: Run) -> pd.DataFrame:
    """Return the run's table with every column that tuning reads, adding those that it lacks."""
    table = run.table()
    numbers = [
        "error",
        "cosine",
        "top_agreement",
        "budget",
        "apply_s",
        "compile_s",
        "break_even_calls",
    ]
    table[numbers] = table.reindex(columns=numbers).astype(float)
    table["output_error"] = table.reindex(columns=["output_error"]).astype(float).fillna(0)
    flags = table.reindex(columns=["lossless", "is_module"])
    table["lossless"] = flags["lossless"].ne(False) & ~table["changes"].map(is_lossy)
    table["is_module"] = flags["is_module"].ne(False)
    table["is_over_budget"] = table["error"] > table["budget"]
    # Without a compile time, the one-off cost is what the change adds to a slow first call.
    # Row 0 is the baseline.
    first_call_extra = table["first_call_s"] - table["mean_s"]
    one_off = table["compile_s"].fillna((first_call_extra - first_call_extra[0]).clip(lower=0))
    table["one_off_s"] = one_off + table["apply_s"].fillna(0)
    table.loc[0, "one_off_s"] = None
    pilots = run.history.pilots
    table["tells_apart"] = [
        case not in pilots or pilots[case].check.tells_apart for case in table.index
    ]
    for case, pilot in pilots.items():
        is_own = any(name not in BUILT_IN for name in split(table["changes"][case]))
        if is_own and pilot.signs.returns_old_result and not pilots[0].signs.returns_old_result:
            _reject(table, case, _CACHED)
    return table


def _reject(table: pd.DataFrame, case: int, reason: str) -> None:
    table.loc[case, ["status", "verdict", "reason"]] = "mismatch", "mismatch", reason
    table.loc[case, [*_SPEEDUP_COLUMNS, "mean_s", "median_s"]] = None


@dataclass(frozen=True)
class Tuning:
    """The outcome of `tune`.

    `trials` is the run that times each change alone. The best candidates are then measured again in
    a confirmation run. `tried` is the best row of that run, if there was one, and `winner` is that
    row if it was faster than the baseline. `lossless` is the best faster row that loses no
    accuracy.
    """

    trials: Run
    tried: pd.Series | None
    lossless: pd.Series | None
    confirmed: pd.DataFrame | None  # the rows of the confirmation, from which the findings quote
    _confirmation: Run | None
    _over_budget: Run | None  # times the changes that exceed their error budget, for the plot
    _further_trials: list[Run]  # of combinations and of thread counts
    _search: Search

    @classmethod
    def of(
        cls,
        trials: Run,
        over_budget: Run | None,
        further_trials: list[Run],
        confirmation: Run | None,
        search: Search,
    ) -> "Tuning":
        tried = lossless = confirmed = None
        if confirmation:
            table, timeout = outcomes(confirmation), confirmation.manifest["settings"]["timeout"]
            for case, row in table[table["verdict"] == "faster"].iterrows():
                problem = search.problem_when_pasted(
                    row["changes"], row["lossless"], timeout, row["output_error"]
                )
                if problem:
                    _reject(table, case, problem)
            confirmed = table[_RANKING_COLUMNS].drop(
                columns=["relative_error", "one_off_s", "break_even_calls", "page_faults"]
            )
            rows = table[1:].sort_values("speedup", ascending=False)
            faster = rows[rows["verdict"] == "faster"]
            tried = (rows if faster.empty else faster).iloc[0]
            lossless = next((row for _, row in faster.iterrows() if row["lossless"]), None)
        return cls(
            trials, tried, lossless, confirmed, confirmation, over_budget, further_trials, search
        )

    @property
    def winner(self) -> pd.Series | None:
        return self.tried if self.tried is not None and self.tried["verdict"] == "faster" else None

    def ranking(self) -> pd.DataFrame:
        """Return a table of all changes, the fastest first.

        `one_off_s` is the time that exporting, compiling and applying a change add to the first
        call.
        """
        table = self._rows()[_RANKING_COLUMNS]
        ranked = table.sort_values("speedup", ascending=False, kind="stable")
        return ranked.rename(columns={"page_faults": "page faults a call"})

    def sentences(self, case: str) -> list[str]:
        rows = self._rows()
        if rows["status"][0] != "ok":
            return [f"No change could be tried on {case}. {rows['reason'][0]}"]
        if (best := self.winner) is None:
            return [*self._without_winner(rows, case), *_left_out(rows)]
        sentences = [f"For {case}, {self._confirmed(best)}", self._accuracy(best)]
        if self.lossless is None:
            sentences.append("No change was confirmed to be faster without a loss of accuracy.")
        elif self.lossless["changes"] != best["changes"]:
            sentences.append(f"Without any loss of accuracy, {self._confirmed(self.lossless)}")
            sentences.append(self._accuracy(self.lossless))
        assert self.confirmed is not None
        refused = self.confirmed[self.confirmed["verdict"] == "mismatch"].assign(status="mismatch")
        return [*sentences, *_left_out(pd.concat([rows, refused]))]

    def recipe(self, mode: str, device: str, as_served: str | None = None) -> Section | None:
        """Return the winner's code, and that of the best lossless recipe if it differs.

        `as_served` replaces the winner. It names the same changes, with the thread count that gives
        the highest throughput within the serving budget.
        """
        names = [row["changes"] for row in (self.winner, self.lossless) if row is not None]
        if not names:
            return None
        if as_served:
            names = [as_served if name == names[0] else name for name in names]
        codes = {name: self._search.code(name) for name in names}
        markup = ""
        for number, (name, code) in enumerate(codes.items()):
            needs = "<code>model</code>"
            if device != "cpu":
                needs += f" on {escape(device)}"
            if "example_inputs" in code:
                needs += " and <code>example_inputs</code>, a tuple or a dict of its arguments"
            lead = f"<b>{escape(name)}.</b> Run these lines once, after creating {needs}."
            if mode == "inference":
                lead += " Then call the model under <code>torch.no_grad()</code>."
            block = f"<p>{lead}</p>{_code_block(code)}"
            if number > 0:
                block = f"<details><summary>The lossless recipe</summary>{block}</details>"
            markup += block
        return Section(markup, codes[names[0]])

    def _rows(self) -> pd.DataFrame:
        """Return the first measurement of each change and combination.

        Later measurements find warm caches, so their one-off costs are too low.
        """
        tables = [outcomes(run) for run in (self.trials, *self._further_trials)]
        return pd.concat(tables).drop_duplicates("changes", ignore_index=True)

    def points(self) -> pd.DataFrame:
        """Return the rows that have an error and a speed-up, including those over the budget."""
        rows = self._rows().set_index("changes")
        if self._over_budget:
            rows.update(self._over_budget.table().set_index("changes")[_SPEEDUP_COLUMNS])
        return rows.reset_index().dropna(subset=["error", "speedup"])

    def before_and_after(self) -> dict[str, pd.Series]:
        """Return the confirmation's baseline and its faster rows, each under a name for a plot."""
        assert self._confirmation is not None
        rows = [self._confirmation.table().iloc[0], self.winner, self.lossless]
        named = {}
        for row in rows:
            if row is not None:
                name = with_threads(row["changes"], None)
                named[name if self.trials.is_on_gpu else f"{name}, {self._threads(row)}"] = row
        return named

    def budget(self) -> float:
        return self._search.budget.limit(())

    def _confirmed(self, row: pd.Series) -> str:
        first = self._rows().set_index("changes").loc[row["changes"]]
        assert self.confirmed is not None
        baseline, name = self.confirmed.iloc[0], with_threads(row["changes"], None)
        rival = "the unchanged model"
        if name == UNCHANGED:
            name, rival = "the unchanged model", "it is with the default number of threads"
        text = f"{name} is {speedup(row, rival)}. {self._times(row, baseline)}"
        if not row["lossless"] and pd.notna(row["error"]):
            text += f" Its outputs have an error of {row['error']:.2g}."
        if pd.notna(first["compile_s"]):
            text += f" Setting up {name} takes {units.duration(first['one_off_s'])}, once."
        return text

    def _times(self, row: pd.Series, baseline: pd.Series) -> str:
        new, old = (units.duration(each["mean_s"]) for each in (row, baseline))
        text = f"It takes {new} instead of {old}"
        if self.trials.is_on_gpu:
            return f"{text}."
        new_threads, old_threads = self._threads(row), self._threads(baseline)
        if new_threads == old_threads:
            return f"{text}, on {new_threads}."
        if with_threads(row["changes"], None) == UNCHANGED:
            return f"It takes {new} on {new_threads}, instead of {old} on {old_threads}."
        return (
            f"{text}. Each ran with its fastest thread count: {new_threads} with the change, and "
            f"{old_threads} without."
        )

    def _threads(self, row: pd.Series) -> str:
        count = threads_of(row["changes"]) or self.trials.manifest["settings"]["threads"] or 1
        return units.counted(count, "thread")

    def _accuracy(self, row: pd.Series) -> str:
        text = f"A second, independent measurement confirmed the gain of {row['changes']}"
        if pd.isna(row["error"]):
            return f"{text}. The outputs' largest relative error is {row['relative_error']:.1g}."
        error = (
            "your error function gives" if self._search.budget.error else "the relative error is"
        )
        loss = "which is only rounding"
        if not row["lossless"]:
            loss = f"within the budget of {row['budget']:g}"
        text += f". On {self._search.inputs_in_words()}, {error} {row['error']:.2g}, {loss}"
        if pd.notna(row["cosine"]):
            text += f". Each output has a cosine similarity of {_cosine(row)} with the original"
        if pd.notna(row["top_agreement"]):
            text += f". {row['top_agreement']:.1%} of the top predictions are unchanged"
        if not row["tells_apart"]:
            text += (
                ". However, the model's output hardly depends on these inputs, so this small error "
                "does not prove that the change is accurate"
            )
        return f"{text}."

    def _without_winner(self, rows: pd.DataFrame, case: str) -> list[str]:
        if self.tried is not None and self.tried["status"] != "ok":
            name, reason = self.tried["changes"], self.tried["reason"]
            return [f"The gain of {name} could not be confirmed. {reason}"]
        timed = rows[1:].dropna(subset="speedup")
        sentences = [
            f"None of these changes makes {case} faster: {', '.join(timed['changes'])}."
            if len(timed)
            else f"No change could be timed on {case}."
        ]
        if self.tried is not None and pd.notna(self.tried["speedup"]):
            sentences.append(
                f"{self.tried['changes']} looked promising at first, but in a second measurement "
                f"it is {speedup(self.tried, 'the unchanged model')}."
            )
            assert self.confirmed is not None
            if count := threads_of(self.confirmed["changes"][0]):
                threads = units.counted(count, "thread")
                sentences[0] = f"For {case}, no change beats the unchanged model on {threads}."
        elif (highest := timed["speedup_high"].max()) > PROMISING_SPEEDUP:
            sentences.append(
                f"The timing noise could hide a speed-up of up to {units.ratio(highest)}. "
                "Increase trial_rounds to find out."
            )
        has_partner = rows["changes"].isin(["compile", "onnxruntime"]).any()
        if "int8" in set(timed["changes"]) and not has_partner:
            sentences.append(
                "int8 is seldom faster on its own. Add compile or onnxruntime to changes."
            )
        return sentences


def _code_block(code: str) -> str:
    """Return a recipe as HTML. A long recipe is hidden until the reader clicks on it."""
    whole, lines = sections.recipe(code), code.count("\n") + 1
    if lines <= _MAX_UNFOLDED_LINES:
        return whole
    return f"<details><summary>Show the recipe ({lines} lines)</summary>{whole}</details>"


def _cosine(row: pd.Series) -> str:
    """Format the cosine similarity, rounded down because the sentence gives a lower bound."""
    return f"{int(min(row['cosine'], 0.99995) * 1e4) / 1e4:.4f} or more"


def _left_out(rows: pd.DataFrame) -> list[str]:
    """Describe the changes that gave wrong outputs or failed."""
    sentences = [
        f"{row['changes']} is a mismatch, and is not recommended: {row['reason'].rstrip('.')}."
        for row in rows[rows["status"] == "mismatch"].to_dict("records")
    ]
    has_failed = rows["status"].isin(FAILURES) & (rows["status"] != "mismatch")
    if failed := ", ".join(rows["changes"][has_failed]):
        sentences.append(f"These changes failed: {failed}. The table of trials gives the reasons.")
    return sentences
