"""Speed-ups over the baseline on a grid, for many cases."""

import itertools
import math
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.patches import Patch, Rectangle

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import Names, Plot
from benchlib.plots.fitting import text_inches, wrapped
from benchlib.plots.ratios import compared_rows
from benchlib.report.summary import case_names
from benchlib.results.run_data import RunData

# The scale is fixed, so that a colour means the same speed-up in every report.
_COLOUR_SCALE: Any = ScalarMappable(LogNorm(1 / 16, 16), "PuOr")
# The scale's middle is grey, like `same`, so every clear verdict is moved this factor away from it.
_LEAST_SHADE = 1.7
_UNDECIDED_STYLES: dict[str, dict[str, Any]] = {
    "same": {"facecolor": "#d9dde2"},
    "inconclusive": {"facecolor": "white", "hatch": "////", "edgecolor": "#d0d5db"},
}
_FAILED_STYLE: dict[str, Any] = {"facecolor": "#ffd9d0"}
# Beyond this many doublings or halvings, a cell is too dark for black text.
_DARK_DOUBLINGS = 2.3
# Drawing more cells takes too long, and nobody would read them.
_MAX_CELLS = 750
_EXCERPT_CELLS = 400  # the number of cells shown of a grid that is too large
_MAX_ROWS, _MAX_COLUMNS = 60, 24
_MAX_NARROW_COLUMNS = 5  # a narrow figure continues in further panels
_X, _Y = " column", " row"  # the leading space avoids a clash with the user's axes


def _cell_text(value: float) -> str:
    if pd.isna(value):
        return ""
    if value >= 9.95:
        return f"{value:.0f}"
    if 0.95 < value < 1.05:
        return f"{value:.2f}"
    return f"{value:#.2g}" if value >= 0.1 else f"{value:.1g}"


def _draw_cell(panel: Axes, x: int, y: int, row: dict[str, Any]) -> None:
    value = row["speedup"]
    text_colour = "black"
    if row["verdict"] in _UNDECIDED_STYLES:
        style = _UNDECIDED_STYLES[row["verdict"]]
        text_colour = "#47525f"
        text = "=" if row["verdict"] == "same" else f"{_cell_text(value)}?"
    elif pd.isna(value):
        style = _FAILED_STYLE
        text = "×"
    else:
        shade = value * _LEAST_SHADE if value > 1 else value / _LEAST_SHADE
        style = {"facecolor": _COLOUR_SCALE.to_rgba(shade)}
        text = _cell_text(value)
        text_colour = "white" if abs(math.log2(shade)) > _DARK_DOUBLINGS else "black"
    cell = Rectangle((x - 0.48, y - 0.46), 0.96, 0.92, linewidth=0, in_layout=False, **style)
    panel.add_artist(cell)  # add_patch is much slower, because it updates the axis limits
    panel.text(x, y, text, ha="center", va="center", size=8, color=text_colour, in_layout=False)


def _legend_keys(table: pd.DataFrame) -> list[Patch]:
    """Return a key for each kind of cell that the table has."""
    keys = {
        "faster": Patch(label="faster", facecolor=_COLOUR_SCALE.to_rgba(4.0)),
        "slower": Patch(label="slower", facecolor=_COLOUR_SCALE.to_rgba(0.25)),
        "same": Patch(label="= equally fast", **_UNDECIDED_STYLES["same"]),
        "inconclusive": Patch(label="? no clear difference", **_UNDECIDED_STYLES["inconclusive"]),
        "failed": Patch(label="× failed", **_FAILED_STYLE),
    }
    kinds = set(table["verdict"].where(table["status"] == "ok", "failed"))
    return [key for kind, key in keys.items() if kind in kinds]


def _short_label(value: Any) -> str:
    """Format an axis value for a tick. For example, 1000000 becomes "1 M"."""
    if isinstance(value, int) and value >= 10_000:
        return units.rate(value, trim=True)
    return str(value)


def _name_columns(panel: Axes, columns: list[tuple[str, ...]], inches: float) -> None:
    """Label each column with its last axis below, and each block with the other axes above.

    A block is a group of neighbouring columns that differ only in the last axis.
    """
    labels = [canvas.escape(column[-1].replace("_", "\n")) for column in columns]
    slant: dict[str, Any] = {}
    if max(text_inches(label, 8) for label in labels) >= inches / len(columns):
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
        labels = [wrapped(label.replace("\n", " "), 1.3, points=8, max_lines=1) for label in labels]
    panel.set_xticks(range(len(columns)), labels, size=8, **slant)
    start = 0
    for outer, block in itertools.groupby(columns, key=lambda column: column[:-1]):
        end = start + len(list(block))
        name = wrapped(canvas.escape(", ".join(outer)), inches * (end - start) / len(columns), 9, 2)
        panel.text((start + end - 1) / 2, -0.6, name, ha="center", va="bottom", size=9)
        if start:
            panel.axvline(start - 0.5, color="#47525f", linewidth=0.8)
        start = end


