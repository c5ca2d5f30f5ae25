"""Each variant's time against the size of the input, for a comparison on varied inputs."""

import math

import pandas as pd

from benchlib.plots import canvas
from benchlib.plots.canvas import Plot
from benchlib.results.by_size import times_by_size
from benchlib.results.run_data import RunData

_MAX_LABELS = 8


@canvas.redrawable
def by_input_size(run: RunData) -> Plot | None:
    """Draw a line for each variant. Returns None unless the inputs differ in size."""
    if not (sizes := times_by_size(run)):
        return None
    title = f"Time against the size of the input, with 95% intervals{canvas.missing(run)}"
    figure, (panel,) = canvas.new_figure(title, 1, 3.2)
    axis = run.manifest["settings"]["compare"] or ""
    all_times = []
    for case in sizes[0].times:
        rows = [(t.value, t.low, t.high) for t in (size.times[case] for size in sizes)]
        times = pd.DataFrame(rows, columns=["time", "low", "high"], dtype=float)
        errors = canvas.whiskers(times["time"], times["low"], times["high"])
        label = canvas.escape(run.manifest["cases"][case][axis])
        panel.errorbar(times.index, times["time"], errors, label=label, **canvas.style(case))
        all_times.append(times["time"])
    drawn = pd.concat(all_times)
    panel.set_yscale("log")
    canvas.label_with_units(panel.yaxis, "mean_s", canvas.decades_spanned(drawn))
    canvas.keep_in_view(panel.yaxis, drawn)
    ticks = range(0, len(sizes), math.ceil(len(sizes) / _MAX_LABELS))
    names = [canvas.escape(sizes[tick].name) for tick in ticks]
    panel.set_xticks(ticks, names, rotation=30, ha="right")
    panel.set_ylabel("time per call", size=9)
    canvas.legend(figure)
    return figure
