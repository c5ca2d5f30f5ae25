"""The cases against the machine's limits."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib.analysis import limits
from benchlib.analysis.run import Run
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Names, Plot
from benchlib.report import units


def _scatter(panel: Axes, table: pd.DataFrame, colour: Names, marker: Names, y: str) -> None:
    """`table` has the positions in a column `x`."""
    shapes = canvas.split(table, canvas.listed(marker, table))
    size = 6 if len(table) < 100 else 4
    for number, (name, rows) in enumerate(canvas.split(table, canvas.listed(colour, table))):
        ink = COLOURS[number % len(COLOURS)]
        panel.plot([], [], color=ink, linewidth=7, label=name)
        for index, (_, shaped) in enumerate(shapes):
            both = rows.loc[rows.index.intersection(shaped.index)]
            scale = both[y] * both["median_s"]
            errors = canvas.whiskers(both[y], scale / both["high_s"], scale / both["low_s"])
            panel.errorbar(
                both["x"], both[y], errors if len(table) < 100 else None, color=ink, alpha=0.75,
                fmt=MARKERS[index % len(MARKERS)], markersize=size, elinewidth=0.8,
            )  # fmt: skip
    for index, (name, _) in enumerate(shapes):
        panel.plot([], [], MARKERS[index % len(MARKERS)], color="#47525f", label=name)
    panel.set(xscale="log", yscale="log")


def _label_axes(panel: Axes, x: str, y: str) -> None:
    for axis, column in ((panel.xaxis, x), (panel.yaxis, y)):
        low, high = sorted(axis.get_view_interval())
        canvas.with_units(axis, column, float(np.log10(high / low)))


def _with(run: Run, *columns: str) -> pd.DataFrame:
    table = canvas.timed(run)
    if not (run.ceilings and set(columns) <= set(table)):
        return table[:0]
    return table[(table[list(columns)] > 0).all(axis=1)]


def roofline(run: Run, colour: Names = None, marker: Names = None) -> Plot | None:
    """FLOP rate against FLOPs per byte, under the limits of arithmetic and memory."""
    if (table := _with(run, "flops_per_s", "bytes")).empty:
        return None
    table = table.assign(x=table["flops"] / table["bytes"])
    figure, (panel,) = canvas.panels("Roofline", 1, 4)
    _scatter(panel, table, colour, marker, "flops_per_s")
    ceilings = run.ceilings[max(run.ceilings)]
    size, rate = ceilings.bytes_per_s[-1]
    for number, (dtype, peak) in enumerate(ceilings.flops_per_s.items()):
        ridge = peak / rate
        x = np.array([min(table["x"].min(), ridge) / 2, ridge, max(table["x"].max(), ridge) * 2])
        label = f"limit: {units.rate(peak, 'FLOP/s')} in {dtype}"
        panel.plot(x, np.minimum(peak, x * rate), ["k-", "k--", "k:"][number % 3], label=label)
    slope = f"{units.rate(rate, 'B/s')}, the limit for {units.size(size, trim=True)} of data"
    panel.set_xlabel(f"FLOPs per byte. The slope is {slope}.", size=9)
    _label_axes(panel, "intensity", "flops_per_s")
    canvas.legend(figure, columns=4)
    return figure


def bandwidth(run: Run, colour: Names = None, marker: Names = None) -> Plot | None:
    """The rate at which each case moves cache lines, under the limit for that much data."""
    if (table := _with(run, "bytes")).empty:
        return None
    moved = table["traffic"].fillna(table["bytes"]) if "traffic" in table else table["bytes"]
    table = table.assign(x=moved, moved_per_s=moved / table["median_s"])[moved > 0]
    if (moved := table["x"]).empty:
        return None
    figure, (panel,) = canvas.panels("Memory traffic against the machine's limit", 1, 4)
    _scatter(panel, table, colour, marker, "moved_per_s")
    ceilings = run.ceilings[max(run.ceilings)]
    sizes = sorted({moved.min(), moved.max(), *(size for size, _ in ceilings.bytes_per_s)})
    sizes = [size for size in sizes if size >= moved.min() / 4]
    rates = [limits.bandwidth(ceilings, size) for size in sizes]
    panel.step(sizes, rates, "k-", where="post", label=f"limit on {ceilings.threads} threads")
    panel.set_xlabel("data in the cache lines that one call touches", size=9)
    _label_axes(panel, "moved_bytes", "bytes_per_s")
    canvas.legend(figure, columns=7)
    return figure
