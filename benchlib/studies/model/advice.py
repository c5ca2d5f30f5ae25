"""What tuning has found: the recommendation, in sentences, as code and as a table."""

from dataclasses import dataclass
from html import escape

import pandas as pd

from benchlib.report import sections, units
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
    *("changes", *_SPEEDUP_COLUMNS, "verdict", "mean_s", "error", "cosine", "top_agreement"),
    *("relative_error", "one_off_s", "break_even_calls", "page_faults", "reason"),
]
_MAX_UNFOLDED_LINES = 25
_CACHED = "it hands back an old result, so it only caches the output"


def outcomes(run: Run) -> pd.DataFrame:
    """The run's table, with every column that tuning reads, whichever set-up has made it."""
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
    flags = table.reindex(columns=["lossless", "is_module"])
    table["lossless"] = flags["lossless"].ne(False) & ~table["changes"].map(is_lossy)
    table["is_module"] = flags["is_module"].ne(False)
    table["is_over_budget"] = table["error"] > table["budget"]
    first = table["first_call_s"] - table["mean_s"]
    one_off = table["compile_s"].fillna((first - first[0]).clip(lower=0))
    table["one_off_s"] = one_off + table["apply_s"].fillna(0)
    table.loc[0, "one_off_s"] = None
    pilots = run.history.pilots
    table["tells_apart"] = [
        case not in pilots or pilots[case].check.tells_apart for case in table.index
    ]
    for case, pilot in pilots.items():
        is_users = bool(split(table["changes"][case]).keys() - BUILT_IN.keys())
        if is_users and pilot.signs.returns_old_result and not pilots[0].signs.returns_old_result:
            _reject(table, case, _CACHED)
    return table


def _reject(table: pd.DataFrame, case: int, reason: str) -> None:
    table.loc[case, ["status", "verdict", "reason"]] = "mismatch", "mismatch", reason
    table.loc[case, [*_SPEEDUP_COLUMNS, "mean_s", "median_s"]] = None


