"""How a run or a comparison shows itself in a notebook: a table and a plot."""

from html import escape

from benchlib import plots
from benchlib.analysis.run import Run
from benchlib.notebook.sections import Section
from benchlib.report import summary, tables

_MOST_ROWS, _MOST_PLOTTED = 200, 40


def as_html(run: Run, heading: str = "") -> str:
    rows = run.table()
    heading = heading or summary.tally(rows)
    if len(rows) > _MOST_ROWS:
        heading += f" The first {_MOST_ROWS} follow; .table() has all."
    shown = tables.as_html(tables.readable(run, rows.head(_MOST_ROWS)))
    first, *notes = map(escape, heading.splitlines())
    markup = "<br>".join([f"<p><b>{first}</b>", *notes])
    markup += f'</p><div style="max-height:26rem;overflow:auto">{shown}</div>'
    few = len(rows) <= _MOST_PLOTTED
    if plot := (plots.speedups(run) or plots.phases(run)) if few else plots.samples(run):
        data, details = plot._repr_mimebundle_()
        markup += (
            f'<img src="data:image/png;base64,{data["image/png"]}" '
            f'alt="{escape(data["text/plain"])}" width="{details["image/png"]["width"]}">'
        )
    return Section(markup, "")._repr_html_()
