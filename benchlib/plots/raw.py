"""A plot of the raw samples, for judging whether the estimates are reliable."""

import numpy as np

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Plot
from benchlib.report.summary import case_names
from benchlib.results.run_data import RunData

_MAX_CASES = 40  # more rows would not fit on a screen


@canvas.redrawable
def samples(run: RunData) -> Plot | None:
    """Plot every raw sample relative to its case's mean time, with a colour for each round.

    For a large run, only the cases with the widest intervals are shown.
    """
    if (table := canvas.timed_rows(run)).empty:
        return None
    naming = canvas.distinguishing_axes(run, table) or ["benchmark"]
    title = "Raw samples, with one colour for each round"
    if len(table) > _MAX_CASES:
        title += f": the {_MAX_CASES} cases of {len(table):,} with the widest intervals"
        width = (table["high_s"] / table["low_s"]).fillna(0)
        table = table.loc[width.nlargest(_MAX_CASES).index].sort_index()
    figure, (panel,) = canvas.new_figure(title, 1, 0.7 + 0.27 * len(table))
    for position, (case, estimate) in enumerate(table["mean_s"].items()):
        trials = list(run.history.good_trials(case).values())
        for number, trial in enumerate(trials):
            height = position + 0.6 * ((number + 0.5) / len(trials) - 0.5)
            ratios = np.array(trial.seconds) / estimate
            panel.plot(
                ratios, np.full(len(ratios), height), ".", color=COLOURS[number % len(COLOURS)],
                markersize=9 if len(ratios) < 10 else 4, alpha=0.8, markeredgewidth=0,
                rasterized=True,
            )  # fmt: skip
    canvas.name_rows(panel, case_names(table, naming))
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xscale("log")
    canvas.label_as_ratio(panel)
    panel.set_xlabel("sample time divided by the case's mean time", size=9)
    return figure
