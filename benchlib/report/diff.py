"""The result of the regression gate, in sentences and as a table."""

import math
import typing
from collections import Counter
from statistics import fmean, median
from typing import Any

import pandas as pd

from benchlib import units
from benchlib.report import tables
from benchlib.report.columns import axis_columns
from benchlib.report.summary import case_names
from benchlib.results.diff import FAILING_VERDICTS, CaseDiff, Diff, DiffVerdict

_BY_URGENCY: tuple[DiffVerdict, ...] = typing.get_args(DiffVerdict)
_NUMBER_COLUMNS = ["old_s", "new_s", "change", "change_low", "change_high"]
_COLUMNS = ["verdict", *_NUMBER_COLUMNS, "reason", "unjudged", "rounds_needed"]
# This many cases of each verdict are listed, so that the text fits into a pull request's comment.
_MAX_LISTED = 30
# A large run has many inconclusive cases, and only those that moved most are worth a look.
_MAX_LISTED_INCONCLUSIVE = 5
_DRIFT_CAVEAT = "a slowdown of up to 2x that the cases share is not reported as a regression"


def _urgency(case: CaseDiff) -> tuple[int, bool, float]:
    """Return a sort key: by verdict, then unjudged cases first, then the largest change first.

    Inconclusive cases use the mean of the change and its lower bound, so likely regressions lead.
    """
    size = abs(case.change or 0)
    if case.verdict == "inconclusive":
        size = fmean(value for value in (case.change, case.change_low) if value is not None)
    return _BY_URGENCY.index(case.verdict), not case.unjudged, -size


def table(diff: Diff) -> pd.DataFrame:
    """Return a table of all cases, the most urgent first."""
    axes = axis_columns(diff.axes, _COLUMNS)
    rows = [
        {axes[axis]: value for axis, value in case.axes.items() if axis in axes}
        | {name: getattr(case, name) for name in _COLUMNS}
        for case in sorted(diff.cases, key=_urgency)
    ]
    columns = [*axes.values(), *_COLUMNS]
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    return frame.astype(dict.fromkeys(_NUMBER_COLUMNS, float))


def sentences(diff: Diff) -> list[str]:
    counts = Counter(case.verdict for case in diff.cases)
    verdicts = [f"{counts[verdict]:,} {verdict}" for verdict in _BY_URGENCY if counts[verdict]]
    differences = "; ".join(diff.differences)
    return [
        _headline(diff, counts),
        f"Verdicts: {', '.join(verdicts)}.",
        *(f"The {side} run is partial: it was stopped before its end." for side in diff.partial),
        _drift_sentence(diff),
        f"The runs differ in: {differences}."
        if differences
        else "Both runs used the same hardware, software and benchmark settings.",
        *_what_could_hide([c for c in diff.unjudged if c.verdict == "inconclusive"], diff.percent),
    ]


def _headline(diff: Diff, counts: Counter[DiffVerdict]) -> str:
    def are(count: int) -> str:
        return "is" if count == 1 else "are"

    slower = counts["slower"]
    text = (
        f"{slower:,} of {units.counted(len(diff.cases), 'case')} {are(slower)} "
        f"clearly more than {diff.percent:g}% slower."
    )
    for verdict in FAILING_VERDICTS:
        if verdict != "slower" and counts[verdict]:
            text += f" {units.counted(counts[verdict], 'case')} {are(counts[verdict])} {verdict}."
    if diff.unjudged:
        text += f" {units.counted(len(diff.unjudged), 'case')} could not be judged."
    return text


def _percent(change: float) -> str:
    if math.isnan(change):
        return ""
    return f"{change:+.1%}" if abs(change) < 0.1 else f"{change:+.0%}"


def _drift_sentence(diff: Diff) -> str:
    if not diff.same_machine:
        return "The runs used different machines, so a change may come from the hardware."
    if diff.on_gpu:
        clocks = "At least one run did not record the GPU's clock rate."
        if diff.gpu_mhz:
            old, new = diff.gpu_mhz
            clocks = (
                f"The GPU ran at {old:,.0f} and then {new:,.0f} MHz, and the bounds allow for that."
            )
        return f"{clocks} Other changes in the GPU's speed are not measured, so {_DRIFT_CAVEAT}."
    if not diff.drifts or None in diff.drifts:
        return f"The machine's own speed can't be compared between these runs, so {_DRIFT_CAVEAT}."
    largest_log_ratio = max((drift or 0.0 for drift in diff.drifts), key=abs)
    return (
        "The time of a fixed reference loop, which tracks the machine's own speed, changed by "
        f"{_percent(math.expm1(largest_log_ratio))} between the runs. The verdicts allow for that."
    )


