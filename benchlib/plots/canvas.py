"""The look that all plots share: panels, palette and axes with units."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from benchlib.analysis.run import Run
from benchlib.report import units
from benchlib.report.summary import case_names
from benchlib.spec.errors import InputError, suggestion

COLOURS = sns.color_palette("colorblind")
MARKERS = "osD^vPX"
WIDTH = 10.5
_DPI = 140

Names = str | Sequence[str] | None


class Plot(Figure):
    """A figure that shows itself in any notebook, without pyplot's global state."""

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI)
        data = {"image/png": base64.b64encode(file.getvalue()).decode()}
        width = round(self.get_figwidth() * 100)
        return data | {"text/plain": self.get_suptitle()}, {"image/png": {"width": width}}


def plain(text: object) -> str:
    """matplotlib would read dollar signs as mathematics, and hide a label that starts with _."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def listed(names: Names, table: pd.DataFrame) -> list[str]:
    found = [names] if isinstance(names, str) else list(names or ())
    for name in found:
        if name not in table:
            raise InputError(f"The run has no column {name!r}. {suggestion(name, table.columns)}")
    return found


def narrowed(table: pd.DataFrame, where: dict[str, Any] | None) -> pd.DataFrame:
    """The rows that have, on each axis named, that value or one of those values."""
    for name, wanted in (where or {}).items():
        listed(name, table)
        table = table[table[name].isin(wanted if isinstance(wanted, list) else [wanted])]
    return table


def timed(run: Run, where: dict[str, Any] | None = None) -> pd.DataFrame:
    return narrowed(run.table(), {"status": "ok"} | (where or {}))


def short(value: Any) -> str:
    """An axis value for a tick: 1000000 gives "1 M"."""
    return (
        units.rate(value, trim=True) if isinstance(value, int) and value >= 10_000 else str(value)
    )


def split(table: pd.DataFrame, by: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """The rows for each value of those axes, in the grid's order, with a title."""
    if not by:
        return [("", table)]
    parts = [rows for _, rows in table.groupby(by, sort=False, dropna=False)]
    return [(plain(case_names(rows.head(1), by)[0]), rows) for rows in parts]


def telling_axes(run: Run, table: pd.DataFrame, used: Iterable[str] = ()) -> list[str]:
    """The axes that it takes, beside those used, to tell these rows apart."""
    axes, found = list(used), []
    distinct = len(table[axes].drop_duplicates()) if axes else 1
    for axis in ["benchmark", *run.axes]:
        if axis not in axes and (count := len(table[[*axes, axis]].drop_duplicates())) > distinct:
            axes.append(axis)
            found.append(axis)
            distinct = count
    return found


def panels(
    title: str, count: int, height: float | list[float], columns: int = 2, **sharing: Any
) -> tuple[Plot, list[Axes]]:
    """`count` panels of that height in inches, or each of its own."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    wanted = height if isinstance(height, list) else [height] * count
    heights = [max(wanted[row * columns : (row + 1) * columns]) for row in range(rows)]
    figure = Plot(figsize=(WIDTH, sum(heights) + 0.7), layout="constrained")
    figure.suptitle(plain(title), x=0.01, ha="left", fontweight="bold", fontsize=12)
    # Ratios size the drawing area, which is what remains beside a title and ticks.
    ratios = [max(0.2, inches - 0.7) for inches in heights]
    axes = list(figure.subplots(rows, columns, squeeze=False, height_ratios=ratios, **sharing).flat)
    for unused in axes[count:]:
        unused.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9, labelbottom=True)
    return figure, axes[:count]


def legend(figure: Plot, columns: int = 6) -> None:
    entries: dict[str, Any] = {}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(entries) / columns))
        figure.legend(
            entries.values(), entries.keys(), loc="outside lower center", ncols=columns,
            frameon=False, fontsize=9,
        )  # fmt: skip


def tick_text(column: str) -> Callable[[float], str]:
    if column.endswith("_bytes"):
        return lambda value: units.size(value, trim=True)
    if column.endswith("_s") and not column.endswith("_per_s"):
        return lambda value: units.duration(value, trim=True)
    unit = {"flops_per_s": "FLOP/s", "bytes_per_s": "B/s"}.get(column, "")
    return lambda value: units.rate(value, unit, trim=True)


def with_units(axis: Axis, column: str, decades: float | None = None) -> None:
    """Labels the ticks. `decades` is the span of a log axis."""
    text = tick_text(column)
    if decades is None:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif column.endswith("_bytes"):
        axis.set_major_locator(ticker.LogLocator(base=2 if decades < 2.5 else 8, numticks=12))
    elif decades < 0.8:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    else:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2 else (1,)))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: text(value)))
    axis.grid(True, color="#e4e7eb")


def span(values: pd.Series) -> float:
    """In decades, over the positive values."""
    positive = values[values > 0]
    return math.log10(positive.max() / positive.min()) if len(positive) else 0.0


def whiskers(values: pd.Series, low: pd.Series, high: pd.Series) -> list[pd.Series]:
    """Distances for errorbar. A missing interval draws nothing."""
    return [(values - low).clip(lower=0), (high - values).clip(lower=0)]


def name_rows(panel: Axes, names: list[str]) -> None:
    """One row for each name, from the top down, with faint lines between."""
    panel.set_yticks(range(len(names)), map(plain, names))
    panel.set_yticks([row + 0.5 for row in range(len(names) - 1)], minor=True)
    panel.set_ylim(len(names) - 0.45, -0.55)
    panel.tick_params(axis="y", which="both", length=0)
    panel.yaxis.grid(True, which="minor", color="#eef0f3")


def as_ratio(panel: Axes) -> None:
    """Labels a logarithmic x axis as factors."""
    low, high = panel.get_xlim()
    with_units(panel.xaxis, "ratio", math.log10(high / low))
    panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
