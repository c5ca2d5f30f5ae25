"""Several runs' times: side by side, and one after the other."""

import pandas as pd

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Plot
from benchlib.studies.compare.matching import PASSES

_MAX_CASES = 12  # each case takes a panel
_MAX_SOURCES = 20  # more runs are easier to read as a history
_MAX_TICKS = 9
_MAX_WHISKER = 1.6  # relative to the longest time. A wider interval runs off the plot


def _most_varied(times: pd.DataFrame) -> tuple[list[pd.DataFrame], str]:
    """Return a table for each of the cases that vary most, and a note for the plot's title."""
    totals = times.groupby("case", sort=False)["total_s"]
    kept = (totals.max() / totals.min()).nlargest(_MAX_CASES).index
    parts = [rows for case, rows in times.groupby("case", sort=False) if case in kept]
    note = f"; the {_MAX_CASES} cases that differ most" if len(totals) > _MAX_CASES else ""
    return parts, note


@canvas.redrawable
def by_source(times: pd.DataFrame) -> Plot | None:
    """Plot a panel for each case, with a row for each source. `times` is from `compare_runs`."""
    has_published = times["created"].isna().any()
    if times["source"].nunique() > _MAX_SOURCES and not has_published:
        return None
    parts, note = _most_varied(times)
    heights = [0.9 + 0.24 * len(rows) for rows in parts]
    figure, panels = canvas.new_figure(f"Time per call{note}", len(parts), heights)
    for panel, rows in zip(panels, parts, strict=True):
        if rows["created"].isna().any():  # published machines have no order in time
            rows = rows.sort_values("total_s")
        positions, total = range(len(rows)), rows["total_s"]
        errors = canvas.whiskers(total, rows["low_s"], rows["high_s"])
        panel.errorbar(total, positions, xerr=errors, fmt="o", color="black", label="total, 95%")
        # A label follows its interval, or its point if the interval runs off the panel.
        ends = rows["high_s"].where(rows["high_s"] <= _MAX_WHISKER * total.max(), total)
        shown = [total, ends]
        for number, name in enumerate(PASSES if rows["backward_s"].any() else ()):
            values = rows[f"{name}_s"]
            shown.append(values)
            style = {"color": COLOURS[number], "markersize": 4, "label": name}
            panel.plot(values, positions, MARKERS[number + 1], **style)
        for position, end, high, value in zip(positions, ends, rows["high_s"], total, strict=True):
            shift = (7, 7 if high > end else 0)  # above an interval that runs off the panel
            text = units.duration(value)
            panel.annotate(
                text, (end, position), shift, textcoords="offset points", va="center", size=8
            )
        canvas.title_panel(panel, canvas.escape(rows["case"].iloc[0]))
        canvas.name_rows(panel, list(rows["source"]))
        drawn = pd.concat(shown)
        if (decades := canvas.decades_spanned(drawn)) >= 1:
            panel.set_xscale("log")
            panel.set_xlim(right=drawn.max() * 10 ** (decades / 4))
            canvas.label_with_units(panel.xaxis, "total_s", max(2, decades))
        else:
            panel.set_xlim(0, drawn.max() * 1.3)
            canvas.label_with_units(panel.xaxis, "total_s")
    canvas.legend(figure)
    return figure


@canvas.redrawable
def history(times: pd.DataFrame) -> Plot | None:
    """Plot each case's time from run to run, if there are three runs or more."""
    times = times[times["created"].notna()]
    sources = list(times.sort_values("created", kind="stable")["source"].unique())
    if len(sources) < 3:
        return None
    parts, note = _most_varied(times)
    title = f"Time per call from run to run, with 95% intervals{note}"
    figure, panels = canvas.new_figure(title, len(parts), 2.5, columns=3)
    ticks = range(0, len(sources), len(sources) // _MAX_TICKS + 1)
    for panel, rows in zip(panels, parts, strict=True):
        rows = rows.assign(position=rows["source"].map(sources.index)).sort_values("position")
        errors = canvas.whiskers(rows["total_s"], rows["low_s"], rows["high_s"])
        panel.errorbar(rows["position"], rows["total_s"], errors, marker="o", color=COLOURS[0])
        panel.set_title(canvas.escape(rows["case"].iloc[0]), loc="left", fontsize=9)
        labels = [canvas.escape(sources[tick]) for tick in ticks]
        panel.set_xticks(ticks, labels, rotation=30, ha="right", size=8)
        panel.set_ylim(bottom=0)
        canvas.keep_in_view(panel.yaxis, rows["total_s"])
        canvas.label_with_units(panel.yaxis, "total_s")
    return figure
