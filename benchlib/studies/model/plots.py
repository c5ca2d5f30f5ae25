"""The model notebook's own plots: where the time goes, and speed against accuracy."""

import pandas as pd
from matplotlib import ticker

from benchlib import units
from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Plot
from benchlib.plots.fitting import Thinned
from benchlib.studies.model.advice import Tuning

_MAX_BARS = 12  # the rest share one more bar
_MAX_NAME_LENGTH = 42  # a longer name would leave no room for its bar
_SMALLEST_ERROR = 1e-7  # float32's rounding. A logarithmic axis has no place for 0


@canvas.redrawable
def shares(*tables: pd.DataFrame) -> Plot | None:
    """Plot where the time goes, with a panel for each table.

    A table has names in its first column, and the columns `own_s` and `share`.
    """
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
            names.append(units.counted(len(rest), "other"))
            parts.append((rest["own_s"].sum(), rest["share"].sum()))
        colours = [COLOURS[0]] * len(top) + [COLOURS[7]]
        bars = panel.barh(range(len(parts)), [seconds for seconds, _ in parts], 0.7, color=colours)
        panel.bar_label(bars, [units.share(share) for _, share in parts], padding=4, size=9)
        longest = max(seconds for seconds, _ in parts)
        room_for_labels = 1.4 if canvas.is_narrow() else 1.2
        panel.set_xlim(0, room_for_labels * longest if longest else None)
        canvas.title_panel(panel, f"By {table.columns[0]}")
        canvas.name_rows(panel, names)
        canvas.label_with_units(panel.xaxis, "own_s")
    return figure


@canvas.redrawable
def before_and_after(tuned: Tuning) -> Plot:
    """Plot the confirmed times of the unchanged and the tuned model. There must be a winner."""
    rows = pd.DataFrame(tuned.before_and_after()).T
    times, low, high = (rows[name].astype(float) for name in ("mean_s", "low_s", "high_s"))
    title = "Time per call, with 95% intervals"
    figure, (panel,) = canvas.new_figure(title, 1, 0.5 + 0.4 * len(rows))
    colours = [COLOURS[7]] + [COLOURS[0]] * (len(rows) - 1)
    errors = canvas.whiskers(times, low, high)
    bars = panel.barh(range(len(rows)), times, 0.7, xerr=errors, capsize=2, color=colours)
    panel.bar_label(bars, [units.duration(time) for time in times], padding=4, size=9)
    panel.set_xlim(0, (1.5 if canvas.is_narrow() else 1.15) * high.fillna(times).max())
    canvas.name_rows(panel, list(rows.index))
    canvas.label_with_units(panel.xaxis, "mean_s")
    return figure


@canvas.redrawable
def speed_against_error(tuned: Tuning) -> Plot | None:
    """Plot each trial's speed-up against its error, with a line for each error budget."""
    rows = tuned.points().sort_values("speedup", ascending=False)
    if rows.empty:
        return None
    figure, (panel,) = canvas.new_figure("Speed-up against error, with 95% intervals", 1, 3.6)
    for number, row in zip(rows.index, rows.to_dict("records"), strict=True):
        style = canvas.style(number)
        x = max(row["error"], _SMALLEST_ERROR)
        is_refused = row["status"] == "mismatch"
        label = canvas.escape(row["changes"] + (" (over its budget)" if is_refused else ""))
        panel.plot([x, x], [row["speedup_low"], row["speedup_high"]], color=style["color"])
        face = "white" if is_refused else style["color"]
        panel.plot(x, row["speedup"], label=label, linestyle="", markerfacecolor=face, **style)
    budgets = rows.dropna(subset="budget").groupby("budget")["changes"].agg(list)
    for budget, names in (budgets if len(budgets) else {tuned.budget(): []}).items():
        whose = f" of {min(names, key=len)}" if len(budgets) > 1 else ""
        x = max(budget, _SMALLEST_ERROR)
        panel.axvline(x, color="#47525f", linestyle="--", linewidth=1)
        panel.annotate(
            canvas.escape(f"budget{whose}: {budget:g}"), (x, 1), (3, -2), ("data", "axes fraction"),
            "offset points", rotation=90, va="top", size=9, color="#47525f",
        )  # fmt: skip
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set(xscale="log", xlabel=f"error (drawn as {_SMALLEST_ERROR:g} if smaller)")
    panel.set(ylabel="speed-up", ylim=(0, None))
    canvas.keep_in_view(panel.yaxis, pd.concat([rows["speedup"], pd.Series([1.0])]))
    panel.set_xlim(right=4 * panel.get_xlim()[1])
    panel.xaxis.set_major_locator(Thinned(ticker.LogLocator(numticks=12), "{:g}".format))
    panel.xaxis.set_minor_locator(ticker.NullLocator())
    panel.xaxis.set_major_formatter("{x:g}")
    panel.yaxis.set_major_formatter("{x:g}×")
    panel.grid(True, color=canvas.GRID_COLOUR)
    canvas.legend(figure, columns=4)
    return figure