def _within_limits(table: pd.DataFrame, panel_axes: list[str]) -> pd.DataFrame:
    """Return the first rows, columns and panels of the table, as many as can be drawn."""
    limit = _MAX_CELLS if len(table) <= _MAX_CELLS else _EXCERPT_CELLS
    xs, ys = (pd.factorize(table[name])[0] for name in (_X, _Y))
    table = table[(xs < _MAX_COLUMNS) & (ys < _MAX_ROWS)]
    if len(table) > limit:
        rows = limit // table[_X].nunique()
        table = table[pd.factorize(table[_Y])[0] < rows]
    if panel_axes:
        panels = table.groupby(panel_axes, sort=False, dropna=False).ngroup()
        fitting = (panels.value_counts().sort_index().cumsum() <= limit).sum()
        table = table[panels < min(canvas.MAX_PANELS, max(1, fitting))]
    return table


def _panel_columns(columns: list[tuple[str, ...]]) -> list[list[tuple[str, ...]]]:
    """Return the columns of each panel.

    A narrow figure spreads the columns over several panels, and keeps blocks together where it can.
    """
    if not canvas.is_narrow():
        return [columns]
    panels: list[list[tuple[str, ...]]] = [[]]
    for _, grouped in itertools.groupby(columns, key=lambda column: column[:-1]):
        block = list(grouped)
        if panels[-1] and len(panels[-1]) + len(block) > _MAX_NARROW_COLUMNS:
            panels.append([])
        for column in block:
            if len(panels[-1]) == _MAX_NARROW_COLUMNS:
                panels.append([])
            panels[-1].append(column)
    return panels


@canvas.redrawable
def heat_map(
    run: RunData, rows: Names, columns: Names, where: dict[str, Any] | None = None
) -> Plot | None:
    """Plot speed-ups as a coloured grid, with the axes `rows` down and `columns` across.

    There is a panel for each value of the other axes. Use this for runs with many cases.
    """
    table, axis, baseline = compared_rows(run, where)
    if table.empty:
        return None
    down, across = canvas.check_columns(rows, table), canvas.check_columns(columns, table)
    panel_axes = canvas.distinguishing_axes(run, table, [*down, *across])
    *outer, inner = across
    labels = [case_names(table, [name]) for name in outer]
    # A few columns have room to repeat the name of their axis. Many share one label for it.
    shares_label = len(table[across].drop_duplicates()) > _MAX_NARROW_COLUMNS
    labels.append(
        list(map(_short_label, table[inner])) if shares_label else case_names(table, [inner])
    )
    table = table.assign(**{_Y: case_names(table, down), _X: list(zip(*labels, strict=True))})
    variants = str(table[axis].iloc[0]) if table[axis].nunique() == 1 else f"each {axis}"
    title = f"Speed-up of {variants} over {baseline}"
    total = len(table)
    table = _within_limits(table, panel_axes)
    if len(table) < total:
        title += f" (the first {len(table):,} of {total:,} cases; choose others with where)"
    ys, xs = list(table[_Y].unique()), list(dict.fromkeys(table[_X]))
    groups = canvas.split(table, panel_axes)
    parts = [(heading, part, block) for heading, part in groups for block in _panel_columns(xs)]
    height = 0.9 + 0.17 * len(across) + 0.25 * len(ys)
    panels_across = 1 if len(xs) > 6 or len(parts) == 1 or canvas.is_narrow() else 2
    figure, panels = canvas.new_figure(title, len(parts), height, panels_across)
    inches = figure.get_figwidth() / panels_across
    inches -= min(0.4 * inches, max(map(text_inches, ys))) + 0.2
    for panel, (heading, part, block) in zip(panels, parts, strict=True):
        for row in part[[_X, _Y, "speedup", "verdict"]].to_dict("records"):
            if row[_X] in block:
                _draw_cell(panel, block.index(row[_X]), ys.index(row[_Y]), row)
        panel.set_title(
            heading or " ", loc="left", fontsize=10, pad=28 if canvas.is_narrow() else 16
        )
        _name_columns(panel, block, inches)
        panel.set_xlim(-0.5, len(block) - 0.5)
        if shares_label:
            panel.set_xlabel(canvas.escape(inner), size=9)
        canvas.name_rows(panel, ys)
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
    canvas.legend(figure, keys=_legend_keys(table))
    return figure
