"""Several runs' times: side by side, and one after the other."""

import pandas as pd

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, MARKERS, Plot
from benchlib.report import units

_MOST_CASES, _MOST_SOURCES = 12, 20


def _most_varied(times: pd.DataFrame) -> tuple[list[pd.DataFrame], str]:
    totals = times.groupby("case", sort=False)["total_s"]
    kept = (totals.max() / totals.min()).nlargest(_MOST_CASES).index
    parts = [rows for case, rows in times.groupby("case", sort=False) if case in kept]
    return parts, f"; the {_MOST_CASES} cases that differ most" * (len(totals) > _MOST_CASES)


def side_by_side(times: pd.DataFrame) -> Plot | None:
    """A panel for each case, and a row for each source. `times` is from `notebook.line_up`."""
    if times["source"].nunique() > _MOST_SOURCES and times["created"].notna().all():
        return None  # that many runs are a history
    parts, note = _most_varied(times)
    heights = [0.9 + 0.24 * len(rows) for rows in parts]
    figure, panels = canvas.panels(f"Time per call{note}", len(parts), heights)
    for panel, rows in zip(panels, parts, strict=True):
        if rows["created"].isna().any():
            rows = rows.sort_values("total_s")
        places, total = range(len(rows)), rows["total_s"]
        errors = canvas.whiskers(total, rows["low_s"], rows["high_s"])
        panel.errorbar(total, places, xerr=errors, fmt="o", color="black", label="total, 95%")
        shown = [total, rows["high_s"]]
        for number, name in enumerate(("forward", "backward") * bool(rows["backward_s"].any())):
            shown.append(values := rows[f"{name}_s"])
            style = {"color": COLOURS[number], "markersize": 4, "label": name}
            panel.plot(values, places, MARKERS[number + 1], **style)
        for place, end, value in zip(places, rows["high_s"].fillna(total), total, strict=True):
            text = units.duration(value)
            panel.annotate(
                text, (end, place), (7, 0), textcoords="offset points", va="center", size=8
            )
        panel.set_title(canvas.plain(rows["case"].iloc[0]), loc="left", fontsize=10)
        canvas.name_rows(panel, list(rows["source"]))
        drawn = pd.concat(shown)
        if (decades := canvas.span(drawn)) >= 1:
            panel.set_xscale("log")
            panel.set_xlim(right=drawn.max() * 10 ** (decades / 4))
            canvas.with_units(panel.xaxis, "total_s", max(2, decades))
        else:
            panel.set_xlim(0, drawn.max() * 1.3)
            canvas.with_units(panel.xaxis, "total_s")
    canvas.legend(figure)
    return figure


def history(times: pd.DataFrame) -> Plot | None:
    """Each case's time from run to run, if there are three or more."""
    times = times[times["created"].notna()]
    if len(sources := list(times.sort_values("created", kind="stable")["source"].unique())) < 3:
        return None
    parts, note = _most_varied(times)
    title = f"Time per call from run to run, with 95% intervals{note}"
    figure, panels = canvas.panels(title, len(parts), 2.5, columns=3)
    ticks = range(0, len(sources), len(sources) // 9 + 1)
    for panel, rows in zip(panels, parts, strict=True):
        rows = rows.assign(place=rows["source"].map(sources.index)).sort_values("place")
        errors = canvas.whiskers(rows["total_s"], rows["low_s"], rows["high_s"])
        panel.errorbar(rows["place"], rows["total_s"], errors, marker="o", color=COLOURS[0])
        panel.set_title(canvas.plain(rows["case"].iloc[0]), loc="left", fontsize=9)
        labels = [canvas.plain(sources[tick]) for tick in ticks]
        panel.set_xticks(ticks, labels, rotation=30, ha="right", size=8)
        panel.set_ylim(bottom=0)
        canvas.with_units(panel.yaxis, "total_s")
    return figure
