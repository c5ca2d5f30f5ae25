"""Renders a table as HTML, with its main columns in view and the others folded away."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from benchlib import units
from benchlib.report import summary
from benchlib.report.columns import TOTAL_MEMORY, Column, columns_of
from benchlib.report.tables import one_line
from benchlib.results.row import Note
from benchlib.results.run_data import RunData

# These follow the case's name, in this order, and never move into the caption.
_RESULTS = ("speedup", "difference_s", "mean_s", "own_s")
# A run's full table also shows these columns unfolded, along with the rate that most rows have.
_MAIN = ("verdict", "p95_s", "device_s", "relative_error", TOTAL_MEMORY, "peak_bytes")
_BACKWARD_COLUMNS = ("forward_speedup", "backward_speedup", "saved_bytes")
_RATES = ("items_per_s", "flops_per_s", "bytes_per_s")
_NOTES = ("reason", "warnings")
_MAX_ROWS = 2000  # more would make the page slow to open. The CSV file has all
_MAX_UNFOLDED_ROWS = 18  # of a longer table, only the top rows show at first
_TOP_ROWS = 12
_MAX_UNSCROLLED_ROWS = 32
_MAX_NOTES = 12  # beyond this, notes that differ only in their figures become one
_MAX_UNWRAPPED_LENGTH = 24  # a cell with more characters may take several lines
# The styles are inline, since a notebook has no style sheet of ours.
_LEFT = "text-align:left"


def html_text(text: str) -> str:
    """Escape a text for HTML, and keep each number on the same line as its unit."""
    return units.QUANTITY.sub(lambda match: _unbroken(match[0]), escape(text))


def html_table(run: RunData | None, table: pd.DataFrame, title: str = "") -> str:
    rows = table.head(_MAX_ROWS)
    columns = columns_of(run, rows)
    marks, notes = _footnotes(run, rows)
    columns = _with_status_as_result([c for c in columns if c.name not in _NOTES], rows)
    names = _naming_columns(columns)
    others = [column for column in columns if column not in names]
    # Only the run's full table is trimmed. A notebook has chosen the columns of any other table.
    is_whole_run = run is not None and "rounds" in rows
    constant = [c for c in others if _is_constant(c) and (is_whole_run or c.is_axis)]
    others = [column for column in others if column not in constant]
    labels = [] if is_whole_run else _labels(others)
    # The results come early, because a phone shows only the first columns.
    order = (*labels, "speedup", "verdict", *_RESULTS, *_RATES)
    others.sort(key=lambda c: order.index(c.name) if c.name in order else len(order))
    main = _main_columns(run, others) if run and is_whole_run else others

    first = [_case_column(names, rows)] if names else []
    caption = _caption(title, constant, main, len(rows), len(table))
    markup = caption + _folded_table([*first, *main], marks)
    if notes:
        items = "".join(f"<li>{html_text(one_line(note))}</li>" for note in notes)
        markup += f'<ol class="benchlib-notes" style="font-size:.85em">{items}</ol>'
    if len(main) < len(others):
        whole = _table([*first, *others], marks, range(len(marks)))
        markup += f"<details><summary>All columns</summary>{whole}</details>"
    return markup


def _naming_columns(columns: list[Column]) -> list[Column]:
    """Return the columns that name the rows: the axes that vary, or else the first column."""
    if axes := [column for column in columns if column.is_axis]:
        return [axis for axis in axes if len(set(axis.texts)) > 1] or axes[:1]
    return [column for column in columns[:1] if column.name not in _RESULTS]


def _main_columns(run: RunData, columns: list[Column]) -> list[Column]:
    """Return the columns of a run's full table that are not folded away."""
    shown = {*_RESULTS, *_MAIN}
    if rates := [column for column in columns if column.name in _RATES]:
        shown.add(min(rates, key=lambda column: column.texts.count("")).name)
    if any(column.name == TOTAL_MEMORY for column in columns):
        shown.remove("peak_bytes")
    if run.manifest["settings"].get("backward"):
        shown.update(_BACKWARD_COLUMNS)
    return [column for column in columns if column.name in shown]


def _labels(columns: list[Column]) -> list[str]:
    """Return the names of the columns before the first result, which help to identify a row."""
    names = [column.name for column in columns]
    results = [index for index, name in enumerate(names) if name in _RESULTS]
    return names[: results[0]] if results else []


def _is_constant(column: Column) -> bool:
    is_repeated = len(set(column.texts)) == 1 and (len(column.texts) > 1 or column.is_axis)
    return is_repeated and column.name not in _RESULTS


def _with_status_as_result(columns: list[Column], rows: pd.DataFrame) -> list[Column]:
    """Drop the status column, and show a failed case's status in place of its result."""
    result = next((c for name in _RESULTS for c in columns if c.name == name), None)
    if result is None or "status" not in rows:
        return columns
    statuses = ["" if status == "ok" else status for status in rows["status"]]
    result.texts = [text or status for text, status in zip(result.texts, statuses, strict=True)]
    return [column for column in columns if column.name != "status"]


