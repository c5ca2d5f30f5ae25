"""How a run or a comparison shows itself in a notebook: a heading, a table and plots."""

from html import escape

from benchlib.plots.bars import phases
from benchlib.plots.ratios import speedups
from benchlib.plots.raw import samples
from benchlib.plots.waterfall import waterfall
from benchlib.report import explanation, summary, tables
from benchlib.report.sections import Section
from benchlib.timing.analysis.run_data import RunData

# A longer table would make the notebook slow to open.
_MAX_ROWS = 200
# A plot with a row for each of more cases would not fit on a screen.
_MAX_PLOTTED_CASES = 40


def overview(run: RunData, heading: str = "") -> str:
    """HTML. The heading's first line is shown in bold, and by default counts the cases."""
    rows = run.table()
    heading = heading or summary.tally(rows)
    if len(rows) > _MAX_ROWS:
        heading += f" The first {_MAX_ROWS} follow; .table() has all."
    table = tables.as_html(tables.readable(run, rows.head(_MAX_ROWS)))
    first, *notes = map(escape, [*heading.splitlines(), *explanation.sentences(run)])
    markup = "<br>".join([f"<p><b>{first}</b>", *notes])
    markup += f'</p><div style="max-height:26rem;overflow:auto">{table}</div>'
    times = samples(run) if len(rows) > _MAX_PLOTTED_CASES else speedups(run) or phases(run)
    for plot in filter(None, [times, waterfall(run)]):
        data, metadata = plot._repr_mimebundle_()
        markup += (
            f'<img src="data:image/png;base64,{data["image/png"]}" '
            f'alt="{escape(data["text/plain"])}" width="{metadata["image/png"]["width"]}">'
        )
    return Section(markup, "")._repr_html_()
