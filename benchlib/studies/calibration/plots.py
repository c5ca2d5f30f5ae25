"""Plots the slowdown that each comparison measured against the true slowdown."""

import pandas as pd
from matplotlib import ticker

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Plot

_TITLES = {"compute": "matrix products", "memory": "sums over memory", "model": "a tiny network"}


@canvas.redrawable
def planted(answers: pd.DataFrame) -> Plot | None:
    """Plot each trial's measured slowdown and interval beside the true slowdown."""
    if answers.empty:
        return None
    percents = sorted(answers["percent"].unique())
    parts = canvas.split(answers.sort_values(["load", "workload"]), ["load", "workload"])
    title = "Measured slowdown (vertical) against true slowdown (horizontal)"
    columns = answers["workload"].nunique()
    figure, panels = canvas.new_figure(title, len(parts), 2.0, columns, sharey=True)
    for panel, (_, rows) in zip(panels, parts, strict=True):
        for percent, trials in rows.groupby("percent"):
            centre = percents.index(percent)
            truth = percent / 100
            panel.hlines(
                truth, centre - 0.45, centre + 0.45, "black", linewidth=1, label="the true slowdown"
            )
            for number, row in enumerate(trials.itertuples()):
                x = centre + 0.8 * ((number + 0.5) / len(trials) - 0.5)  # evenly around the centre
                missed = row.low > 1 + truth or row.high < 1 + truth
                colour = COLOURS[3] if missed else COLOURS[0]
                label = "interval excludes the truth" if missed else "a trial, with its interval"
                panel.plot([x, x], [row.low - 1, row.high - 1], color=colour, linewidth=1)
                panel.plot(x, row.ratio - 1, "x" if missed else ".", color=colour, label=label)
        machine = "idle" if rows["load"].iloc[0] == "idle" else "busy"
        canvas.title_panel(panel, f"{_TITLES[rows['workload'].iloc[0]]}, {machine} machine")
        panel.set_xticks(range(len(percents)), [f"{percent}%" for percent in percents])
        panel.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
        panel.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        panel.yaxis.grid(True, color=canvas.GRID_COLOUR)
    # Limit the vertical axis, so that one very wide interval does not make the others unreadable.
    slowdowns = pd.concat([answers["ratio"] - 1, answers["percent"] / 100])
    padding = max(0.02, 3 * (answers["high"] - answers["ratio"]).dropna().median())
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(max(low, slowdowns.min() - padding), min(high, slowdowns.max() + padding))
    canvas.legend(figure, may_go_above=True)
    return figure
