"""What all plots share: panels, palette, legends and axes with units."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd
import seaborn as sns
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.transforms import ScaledTranslation, blended_transform_factory

from benchlib import units
from benchlib.errors import InputError, suggestion
from benchlib.plots.figure import Plot as Plot
from benchlib.plots.figure import redrawable as redrawable
from benchlib.plots.figure import width_inches
from benchlib.plots.fitting import Thinned, text_inches, wrapped
from benchlib.report.columns import RATE_UNITS
from benchlib.report.summary import case_names
from benchlib.results.run_data import RunData

COLOURS = sns.color_palette("colorblind")
MARKERS = "osD^vPX"
GRID_COLOUR = "#e4e7eb"
# A panel needs this width to have room for its labels.
_MIN_PANEL_INCHES = 3
# More panels would take too long to draw, and to read.
MAX_PANELS = 12
_MAX_LEGEND_ENTRIES = 40
# An interval may extend an axis by this factor beyond the estimates. More would make them hard to
# read.
_MAX_STRETCH = 1.6
# A title and tick labels take about this much of a panel's height.
_MARGIN_INCHES = 0.7

Names = str | Sequence[str] | None


def style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "marker": MARKERS[number % len(MARKERS)]}


def style_numbers(run: RunData, axes: Sequence[str]) -> Callable[[pd.DataFrame], int]:
    """Return a function that numbers a group of rows by its values on the given axes.

    The numbers follow the order of the whole run, so a value has the same colour in every plot.
    """
    cases = run.manifest["cases"]
    numbers: dict[tuple[Any, ...], int] = {}
    for case in cases:
        numbers.setdefault(tuple(map(case.get, axes)), len(numbers))
    return lambda rows: numbers[tuple(map(cases[rows.index[0]].get, axes))]


def is_narrow() -> bool:
    """Return whether the figure that is being drawn has no room for two panels side by side."""
    return width_inches.get() < 2 * _MIN_PANEL_INCHES


def first_panels(parts: list[Any], title: str) -> tuple[list[Any], str]:
    """Return the parts that get a panel, and the title with a note if some are left out."""
    if len(parts) > MAX_PANELS:
        title += f" (the first {MAX_PANELS} of {len(parts):,} panels)"
    return parts[:MAX_PANELS], title


def keep_in_view(axis: Axis, estimates: pd.Series) -> None:
    """Limit an axis to the range around the estimates, and let very wide intervals run off it."""
    low, high = axis.get_view_interval()
    least, most = estimates.min(), estimates.max()
    stretch = _MAX_STRETCH
    if axis.get_scale() == "log":
        stretch = max(stretch, (most / least) ** 0.25)  # a quarter of their span, if that is more
        low = max(low, least / stretch)
    set_limits = axis.axes.set_xlim if axis is axis.axes.xaxis else axis.axes.set_ylim
    set_limits(low, min(high, most * stretch))


def escape(text: object) -> str:
    """Escape a label. matplotlib reads `$` as mathematics, and omits `_labels` from legends."""
    escaped = str(text).replace("$", r"\$")
    return f" {escaped}" if escaped.startswith("_") else escaped


def check_columns(names: Names, table: pd.DataFrame) -> list[str]:
    """Return one name or several as a list. Raise InputError if the table lacks one of them."""
    result = [names] if isinstance(names, str) else list(names or ())
    for name in result:
        if name not in table:
            raise InputError(f"The run has no column {name!r}. {suggestion(name, table.columns)}")
    return result


def filter_rows(table: pd.DataFrame, where: dict[str, Any] | None) -> pd.DataFrame:
    """Return the rows that match `where`, which maps a column to a value or a list of values."""
    for name, wanted in (where or {}).items():
        check_columns(name, table)
        values = wanted if pd.api.types.is_list_like(wanted) else [wanted]
        table = table[table[name].isin(values)]
    return table


def timed_rows(run: RunData, where: dict[str, Any] | None = None) -> pd.DataFrame:
    """Return the rows of the run's table that have a time."""
    return filter_rows(run.table(), {"status": "ok"} | (where or {}))


