"""Gives a table's columns their titles, units and intervals. A column's name decides these."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from benchlib import units
from benchlib.results.roofline import SUSPICIOUS_SHARE
from benchlib.results.run_data import RunData

INTERVAL_COLUMNS = {
    "mean_s": ("low_s", "high_s"),
    "speedup": ("speedup_low", "speedup_high"),
    "difference_s": ("difference_low_s", "difference_high_s"),
    "items_per_s": ("items_per_s_low", "items_per_s_high"),
    "p95_s": ("p95_low_s", "p95_high_s"),
    "p99_s": ("p99_low_s", "p99_high_s"),
}
RATE_UNITS = {"flops_per_s": "FLOP/s", "bytes_per_s": "B/s", "flops": "FLOP"}
TOTAL_MEMORY = "peak memory"  # what is held between calls, plus what a call adds
# A case that reaches less than this share of a hardware limit has some other bottleneck.
_NEAR_SHARE = 0.5
_TITLES = {
    "mean_s": "time",
    "flops_per_s": "FLOP rate",
    "bytes_per_s": "data rate",
    "items_per_s": "items/s",
    "peak_bytes": "added by a call",
    "held_bytes": "held between calls",
    "saved_bytes": "saved for backward",
    "gradients": "gradients that agree",
    "speedup": "speed-up",
    "storage_bytes": "storage",
    "weight_bytes": "weights",
    "limit_share": "share of limit",
    "bound": "nearest limit",
    "own_s": "own time",
    "one_off_s": "one-off cost",
    "break_even_calls": "calls to break even",
    "wall_s": "wall time",
    "device_s": "device time",
    "host_s": "host time",
    "workspace_bytes": "cuBLAS workspace",
    "example_flops": "work for an example",
    "sm_mhz": "GPU MHz",
}
# These are only in the CSV, or are shown within another column.
_LEFT_OUT = (
    *(end for ends in INTERVAL_COLUMNS.values() for end in ends),
    "median_s",
    "std_s",
    "max_error",
    "flops",
    "bytes",
    "traffic",
    "items",
    "item_name",
    "first_call_s",
    "page_faults",
    "apart",
    "traceback",
    "peak_memory_bytes",
)


@dataclass
class Column:
    """A table column, formatted for display. An unknown value is an empty string."""

    name: str
    title: str
    texts: list[str]
    intervals: list[str] | None = None
    is_axis: bool = False


def title_of(name: str, run: RunData | None = None) -> str:
    if run and name in run.axes:
        return name.replace("_", " ")
    if name == "peak_memory_bytes":
        return TOTAL_MEMORY
    title = _TITLES.get(name, name.removesuffix("_s").replace("speedup", "speed-up"))
    if run and name == "items_per_s" and len(known := _declared_item_names(run)) == 1:
        title = f"{known[0]}/s"
    if run and name == "break_even_calls" and (axis := run.manifest["settings"]["compare"]):
        return f"{title} with {run.manifest['cases'][0][axis]}"  # the baseline variant
    return title.replace("_", " ")


def axis_columns(axes: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """Map each axis to its column's name, which gets the prefix `axis_` if the name is taken."""
    return {axis: f"axis_{axis}" if axis in taken else axis for axis in axes}


def intervals_of(run: RunData | None) -> dict[str, tuple[str, str]]:
    """Map each figure's column to the two columns that hold its confidence interval."""
    found = dict(INTERVAL_COLUMNS)
    for phase in run.phases if run else ():
        found[f"{phase}_s"] = f"{phase}_low_s", f"{phase}_high_s"
        found[f"{phase}_speedup"] = f"{phase}_speedup_low", f"{phase}_speedup_high"
    users_columns = run.users_columns if run else set()
    return {name: ends for name, ends in found.items() if users_columns.isdisjoint(ends)}


def interval_ends(name: str) -> tuple[str, str]:
    """Return the names of a figure's interval columns, such as `epoch_low_s` for `epoch_s`."""
    stem, unit = (name[:-2], "_s") if name.endswith("_s") else (name, "")
    return INTERVAL_COLUMNS.get(name, (f"{stem}_low{unit}", f"{stem}_high{unit}"))


