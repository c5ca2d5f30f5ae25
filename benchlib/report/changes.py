"""A diff of two runs, in sentences and as a table."""

import math
from collections import Counter
from statistics import median
from typing import Any

import pandas as pd

from benchlib.analysis.diff import Diff
from benchlib.report import tables, units
from benchlib.report.summary import case_names

_ORDER = (
    *("newly failing", "slower", "faster", "newly unsupported", "missing", "added"),
    *("newly working", "still failing", "inconclusive", "same", "unsupported"),
)
_NUMBERS = ["old_s", "new_s", "change", "change_low", "change_high"]
_LISTED = 30  # of each verdict, so that a pull request's comment holds it


def table(diff: Diff) -> pd.DataFrame:
    """Every case, the most urgent first."""
    rows = sorted(diff.rows, key=lambda r: (_ORDER.index(r["verdict"]), -abs(r.get("change", 0))))
    columns = list(dict.fromkeys([*diff.axes, "verdict", *_NUMBERS, "reason"]))
    return pd.DataFrame(rows, columns=columns, dtype=object).astype(dict.fromkeys(_NUMBERS, float))


def _percent(change: float) -> str:
    return "" if math.isnan(change) else f"{change:+.1%}" if abs(change) < 0.1 else f"{change:+.0%}"


def _drift_sentence(diff: Diff) -> str:
    if not diff.same_machine:
        return "The machines differ, so the changes are theirs as much as the code's."
    gauged = [found for found in diff.drifts.values() if found.pace is not None]
    if len(gauged) < len(diff.drifts) or not gauged:
        return (
            "The machine's drift was not gauged alike in both runs, so a change that the cases "
            "share, up to a factor of 2, is not held against them."
        )
    pace = max((found.pace or 0.0 for found in gauged), key=abs)
    memory = max((found.memory for found in gauged), key=abs)
    return (
        f"The machine itself took {_percent(math.expm1(pace))} for fixed arithmetic and "
        f"{_percent(math.expm1(memory))} for a fixed copy; the changes allow for that."
    )


def sentences(diff: Diff) -> list[str]:
    counts = Counter(row["verdict"] for row in diff.rows)
    slower, failing = counts["slower"], counts["newly failing"]
    differences = "; ".join(diff.differences) or "nothing in hardware, software or settings"
    found = [
        f"{slower:,} of {len(diff.rows):,} cases {'is' if slower == 1 else 'are'} surely more than "
        f"{diff.percent:g}% slower{f', and {failing:,} newly failing' if failing else ''}.",
        f"Verdicts: {', '.join(f'{counts[v]:,} {v}' for v in _ORDER if counts[v])}.",
        _drift_sentence(diff),
        f"What differs: {differences}.",
    ]
    unclear = [row for row in diff.rows if row["verdict"] == "inconclusive" and not row["reason"]]
    if reach := [
        (1 + r["change"]) / (1 + r["change_low"]) for r in unclear if r.get("change_low", -1) > -1
    ]:
        found.append(
            "In a typical inconclusive case, noise and drift would hide a slowdown of up to "
            f"{median(reach) * (1 + diff.percent / 100) - 1:.0%}. More rounds narrow that."
        )
    if blind := sum(row["verdict"] == "inconclusive" for row in diff.rows) - len(unclear):
        found.append(
            f"Cases with one round or a crowded machine, which could hide any change: {blind:,}."
        )
    return found


def notable(diff: Diff) -> pd.DataFrame:
    """As text: what needs a look, and the five inconclusive cases that moved most."""
    rows = table(diff)
    axes = [axis for axis in diff.axes if rows[axis].nunique(dropna=False) > 1] or diff.axes
    shown: list[dict[str, Any]] = []
    for verdict, group in rows.groupby("verdict", sort=False):
        if verdict == "unsupported" or (verdict == "same" and len(rows) > _LISTED):
            continue
        some = group.head(5 if verdict == "inconclusive" and len(rows) > _LISTED else _LISTED)
        for name, row in zip(case_names(some, axes), some.to_dict("records"), strict=True):
            ends = map(_percent, (row["change_low"], row["change_high"]))
            shown.append(
                {"case": name, "verdict": verdict}
                | {"old": units.duration(row["old_s"]), "new": units.duration(row["new_s"])}
                | {
                    "change": _percent(row["change"]),
                    "bounds": " to ".join(filter(None, ends)),
                }
                | {"reason": row["reason"]}
            )
        if rest := len(group) - len(some):
            shown.append({"case": f"and {rest:,} more", "verdict": verdict})
    frame = pd.DataFrame(shown).fillna("")
    return frame[[column for column in frame if frame[column].astype(bool).any()]]


def render(diff: Diff, style: str) -> str:
    if style in ("csv", "json"):
        return (tables.as_csv if style == "csv" else tables.as_json)(table(diff))
    (first, *rest), rows = sentences(diff), notable(diff)
    if style == "markdown":
        lines = [f"**{first}**", "", *(f"- {tables.markdown_text(line)}" for line in rest)]
    else:
        lines = [first, *map(tables.one_line, rest)]
    write = tables.as_markdown if style == "markdown" else tables.as_text
    return "\n".join([*lines, *([] if rows.empty else ["", write(rows)])])
