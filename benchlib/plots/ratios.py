"""Speed-ups over the baseline: intervals for a few cases, a heat map for many."""

import itertools
import math
from typing import Any

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.patches import Patch, Rectangle

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Names, Plot
from benchlib.report.summary import case_names
from benchlib.timing.analysis.run_data import RunData

# The scale is fixed, so that a colour means the same speed-up in every report.
_COLOUR_SCALE: Any = ScalarMappable(LogNorm(1 / 16, 16), "PuOr")
_UNDECIDED_STYLES: dict[str, dict[str, Any]] = {
    "same": {"facecolor": "#d9dde2"},
    "inconclusive": {"facecolor": "white", "hatch": "////", "edgecolor": "#d0d5db"},
}
_FAILED_STYLE: dict[str, Any] = {"facecolor": "#ffd9d0"}
# Beyond this many doublings or halvings, a cell is too dark for black text.
_DARK_DOUBLINGS = 2.3


def _candidates(run: RunData, where: dict[str, Any] | None) -> tuple[pd.DataFrame, str, str]:
    """The rows that have a baseline, the compared axis, and the baseline's name."""
    table, axis = canvas.filter_rows(run.table(), where), run.manifest["settings"]["compare"]
    if axis is None or "verdict" not in table or table["verdict"].isna().all():
        return table[:0], "", ""
    baselines = table[table["verdict"].isna() & (table["speedup"] == 1)][axis].unique()
    failed = ~table["status"].isin(["ok", "unsupported"]) & ~table[axis].isin(baselines)
    return table[table["verdict"].notna() | failed], axis, " or ".join(map(str, baselines))


def speedups(run: RunData, by: Names = None, where: dict[str, Any] | None = None) -> Plot | None:
    """Each variant's speed-up with its interval, in a panel for each value of the `by` axes."""
    table, axis, baseline = _candidates(run, where)
    if table.empty or (table := table[table["speedup"].notna()]).empty:
        return None
    axes = canvas.check_columns(by, table)
    naming = canvas.distinguishing_axes(run, table, [*axes, axis]) or run.axes[:1]
    table = table.assign(name=case_names(table, naming))
    names, variants = (list(table[column].unique()) for column in ("name", axis))
    parts = canvas.split(table, axes)
    title = f"Speed-up over {baseline}, with 95% intervals; hollow where not clearly different"
    rows_are_variants = naming == [axis]  # they then need no colours and no legend
    if rows_are_variants:
        variants = [None]
    height = 0.9 + len(names) * (0.16 + 0.11 * len(variants))
    figure, panels = canvas.new_figure(title, len(parts), height, sharex=True, sharey=True)
    for panel, (heading, rows) in zip(panels, parts, strict=True):
        for row in rows.to_dict("records"):
            number = 0 if rows_are_variants else variants.index(row[axis])
            y = names.index(row["name"]) + 0.7 * ((number + 0.5) / len(variants) - 0.5)
            colour, marker = COLOURS[number % len(COLOURS)], MARKERS[number % len(MARKERS)]
            face = colour if row["verdict"] in ("faster", "slower") else "white"
            panel.plot([row["speedup_low"], row["speedup_high"]], [y, y], color=colour)
            panel.plot(row["speedup"], y, marker, color=colour, markerfacecolor=face)
            panel.plot([], [], marker, color=colour, label=canvas.escape(row[axis]))
        panel.axvline(1, color="black", linewidth=0.8)
        canvas.title_panel(panel, heading)
        panel.set_xscale("log")
        canvas.name_rows(panel, names)
    for panel in panels:
        canvas.label_as_ratio(panel)
    if not rows_are_variants:
        canvas.legend(figure)
    return figure


def _cell_text(value: float) -> str:
    if value >= 9.95:
        return f"{value:.0f}"
    return f"{value:#.2g}" if value >= 0.1 else f"{value:.1g}"