def _what_could_hide(inconclusive: list[CaseDiff], percent: float) -> list[str]:
    """Describe how large a slowdown the inconclusive cases could hide.

    A case is called slower only if its change exceeds the threshold plus its own uncertainty.
    """
    result = []
    # A case has a `reason` only if it had one round or ran on a busy machine.
    noise_factors = [
        (1 + case.change) / (1 + case.change_low)
        for case in inconclusive
        if not case.reason and case.change is not None and case.change_low is not None
        if case.change_low > -1
    ]
    if noise_factors:
        result.append(
            "In a typical inconclusive case, timing noise could hide a slowdown of up to "
            f"{median(noise_factors) * (1 + percent / 100) - 1:.0%}. More rounds would reduce that."
        )
    if unreliable := sum(bool(case.reason) for case in inconclusive):
        result.append(
            f"{units.counted(unreliable, 'case')} had only one round or ran on a busy machine, "
            "which could hide a slowdown of any size."
        )
    return result


def _advice(row: dict[Any, Any]) -> str:
    if row["verdict"] != "inconclusive":
        return ""
    if not row["unjudged"]:
        return "This case passes: a slowdown beyond the threshold is unlikely."
    if row["rounds_needed"]:
        return f"Too noisy to judge. Each run would need about {row['rounds_needed']:,} rounds."
    return "More rounds would not decide this case. Compare both versions in one run."


def unjudged_sentence(diff: Diff) -> str:
    if not diff.unjudged and all(case.change is None for case in diff.cases):
        return "No case has a time in both runs, so nothing was judged."
    return f"Unjudged: {len(diff.unjudged):,} of {units.counted(len(diff.cases), 'case')}."


def notable_cases(diff: Diff) -> pd.DataFrame:
    """Return a table of the cases that need attention, formatted as text."""
    rows = table(diff)
    all_axes = list(axis_columns(diff.axes, _COLUMNS).values())
    axes = [axis for axis in all_axes if rows[axis].nunique(dropna=False) > 1] or all_axes
    is_large = len(rows) > _MAX_LISTED
    shown: list[dict[str, Any]] = []
    for verdict, group in rows.groupby("verdict", sort=False):
        if verdict == "unsupported" or (verdict == "same" and is_large):
            continue
        limit = _MAX_LISTED_INCONCLUSIVE if verdict == "inconclusive" and is_large else _MAX_LISTED
        listed = group.head(limit)
        for name, row in zip(case_names(listed, axes), listed.to_dict("records"), strict=True):
            bounds = filter(None, map(_percent, (row["change_low"], row["change_high"])))
            shown.append(
                {
                    "case": name,
                    "verdict": verdict,
                    "change": _percent(row["change"]),
                    "bounds": " to ".join(bounds),
                    "old": units.duration(row["old_s"]),
                    "new": units.duration(row["new_s"]),
                    "reason": row["reason"] or _advice(row),
                }
            )
        if rest := len(group) - len(listed):
            shown.append({"case": f"and {rest:,} more", "verdict": verdict})
    frame = pd.DataFrame(shown).fillna("")
    filled_columns = [column for column in frame if frame[column].astype(bool).any()]
    return frame[filled_columns]


def render(diff: Diff, style: str) -> str:
    """Return the output of `benchlib diff`, in the style "table", "markdown", "csv" or "json"."""
    if style == "csv":
        return tables.as_csv(table(diff))
    if style == "json":
        return tables.as_json(table(diff))
    first, *rest = sentences(diff)
    if style == "markdown":
        lines = [f"**{first}**", "", *(f"- {tables.markdown_text(line)}" for line in rest)]
    else:
        lines = [first, *map(tables.one_line, rest)]
    if not (rows := notable_cases(diff)).empty:
        lines += ["", tables.as_markdown(rows) if style == "markdown" else tables.as_text(rows)]
    return "\n".join([*lines, "", unjudged_sentence(diff)])
