"""Bar charts of each case's time by phase, and of its peak memory."""

import pandas as pd
from matplotlib.axes import Axes

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Names, Plot
from benchlib.report.summary import case_names
from benchlib.results.run_data import RunData

_MAX_BARS = 48  # more would not fit on a screen
_MAX_WHISKER = 1.6  # as a multiple of the longest bar
_UNSPLIT, _UNSPLIT_COLOUR = "not split into phases", "#aab3be"


def _bar_panels(
    run: RunData, table: pd.DataFrame, by: Names, title: str, lengths: pd.Series
) -> tuple[Plot, list[tuple[Axes, pd.DataFrame]]]:
    """Return an empty figure, and each panel with its rows. Short bars may be left out."""
    axes = canvas.check_columns(by, table)
    naming = canvas.distinguishing_axes(run, table, axes) or run.axes[:1] or ["benchmark"]
    if len(table) > _MAX_BARS:
        title += f": the {_MAX_BARS} largest of {len(table):,} cases"
        table = table.loc[lengths.nlargest(_MAX_BARS).index].sort_index()
    parts, title = canvas.first_panels(canvas.split(table, axes), title)
    height = [0.8 + 0.26 * len(rows) for _, rows in parts]
    figure, panels = canvas.new_figure(title, len(parts), height)
    for panel, (name, rows) in zip(panels, parts, strict=True):
        canvas.title_panel(panel, name)
        canvas.name_rows(panel, case_names(rows, naming))
    return figure, [(panel, rows) for panel, (_, rows) in zip(panels, parts, strict=True)]


def _stack(panel: Axes, parts: pd.DataFrame) -> None:
    left = pd.Series(0.0, parts.index)
    for number, name in enumerate(parts):
        if parts[name].notna().any():
            widths = parts[name].fillna(0)
            colour = _UNSPLIT_COLOUR if name == _UNSPLIT else COLOURS[number % len(COLOURS)]
            panel.barh(
                range(len(parts)), widths, 0.7, left, color=colour, label=canvas.escape(name)
            )
            left = left + widths


def _annotate(panel: Axes, ends: pd.Series, texts: list[str]) -> None:
    for position, (end, text) in enumerate(zip(ends, texts, strict=True)):
        panel.annotate(
            text,
            (end, position),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=9,
            bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
            in_layout=False,
        )
    panel.set_xlim(0, (ends.max() or 1) * (1.6 if canvas.is_narrow() else 1.25))


@canvas.redrawable
def phases(run: RunData, by: Names = None) -> Plot | None:
    """Plot each case's time per call as a bar, split by phase.

    There is a panel for each value of the `by` axes.
    """
    if (table := canvas.timed_rows(run)).empty:
        return None
    subject = "Time per call by phase" if run.phases else "Time per call"
    title = f"{subject}, with 95% intervals{canvas.missing(run)}"
    if len(canvas.split(table, canvas.check_columns(by, table))) > 1:
        title += ". Each panel has its own scale"
    figure, panels = _bar_panels(run, table, by, title, table["mean_s"])
    for panel, rows in panels:
        time = rows["mean_s"]
        parts = rows[run.phase_columns].rename(columns=lambda name: name.removesuffix("_s"))
        parts[_UNSPLIT if run.phases else "whole call"] = time.where(parts.isna().all(axis=1))
        _stack(panel, parts)
        errors = canvas.whiskers(time, rows["low_s"], rows["high_s"])
        panel.errorbar(time, range(len(rows)), xerr=errors, fmt="none", color="black", capsize=2)
        # A very wide interval runs off the plot, because showing all of it would shrink the bars.
        is_in_view = rows["high_s"] <= _MAX_WHISKER * time.max()
        _annotate(
            panel, rows["high_s"].where(is_in_view, time), [units.duration(value) for value in time]
        )
        canvas.label_with_units(panel.xaxis, "mean_s")
    canvas.legend(figure, may_go_above=True)
    return figure


@canvas.redrawable
def memory(run: RunData, by: Names = None) -> Plot | None:
    """Plot the memory that each case holds between calls, and what a call adds at its peak.

    The run must have `memory=True`. There is a panel for each value of the `by` axes.
    """
    table = canvas.timed_rows(run)
    table = table[table["peak_bytes"].notna()]
    if table.empty:
        return None
    names = {"held_bytes": "held between calls", "peak_bytes": "added by a call, at its peak"}
    figure, panels = _bar_panels(run, table, by, "Peak memory", table[list(names)].sum(axis=1))
    for panel, rows in panels:
        parts = rows[list(names)].rename(columns=names)
        total = parts.sum(axis=1)
        factor, unit = (2**30, "GiB") if total.max() >= 2**31 else (2**20, "MiB")
        _stack(panel, parts / factor)
        _annotate(panel, total / factor, [units.size(value) for value in total])
        panel.set_xlabel(unit, size=9)
        panel.xaxis.grid(True, color=canvas.GRID_COLOUR)
    canvas.legend(figure)
    return figure