def missing(run: RunData, where: dict[str, Any] | None = None) -> str:
    """Return a suffix for a title that names the variants that failed and so are not drawn."""
    table = filter_rows(run.table(), where)
    axis = run.manifest["settings"]["compare"]
    failed = table[~table["status"].isin(["ok", "unsupported", "pending"])]
    if axis is None or failed.empty:
        return ""
    pairs = zip(failed[axis], failed["status"], strict=True)
    names = dict.fromkeys(f"{variant} ({status})" for variant, status in pairs)
    return f". Not drawn: {units.listed(names, 3)}"


def split(table: pd.DataFrame, by: list[str]) -> list[tuple[str, pd.DataFrame]]:
    """Return a title and the rows for each value of the `by` axes, in the grid's order."""
    if not by:
        return [("", table)]
    groups = table.groupby(by, sort=False, dropna=False)
    names = case_names(groups.head(1), by)
    return [(escape(name), rows) for name, (_, rows) in zip(names, groups, strict=True)]


def distinguishing_axes(run: RunData, table: pd.DataFrame, used: Iterable[str] = ()) -> list[str]:
    """Return the axes that are needed, in addition to `used`, to distinguish the rows."""
    axes = list(used)
    result = []
    distinct = len(table[axes].drop_duplicates()) if axes else 1
    for axis in ["benchmark", *run.axes]:
        if axis in axes:
            continue
        count = len(table[[*axes, axis]].drop_duplicates())
        if count > distinct:
            axes.append(axis)
            result.append(axis)
            distinct = count
    return result


def new_figure(
    title: str, count: int, height: float | list[float], columns: int = 2, **sharing: Any
) -> tuple[Plot, list[Axes]]:
    """Create a figure with `count` panels. `height` is in inches, for all panels or for each."""
    width = width_inches.get()
    columns = max(1, min(columns, count, int(width / _MIN_PANEL_INCHES)))
    rows = math.ceil(count / columns)
    wanted = height if isinstance(height, list) else [height] * count
    heights = [max(wanted[row * columns : (row + 1) * columns]) for row in range(rows)]
    figure = Plot(figsize=(width, sum(heights) + _MARGIN_INCHES), layout="constrained")
    size = 10 if is_narrow() else 12
    figure.suptitle(escape(title), x=0.01, ha="left", fontweight="bold", fontsize=size)
    # The ratios apply to the drawing area, which excludes the title and the tick labels.
    ratios = [max(0.2, inches - _MARGIN_INCHES) for inches in heights]
    axes = list(figure.subplots(rows, columns, squeeze=False, height_ratios=ratios, **sharing).flat)
    for unused in axes[count:]:
        unused.remove()
    for panel in axes[:count]:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_axisbelow(True)
        panel.tick_params(labelsize=9, labelbottom=True)
    return figure, axes[:count]


def title_panel(panel: Axes, title: str) -> None:
    panel.set_title(title, loc="left", fontsize=10)


def _legend_entries(figure: Plot, keys: Sequence[Any] = ()) -> dict[str, Any]:
    entries: dict[str, Any] = {key.get_label(): key for key in keys}
    for panel in figure.axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    return dict(list(entries.items())[:_MAX_LEGEND_ENTRIES])


def _legend_above(figure: Plot, entries: dict[str, Any]) -> None:
    """Add one legend for all panels, in two columns between the title and the first panel."""
    first = figure.axes[0]
    labels = list(entries)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / 2))
    top = blended_transform_factory(figure.transFigure, first.transAxes)
    over_its_title = top + ScaledTranslation(0, 0.2, figure.dpi_scale_trans)
    first.legend(
        entries.values(), labels, loc="lower center", bbox_to_anchor=(0.5, 1),
        bbox_transform=over_its_title, ncols=2, frameon=False, fontsize=9,
    )  # fmt: skip


