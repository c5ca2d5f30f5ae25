"""The parts that every report has. All text is escaped."""

import base64
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Protocol

import pandas as pd

from benchlib.errors import NoTime
from benchlib.report import explanation, summary, tables
from benchlib.report.columns import with_derived_figures
from benchlib.report.fastest import fastest
from benchlib.report.html_table import html_table, html_text
from benchlib.report.method import hardware, method
from benchlib.results.run_data import RunData

# The MIME type of a plot's second image, a narrow SVG for phones that is encoded in base64.
NARROW_IMAGE = "application/vnd.benchlib.narrow-svg"
# The findings list this many kinds of problem, so that they stay readable. The table has them all.
_MAX_NOTES = 8
# With its title and main plot, this many findings fit on a report's first screen.
_FIRST_FINDINGS = 3
# The plain text is only seen where HTML can't be shown, and would double the notebook's size.
_MAX_TEXT_ROWS = 60


class Repeatable(Protocol):
    """An object that knows the command that repeats a run, such as a notebook's parameters."""

    def command(self) -> str: ...


@dataclass(frozen=True, repr=False)
class Section:
    """A part of a report, as HTML and as plain text."""

    markup: str
    text: str

    def html(self) -> str:
        # These classes keep JupyterLab from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.markup}</div>'

    _repr_html_ = html

    def __repr__(self) -> str:
        return self.text


class NothingMeasured(NoTime):
    """No case of a run has a time."""


def results(run: RunData) -> pd.DataFrame:
    """Return the rows that have a time. Raise NothingMeasured if there are none."""
    rows = run.table()
    if not (rows["status"] == "ok").any():
        (cause, trace), *others = summary.problems(run)[:_MAX_NOTES]
        details = [trace, *(text for text, _ in others)]
        raise NothingMeasured(f"No case succeeded. {cause}", "\n".join(details))
    return rows[rows["status"] == "ok"].reset_index(drop=True)


def _html_list(entries: Sequence[tuple[str, str]], limit: int) -> str:
    """Render the first entries as a list. Each is a text and a traceback, which may be empty."""

    def item(text: str, trace: str) -> str:
        folded = f"<details><summary>Traceback</summary><pre>{escape(trace)}</pre></details>"
        markup = re.sub(r"`([^`]+)`", r"<code>\1</code>", html_text(text))
        return f"<li>{markup}{folded if trace else ''}</li>"

    items = [item(*entry) for entry in entries[:limit]]
    if len(entries) > limit:
        items.append(item(f"The table has more notes ({len(entries) - limit} not shown here).", ""))
    return f"<ul>{''.join(items)}</ul>"


def findings(
    run: RunData, sentences: list[str], subject: str = "", others: Sequence[Any] = ()
) -> Section:
    """Return the report's opening: the sentences, any explanations, and how the cases ended.

    Without sentences, it says which variant is the fastest. `subject` names what was measured, and
    goes into the report's title. `others` are further runs, whose cases are counted too.
    """
    results(run)  # stops the notebook if no case has a time
    runs = [run, *filter(None, others)]
    notes = [note for each in runs for note in summary.problems(each)]
    notes += [(text, "") for each in runs for text in summary.warnings(each)]
    notes = list(dict.fromkeys(notes))
    why = explanation.sentences(run)[:_MAX_NOTES]
    ranking = [] if sentences else fastest(run)
    busy = summary.TOO_BUSY if summary.was_too_busy(runs) else ""
    lines = list(dict.fromkeys([run.unfinished, busy, *sentences, *ranking, *why]))
    tally = f"{summary.outcome(runs)} {hardware(run)}".strip()
    return opening(lines, tally, notes, subject)


