"""Speed-ups over the baseline, each with its interval."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.plots import canvas
from benchlib.plots.canvas import Names, Plot
from benchlib.report.summary import case_names
from benchlib.results.run_data import RunData

_MAX_POINTS = 48  # more would not fit on a screen


def compared_rows(run: RunData, where: dict[str, Any] | None) -> tuple[pd.DataFrame, str, str]:
    """Return the rows with a verdict or a failure, the compared axis, and the baseline's name."""
    table = canvas.filter_rows(run.table(), where)
    axis = run.manifest["settings"]["compare"]
    if axis is None or "verdict" not in table or table["verdict"].isna().all():
        return table[:0], "", ""
    baselines = {
        case: run.manifest["cases"][baseline][axis]
        for case in table.index
        if (baseline := run.results[case].baseline) is not None
    }
    table = table.loc[list(baselines)]
    has_failed = ~table["status"].isin(["ok", "unsupported", "pending"])
    name = " or ".join(dict.fromkeys(map(str, baselines.values())))
    return table[table["verdict"].notna() | has_failed], axis, name


@canvas.redrawable
def speedups(run: RunData, by: Names = None, where: dict[str, Any] | None = None) -> Plot | None:
    """Plot each variant's speed-up over the baseline, with its 95% confidence interval.

    There is a panel for each value of the `by` axes.
    """
    table, axis, baseline = compared_rows(run, where)
    if table.empty:
        return None
    table = table[table["speedup"].notna()]
    if table.empty:
        return None
    axes = canvas.check_columns(by, table)
    naming = canvas.distinguishing_axes(run, table, [*axes, axis]) or [axis]
    if axis == "environment" and baseline == "current":
        baseline = "the current environment"
    title = f"Speed-up over {baseline}, with 95% intervals"
    if not table["verdict"].isin(["faster", "slower"]).all():
        title += ". A hollow point shows no clear difference"
    if len(table) > _MAX_POINTS:
        title += f". These are the {_MAX_POINTS} largest changes of {len(table):,}"
        table = table.loc[np.log(table["speedup"]).abs().nlargest(_MAX_POINTS).index].sort_index()
    title += canvas.missing(run, where)
    parts, title = canvas.first_panels(canvas.split(table, axes), title)
    rows_are_variants = naming == [axis]  # they then need no legend
    variants = list(table[axis].unique())
    number_of = canvas.style_numbers(run, [axis])
    slots = 1 if rows_are_variants else len(variants)  # the points that share a row
    row_inches = 0.16 + 0.11 * slots
    heights = [0.9 + row_inches * len(set(case_names(rows, naming))) for _, rows in parts]
    figure, panels = canvas.new_figure(title, len(parts), heights, sharex=True)
    for panel, (heading, rows) in zip(panels, parts, strict=True):
        row_names = case_names(rows, naming)
        names = list(dict.fromkeys(row_names))
        for index, name, row in zip(rows.index, row_names, rows.to_dict("records"), strict=True):
            slot = 0 if rows_are_variants else variants.index(row[axis])
            y = names.index(name) + 0.7 * ((slot + 0.5) / slots - 0.5)
            style = canvas.style(number_of(rows.loc[[index]]))
            face = style["color"] if row["verdict"] in ("faster", "slower") else "white"
            panel.plot([row["speedup_low"], row["speedup_high"]], [y, y], color=style["color"])
            panel.plot(row["speedup"], y, markerfacecolor=face, **style)
            panel.plot([], [], linestyle="", label=canvas.escape(row[axis]), **style)
        panel.axvline(1, color="black", linewidth=0.8)
        canvas.title_panel(panel, heading)
        panel.set_xscale("log")
        canvas.name_rows(panel, names)
    canvas.keep_in_view(panels[0].xaxis, pd.concat([table["speedup"], pd.Series([1.0])]))
    for panel in panels:
        canvas.label_as_ratio(panel)
        _mark_cut_intervals(panel)
    panels[-1].set_xlabel("speed-up; further right is faster", size=9)
    if not rows_are_variants:
        canvas.legend(figure, may_go_above=True)
    return figure


def _mark_cut_intervals(panel: Axes) -> None:
    """Draw an arrowhead where an interval runs off the axis."""
    left, right = panel.get_xlim()
    for line in [line for line in panel.lines if np.size(line.get_xdata()) == 2]:
        (low, y), (high, other_y) = np.asarray(line.get_xydata())
        for is_cut, x, marker in ((low < left, left, "<"), (high > right, right, ">")):
            if is_cut and y == other_y:
                panel.scatter(x, y, 20, color=line.get_color(), marker=marker, clip_on=False)