@dataclass(frozen=True)
class Tuning:
    """The outcome of `tune`.

    `trials` has each change alone. `tried` is the best row of the confirmation, if there was one,
    and `winner` is that row if it came out faster. `lossless` is the best such row with no loss.
    """

    trials: Run
    tried: pd.Series | None
    lossless: pd.Series | None
    confirmed: pd.DataFrame | None  # the rows of the confirmation, from which the findings quote
    _over_budget: Run | None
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
                if problem := search.problem_when_pasted(row["changes"], row["lossless"], timeout):
                    _reject(table, case, problem)
            confirmed = table[_RANKING_COLUMNS].drop(
                columns=["relative_error", "one_off_s", "break_even_calls", "page_faults"]
            )
            rows = table[1:].sort_values("speedup", ascending=False)
            faster = rows[rows["verdict"] == "faster"]
            tried = (rows if faster.empty else faster).iloc[0]
            lossless = next((row for _, row in faster.iterrows() if row["lossless"]), None)
        return cls(trials, tried, lossless, confirmed, over_budget, further_trials, search)

    @property
    def winner(self) -> pd.Series | None:
        return self.tried if self.tried is not None and self.tried["verdict"] == "faster" else None

    def ranking(self) -> pd.DataFrame:
        """`one_off_s` is what exporting, compiling and applying a change add to the first call."""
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
            sentences.append("No lossless change was confirmed as faster.")
        elif self.lossless["changes"] != best["changes"]:
            sentences.append(f"Without any loss of accuracy, {self._confirmed(self.lossless)}")
            sentences.append(self._accuracy(self.lossless))
        assert self.confirmed is not None
        refused = self.confirmed[self.confirmed["verdict"] == "mismatch"].assign(status="mismatch")
        return [*sentences, *_left_out(pd.concat([rows, refused]))]

    def recipe(self, mode: str, device: str, as_served: str | None = None) -> Section | None:
        """The winner's code, and that of the best lossless recipe if it is another.

        `as_served` is the winner with the thread count that serves best within a budget.
        """
        names = [row["changes"] for row in (self.winner, self.lossless) if row is not None]
        if not names:
            return None
        names = [as_served if as_served and name == names[0] else name for name in names]
        codes = {name: self._search.code(name) for name in names}
        markup = ""
        for number, (name, code) in enumerate(codes.items()):
            needs = "<code>model</code>" + f" on {escape(device)}" * (device != "cpu")
            if "example_inputs" in code:
                needs += " and <code>example_inputs</code>, a tuple or a dict of its arguments"
            use = " Then call it under <code>torch.no_grad()</code>." * (mode == "inference")
            lead = f"<b>{escape(name)}.</b> Run these lines once, after making {needs}.{use}"
            block = f"<p>{lead}</p>{_code_block(code)}"
            folded = f"<details><summary>The lossless recipe</summary>{block}</details>"
            markup += folded if number else block
        return Section(markup, codes[names[0]])

    def _rows(self) -> pd.DataFrame:
        """The first measurement of each change and combination, which found no cache warm."""
        tables = [outcomes(run) for run in (self.trials, *self._further_trials)]
        return pd.concat(tables).drop_duplicates("changes", ignore_index=True)

    def points(self) -> pd.DataFrame:
        """The rows that have an error and a speed-up, also those over the budget."""
        rows = self._rows().set_index("changes")
        if self._over_budget:
            rows.update(self._over_budget.table().set_index("changes")[_SPEEDUP_COLUMNS])
        return rows.reset_index().dropna(subset=["error", "speedup"])

    def budget(self) -> float:
        return self._search.budget.limit(())

    def _confirmed(self, row: pd.Series) -> str:
        first = self._rows().set_index("changes").loc[row["changes"]]
        assert self.confirmed is not None
        baseline, name = self.confirmed.iloc[0], with_threads(row["changes"], None)
        rival = "the unchanged model"
        if name == UNCHANGED:
            name, rival = "the unchanged model", "with the default number of threads"
        times = f"{self._time(row)} against {self._time(baseline)}"
        text = f"{name} is {speedup(row, rival)}: {times}."
        if not row["lossless"] and pd.notna(row["error"]):
            text += f" Its outputs have an error of {row['error']:.2g}."
        if pd.notna(first["compile_s"]):
            text += f" Preparing it takes {units.duration(first['one_off_s'])}, once."
        return text

    def _time(self, row: pd.Series) -> str:
        time = units.duration(row["mean_s"])
        if self.trials.is_on_gpu:
            return time
        count = threads_of(row["changes"]) or self.trials.manifest["settings"]["threads"] or 1
        return f"{time} on {units.counted(count, 'thread')}"

    def _accuracy(self, row: pd.Series) -> str:
        text = f"{row['changes']} was confirmed on fresh rounds"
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
            text += f", and each example's output keeps a cosine similarity of {_cosine(row)}"
        if pd.notna(row["top_agreement"]):
            text += f". Its top prediction agrees in {row['top_agreement']:.1%} of the cases"
        if not row["tells_apart"]:
            text += ". Other inputs change the output about as little, so that error proves nothing"
        return f"{text}."

    def _without_winner(self, rows: pd.DataFrame, case: str) -> list[str]:
        if self.tried is not None and self.tried["status"] != "ok":
            return [f"{self.tried['changes']} could not be confirmed. {self.tried['reason']}"]
        timed = rows[1:].dropna(subset="speedup")
        sentences = [
            f"None of these changes makes {case} faster: {', '.join(timed['changes'])}."
            if len(timed)
            else f"No change could be timed on {case}."
        ]
        if self.tried is not None and pd.notna(self.tried["speedup"]):
            sentences.append(
                f"On fresh rounds, {self.tried['changes']} gave: {speedup(self.tried)}."
            )
            assert self.confirmed is not None
            if count := threads_of(self.confirmed["changes"][0]):
                threads = units.counted(count, "thread")
                sentences[0] = f"For {case}, no change beats the unchanged model on {threads}."
        elif (highest := timed["speedup_high"].max()) > PROMISING_SPEEDUP:
            sentences.append(
                f"A gain of up to {highest:.2f}x may hide in the noise; raise trial_rounds."
            )
        with_int8 = [name for name in rows["changes"] if "int8" in split(name)]
        if with_int8 == ["int8"] and "int8" in set(timed["changes"]):
            sentences.append("int8 seldom pays without compile or onnxruntime among the changes.")
        return sentences


def _code_block(code: str) -> str:
    """A long recipe is folded as a whole, since no part of it would run alone."""
    whole, lines = sections.recipe(code), code.count("\n") + 1
    if lines <= _MAX_UNFOLDED_LINES:
        return whole
    return f"<details><summary>Show the recipe ({lines} lines)</summary>{whole}</details>"


def _cosine(row: pd.Series) -> str:
    """It is rounded down, since the sentence promises at least this much."""
    return f"{int(min(row['cosine'], 0.99995) * 1e4) / 1e4:.4f} or more"


def _left_out(rows: pd.DataFrame) -> list[str]:
    sentences = [
        f"{row['changes']} is a mismatch, and is not recommended: {row['reason'].rstrip('.')}."
        for row in rows[rows["status"] == "mismatch"].to_dict("records")
    ]
    has_failed = rows["status"].isin(FAILURES) & (rows["status"] != "mismatch")
    if failed := ", ".join(rows["changes"][has_failed]):
        sentences.append(f"These failed, for the reasons in the table of trials: {failed}.")
    return sentences