def _draw_cell(panel: Axes, x: int, y: int, row: dict[str, Any]) -> None:
    value, text_colour = row["speedup"], "black"
    if pd.isna(value):
        style, text = _FAILED_STYLE, "×"
    elif row["verdict"] in _UNDECIDED_STYLES:
        style, text_colour = _UNDECIDED_STYLES[row["verdict"]], "#47525f"
        text = "=" if row["verdict"] == "same" else f"{_cell_text(value)}?"
    else:
        style, text = {"facecolor": _COLOUR_SCALE.to_rgba(value)}, _cell_text(value)
        text_colour = "white" if abs(math.log2(value)) > _DARK_DOUBLINGS else "black"
    panel.add_patch(Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, linewidth=0, **style))
    panel.text(x, y, text, ha="center", va="center", size=8, color=text_colour)


def _name_columns(panel: Axes, columns: list[tuple[str, ...]]) -> None:
    """The last axis under each column, and the others once above each block of columns."""
    labels = [canvas.escape(column[-1].replace("_", "\n")) for column in columns]
    panel.set_xticks(range(len(columns)), labels, size=8 if len(columns) <= 12 else 6.5)
    start = 0
    for outer, block in itertools.groupby(columns, key=lambda column: column[:-1]):
        end = start + len(list(block))
        name = canvas.escape(", ".join(outer))
        panel.text((start + end - 1) / 2, -0.6, name, ha="center", va="bottom", size=9)
        if start:
            panel.axvline(start - 0.5, color="#47525f", linewidth=0.8)
        start = end


def heat_map(
    run: RunData, rows: Names, columns: Names, where: dict[str, Any] | None = None
) -> Plot | None:
    """Speed-ups on a grid of those axes, with a panel for each value of the other axes."""
    table, axis, baseline = _candidates(run, where)
    if table.empty:
        return None
    down, across = canvas.check_columns(rows, table), canvas.check_columns(columns, table)
    rest = canvas.distinguishing_axes(run, table, [*down, *across])
    table = table.assign(
        y=case_names(table, down),
        x=[tuple(map(canvas.short_label, values)) for values in table[across].to_numpy(object)],
    )
    ys, xs = list(table["y"].unique()), list(dict.fromkeys(table["x"]))
    parts = canvas.split(table, rest)
    variants = str(table[axis].iloc[0]) if table[axis].nunique() == 1 else f"each {axis}"
    title = f"Speed-up of {variants} over {baseline}"
    height = 0.8 + 0.17 * len(across) + 0.25 * len(ys)
    figure, panels = canvas.new_figure(title, len(parts), height, 1 if len(xs) > 6 else 2)
    for panel, (heading, part) in zip(panels, parts, strict=True):
        for row in part.to_dict("records"):
            _draw_cell(panel, xs.index(row["x"]), ys.index(row["y"]), row)
        panel.set_title(heading or " ", loc="left", fontsize=10, pad=16)
        _name_columns(panel, xs)
        panel.set_xlim(-0.5, len(xs) - 0.5)
        panel.set_xlabel(canvas.escape(" / ".join(across)), size=9)
        canvas.name_rows(panel, ys)
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
    bar = figure.colorbar(
        _COLOUR_SCALE, ax=panels, fraction=0.02, pad=0.01, aspect=30, extend="both"
    )
    bar.set_ticks([1 / 16, 1 / 4, 1, 4, 16], labels=["1/16", "1/4", "1", "4", "16"], size=8)
    bar.ax.yaxis.set_minor_locator(ticker.NullLocator())
    keys = [
        Patch(label="faster", facecolor=_COLOUR_SCALE.to_rgba(4.0)),
        Patch(label="slower", facecolor=_COLOUR_SCALE.to_rgba(0.25)),
        Patch(label="= same", **_UNDECIDED_STYLES["same"]),
        Patch(label="? inconclusive", **_UNDECIDED_STYLES["inconclusive"]),
        Patch(label="× failed", **_FAILED_STYLE),
    ]
    figure.legend(handles=keys, loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    return figure
