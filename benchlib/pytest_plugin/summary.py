"""What the plug-in prints at the end of a run, and its Markdown for a pull request."""

import dataclasses
from collections import defaultdict

import pandas as pd

from benchlib import units
from benchlib.report import tables
from benchlib.report.margin import Gate
from benchlib.results.row import CaseResult
from benchlib.results.run_data import RunData

_MAX_NAMED_BENCHMARKS = 5  # under one warning


def times_as_text(run: RunData) -> list[str]:
    """Return the lines of a table for each group. A named group lists the fastest one first."""
    names = short_names(run)
    lines: list[str] = []
    groups: dict[str, list[int]] = defaultdict(list)
    for case, result in enumerate(run.results):
        groups[str(result.axes.get("group", ""))].append(case)
    for group, cases in sorted(groups.items()):
        if group:
            cases.sort(key=lambda case: run.results[case].mean_s or float("inf"))
        table = pd.DataFrame([_times(run.results[case]) for case in cases]).fillna("")
        first_column = [names[case] for case in cases]
        table.insert(0, group or "benchmark", first_column, allow_duplicates=True)
        lines += [*tables.as_text(table).splitlines(), ""]
    for name, result in zip(names, run.results, strict=True):
        if result.status != "ok":
            lines.append(f"{name} could not be timed: {result.reason}")
    return [*lines, *map(tables.one_line, _warnings(run, names))]


def short_names(run: RunData) -> list[str]:
    """Return the tests' ids, each without its file unless another file has a test of that name."""
    ids = [str(case["benchmark"]) for case in run.manifest["cases"]]
    files: dict[str, set[str]] = defaultdict(set)
    names = []
    for each in ids:
        file, _, name = each.partition("::")
        files[name].add(file)
        names.append(name)
    return [name if len(files[name]) == 1 else each for name, each in zip(names, ids, strict=True)]


def _times(result: CaseResult) -> dict[str, str]:
    interval = f"{units.duration(result.low_s)} to {units.duration(result.high_s)}"
    row = {
        "time": units.duration(result.mean_s) if result.status == "ok" else result.status,
        "95% interval": interval if result.low_s else "",
        "calls": f"{result.calls:,}" if result.calls else "",
    }
    for name, value in result.details.items():  # the test's `extra_info`
        row[f"extra_{name}" if name in row else name] = str(value)
    return row


def _warnings(run: RunData, names: list[str]) -> list[str]:
    benchmarks: dict[str, dict[str, None]] = defaultdict(dict)  # ordered sets, by warning text
    for name, result in zip(names, run.results, strict=True):
        for note in result.notes:
            text = _IN_PYTESTS_TERMS.get(note.kind, note.text)
            benchmarks[text][name] = None
    return [
        f"{units.listed(named, _MAX_NAMED_BENCHMARKS)}: {text}"
        for text, named in benchmarks.items()
    ]


# These notes are reworded, because their usual texts give advice on the settings of `measure`.
_IN_PYTESTS_TERMS = {
    "one round": "`pedantic` asks for a single call, so there is no confidence interval.",
    "wide interval": "The time varies widely between rounds. The machine may be busy.",
    "rising": "The time kept rising from call to call. Does the call change its own input?",
    "falling": "The time kept falling from call to call. Does the call change its own input?",
    "clock cost": "With a `setup`, each call is timed alone, which adds over 5% to this time.",
    "empty outputs": "The outputs are unchecked, because they hold only None, zeros, inf or NaN.",
}


class Verdict:
    """The gate's judgement of a pytest run."""

    def __init__(self, run: RunData, margin: float, problem: str) -> None:
        """`problem` explains why the run fails whatever the benchmarks show, or is empty."""
        self._names = short_names(run)
        gate = Gate.of(run, margin, self._names)
        self._gate = dataclasses.replace(gate, timeout_option="--benchmark-margin-timeout")
        self._problem = problem or ("" if run.results else "No benchmark was run.")
        self.has_passed = self._gate.has_passed and not self._problem

    def text_lines(self) -> list[str]:
        table = self._gate.table(limit=None)
        lines = [*tables.as_text(table).splitlines(), ""] if len(table) else []
        return [*lines, *map(tables.one_line, self._notes()), self._headline()]

    def markdown(self, title: str) -> str:
        return self._gate.markdown(title, self._headline(), self._notes())

    def _headline(self) -> str:
        if not self._problem:
            return self._gate.headline()
        if self._gate.judgements and not self._gate.has_passed:
            return f"Failed: {self._problem} {self._gate.headline()}".strip()
        return f"Failed: {self._problem}"

    def _notes(self) -> list[str]:
        return [*self._gate.notes(), *_warnings(self._gate.run, self._names)]
