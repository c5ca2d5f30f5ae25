"""How the operators' changes add up to the difference between two variants."""

from matplotlib.axes import Axes

from benchlib.plots import canvas
from benchlib.plots.canvas import COLOURS, Plot
from benchlib.report.explanation import comparison_name, signed
from benchlib.results.explanation import Explanation
from benchlib.results.run_data import RunData
from benchlib.units import counted

_MAX_BARS = 7  # the rest share one more bar
_MAX_PANELS = 6
_MAX_NAME_LENGTH = 48
_SLOWER, _FASTER, _UNCLEAR = COLOURS[1], COLOURS[4], "#b8bfc7"


@canvas.redrawable
def waterfall(run: RunData) -> Plot | None:
    """Plot how each operator contributes to the difference between a variant and its baseline.

    The run must have `explain=True`. There is a panel for each of the variants that differ most.
    """
    found = [each for each in run.explanations if each.has_difference and each.changes]
    found = sorted(found, key=lambda each: -abs(each.measured_change))[:_MAX_PANELS]
    if not found:
        return None
    heights = [1 + 0.27 * min(_MAX_BARS + 2, len(each.changes) + 1) for each in found]
    figure, panels = canvas.new_figure("Where the difference comes from", len(found), heights, 1)
    for panel, each in zip(panels, found, strict=True):
        _draw(panel, each)
        canvas.title_panel(panel, canvas.escape(comparison_name(run, each.case)))
    for colour, label in ((_SLOWER, "slower"), (_FASTER, "faster"), (_UNCLEAR, "not blamed")):
        panels[0].plot([], [], color=colour, linewidth=7, label=label)
    canvas.legend(figure)
    return figure


def _draw(panel: Axes, explanation: Explanation) -> None:
    top, rest = explanation.changes[:_MAX_BARS], explanation.changes[_MAX_BARS:]
    names: list[str] = []
    level = 0.0

    def bar(name: str, start: float, seconds: float, colour: object) -> None:
        panel.barh(len(names), seconds, 0.62, left=start, color=colour)
        panel.annotate(
            signed(seconds), (1, len(names)), xycoords=("axes fraction", "data"),
            xytext=(6, 0), textcoords="offset points", va="center", size=9,
        )  # fmt: skip
        names.append(name if len(name) <= _MAX_NAME_LENGTH else f"…{name[-_MAX_NAME_LENGTH:]}")

    for change in top:
        if change.difference_low_s is not None and change.difference_high_s is not None:
            ends = [level + change.difference_low_s, level + change.difference_high_s]
            panel.plot(ends, [len(names)] * 2, color="#1f2933", linewidth=1)
        colour = _SLOWER if change.difference_s > 0 else _FASTER
        bar(change.operator, level, change.difference_s, colour if change.blamed else _UNCLEAR)
        level += change.difference_s
    if rest:
        rest_s = sum(change.difference_s for change in rest)
        bar(counted(len(rest), "other"), level, rest_s, _UNCLEAR)
        level += rest_s
    bar("all together", 0, level, "#47525f")
    panel.axvline(0, color="#47525f", linewidth=0.8)
    panel.use_sticky_edges = False
    canvas.name_rows(panel, names)
    canvas.label_with_units(panel.xaxis, "difference_s")
    panel.set_xlabel("change in time per call, relative to the baseline", size=9)
