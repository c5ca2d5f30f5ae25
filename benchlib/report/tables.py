"""A run's table as text. In every format, the user's text stays text."""

import html
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from benchlib.report import units
from benchlib.timing.analysis.run_data import RunData

INTERVAL_COLUMNS = {
    "median_s": ("low_s", "high_s"),
    "speedup": ("speedup_low", "speedup_high"),
    "difference_s": ("difference_low_s", "difference_high_s"),
    "p95_s": ("p95_low_s", "p95_high_s"),
    "p99_s": ("p99_low_s", "p99_high_s"),
}
_MAX_UNWRAPPED_LENGTH = 60
RATE_UNITS = {"flops_per_s": "FLOP/s", "bytes_per_s": "B/s", "flops": "FLOP"}
# Notebooks pass plain tables, so a column's name decides its title and its format.
_TITLES = {
    "median_s": "time",
    "flops_per_s": "FLOP rate",
    "bytes_per_s": "data rate",
    "items_per_s": "items/s",
    "peak_bytes": "peak memory",
    "held_bytes": "held memory",
    "speedup": "speed-up",
    "storage_bytes": "storage",
    "weight_bytes": "weights",
    "limit_share": "of limit",
    "relative_error": "error",
    "own_s": "own time",
    "one_off_s": "one-off cost",
    "wall_s": "wall time",
    "device_s": "device time",
    "host_s": "host time",
    "workspace_bytes": "cuBLAS workspace",
    "sm_mhz": "GPU MHz",
}
# These are only in the CSV, or are shown within another column.
_LEFT_OUT = (
    *(end for ends in INTERVAL_COLUMNS.values() for end in ends),
    *("mean_s", "std_s", "max_error"),
    *(
        "flops",
        "bytes",
        "traffic",
        "items",
        "item_name",
        "first_call_s",
        "page_faults",
        "apart",
        "traceback",
    ),
)


def _formatter(column: str) -> Callable[[Any], str]:
    if column in RATE_UNITS:
        return lambda value: units.rate(value, RATE_UNITS[column])
    if column.endswith("_s") and not column.endswith("_per_s"):
        return units.duration
    if column.endswith("_bytes"):
        return units.size
    if column.endswith(("speedup", "speedup_low", "speedup_high")):
        return lambda value: f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"
    if column in ("limit_share", "share"):
        return units.share
    if column in ("accuracy", "coverage", "false_alarms", "detection"):
        return "{:.1%}".format
    if column in ("error_median", "error_p90"):
        return "{:.2%}".format
    if column in ("error", "cosine"):
        return "{:.2g}".format if column == "error" else "{:.4f}".format
    if column.endswith("_error"):
        return "{:.1g}".format
    return lambda value: f"{value:,.0f}" if value == int(value) else units.number(value)


def _texts(values: pd.Series, plain: bool = False) -> list[str]:
    show = str if plain or values.dtype != float else _formatter(str(values.name))
    return ["" if pd.isna(value) else show(value) for value in values]


def item_names(run: RunData | None, table: pd.DataFrame) -> pd.Series:
    """What `items_per_s` counts, in each row that has it."""
    if "items_per_s" not in table:
        return pd.Series(None, table.index, object)
    if run is None or "item_name" in run._users_columns:
        names = "items"
    elif "item_name" in table:
        names = table["item_name"].fillna("items")
    else:  # a notebook has picked some columns
        known = {result.item_name for result in run._results if result.items is not None}
        names = (len(known) == 1 and known.pop()) or "items"
    return pd.Series(names, table.index, object).where(table["items_per_s"].notna())


def readable(run: RunData | None, table: pd.DataFrame | None = None) -> pd.DataFrame:
    """The columns that a reader wants, as strings with units. Empty columns are dropped."""
    if table is None:
        table = run.table() if run else pd.DataFrame()
    axes = run.axes if run else []
    intervals, left_out, titles = dict(INTERVAL_COLUMNS), set(_LEFT_OUT), dict(_TITLES)
    for phase in run._phases if run else ():
        of_phase = {
            f"{phase}_s": (f"{phase}_low_s", f"{phase}_high_s"),
            f"{phase}_speedup": (f"{phase}_speedup_low", f"{phase}_speedup_high"),
        }
        intervals |= of_phase
        titles[f"{phase}_speedup"] = f"{phase} speed-up"
        left_out |= {end for ends in of_phase.values() for end in ends}
        if run and len(run._phases) == 1:  # they would repeat the whole call's
            del intervals[f"{phase}_s"]
            left_out |= {f"{phase}_speedup", f"{phase}_verdict"}
    if run and "item_name" in run._users_columns:
        left_out.discard("item_name")
    items = item_names(run, table)
    if items.nunique() == 1:
        titles["items_per_s"] = f"{items.dropna().iloc[0]}/s"
    shown: dict[str, list[str]] = {}
    for column in table:
        is_axis = column in axes
        if column == "benchmark" and table[column].nunique() == 1:
            continue
        if column in left_out and not is_axis:
            continue
        title = column if is_axis else titles.get(column, column.removesuffix("_s"))
        title = column if title in shown or title in axes else title.replace("_", " ")
        shown[title] = _texts(table[column], plain=is_axis)
        if column == "items_per_s" and items.nunique() > 1:
            named = zip(shown.pop(title), items, strict=True)
            shown["throughput"] = [text and f"{text} {name}/s" for text, name in named]
        if (ends := intervals.get(column)) and set(ends) <= set(table):
            pairs = zip(*(_texts(table[end]) for end in ends), strict=True)
            shown[f"{title}, 95%"] = [f"{low} – {high}" if low else "" for low, high in pairs]
    order = sorted(shown, key=lambda title: title in ("reason", "warnings"))
    return pd.DataFrame({title: shown[title] for title in order if any(shown[title])})


def one_line(text: str) -> str:
    """Removes control characters, which could move a terminal's cursor or end a table's row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def _cells(frame: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    rows: Sequence[Sequence[Any]] = [frame.columns, *frame.to_numpy()]
    return [[escape(one_line(str(cell))) for cell in row] for row in rows]


def as_text(frame: pd.DataFrame) -> str:
    rows = _cells(frame, str)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def markdown_text(text: str) -> str:
    marks = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])"
    return html.escape(re.sub(marks, r"\\\g<0>", one_line(text)), quote=False)


def as_markdown(frame: pd.DataFrame) -> str:
    header, *rows = _cells(frame, markdown_text)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _html_cell(text: str) -> str:
    """A sentence wraps, but a number stays with its unit."""
    wrapping = ' style="white-space:normal;min-width:24rem"' * (len(text) > _MAX_UNWRAPPED_LENGTH)
    return f"<td{wrapping}>{text}</td>"


def as_html(frame: pd.DataFrame) -> str:
    header, *rows = _cells(frame, html.escape)
    lines = [f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows]
    return (
        f"<table><thead><tr><th>{'</th><th>'.join(header)}</th></tr></thead>"
        f"<tbody>{''.join(lines)}</tbody></table>"
    )


def as_csv(frame: pd.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets an apostrophe."""

    def inert(value: Any) -> Any:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    safe = frame.astype(object).apply(
        lambda column: pd.Series(map(inert, column), column.index, dtype=object)
    )
    # With this line end, a lone carriage return inside a cell is quoted too.
    return str(safe.rename(columns=inert).to_csv(index=False, lineterminator="\r\n"))


def as_json(frame: pd.DataFrame) -> str:
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return json.dumps(records, indent=1)
