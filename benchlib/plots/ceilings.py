"""Plots of the cases against the machine's peak FLOP rate and bandwidth."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Names, Plot
from benchlib.results.roofline import CACHED_FACTOR
from benchlib.results.run_data import RunData

# With more points than this, error bars and large markers would hide each other.
_MANY_POINTS = 100
_MAX_VECTOR_POINTS = 1000  # more would make an SVG file large
_X = " x"  # the leading space avoids a clash with the user's axes


def _scatter(
    run: RunData, panel: Axes, table: pd.DataFrame, colour: Names, marker: Names, y: str
) -> None:
    """Plot the rate `y` against the column `_X`, styled by the columns `colour` and `marker`."""
    shapes = canvas.split(table, canvas.check_columns(marker, table))
    has_room = len(table) < _MANY_POINTS
    size = 6 if has_room else 4
    coloured = canvas.check_columns(colour, table)
    are_case_axes = set(coloured) <= {"benchmark", *run.axes}
    colour_index = canvas.style_numbers(run, coloured) if are_case_axes else None
    for number, (name, rows) in enumerate(canvas.split(table, coloured)):
        rgb = COLOURS[(colour_index(rows) if colour_index else number) % len(COLOURS)]
        panel.plot([], [], color=rgb, linewidth=7, label=name)
        for index, (_, shaped) in enumerate(shapes):
            points = rows.loc[rows.index.intersection(shaped.index)]
            work = points[y] * points["mean_s"]
            errors = canvas.whiskers(points[y], work / points["high_s"], work / points["low_s"])
            panel.errorbar(
                points[_X], points[y], errors if has_room else None, color=rgb, alpha=0.75,
                fmt=MARKERS[index % len(MARKERS)], markersize=size, elinewidth=0.8,
                rasterized=len(table) > _MAX_VECTOR_POINTS,
            )  # fmt: skip
    for index, (name, _) in enumerate(shapes):
        panel.plot([], [], MARKERS[index % len(MARKERS)], color="#47525f", label=name)
    panel.set(xscale="log", yscale="log")


def _label_axes(panel: Axes, x: str, y: str) -> None:
    for axis, column in ((panel.xaxis, x), (panel.yaxis, y)):
        low, high = sorted(axis.get_view_interval())
        canvas.label_with_units(axis, column, float(np.log10(high / low)))


def _rows_with(run: RunData, *columns: str) -> pd.DataFrame:
    """Return the timed rows that have those columns, or no rows if the run has no ceilings."""
    table = canvas.timed_rows(run)
    if not (run.ceilings and set(columns) <= set(table)):
        return table[:0]
    return table[(table[list(columns)] > 0).all(axis=1)]


@canvas.redrawable
def roofline(run: RunData, colour: Names = None, marker: Names = None) -> Plot | None:
    """Plot each case's FLOP rate against its FLOPs per byte, below the machine's limits.

    The run must have `ceilings=True`, and its workloads must declare `flops` and `bytes`. `colour`
    and `marker` name the axes that set the style of each point.
    """
    if (table := _rows_with(run, "flops_per_s", "bytes")).empty:
        return None
    table = table.assign(**{_X: table["flops"] / table["bytes"]})
    figure, (panel,) = canvas.new_figure("Roofline", 1, 4)
    _scatter(run, panel, table, colour, marker, "flops_per_s")
    ceilings = run.ceilings[max(run.ceilings)]
    size, rate = ceilings.bytes_per_s[-1]
    in_view = list(table["flops_per_s"])
    for number, (dtype, peak) in enumerate(ceilings.flops_per_s.items()):
        ridge = peak / rate
        x = np.array([min(table[_X].min(), ridge) / 2, ridge, max(table[_X].max(), ridge) * 2])
        label = f"limit: {units.rate(peak, 'FLOP/s')} in {dtype}"
        roof = np.minimum(peak, x * rate)
        panel.plot(x, roof, ["k-", "k--", "k:"][number % 3], label=label)
        in_view += list(roof)
    slope = f"{units.rate(rate, 'B/s')}, the limit for {units.size(size, trim=True)} of data"
    panel.set_xlabel(f"FLOPs per byte. The slope is {slope}.", size=9)
    canvas.keep_in_view(panel.yaxis, pd.Series(in_view))
    _label_axes(panel, "intensity", "flops_per_s")
    canvas.legend(figure, columns=4)
    return figure


@canvas.redrawable
def bandwidth(run: RunData, colour: Names = None, marker: Names = None) -> Plot | None:
    """Plot each case's memory bandwidth against its data size, below the machine's limit.

    The run must have `ceilings=True`, and its workloads must declare `bytes`. `colour` and `marker`
    name the axes that set the style of each point.
    """
    if (table := _rows_with(run, "bytes")).empty:
        return None
    moved = table["traffic"].fillna(table["bytes"]) if "traffic" in table else table["bytes"]
    ceilings = run.ceilings[max(run.ceilings)]
    if ceilings.gpu_cache_bytes:  # a GPU transfers smaller pieces than a CPU's cache lines
        moved = moved.clip(upper=table["bytes"])
    table = table.assign(**{_X: moved, "moved_per_s": moved / table["mean_s"]})[moved > 0]
    moved = table[_X]
    if moved.empty:
        return None
    figure, (panel,) = canvas.new_figure("Memory traffic against the machine's limit", 1, 4)
    _scatter(run, panel, table, colour, marker, "moved_per_s")
    sizes = sorted({moved.min(), moved.max(), *(size for size, _ in ceilings.bytes_per_s)})
    sizes = [size for size in sizes if size >= moved.min() / 4]
    label = f"limit on {units.counted(ceilings.threads, 'thread')}"
    touched = "data in the cache lines that one call touches"
    if run.is_on_gpu:
        label = "limit of the GPU's memory"
    if cache := ceilings.gpu_cache_bytes:
        sizes = [CACHED_FACTOR * cache, *(size for size in sizes if size > CACHED_FACTOR * cache)]
        touched = "data that one call touches; before the line starts, it may fit the GPU's cache"
    rates = [ceilings.bandwidth(size) for size in sizes]
    panel.step(sizes, rates, "k-", where="post", label=label)
    panel.set_xlabel(touched, size=9)
    canvas.keep_in_view(panel.yaxis, pd.Series([*table["moved_per_s"], *rates]))
    _label_axes(panel, "moved_bytes", "bytes_per_s")
    canvas.legend(figure, columns=7)
    return figure
