"""The parts that every report has. All text is escaped."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Protocol

import pandas as pd

from benchlib.errors import WithoutTraceback
from benchlib.report import explanation, summary, tables
from benchlib.timing.analysis.run_data import RunData

# The findings list this many kinds of problem, so that they stay readable. The table has them all.
_MAX_NOTES = 8
# The plain text is only seen where HTML can't be shown, and would double the notebook's size.
_MAX_TEXT_ROWS = 60


class Repeatable(Protocol):
    """A notebook's parameters, as far as a footer needs them."""

    def command(self) -> str: ...


@dataclass(frozen=True, repr=False)
class Section:
    """A part of a report, as HTML and as plain text."""

    markup: str
    text: str

    def _repr_html_(self) -> str:
        # These classes keep JupyterLab from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.markup}</div>'

    def __repr__(self) -> str:
        return self.text


class NothingMeasured(WithoutTraceback, RuntimeError):
    """No case of a run has a time."""


def results(run: RunData) -> pd.DataFrame:
    """The rows that have a time. If there is none, the notebook fails here."""
    rows = run.table()
    if not (rows["status"] == "ok").any():
        causes = [f"{text}\n{trace}".strip() for text, trace in summary.problems(run)[:_MAX_NOTES]]
        raise NothingMeasured("\n".join(["No case succeeded.", *causes]))
    return rows[rows["status"] == "ok"].reset_index(drop=True)


def _html_list(entries: Sequence[tuple[str, str]], limit: int) -> str:
    def item(text: str, trace: str) -> str:
        folded = f"<details><summary>Traceback</summary><pre>{escape(trace)}</pre></details>"
        return f"<li>{escape(text)}{folded if trace else ''}</li>"

    items = [item(*entry) for entry in entries[:limit]]
    if len(entries) > limit:
        items.append(item(f"The table has {len(entries) - limit} more kinds.", ""))
    return f"<ul>{''.join(items)}</ul>"


def findings(run: RunData, sentences: list[str]) -> Section:
    """Those sentences, any explanations, and how the cases ended. The report opens with this."""
    results(run)  # stops the notebook if no case has a time
    notes = [*summary.problems(run), *((text, "") for text in summary.warnings(run))]
    why = explanation.sentences(run)[:_MAX_NOTES]
    return opening([*sentences, *why], summary.tally(run.table()), notes)


def opening(sentences: list[str], tally: str, notes: Sequence[tuple[str, str]] = ()) -> Section:
    """Like `findings`, for a report that has no single run. A note is a text and its traceback."""
    entries = [(sentence, "") for sentence in sentences if sentence]
    markup = (
        f'<div class="benchlib-findings"><h2>Findings</h2>{_html_list(entries, len(entries))}'
        f"<p><b>{escape(tally)}</b></p><small>{_html_list(notes, _MAX_NOTES)}</small></div>"
    )
    return Section(markup, "\n".join(text for text, _ in [*entries, (tally, ""), *notes]))


def table(
    run: RunData | None, rows: pd.DataFrame | None = None, name: str = "results", caption: str = ""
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
    return Section(markup, tables.as_text(shown.head(_MAX_TEXT_ROWS)))


def footer(run: RunData, parameters: Repeatable) -> Section:
    """The machine, and the command that repeats the measurement."""
    return closing(summary.machine(run), parameters)


def closing(facts: dict[str, str], parameters: Repeatable) -> Section:
    """Like `footer`, for a report that has no single run."""
    rows = "".join(f"<tr><th>{escape(k)}</th><td>{escape(v)}</td></tr>" for k, v in facts.items())
    markup = (
        f'<footer class="benchlib-footer"><table>{rows}</table>'
        f"To repeat it:<pre>{escape(parameters.command())}</pre></footer>"
    )
    return Section(markup, "\n".join([*map(": ".join, facts.items()), parameters.command()]))