def opening(
    sentences: list[str], tally: str, notes: Sequence[tuple[str, str]] = (), subject: str = ""
) -> Section:
    """Return an opening like `findings`, without a run. Each note is a text and its traceback."""
    entries = [(sentence, "") for sentence in sentences if sentence]
    first, further = entries[:_FIRST_FINDINGS], entries[_FIRST_FINDINGS:]
    markup = (
        f'<div class="benchlib-findings" data-subject="{escape(subject)}">'
        f"{_html_list(first, len(first))}<p>{escape(tally)}</p></div>"
    )
    if further or notes:
        if further and notes:
            heading = "Further findings and warnings"
        else:
            heading = "Further findings" if further else "Warnings"
        markup += (
            f'<div class="benchlib-further"><h2>{heading}</h2>'
            f"{_html_list(further, len(further))}"
            f"<small>{_html_list(notes, _MAX_NOTES)}</small></div>"
        )
    return Section(markup, "\n".join(text for text, _ in [*entries, (tally, ""), *notes]))


def table(
    run: RunData | None, rows: pd.DataFrame | None = None, name: str = "results", caption: str = ""
) -> Section | None:
    """Return the run's table, or the given rows, with units and a link to save them as CSV."""
    rows = run.table() if run and rows is None else rows
    if rows is None or rows.empty:
        return None
    full = with_derived_figures(rows)
    csv = tables.as_csv(full.drop(columns="traceback", errors="ignore"))
    data = csv.encode("utf-8-sig")  # or Excel would guess a code page
    markup = html_table(run, full, caption) + _save_link(f"{name}.csv", "csv", data, "Save as CSV")
    return Section(markup, tables.as_text(tables.readable(run, rows.head(_MAX_TEXT_ROWS))))


def _save_link(name: str, kind: str, data: bytes, label: str) -> str:
    return (
        f'<a class="benchlib-save" download="{escape(name)}" '
        f'href="data:text/{kind};base64,{base64.b64encode(data).decode()}">{label}</a>'
    )


def recipe(code: str) -> str:
    """Return code to paste as HTML, with a link that saves it."""
    link = _save_link("recipe.py", "plain", code.encode(), "Save the recipe")
    return f'<pre class="benchlib-recipe">{escape(code)}</pre>{link}'


def file_stem(title: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower())[:5])


def footer(run: RunData, parameters: Repeatable, others: Sequence[Any] = ()) -> Section:
    """Return the report's footer: the method, the machine, and the command that repeats the run.

    `others` are further runs, which the method also covers.
    """
    command = run.manifest.get("command") or parameters.command()
    paragraph = method(run, *filter(None, others))
    section = closing(summary.machine(run), command, paragraph)
    if limits := table(None, summary.limits(run), "limits"):
        fold = f"<details><summary>The machine's limits</summary>{limits.markup}</details>"
        return Section(fold + section.markup, section.text)
    return section


def machine_and_command(run: RunData, parameters: Repeatable) -> Section:
    """Return a footer without a method, for a notebook whose run only describes the machine."""
    return closing(summary.machine(run), parameters.command())


def closing(facts: dict[str, str], command: str, paragraph: str = "") -> Section:
    """Return a footer like `footer`, for a report that has no single run."""
    rows = "".join(f"<p><b>{escape(k)}:</b> {escape(v)}</p>" for k, v in facts.items())
    method_html = f"<h2>Method</h2><p>{html_text(paragraph)}</p>" if paragraph else ""
    markup = (
        f'<footer class="benchlib-footer">{method_html}'
        f'<p>To repeat it:</p><pre style="white-space:pre-wrap">{escape(command)}</pre>'
        f"<details><summary>Machine and settings</summary>{rows}</details></footer>"
    )
    return Section(markup, "\n".join([paragraph, *map(": ".join, facts.items()), command]).strip())


def with_narrow_form(image: str, narrow_svg: str, title: str) -> str:
    """Wrap an `<img>` so that a phone shows `narrow_svg`, which is encoded in base64."""
    source = f"data:image/svg+xml;base64,{escape(narrow_svg.strip())}"
    name = file_stem(title) or "figure"
    return (
        f'<picture><source media="screen and (max-width: 820px)" srcset="{source}">{image}'
        f'</picture><a class="benchlib-save" download="{name}.svg" href="{source}">'
        "Save as SVG</a>"
    )
