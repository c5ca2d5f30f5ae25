"""A time or a rate against a numeric axis."""

import math
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Names, Plot
from benchlib.plots.fitting import Thinned
from benchlib.report.columns import intervals_of, title_of, with_derived_figures
from benchlib.results.run_data import RunData

# More tick labels than this would run into each other.
_MAX_TICKS = 11
_MAX_LINES = 30  # in a panel


def _interval(run: RunData, rows: pd.DataFrame, column: str) -> tuple[pd.Series, pd.Series]:
    """Return the ends of a column's intervals. They are NaN if the column has none."""
    if column.endswith("_per_s"):
        work = rows[column] * rows["mean_s"]
        return work / rows["high_s"], work / rows["low_s"]
    ends = intervals_of(run).get(column)
    if ends and set(ends) <= set(rows):
        return rows[ends[0]], rows[ends[1]]
    unknown = pd.Series(math.nan, rows.index)
    return unknown, unknown


def _tick_text(value: float) -> str:
    return units.rate(value, trim=True) if value >= 1e4 else f"{value:g}"


def _tick_at_values(panel: Axes, x: pd.Series) -> None:
    if x.min() > 0 and canvas.decades_spanned(x) >= 0.9:  # from 1 to 8 counts as a decade
        panel.set_xscale("log")
    values = sorted(x.unique())
    values = values[:: len(values) // _MAX_TICKS + 1]
    panel.xaxis.set_major_locator(Thinned(ticker.FixedLocator(values), _tick_text))
    panel.xaxis.set_major_formatter(lambda value, _: _tick_text(value))
    panel.set_xticks([], minor=True)


@canvas.redrawable
def scaling(
    run: RunData,
    x: str,
    y: str = "mean_s",
    by: Names = None,
    title: str = "",
    where: dict[str, Any] | None = None,
    lone_points: bool = True,
) -> Plot | None:
    """Plot the table's column `y` against the axis `x`.

    There is a panel for each value of the `by` axes, and a line for each value of the other axes.
    `title` replaces the name of `y` in the labels. `lone_points=False` leaves out lines that have
    only one point.
    """
    table = with_derived_figures(canvas.timed_rows(run, where))
    if y not in table:
        return None
    table = table.dropna(subset=[*canvas.check_columns(x, table), y])
    if table.empty:
        return None
    axes = canvas.check_columns(by, table)
    series = canvas.distinguishing_axes(run, table, [*axes, x])
    if not lone_points:
        if series:
            points = table.groupby(series, dropna=False)[x].transform("nunique")
        else:
            points = table[x].nunique()
        table = table[pd.Series(points, table.index) > 1]
        if table.empty:
            return None
        series = canvas.distinguishing_axes(run, table, [*axes, x])
    # A variant keeps its colour, and other axes then differ by their marker.
    compared = run.manifest["settings"]["compare"]
    coloured = [compared] if compared and compared in (*series, *axes) else series
    marked = [axis for axis in series if axis not in coloured] or coloured
    colour = canvas.style_numbers(run, coloured)
    marker = canvas.style_numbers(run, marked)
    title = title or title_of(y, run)
    low, _ = _interval(run, table, y)
    intervals = ", with 95% intervals" if low.notna().any() else ""
    heading = f"{title[0].upper()}{title[1:]} against {x}{intervals}{canvas.missing(run, where)}"
    parts, heading = canvas.first_panels(canvas.split(table, axes), heading)
    if any(rows.groupby(series).ngroups > _MAX_LINES for _, rows in parts if series):
        heading += f" (the first {_MAX_LINES} lines)"
    figure, panels = canvas.new_figure(heading, len(parts), 3.2, 3 if len(parts) % 3 == 0 else 2)
    for panel, (name, rows) in zip(panels, parts, strict=True):
        for label, line in canvas.split(rows, series)[:_MAX_LINES]:
            line = line.sort_values(x)
            panel.errorbar(
                line[x], line[y], canvas.whiskers(line[y], *_interval(run, line, y)), label=label,
                color=COLOURS[colour(line) % len(COLOURS)],
                marker=MARKERS[marker(line) % len(MARKERS)],
                markersize=5, capsize=2, linewidth=1.4,
            )  # fmt: skip
        canvas.title_panel(panel, name)
        panel.set_xlabel(canvas.escape(x))
        panel.set_ylabel(canvas.escape(title), size=9)
        if (decades := canvas.decades_spanned(rows[y])) >= 1:
            panel.set_yscale("log")
            canvas.label_with_units(panel.yaxis, y, decades)
        else:
            panel.set_ylim(bottom=0)
            canvas.label_with_units(panel.yaxis, y)
        canvas.keep_in_view(panel.yaxis, rows[y][rows[y] > 0])
        if pd.api.types.is_numeric_dtype(rows[x]):
            _tick_at_values(panel, rows[x])
    canvas.legend(figure, columns=5)
    return figure