def _case_column(names: list[Column], rows: pd.DataFrame) -> Column:
    if len(names) == 1:
        return names[0]
    return Column("case", "case", summary.case_names(rows, [column.name for column in names]))


def _footnotes(run: RunData | None, rows: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return each row's footnote numbers, and the text of each footnote."""
    # A row has its case's notes joined into one text, and each note needs a footnote of its own.
    results = run.results if run else []
    notes_by_text = {" ".join(result.warnings): result.notes for result in results}
    texts = rows.reindex(columns=list(_NOTES)).astype(object).fillna("").map(str)
    by_row = []
    for reason, warnings in texts.itertuples(index=False):
        row_notes = [Note(summary.without_numbers(reason), reason)] if reason else []
        if warnings in notes_by_text:
            row_notes += notes_by_text[warnings]
        elif warnings:
            row_notes.append(Note(warnings, warnings))
        by_row.append(row_notes)
    distinct = dict.fromkeys(note for notes in by_row for note in notes)
    footnotes: dict[str, list[Note]] = {}
    for note in distinct:
        key = note.kind if len(distinct) > _MAX_NOTES else note.text
        footnotes.setdefault(key, []).append(note)
    numbers = {note: str(n) for n, alike in enumerate(footnotes.values(), 1) for note in alike}
    marks = [",".join(dict.fromkeys(numbers[note] for note in notes)) for notes in by_row]
    remark = " (These figures are for the first case. The CSV file has them for every case.)"
    return marks, [first.text + (remark if rest else "") for first, *rest in footnotes.values()]


def _caption(title: str, constant: list[Column], shown: list[Column], rows: int, total: int) -> str:
    sentences = []
    values = {column.title: column.texts[0] for column in constant}
    if rounds := values.pop("rounds", ""):
        sentences.append(f"Each case was timed in {rounds} round{'' if rounds == '1' else 's'}.")
    if values:
        facts = "; ".join(f"{title} = {text}" for title, text in values.items())
        sentences.append(f"{'Every row has' if rows > 1 else 'This row has'} {facts}.")
    if any(any(column.intervals or ()) for column in shown):
        sentences.append("The small figures are 95% confidence intervals.")
    if rows < total:
        sentences.append(f"These are the first {rows:,} of {total:,} rows.")
    heading = f"<b>{escape(title)}</b><br>" if title else ""
    text = html_text(one_line(" ".join(sentences)))
    return (
        f'<p class="benchlib-caption">{heading}<small>{text}</small></p>' if heading or text else ""
    )


def _unbroken(text: str) -> str:
    return f'<span style="white-space:nowrap">{escape(text)}</span>'


def _cell(column: Column, row: int, is_first: bool, mark: str) -> str:
    """Render a cell. The first one in a row also has the row's footnote numbers, `mark`."""
    text = one_line(column.texts[row])
    if is_first or len(text) > _MAX_UNWRAPPED_LENGTH:
        style = f"{_LEFT};overflow-wrap:anywhere;min-width:{6 if is_first else 14}rem"
        content = html_text(text)
    else:
        style, content = _LEFT, _unbroken(text)
    if column.intervals and column.intervals[row]:
        content += f" <small>{_unbroken(column.intervals[row])}</small>"
    if is_first and mark:
        content += f" <sup><b>{_unbroken(f'⚠ {mark}')}</b></sup>"
    return f'<td style="{style}">{content}</td>'


def _folded_table(columns: Sequence[Column], marks: list[str]) -> str:
    """Render a table. A long one shows its top rows, and folds the others away."""
    count = len(marks)
    if count <= _MAX_UNFOLDED_ROWS:
        return _table(columns, marks, range(count))
    top = _table(columns, marks, range(_TOP_ROWS))
    rest = _table(columns, marks, range(_TOP_ROWS, count))
    return f"{top}<details><summary>The other {count - _TOP_ROWS:,} rows</summary>{rest}</details>"


def _table(columns: Sequence[Column], marks: list[str], rows: range) -> str:
    header = "".join(f'<th style="{_LEFT}">{escape(one_line(c.title))}</th>' for c in columns)
    body = ""
    for row in rows:
        cells = [_cell(column, row, i == 0, marks[row]) for i, column in enumerate(columns)]
        body += f"<tr>{''.join(cells)}</tr>"
    height = "max-height:34rem;" if len(rows) > _MAX_UNSCROLLED_ROWS else ""
    return (
        f'<div class="benchlib-table" style="{height}overflow:auto">'
        '<table style="margin-left:0;table-layout:auto">'
        f"<thead><tr>{header}</tr></thead><tbody>{body}</tbody></table></div>"
    )