def legend(
    figure: Plot, columns: int = 6, keys: Sequence[Any] = (), may_go_above: bool = False
) -> None:
    """Add one legend below the figure, for all its panels and any extra `keys`.

    With `may_go_above`, a narrow figure with several panels gets it at the top, where it is visible
    on a phone without scrolling.
    """
    entries = _legend_entries(figure, keys)
    half_inches = figure.get_figwidth() / 2 - 0.5
    fits_above = all(text_inches(label) <= half_inches for label in entries)
    if entries and may_go_above and fits_above and is_narrow() and len(figure.axes) > 1:
        _legend_above(figure, entries)
    elif entries:
        labels = [wrapped(label, figure.get_figwidth() - 0.7, max_lines=2) for label in entries]
        entry_inches = max(map(text_inches, labels)) + 0.55
        columns = max(1, min(columns, int(figure.get_figwidth() / entry_inches)))
        lines = math.ceil(len(labels) / columns) + sum(label.count("\n") for label in labels)
        figure.set_figheight(figure.get_figheight() + 0.2 * lines)
        figure.legend(
            entries.values(), labels, loc="outside lower center", ncols=columns, columnspacing=1,
            frameon=False, fontsize=9,
        )  # fmt: skip


def _tick_text(column: str) -> Callable[[float], str]:
    if column.endswith("_bytes"):
        return lambda value: units.size(value, trim=True)
    if column.endswith("_s") and not column.endswith("_per_s"):
        return lambda value: units.duration(value, trim=True)
    if column == "ratio":
        return "{:g}×".format
    unit = RATE_UNITS.get(column, "")
    return lambda value: units.rate(value, unit, trim=True)


def label_with_units(axis: Axis, column: str, decades: float | None = None) -> None:
    """Label the ticks with the column's unit. For a log axis, give the `decades` that it spans."""
    text = _tick_text(column)
    is_horizontal = axis is axis.axes.xaxis
    # A horizontal axis may start with more ticks, because they are thinned out later.
    max_decades_for_2_and_5 = 4 if is_horizontal else 2
    if decades is None:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif column.endswith("_bytes"):
        axis.set_major_locator(ticker.LogLocator(base=2 if decades < 2.5 else 8, numticks=12))
    elif decades < 0.5:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    elif decades < 0.8:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    else:
        axis.set_major_locator(
            ticker.LogLocator(subs=(1, 2, 5) if decades < max_decades_for_2_and_5 else (1,))
        )
    if is_horizontal:
        axis.set_major_locator(Thinned(axis.get_major_locator(), text))
    axis.set_minor_locator(ticker.NullLocator())
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: text(value)))
    axis.grid(True, color=GRID_COLOUR)


def decades_spanned(values: pd.Series) -> float:
    """Return how many powers of ten the positive values span."""
    positive = values[values > 0]
    return math.log10(positive.max() / positive.min()) if len(positive) else 0.0


def whiskers(values: pd.Series, low: pd.Series, high: pd.Series) -> list[pd.Series]:
    """Convert intervals to the distances that `errorbar` takes. A missing one draws nothing."""
    return [(values - low).clip(lower=0), (high - values).clip(lower=0)]


def name_rows(panel: Axes, names: list[str]) -> None:
    """Label the rows from the top down, and draw faint lines between them."""
    panel.set_yticks(range(len(names)), map(escape, names))
    panel.set_ylim(len(names) - 0.45, -0.55)
    panel.tick_params(axis="y", which="both", length=0)
    between = [[(0, row + 0.5), (1, row + 0.5)] for row in range(len(names) - 1)]
    lines = LineCollection(between, colors="#eef0f3", linewidths=0.8, zorder=0)
    lines.set_transform(panel.get_yaxis_transform())
    panel.add_collection(lines, autolim=False)


def label_as_ratio(panel: Axes) -> None:
    """Label a logarithmic x axis as factors."""
    low, high = panel.get_xlim()
    label_with_units(panel.xaxis, "ratio", math.log10(high / low))