def with_companions(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Select those of the columns that exist, with their intervals, status and warnings."""
    wanted = [each for name in names for each in (name, *interval_ends(name))]
    return table[[name for name in (*wanted, "status", "reason", "warnings") if name in table]]


def with_derived_figures(table: pd.DataFrame) -> pd.DataFrame:
    """Add the figures that findings quote and that are computed from a row's other columns."""
    derived = {}
    known = set(table)
    if {"peak_bytes", "held_bytes"} <= known:
        derived["peak_memory_bytes"] = table["peak_bytes"] + table["held_bytes"]
    if {"items", "items_per_s", "low_s", "high_s"} <= known:
        derived["items_per_s_low"] = table["items"] / table["high_s"]
        derived["items_per_s_high"] = table["items"] / table["low_s"]
    if {"verdict", "speedup", "speedup_low", "speedup_high"} <= known:
        is_slower = table["verdict"] == "slower"
        derived["slowdown"] = 1 / table["speedup"].astype(float).where(is_slower)
        derived["slowdown_low"] = 1 / table["speedup_high"].astype(float).where(is_slower)
        derived["slowdown_high"] = 1 / table["speedup_low"].astype(float).where(is_slower)
    return table.assign(**{name: derived[name] for name in derived if name not in known})


def columns_of(run: RunData | None, table: pd.DataFrame) -> list[Column]:
    """Return the columns to show to a reader, formatted, and without the empty ones."""
    axes = ["benchmark", *run.axes] if run else []
    intervals = intervals_of(run)
    users_columns = run.users_columns if run else set()
    for name in table:
        if set(interval_ends(name)) <= set(table) - users_columns:
            intervals[name] = interval_ends(name)
    left_out = {*_LEFT_OUT, *(end for ends in intervals.values() for end in ends)}
    if run and "item_name" in run.users_columns:
        left_out.remove("item_name")
    if run and len(run.phases) == 1:  # it would repeat the whole call
        left_out |= {f"{run.phases[0]}_{name}" for name in ("speedup", "verdict")}
    columns: dict[str, Column] = {}
    for name in table:
        is_only_benchmark = name == "benchmark" and table[name].nunique() == 1
        if is_only_benchmark or (name in left_out and name not in axes):
            continue
        title = title_of(name, run)
        is_taken = title in columns or (title in axes and name not in axes)
        texts = _texts(table[name], plain=name in axes, is_users=name in users_columns)
        column = Column(name, name if is_taken else title, texts, is_axis=name in axes)
        if (ends := intervals.get(name)) and set(ends) <= set(table):
            pairs = zip(*(_texts(table[end]) for end in ends), strict=True)
            column.intervals = [f"{low} – {high}" if low else "" for low, high in pairs]
        if name == "items_per_s" and run and len(_declared_item_names(run)) > 1:
            _name_each_rate(column, table)
        if name == "bound" and "limit_share" in table and name not in users_columns:
            is_far = (table["limit_share"] < _NEAR_SHARE) & (table["bound"] != "overhead")
            column.texts = ["" if far else t for t, far in zip(column.texts, is_far, strict=True)]
        if name == "peak_bytes" and "held_bytes" in table:
            total = with_derived_figures(table)["peak_memory_bytes"].rename("total_bytes")
            columns[TOTAL_MEMORY] = Column(TOTAL_MEMORY, TOTAL_MEMORY, _texts(total))
        columns[column.title] = column
    return [column for column in columns.values() if any(column.texts)]


def _declared_item_names(run: RunData) -> list[str]:
    return list({result.item_name or "items" for result in run.results if result.items})


def _name_each_rate(column: Column, table: pd.DataFrame) -> None:
    """Put the unit into each cell, as in "5 tokens/s", for rows that count different items."""
    names = table.reindex(columns=["item_name"])["item_name"].astype(object).fillna("items")
    column.title = "throughput"
    column.texts = [
        f"{text} {name}/s" if text else "" for text, name in zip(column.texts, names, strict=True)
    ]


def _formatter(column: str, is_users: bool) -> Callable[[Any], str]:
    """Return the function that formats a column's values, chosen by the column's name.

    A user's column gets a unit from the end of its name, but is never shown as a percentage.
    """
    if column.endswith("_flops"):
        return lambda value: units.rate(value, "FLOP")
    if column in RATE_UNITS:
        return lambda value: units.rate(value, RATE_UNITS[column])
    if column.endswith("_s") and not column.endswith("_per_s"):
        return units.duration
    if column.endswith("_bytes"):
        return units.size
    if column == "cosine":
        return "{:.4f}".format
    if is_users:
        return _plain_number
    if column.removesuffix("_low").removesuffix("_high").endswith(("speedup", "slowdown")):
        return lambda value: f"{units.number(value)}x" if value >= 0.995 else f"{value:#.2g}x"
    if column == "limit_share":
        return lambda value: "beyond it" if value > SUSPICIOUS_SHARE else units.share(value)
    if column == "share" or column.endswith("_share"):
        return units.share
    if column in ("accuracy", "top_agreement", "coverage", "false_alarms", "detection"):
        return "{:.1%}".format
    if column in ("error_median", "error_p90"):
        return "{:.2%}".format
    if column == "error":
        return "{:.2g}".format
    if column.endswith("_error"):
        return "{:.1g}".format
    return _plain_number


def _plain_number(value: float) -> str:
    return f"{value:,.0f}" if value % 1 == 0 else units.number(value)


def _texts(values: pd.Series, plain: bool = False, is_users: bool = False) -> list[str]:
    has_unit = values.dtype == float or (
        values.dtype == int and str(values.name).endswith("_bytes")
    )
    show = str if plain or not has_unit else _formatter(str(values.name), is_users)
    return ["" if gap else show(value) for value, gap in zip(values, values.isna(), strict=True)]
