"""Reads and writes a run's folder, so that a kill or a full disk loses no finished trial."""

import contextlib
import gc
import json
import os
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import filelock

from benchlib.errors import InputError
from benchlib.files import without_home, write_atomically
from benchlib.results.manifest import Manifest, StoredSettings, SystemInfo
from benchlib.results.records import Record
from benchlib.results.store.history import History
from benchlib.results.store.migration import leave_out_disturbed_turns
from benchlib.results.store.resume import changed_sources, obstacles_to_resuming
from benchlib.results.store.serialization import check_manifest, record_from_json, record_to_json
from benchlib.spec.cases import Case

FORMAT = 3
MANIFEST = "manifest.json"
TRIALS = "trials.jsonl"


class Journal:
    """Adds records to a history. If it has a file, it first appends each record to the file."""

    def __init__(self, history: History, path: Path | None = None) -> None:
        self.history = history
        self._path = path

    def add(self, record: Record) -> None:
        _shorten_paths(record)
        if self._path is not None:
            try:
                with self._path.open("ab") as file:
                    file.write(record_to_json(record) + b"\n")
            except OSError as error:
                raise InputError(
                    f"Can't write to {self._path}: {error.strerror}. "
                    "The finished trials are kept. Fix the problem, and then resume the run."
                ) from None
        self.history.add(record)

    def discard(self) -> None:
        """Remove a run that has no round yet, so that it can begin again with other settings."""
        assert not self.history.all_rounds
        if self._path is not None:
            self._path.unlink(missing_ok=True)
            self._path.with_name(MANIFEST).unlink()


def _shorten_paths(record: Record) -> None:
    """Replace the user's home folder with `~` in the record's error messages."""
    for part in (record, *getattr(record, "trials", ()), *getattr(record, "profiles", ())):
        for name in ("reason", "traceback", "failure"):
            if text := getattr(part, name, ""):
                setattr(part, name, without_home(text))


def new_manifest(settings: StoredSettings, system: SystemInfo, cases: list[Case]) -> Manifest:
    """Return the manifest for a new run."""
    return Manifest(
        format=FORMAT,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        git_commit=None,
        settings=settings,
        environment=system,
        fingerprints={},
        cases=cases,
    )


def read_run(folder: Path) -> tuple[Manifest, History]:
    manifest = read_manifest(folder)
    history = History()
    path = folder / TRIALS
    if not path.exists():
        return manifest, history
    with path.open("rb") as file, paused_gc():
        # Splitting again also finds lines that end in a lone carriage return.
        lines = (line for chunk in file for line in chunk.splitlines(keepends=True))
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                history.add(record_from_json(line, len(manifest["cases"]), manifest["format"]))
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                # A killed process can leave an unfinished last line. Any other bad line is damage.
                if line.endswith((b"\n", b"\r")):
                    raise InputError(f"{path}, line {number}, is damaged: {error}") from None
    if manifest["format"] < 3:
        leave_out_disturbed_turns(history.all_rounds)
    return manifest, history


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        below = sorted(found.parent for found in folder.glob(f"*/*/{MANIFEST}"))
        hint = f" Did you mean {below[0]}?" if below else ""
        raise InputError(f"{folder} holds no run: it has no {MANIFEST}.{hint}")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT:
            return check_manifest(content)
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is damaged or not benchlib's: {error!r}") from None
    raise InputError(
        f"{folder} is in format {content['format']}, and this benchlib reads up to {FORMAT}. "
        "Upgrade benchlib."
    )


@contextlib.contextmanager
def paused_gc() -> Iterator[None]:
    """Pause the garbage collector, which slows down building many objects without cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_vacant(folder: Path) -> None:
    if (folder / MANIFEST).exists() or (folder / TRIALS).exists():
        raise InputError(f"{folder} already holds a run. Resume it, or choose another folder.")


@contextlib.contextmanager
def open_run(folder: Path, manifest: Manifest, resume: bool) -> Iterator[tuple[Manifest, Journal]]:
    """Start a run in the folder, or with `resume` continue the one that is there."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another process is measuring into {folder}.") from None
    except OSError as error:
        raise InputError(f"Can't store a run in {folder}: {error.strerror}.") from None
    try:
        if resume and (folder / MANIFEST).exists():
            stored, history = read_run(folder)
            changes = obstacles_to_resuming(stored, manifest) or changed_sources(history)
            if changes:
                raise InputError(f"Can't resume {folder}. What changed: {'; '.join(changes)}.")
            _repair_last_line(folder / TRIALS)
            manifest = stored
        else:
            check_vacant(folder)
            write_manifest(folder, manifest)
            history = History()
        yield manifest, Journal(history, folder / TRIALS)
    finally:
        lock.release()


def mark_finished(folder: Path | None, manifest: Manifest, history: History) -> None:
    manifest["finished_rounds"] = len(history.all_rounds)
    if folder is not None:
        write_manifest(folder, manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1))


def _repair_last_line(path: Path) -> None:
    """Add the missing newline to a complete last line, or remove a truncated last line."""
    data = path.read_bytes() if path.exists() else b""
    last_line_end = max(data.rfind(b"\n"), data.rfind(b"\r"))
    if tail := data[last_line_end + 1 :]:
        try:
            json.loads(tail)
        except ValueError:
            os.truncate(path, len(data) - len(tail))
        else:
            with path.open("ab") as file:
                file.write(b"\n")
