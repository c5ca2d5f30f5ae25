"""The result of the regression gate, in sentences and as a table."""

import math
import typing
from collections import Counter
from statistics import fmean, median
from typing import Any

import pandas as pd

from benchlib.report import tables, units
from benchlib.report.summary import case_names
from benchlib.results.diff import FAILING_VERDICTS, CaseDiff, Diff, DiffVerdict

_BY_URGENCY: tuple[DiffVerdict, ...] = typing.get_args(DiffVerdict)
_NUMBER_COLUMNS = ["old_s", "new_s", "change", "change_low", "change_high"]
# This many cases of each verdict are listed, so that the text fits into a pull request's comment.
_MAX_LISTED = 30
# A large run has many inconclusive cases, and only those that moved most are worth a look.
_MAX_LISTED_INCONCLUSIVE = 5


def _urgency(case: CaseDiff) -> tuple[int, bool, float]:
    """Of the inconclusive cases, those that come nearest to being slower are first."""
    size = abs(case.change or 0)
    if case.verdict == "inconclusive":
        size = fmean(value for value in (case.change, case.change_low) if value is not None)
    return _BY_URGENCY.index(case.verdict), not case.unjudged, -size


def table(diff: Diff) -> pd.DataFrame:
    """Every case, with the most urgent first."""
    cases = sorted(diff.cases, key=_urgency)
    last = ["reason", "unjudged", "rounds_needed"]
    columns = list(dict.fromkeys([*diff.axes, "verdict", *_NUMBER_COLUMNS, *last]))
    rows = [
        case.axes | {name: value for name, value in vars(case).items() if name != "axes"}
        for case in cases
    ]
    frame = pd.DataFrame(rows, columns=columns, dtype=object)
    return frame.astype(dict.fromkeys(_NUMBER_COLUMNS, float))


def sentences(diff: Diff) -> list[str]:
    counts = Counter(case.verdict for case in diff.cases)
    slower, failing = counts["slower"], [v for v in FAILING_VERDICTS if v != "slower"]
    others = "".join(
        f", and {counts[verdict]:,} {verdict}" for verdict in failing if counts[verdict]
    )
    if diff.unjudged:
        others += f"; {len(diff.unjudged):,} could not be judged"
    differences = "; ".join(diff.differences)
    return [
        f"{slower:,} of {len(diff.cases):,} cases {'is' if slower == 1 else 'are'} surely more "
        f"than {diff.percent:g}% slower{others}.",
        f"Verdicts: {', '.join(f'{counts[v]:,} {v}' for v in _BY_URGENCY if counts[v])}.",
        *(f"The {side} run is partial: it was stopped before its end." for side in diff.partial),
        _drift_sentence(diff),
        f"What differs: {differences}."
        if differences
        else "Hardware, software and the settings that decide what is timed are the same.",
        *_what_could_hide([c for c in diff.unjudged if c.verdict == "inconclusive"], diff.percent),
    ]


def _percent(change: float) -> str:
    if math.isnan(change):
        return ""
    return f"{change:+.1%}" if abs(change) < 0.1 else f"{change:+.0%}"


def _drift_sentence(diff: Diff) -> str:
    if not diff.same_machine:
        return "The machines differ, so the changes are theirs as much as the code's."
    if diff.on_gpu:
        clocks = "The GPU's clock is not on record in both runs."
        if diff.gpu_mhz:
            old, new = diff.gpu_mhz
            clocks = (
                f"The GPU ran at {old:,.0f} and then {new:,.0f} MHz; the bounds allow for that."
            )
        return (
            f"{clocks} Its speed is not gauged otherwise, so a change that the cases share, up to "
            "a factor of 2, is not held against them."
        )
    if not diff.drifts or None in diff.drifts:
        return (
            "The machine's drift was not gauged alike in both runs, so a change that the cases "
            "share, up to a factor of 2, is not held against them."
        )
    pace = max((drift or 0.0 for drift in diff.drifts), key=abs)
    return (
        f"The machine's own time for fixed arithmetic changed by {_percent(math.expm1(pace))}. "
        "The verdicts allow for that."
    )


def _what_could_hide(inconclusive: list[CaseDiff], percent: float) -> list[str]:
    """A case is called slower only when its change exceeds the threshold by its own margin."""
    result = []
    margins = [
        (1 + case.change) / (1 + case.change_low)
        for case in inconclusive
        if not case.reason and case.change is not None and case.change_low is not None
        if case.change_low > -1
    ]
    if margins:
        result.append(
            "In a typical inconclusive case, noise and drift would hide a slowdown of up to "
            f"{median(margins) * (1 + percent / 100) - 1:.0%}. More rounds narrow that."
        )
    if unjudged := sum(bool(case.reason) for case in inconclusive):
        result.append(
            f"{units.counted(unjudged, 'case')} had only one round or a crowded machine, "
            "which could hide any change."
        )
    return result


def _advice(row: dict[Any, Any]) -> str:
    if row["verdict"] != "inconclusive":
        return ""
    if not row["unjudged"]:
        return "Judged alone, it is no slower than the threshold allows."
    if row["rounds_needed"]:
        return f"Unjudged: about {row['rounds_needed']:,} rounds in each run would decide it."
    return "Unjudged, and more rounds would not decide it. Compare both sides in one run."


def unjudged_sentence(diff: Diff) -> str:
    if not (diff.unjudged or diff.is_fully_judged):
        return "No case has a time in both runs, so nothing was judged."
    return f"Unjudged: {len(diff.unjudged):,} of {units.counted(len(diff.cases), 'case')}."


def notable_cases(diff: Diff) -> pd.DataFrame:
    """The cases that need a look, formatted as text."""
    rows = table(diff)
    axes = [axis for axis in diff.axes if rows[axis].nunique(dropna=False) > 1] or diff.axes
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
    return frame[[column for column in frame if frame[column].astype(bool).any()]]


def render(diff: Diff, style: str) -> str:
    """The output of `benchlib diff`, in the style "table", "markdown", "csv" or "json"."""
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
