"""Formats a table as text, Markdown, CSV or JSON, escaping the user's text in each format."""

import html
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from benchlib.report.columns import columns_of
from benchlib.results.run_data import RunData


def readable(run: RunData | None, table: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the columns to show to a reader, as strings with units.

    `table` defaults to the run's own table. The reason and the warnings are moved to the end.
    """
    if table is None:
        table = run.table() if run else pd.DataFrame()
    shown: dict[str, list[str]] = {}
    for column in sorted(columns_of(run, table), key=lambda c: c.name in ("reason", "warnings")):
        title = f"{column.title} ({column.name})" if column.title in shown else column.title
        shown[title] = column.texts
        if column.intervals and any(column.intervals):
            shown[f"{title}, 95%"] = column.intervals
    return pd.DataFrame(shown)


def one_line(text: str) -> str:
    """Replace control characters, which could move a terminal's cursor or end a table's row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _cells(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    """Return the header and then each row, as lists of escaped strings."""
    rows: Sequence[Sequence[Any]] = [frame.columns, *frame.to_numpy()]
    return [[escape(one_line(str(cell))) for cell in row] for row in rows]


def as_text(frame: pd.DataFrame) -> str:
    rows = _cells(frame, str)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_text(text: str) -> str:
    """Escape the text, so that Markdown shows it unchanged and on one line."""
    symbol = r"[\\`*\[\]|~$]"
    letter_or_digit = r"[^\W_]"
    # An underscore inside a word, as in batch_size, has no meaning in Markdown and is left alone.
    marks = f"{symbol}|(?<!{letter_or_digit})_|_(?!{letter_or_digit})"
    return html.escape(re.sub(marks, r"\\\g<0>", one_line(text)), quote=False)


def as_markdown(frame: pd.DataFrame) -> str:
    header, *rows = _cells(frame, markdown_text)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def as_csv(frame: pd.DataFrame) -> str:
    """Return the table as CSV. Text that looks like a formula gets a leading apostrophe."""

    def escape_formula(value: Any) -> Any:
        looks_like_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if looks_like_formula else value

    # `dtype=object` keeps pandas from converting the values, such as integers to floats.
    safe = frame.astype(object).apply(
        lambda column: pd.Series(map(escape_formula, column), column.index, dtype=object)
    )
    # If lines end in "\r\n", the CSV writer also quotes a cell that contains "\r" without "\n".
    return str(safe.rename(columns=escape_formula).to_csv(index=False, lineterminator="\r\n"))


def as_json(frame: pd.DataFrame) -> str:
    is_known = frame.notna() & ~frame.isin([math.inf, -math.inf])  # JSON has no infinity
    records = frame.astype(object).where(is_known, None).to_dict("records")
    return json.dumps(records, indent=1)
