"""A time or a rate against a numeric axis."""

from typing import Any

import pandas as pd

from benchlib.analysis.run import Run
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Names, Plot
from benchlib.report import units


def _interval(rows: pd.DataFrame, column: str) -> tuple[pd.Series, pd.Series]:
    if column.endswith("_per_s"):
        work = rows[column] * rows["median_s"]
        return work / rows["high_s"], work / rows["low_s"]
    ends = {"median_s": ("low_s", "high_s"), "speedup": ("speedup_low", "speedup_high")}
    low, high = ends.get(column, (column, column))
    return rows[low], rows[high]


def scaling(
    run: Run,
    x: str,
    y: str = "median_s",
    by: Names = None,
    title: str = "",
    where: dict[str, Any] | None = None,
    lone_points: bool = True,
) -> Plot | None:
    """Column `y` against axis `x`: a panel for each value of `by`, a line for the other axes.

    `lone_points=False` leaves out each line that has only one value of `x`.
    """
    table = canvas.timed(run, where)
    if y not in table or (table := table[table[y].notna()]).empty:
        return None
    axes = canvas.listed(by, table)
    series = canvas.telling_axes(run, table, [*axes, *canvas.listed(x, table)])
    if not lone_points:
        points = (
            table.groupby(series, dropna=False)[x].transform("nunique")
            if series
            else table[x].nunique()
        )
        if (table := table[pd.Series(points, table.index) > 1]).empty:
            return None
        series = canvas.telling_axes(run, table, [*axes, x])
    parts = canvas.split(table, axes)
    styles = {name: number for number, (name, _) in enumerate(canvas.split(table, series))}
    heading = f"{title or y} against {x}, with 95% intervals"
    figure, panels = canvas.panels(heading, len(parts), 3.2, 3 if len(parts) % 3 == 0 else 2)
    for panel, (name, rows) in zip(panels, parts, strict=True):
        for label, line in canvas.split(rows, series):
            line, style = line.sort_values(x), styles[label]
            panel.errorbar(
                line[x], line[y], canvas.whiskers(line[y], *_interval(line, y)), label=label,
                color=COLOURS[style % len(COLOURS)], marker=MARKERS[style % len(MARKERS)],
                markersize=5, capsize=2, linewidth=1.4,
            )  # fmt: skip
        panel.set_title(name, loc="left", fontsize=10)
        panel.set_xlabel(canvas.plain(x))
        panel.set_ylabel(canvas.plain(title or y), size=9)
        if (decades := canvas.span(rows[y])) >= 1:
            panel.set_yscale("log")
            canvas.with_units(panel.yaxis, y, decades)
        else:
            panel.set_ylim(bottom=0)
            canvas.with_units(panel.yaxis, y)
        if pd.api.types.is_numeric_dtype(rows[x]):
            if rows[x].min() > 0 and canvas.span(rows[x]) >= 0.9:
                panel.set_xscale("log")
            values = sorted(rows[x].unique())
            values = values[:: len(values) // 11 + 1]
            labels = [units.rate(v, trim=True) if v >= 1e4 else f"{v:g}" for v in values]
            panel.set_xticks(values, labels)
            panel.set_xticks([], minor=True)
    canvas.legend(figure, columns=5 if max(map(len, styles)) < 24 else 3)
    return figure
