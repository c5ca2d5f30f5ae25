"""Makes a figure's text fit its width: it wraps titles and labels, and thins out ticks."""

import textwrap
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchlib.units import QUANTITY

# A typical character of DejaVu Sans is this many inches wide for each point of its size.
_INCHES_PER_POINT = 0.6 / 72
_LINE_INCHES = 0.16
_MAX_LABEL_LINES = 3
_OVERHANG = 2  # a word may exceed the line by this many characters without being broken


def text_inches(text: str, points: float = 9) -> float:
    cells = (
        sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)
        for line in text.split("\n")
    )
    return max(cells) * points * _INCHES_PER_POINT


def wrapped(text: str, inches: float, points: float = 9, max_lines: int = 6) -> str:
    """Wrap a text to a width in inches.

    A text with too many lines is cut in the middle, because names often differ only at their end.
    """
    if text_inches(text, points) <= inches:
        return text
    width = max(4, int(len(text) * inches / text_inches(text.replace("\n", " "), points)))
    plain = text.replace(r"\$", "$")  # a line break must not split an escaped dollar sign
    plain = QUANTITY.sub(lambda match: match[0].replace(" ", "\N{NO-BREAK SPACE}"), plain)
    lines = []
    for part in plain.split("\n"):
        for line in textwrap.wrap(part, width, break_long_words=False):
            lines += textwrap.wrap(line, width + _OVERHANG)  # this breaks only very long words
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [f"…{plain[1 - width :]}"]
    return "\n".join(lines).replace("$", r"\$")


def _rank(tick: float) -> tuple[bool, bool]:
    """Return a sort key for the ticks to keep: 1 first, and then 0 and the powers of ten."""
    is_round = tick == 0 or f"{abs(tick):e}".startswith("1.00")
    return tick != 1, not is_round


class Thinned(ticker.Locator):
    """A locator that keeps only those ticks of another locator whose labels do not overlap."""

    def __init__(self, base: ticker.Locator, text: Callable[[float], str]) -> None:
        self._base, self._text = base, text

    def set_axis(self, axis: object) -> None:
        super().set_axis(axis)  # type: ignore[arg-type]
        self._base.set_axis(axis)  # type: ignore[arg-type]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self._base.nonsingular(v0, v1)

    def __call__(self) -> Sequence[float]:
        panel: Axes = self.axis.axes  # type: ignore[union-attr]
        low, high = sorted(panel.get_xlim())
        ticks = [tick for tick in self._base() if low <= tick <= high]
        if panel.get_xscale() == "linear":  # uneven gaps would look like another scale
            for step in range(1, len(ticks)):
                if self._fitting(panel, ticks[::step]) == ticks[::step]:
                    return ticks[::step]
        return self._fitting(panel, ticks)

    def _fitting(self, panel: Axes, ticks: list[float]) -> list[float]:
        kept: dict[float, tuple[float, float]] = {}  # each label's left and right edge, in inches
        for tick in sorted(ticks, key=_rank):
            middle = panel.get_xaxis_transform().transform((tick, 0))[0] / panel.figure.dpi
            half = text_inches(self._text(tick)) / 2 + 0.04
            if all(middle - half > right or middle + half < left for left, right in kept.values()):
                kept[tick] = middle - half, middle + half
        return sorted(kept)


def fit_text(figure: Figure) -> None:
    """Wrap the figure's titles and labels, and make it taller to hold the added lines."""
    width = figure.get_figwidth()
    panels = [panel for panel in figure.axes if panel.get_subplotspec()]
    grid = panels[0].get_gridspec()
    assert grid is not None
    panel_inches = width / grid.ncols
    row_scale = 1.0
    added_lines = 0
    for panel in panels:
        room = panel_inches - 0.7
        if isinstance(panel.yaxis.get_major_locator(), ticker.FixedLocator):  # named rows
            labels = (label.get_text() for label in panel.get_yticklabels())
            names = [wrapped(name, 0.4 * panel_inches, 9, _MAX_LABEL_LINES) for name in labels]
            panel.set_yticks(panel.get_yticks(), names)
            room = panel_inches - 0.25 - max(map(text_inches, names))
            needed = len(names) * _LINE_INCHES * max(name.count("\n") + 1.3 for name in names)
            row_scale = max(row_scale, needed / _height_inches(panel))
        for label in (panel.title, panel._left_title, panel.xaxis.label):  # type: ignore[attr-defined]
            label.set_text(wrapped(label.get_text(), room, float(label.get_fontsize())))
            if panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
                added_lines += label.get_text().count("\n")
    if title := figure._suptitle:  # type: ignore[attr-defined]
        title.set_text(wrapped(title.get_text(), width - 0.1, 1.12 * title.get_fontsize()))
        added_lines += title.get_text().count("\n")
    drawing = float(np.sum(grid.get_height_ratios()))
    figure.set_figheight(figure.get_figheight() + drawing * (row_scale - 1) + 0.18 * added_lines)


def _height_inches(panel: Axes) -> float:
    """Return a panel's height. `canvas.new_figure` sets the rows' height ratios in inches."""
    spec = panel.get_subplotspec()
    assert spec is not None
    return float(np.ravel(spec.get_gridspec().get_height_ratios())[spec.rowspan.start])
