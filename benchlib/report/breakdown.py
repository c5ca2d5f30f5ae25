"""Where the time of each case goes, for a run with `explain=True` and no variants."""

import pandas as pd

from benchlib import units
from benchlib.report import summary
from benchlib.report.columns import axis_columns
from benchlib.results.explanation import mean_parts
from benchlib.results.records import OUTSIDE_OPERATORS
from benchlib.results.run_data import RunData

_COLUMNS = ["operator", "where", "own_s", "share", "calls"]
_MAX_NAMED_OPERATORS = 3
_MAX_DESCRIBED_CASES = 8


def table(run: RunData) -> pd.DataFrame:
    """Return a row for each case, operator and source line."""
    names = axis_columns(["benchmark", *run.axes], _COLUMNS)
    rows = [
        {names[axis]: value for axis, value in axes.items()} | row
        for case, axes in enumerate(run.manifest["cases"])
        for row in _operators(run, case).to_dict("records")
    ]
    frame = pd.DataFrame(rows, columns=[*names.values(), *_COLUMNS])
    frame.attrs["sentences"] = sentences(run)
    return frame


def sentences(run: RunData) -> list[str]:
    """Describe the most expensive operators of the first few cases."""
    rows = run.table()
    lines = []
    names = summary.case_names(rows, summary.varying_axes(run, rows))
    for case, name in enumerate(names[:_MAX_DESCRIBED_CASES]):
        parts = []
        for row in _operators(run, case).head(_MAX_NAMED_OPERATORS).itertuples():
            what = "code outside operators" if row.operator == OUTSIDE_OPERATORS else row.operator
            where = f" at {row.where}" if row.where else ""
            parts.append(f"{units.share(row.share)} goes to {what}{where}")
        failures = [each[case].failure for each in run.history.profiles(case) if each[case].failure]
        if parts:
            lines.append(f"Of the time of {name}, {'; '.join(parts)}.")
        elif failures:
            lines.append(f"{name} could not be profiled. {failures[0]}")
    return lines


def _operators(run: RunData, case: int) -> pd.DataFrame:
    profiles = [each[case] for each in run.history.profiles(case) if not each[case].failure]
    parts = pd.DataFrame(
        [
            (part.operator, ": ".join(filter(None, (part.line, part.code))), part.own_s, part.calls)
            for part in mean_parts(profiles)
        ],
        columns=["operator", "where", "own_s", "calls"],
    )
    totals = parts.groupby(["operator", "where"], as_index=False).sum()
    totals["share"] = totals["own_s"] / (totals["own_s"].sum() or 1)
    return totals.sort_values("own_s", ascending=False)[_COLUMNS]
