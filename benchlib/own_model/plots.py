"""The most expensive parts of a call, as bars."""

import pandas as pd

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Plot
from benchlib.report import units

_MAX_BARS = 12  # the rest share one more bar
_MAX_NAME_LENGTH = 42  # a longer name would leave no room for its bar


def shares(*tables: pd.DataFrame) -> Plot | None:
    """A panel for each table, which has names in its first column, `own_s` and `share`."""
    if not (filled := [table for table in tables if not table.empty]):
        return None
    height = 1 + 0.26 * min(_MAX_BARS + 1, max(map(len, filled)))
    figure, panels = canvas.new_figure("Where a call's time goes", len(filled), height)
    for panel, table in zip(panels, filled, strict=True):
        top, rest = table[:_MAX_BARS], table[_MAX_BARS:]
        names = [
            n if len(n) <= _MAX_NAME_LENGTH else f"…{n[-_MAX_NAME_LENGTH:]}" for n in top.iloc[:, 0]
        ]
        parts = list(zip(top["own_s"], top["share"], strict=True))
        if len(rest):
            names.append(f"{len(rest):,} others")
            parts.append((rest["own_s"].sum(), rest["share"].sum()))
        colours = [COLOURS[0]] * len(top) + [COLOURS[7]]
        bars = panel.barh(range(len(parts)), [seconds for seconds, _ in parts], 0.7, color=colours)
        panel.bar_label(bars, [units.share(share) for _, share in parts], padding=4, size=9)
        panel.set_xlim(0, 1.2 * max(seconds for seconds, _ in parts) or None)
        canvas.title_panel(panel, f"By {table.columns[0]}")
        canvas.name_rows(panel, names)
        canvas.label_with_units(panel.xaxis, "own_s")
        panel.locator_params(axis="x", nbins=4)
    return figure
