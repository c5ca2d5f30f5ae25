"""Writes `index.html`, which lists each report's status and headline."""

import os
from dataclasses import dataclass
from pathlib import Path

import filelock

from benchlib.cli.sweep.execution import NOTEBOOK, REPORT
from benchlib.errors import InputError
from benchlib.files import write_atomically
from benchlib.report import page, summary
from benchlib.results import store
from benchlib.results.records import FAILURES
from benchlib.run import load

DONE = "done"
WAITING = "not finished"


@dataclass(frozen=True)
class Entry:
    name: str
    link: str
    status: str
    cases: str = ""  # a summary of the cases' statuses
    headline: str = ""
    title: str = ""


class Index:
    """The index of a sweep's reports, and of other commands' reports under the same root."""

    def __init__(self, root: Path, folders: list[Path]) -> None:
        self.path = root / "index.html"
        self._root = root
        self._entries: dict[Path, Entry] = {}
        self._written_at: dict[Path, int] = {}  # each report's modification time when last read
        self._look_for_reports()
        for folder in folders:
            self._entries.setdefault(folder, Entry(self._name(folder), "", WAITING))

    def add_report(self, folder: Path) -> Entry:
        return self._set(folder, self._read(folder))

    def mark_stopped(self, folder: Path, status: str, reason: str) -> Entry:
        """Record that a config stopped without writing a new report."""
        old = self._entries[folder]
        cases, _ = _tally(folder)
        return self._set(folder, Entry(old.name, old.link, status, cases, reason))

    def _set(self, folder: Path, entry: Entry) -> Entry:
        """Set a folder's entry, and write the index.

        Another command may write under the same root, so this looks for reports again under a lock.
        """
        template = page.TEMPLATES.get_template("index.html")
        try:
            self._root.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._root / ".index.lock"):
                self._look_for_reports()
                self._entries[folder] = entry
                text = template.render(title="benchlib reports", entries=self._entries.values())
                write_atomically(self.path, text)
        except OSError as error:
            raise InputError(f"Can't write {self.path}: {error.strerror}.") from None
        return entry

    def _look_for_reports(self) -> None:
        for report in sorted(self._root.glob(f"*/*/{REPORT}")):
            written = report.stat().st_mtime_ns
            if self._written_at.get(report) != written:
                self._written_at[report] = written
                self._entries[report.parent] = self._read(report.parent)

    def _name(self, folder: Path) -> str:
        return Path(os.path.relpath(folder, self._root)).as_posix()

    def _read(self, folder: Path) -> Entry:
        name = self._name(folder)
        try:
            cells = page.read_notebook(folder / NOTEBOOK).cells
            title, headline = page.title_and_headline((folder / REPORT).read_text(encoding="utf-8"))
        except (InputError, OSError) as error:
            return Entry(name, "", "failed", headline=str(error))
        outputs = (output for cell in cells for output in cell.get("outputs", ()))
        cases, failed = _tally(folder)
        failed |= any(output.output_type == "error" for output in outputs)
        status = "failed" if failed else DONE
        return Entry(name, f"{name}/{REPORT}", status, cases, headline.partition("\n")[0], title)


def _tally(folder: Path) -> tuple[str, bool]:
    """Return a summary of the cases' statuses, and whether any case failed."""
    if not (folder / store.MANIFEST).exists():
        return "", False
    try:
        table = load(folder).table()
    except InputError as error:
        return str(error), True
    return summary.tally(table), bool(table["status"].isin([*FAILURES, "pending"]).any())
