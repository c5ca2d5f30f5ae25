"""Renders a table as HTML: the result first, constants in the caption, and the rest folded."""

from collections.abc import Sequence
from html import escape

import pandas as pd

from benchlib.report import summary
from benchlib.report.columns import TOTAL_MEMORY, Column, columns_of
from benchlib.report.tables import one_line
from benchlib.results.row import Note
from benchlib.results.run_data import RunData

# These follow the case's name, in this order, and never move into the caption.
_RESULTS = ("speedup", "difference_s", "mean_s", "own_s")
# A run's full table also shows these columns unfolded, along with the rate that most rows have.
_MAIN = ("verdict", "p95_s", "device_s", "relative_error", TOTAL_MEMORY, "peak_bytes")
_OF_BACKWARD = ("forward_speedup", "backward_speedup", "saved_bytes")
_RATES = ("items_per_s", "flops_per_s", "bytes_per_s")
_NOTES = ("reason", "warnings")
_MAX_ROWS = 2000  # more would make the page slow to open. The CSV file has all
_MAX_UNFOLDED_ROWS = 18  # of a longer table, only the top rows show at first
_TOP_ROWS = 12
_MAX_UNSCROLLED_ROWS = 32
_MAX_NOTES = 12  # beyond this, notes that differ only in their figures become one
_MAX_UNWRAPPED_LENGTH = 24  # a sentence wraps, but a number stays with its unit
# The styles are inline, since a notebook has no style sheet of ours.
_LEFT = "text-align:left"


def html_table(run: RunData | None, table: pd.DataFrame, title: str = "") -> str:
    rows = table.head(_MAX_ROWS)
    columns = columns_of(run, rows)
    marks, notes = _footnotes(run, rows)
    columns = _with_status_as_result([c for c in columns if c.name not in _NOTES], rows)
    axes = [column for column in columns if column.is_axis]
    # Without any axis, the first column names the rows.
    names = [c for c in axes if len(set(c.texts)) > 1] or axes[:1] or columns[:1]
    if not axes and set(_RESULTS) & {column.name for column in names}:
        names = []
    others = [column for column in columns if all(column is not name for name in names)]
    # Only the run's full table is trimmed. A notebook has chosen the columns of any other table.
    is_whole_run = run is not None and "rounds" in rows
    constant = [c for c in others if _is_constant(c) and (is_whole_run or c.is_axis)]
    others = [column for column in others if all(column is not each for each in constant)]
    labels = [] if is_whole_run else _labels(others)
    # A phone shows only the first columns.
    order = (*labels, "speedup", "verdict", *_RESULTS, *_RATES)
    others.sort(key=lambda c: order.index(c.name) if c.name in order else len(order))
    main = others
    if run and is_whole_run:
        rates = [column for column in others if column.name in _RATES]
        rate = min(rates, key=lambda column: column.texts.count("")).name if rates else ""
        hidden = {"peak_bytes"} if any(c.name == TOTAL_MEMORY for c in columns) else set()
        passes = _OF_BACKWARD if run.manifest["settings"].get("backward") else ()
        main = [c for c in others if c.name in {*_RESULTS, *_MAIN, *passes, rate} - hidden]

    first = [_case_column(names, rows)] if names else []
    caption = _caption(title, constant, main, len(rows), len(table))
    markup = caption + _folded_table([*first, *main], marks)
    if notes:
        items = "".join(f"<li>{escape(one_line(note))}</li>" for note in notes)
        markup += f'<ol class="benchlib-notes" style="font-size:.85em">{items}</ol>'
    if len(main) < len(others):
        whole = _table([*first, *others], marks, range(len(marks)))
        markup += f"<details><summary>All columns</summary>{whole}</details>"
    return markup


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
    lead = next((c for name in _RESULTS for c in columns if c.name == name), None)
    if lead is None or "status" not in rows:
        return columns
    pairs = zip(lead.texts, rows["status"], strict=True)
    lead.texts = [text or ("" if status == "ok" else status) for text, status in pairs]
    return [column for column in columns if column.name != "status"]


def _case_column(names: list[Column], rows: pd.DataFrame) -> Column:
    if len(names) == 1:
        return names[0]
    return Column("case", "case", summary.case_names(rows, [column.name for column in names]))


def _footnotes(run: RunData | None, rows: pd.DataFrame) -> tuple[list[str], list[str]]:
    """Return each row's footnote numbers, and the text of each footnote."""
    parts = {" ".join(result.warnings): result.notes for result in (run.results if run else ())}
    texts = rows.reindex(columns=list(_NOTES)).astype(object).fillna("").map(str)
    by_row = []
    for reason, warnings in texts.itertuples(index=False):
        row_notes = [Note(summary.without_numbers(reason), reason)] if reason else []
        if warnings in parts:
            row_notes += parts[warnings]
        elif warnings:
            row_notes.append(Note(warnings, warnings))
        by_row.append(row_notes)
    distinct = dict.fromkeys(note for notes in by_row for note in notes)
    kinds: dict[str, list[Note]] = {}
    for note in distinct:
        kinds.setdefault(note.kind if len(distinct) > _MAX_NOTES else note.text, []).append(note)
    numbers = {note: str(n) for n, alike in enumerate(kinds.values(), 1) for note in alike}
    remark = " (These figures are for the first case. The CSV file has them for every case.)"
    return (
        [",".join(dict.fromkeys(numbers[note] for note in notes)) for notes in by_row],
        [alike[0].text + (remark if len(alike) > 1 else "") for alike in kinds.values()],
    )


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
    text = escape(one_line(" ".join(sentences)))
    return (
        f'<p class="benchlib-caption">{heading}<small>{text}</small></p>' if heading or text else ""
    )


def _unbroken(text: str) -> str:
    return f'<span style="white-space:nowrap">{escape(text)}</span>'


def _cell(column: Column, row: int, is_name: bool, mark: str) -> str:
    text = one_line(column.texts[row])
    if is_name:
        note = f" <sup><b>{_unbroken(f'⚠ {mark}')}</b></sup>" if mark else ""
        return (
            f'<td style="{_LEFT};overflow-wrap:anywhere;min-width:6rem">{escape(text)}{note}</td>'
        )
    if len(text) > _MAX_UNWRAPPED_LENGTH:
        return f'<td style="{_LEFT};overflow-wrap:anywhere;min-width:14rem">{escape(text)}</td>'
    interval = column.intervals[row] if column.intervals else ""
    small = f" <small>{_unbroken(interval)}</small>" if interval else ""
    return f'<td style="{_LEFT}">{_unbroken(text)}{small}</td>'


def _folded_table(columns: Sequence[Column], marks: list[str]) -> str:
    """Render a table. A long one shows its top rows, and folds the others away."""
    count = len(marks)
    if count <= _MAX_UNFOLDED_ROWS:
        return _table(columns, marks, range(count))
    top, rest = (_table(columns, marks, r) for r in (range(_TOP_ROWS), range(_TOP_ROWS, count)))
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
