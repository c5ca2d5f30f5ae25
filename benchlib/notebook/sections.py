"""The parts that every report has. All text is escaped."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd

from benchlib.analysis.run import Run
from benchlib.notebook.parameters import Parameters
from benchlib.report import summary, tables

_LISTED = 8


@dataclass(frozen=True, repr=False)
class Section:
    markup: str
    text: str

    def _repr_html_(self) -> str:
        # These classes keep JupyterLab from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.markup}</div>'

    def __repr__(self) -> str:
        return self.text


class NothingMeasured(RuntimeError):
    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


def results(run: Run) -> pd.DataFrame:
    """The rows that have a time. If there is none, the notebook fails here."""
    rows = run.table()
    if not (rows["status"] == "ok").any():
        causes = [f"{text}\n{trace}".strip() for text, trace in summary.problems(run)[:_LISTED]]
        raise NothingMeasured("\n".join(["No case succeeded.", *causes]))
    return rows[rows["status"] == "ok"].reset_index(drop=True)


def _items(entries: Sequence[tuple[str, str]], limit: int) -> str:
    def item(text: str, trace: str) -> str:
        folded = f"<details><summary>Traceback</summary><pre>{escape(trace)}</pre></details>"
        return f"<li>{escape(text)}{folded if trace else ''}</li>"

    rest = [(f"The table has {len(entries) - limit} more kinds.", "")] * (len(entries) > limit)
    return f"<ul>{''.join(item(*entry) for entry in [*entries[:limit], *rest])}</ul>"


def findings(run: Run, sentences: list[str]) -> Section:
    """Those sentences, then how the cases ended. The HTML report opens with this."""
    results(run)
    notes = [*summary.problems(run), *((text, "") for text in summary.cautions(run))]
    return opening(sentences, summary.tally(run.table()), notes)


def opening(sentences: list[str], tally: str, notes: Sequence[tuple[str, str]] = ()) -> Section:
    """Findings that rest on no single run. A note is a sentence and its traceback."""
    found = [(sentence, "") for sentence in sentences if sentence]
    markup = (
        f'<div class="benchlib-findings"><h2>Findings</h2>{_items(found, len(found))}'
        f"<p><b>{escape(tally)}</b></p><small>{_items(notes, _LISTED)}</small></div>"
    )
    return Section(markup, "\n".join(text for text, _ in [*found, (tally, ""), *notes]))


def table(
    run: Run | None, rows: pd.DataFrame | None = None, name: str = "results", caption: str = ""
) -> Section | None:
    """The run's table, or other rows about it, with units and a link to the same as CSV."""
    rows = run.table() if run and rows is None else rows
    if rows is None or rows.empty:
        return None
    shown = tables.readable(run, rows)
    data = base64.b64encode(tables.as_csv(rows.drop(columns="traceback", errors="ignore")).encode())
    markup = (
        (f"<p><b>{escape(caption)}</b></p>" if caption else "")
        + f'<div style="max-height:34rem;overflow:auto">{tables.as_html(shown)}</div>'
        f'<a download="{escape(name)}.csv" href="data:text/csv;base64,{data.decode()}">'
        f"Save as CSV</a>"
    )
    return Section(markup, tables.as_text(shown.head(60)))


def footer(run: Run, parameters: Parameters) -> Section:
    """The machine, and the command that repeats the measurement."""
    return closing(summary.machine(run), parameters)


def closing(facts: dict[str, str], parameters: Parameters) -> Section:
    rows = "".join(f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in facts.items())
    markup = (
        f'<footer class="benchlib-footer"><table>{rows}</table>'
        f"To repeat it:<pre>{escape(parameters.command())}</pre></footer>"
    )
    return Section(markup, "\n".join([*map(": ".join, facts.items()), parameters.command()]))
