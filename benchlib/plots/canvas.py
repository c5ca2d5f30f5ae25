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

from benchlib.errors import InputError, suggestion
from benchlib.report import units
from benchlib.report.summary import case_names
from benchlib.report.tables import RATE_UNITS
from benchlib.timing.analysis.run_data import RunData

COLOURS = sns.color_palette("colorblind")
MARKERS = "osD^vPX"
GRID_COLOUR = "#e4e7eb"
# At 100 pixels an inch, this fills the width of the report's page.
_WIDTH_INCHES = 10.5
# Images have more pixels than are shown, so that they stay sharp on dense screens.
_DPI = 140
# A title and tick labels take about this much of a panel's height.
_MARGIN_INCHES = 0.7

Names = str | Sequence[str] | None


class Plot(Figure):
    """A figure that shows itself in any notebook, without pyplot's global state."""

    def _repr_mimebundle_(self, **_: Any) -> tuple[dict[str, str], dict[str, Any]]:
        file = io.BytesIO()
        self.savefig(file, format="png", dpi=_DPI)
        data = {"image/png": base64.b64encode(file.getvalue()).decode()}
        width = round(self.get_figwidth() * 100)
        return data | {"text/plain": self.get_suptitle()}, {"image/png": {"width": width}}


def style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def escape(text: object) -> str:
    """matplotlib would read dollar signs as mathematics, and hide a label that starts with `_`."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def check_columns(names: Names, table: pd.DataFrame) -> list[str]:
    """One name or several as a list. A name that is no column of the table is refused."""
    result = [names] if isinstance(names, str) else list(names or ())
    for name in result:
        if name not in table:
            raise InputError(f"The run has no column {name!r}. {suggestion(name, table.columns)}")
    return result


def filter_rows(table: pd.DataFrame, where: dict[str, Any] | None) -> pd.DataFrame:
    """The rows that have, on each axis named, that value or one of those values."""
    for name, wanted in (where or {}).items():
        check_columns(name, table)
        table = table[table[name].isin(wanted if isinstance(wanted, list) else [wanted])]
    return table


def timed_rows(run: RunData, where: dict[str, Any] | None = None) -> pd.DataFrame:
    """The rows of the run's table that have a time."""
    return filter_rows(run.table(), {"status": "ok"} | (where or {}))


def short_label(value: Any) -> str:
    """An axis value for a tick: 1000000 gives "1 M"."""
    return (
        units.rate(value, trim=True) if isinstance(value, int) and value >= 10_000 else str(value)
    )


def split(table: pd.DataFrame, by: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """The rows for each value of those axes, in the grid's order, with a title."""
    if not by:
        return [("", table)]
    parts = [rows for _, rows in table.groupby(by, sort=False, dropna=False)]
    return [(escape(case_names(rows.head(1), by)[0]), rows) for rows in parts]


def distinguishing_axes(run: RunData, table: pd.DataFrame, used: Iterable[str] = ()) -> list[str]:
    """The further axes that are needed, beside those already used, to tell these rows apart."""
    axes, result = list(used), []
    distinct = len(table[axes].drop_duplicates()) if axes else 1
    for axis in ["benchmark", *run.axes]:
        if axis not in axes and (count := len(table[[*axes, axis]].drop_duplicates())) > distinct:
            axes.append(axis)
            result.append(axis)
            distinct = count
    return result


def new_figure(
    title: str, count: int, height: float | list[float], columns: int = 2, **sharing: Any
) -> tuple[Plot, list[Axes]]:
    """A figure with `count` panels. `height` is in inches, for all panels or for each."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    wanted = height if isinstance(height, list) else [height] * count
    heights = [max(wanted[row * columns : (row + 1) * columns]) for row in range(rows)]
    figure = Plot(figsize=(_WIDTH_INCHES, sum(heights) + _MARGIN_INCHES), layout="constrained")
    figure.suptitle(escape(title), x=0.01, ha="left", fontweight="bold", fontsize=12)
    # Ratios size the drawing area, which is what remains beside a title and ticks.
    ratios = [max(0.2, inches - _MARGIN_INCHES) for inches in heights]
    axes = list(figure.subplots(rows, columns, squeeze=False, height_ratios=ratios, **sharing).flat)
    for unused in axes[count:]:
        unused.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9, labelbottom=True)
    return figure, axes[:count]


def title_panel(panel: Axes, title: str) -> None:
    panel.set_title(title, loc="left", fontsize=10)


def legend(figure: Plot, columns: int = 6) -> None:
    """One legend under the figure, for all its panels."""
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
    unit = RATE_UNITS.get(column, "")
    return lambda value: units.rate(value, unit, trim=True)


def label_with_units(axis: Axis, column: str, decades: float | None = None) -> None:
    """Labels the ticks with the column's unit. For a log axis, give the `decades` that it spans."""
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
    axis.grid(True, color=GRID_COLOUR)


def decades_spanned(values: pd.Series) -> float:
    """How many decades the positive values span."""
    positive = values[values > 0]
    return math.log10(positive.max() / positive.min()) if len(positive) else 0.0


def whiskers(values: pd.Series, low: pd.Series, high: pd.Series) -> list[pd.Series]:
    """Intervals as the distances that `errorbar` takes. A missing interval draws nothing."""
    return [(values - low).clip(lower=0), (high - values).clip(lower=0)]


def name_rows(panel: Axes, names: list[str]) -> None:
    """One row for each name, from the top down, with faint lines between."""
    panel.set_yticks(range(len(names)), map(escape, names))
    panel.set_yticks([row + 0.5 for row in range(len(names) - 1)], minor=True)
    panel.set_ylim(len(names) - 0.45, -0.55)
    panel.tick_params(axis="y", which="both", length=0)
    panel.yaxis.grid(True, which="minor", color="#eef0f3")


def label_as_ratio(panel: Axes) -> None:
    """Labels a logarithmic x axis as factors."""
    low, high = panel.get_xlim()
    label_with_units(panel.xaxis, "ratio", math.log10(high / low))
    panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
