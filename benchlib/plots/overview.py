"""The notebook display of a run or a comparison: a heading, a table and plots."""

from html import escape

from benchlib import units
from benchlib.plots.bars import phases
from benchlib.plots.canvas import Plot
from benchlib.plots.input_sizes import by_input_size
from benchlib.plots.lines import scaling
from benchlib.plots.ratios import speedups
from benchlib.plots.raw import samples
from benchlib.plots.waterfalls import waterfall
from benchlib.report import explanation, inputs, passes, summary
from benchlib.report.fastest import fastest
from benchlib.report.html_table import html_table, html_text
from benchlib.report.sections import Section, with_narrow_form
from benchlib.results.run_data import RunData

# A longer table would make the notebook slow to open.
_MAX_ROWS = 200
# A plot with one row for each case fits on a screen up to this many cases.
_MAX_PLOTTED_CASES = 40


def overview(run: RunData, heading: str = "") -> str:
    """Return the run as HTML. The bold heading names the fastest variant, unless one is given."""
    rows = run.table()
    lines = [heading] if heading else [*fastest(run), *summary.failing_variants(run)]
    lines = lines or [summary.tally(rows)]
    if summary.was_too_busy([run]):
        lines.insert(1 if heading else 0, summary.TOO_BUSY)
    if not heading:
        lines.append(passes.checked_gradients(run))
    lines += [run.unfinished, *explanation.sentences(run), inputs.sentence(run), _conditions(run)]
    if len(rows) > _MAX_ROWS:
        lines.append(f"The first {_MAX_ROWS} cases follow. Call .table() to get all of them.")
    first, *notes = map(html_text, filter(None, lines))
    markup = "<p>" + "<br>".join([f"<b>{first}</b>", *notes]) + "</p>"
    if heading and rows["speedup"].isna().any():  # the heading holds the candidate's reason
        rows.loc[1, ["reason", "warnings"]] = ""
    table = html_table(run, rows.head(_MAX_ROWS))
    if by_size := _against_size(run) or by_input_size(run):
        markup += _image(by_size) + table
    else:
        has_many_cases = len(rows) > _MAX_PLOTTED_CASES
        times = samples(run) if has_many_cases else (speedups(run) or phases(run))
        markup += table + _image(times)
    return Section(markup + _image(waterfall(run)), "").html()


def _image(plot: Plot | None) -> str:
    if plot is None:
        return ""
    kind, image = plot.wide_image()
    wide = (
        f'<img src="data:{kind};base64,{image}" alt="{escape(plot.get_suptitle())}" '
        f'width="{plot.get_figwidth() * 100:.0f}">'
    )
    return with_narrow_form(wide, plot.narrow_image(), plot.get_suptitle())


def _against_size(run: RunData) -> Plot | None:
    """Plot a line for each variant, against the numeric axis that has the most values."""
    table = run.table()
    compared = run.manifest["settings"]["compare"]
    varying = [axis for axis in run.axes if axis != compared and table[axis].nunique() > 1]
    numeric = [axis for axis in varying if table[axis].dtype.kind in "iuf"]
    if not (compared and numeric):
        return None
    size = max(numeric, key=lambda axis: table[axis].nunique())
    return scaling(run, size, by=[axis for axis in varying if axis != size])


def _conditions(run: RunData) -> str:
    settings = run.manifest["settings"]
    if run.is_on_gpu:
        return f"Measured on {settings.get('device')}."
    if "threads" in run.axes or not settings["threads"]:
        return ""
    return f"Measured on {units.counted(settings['threads'], 'thread')}."
