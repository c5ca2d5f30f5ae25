"""Pieces of the sentences in which a report states its findings."""

import pandas as pd

from benchlib.analysis.run import Run
from benchlib.report import units
from benchlib.report.summary import case_names, varying_axes


def names(run: Run, rows: pd.DataFrame, without: str | list[str] | None = None) -> list[str]:
    """A short name for each row, from the axes that vary."""
    left_out = [without] if isinstance(without, str) else without or []
    axes = [axis for axis in varying_axes(run, rows) if axis not in left_out]
    if not axes or run.axes[0] not in [*axes, *left_out]:
        axes = [*run.axes[:1], *axes]
    return case_names(rows, axes)


def throughput(row: pd.Series, things: str) -> str:
    """Such as "312 images/s [305, 319]"."""
    text = f"{units.number(row['items_per_s'])} {things}/s"
    if pd.isna(row["low_s"]):
        return text
    low, high = (units.number(row["items"] / row[end]) for end in ("high_s", "low_s"))
    return f"{text} [{low}, {high}]"


def spread(values: pd.Series, style: str) -> str:
    """Such as "55% to 64%", or "55%" when the ends read the same."""
    return " to ".join(dict.fromkeys(format(end, style) for end in (values.min(), values.max())))
