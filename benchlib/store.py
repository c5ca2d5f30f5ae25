"""A run on disk: `manifest.json`, and `trials.jsonl` with one record a line."""

import contextlib
import gc
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic_core

from benchlib.spec.errors import InputError
from benchlib.spec.records import Ceilings, Outcome, Pilot, Record, Round, Trial
from benchlib.spec.validation import as_record, check_manifest

FORMAT = 1
MANIFEST, TRIALS = "manifest.json", "trials.jsonl"

Manifest = dict[str, Any]


class History:
    """The records of a run, indexed by case."""

    def __init__(self) -> None:
        self.pilots: dict[int, Pilot] = {}
        self.ceilings: list[Ceilings] = []
        self.all_rounds: list[Round] = []
        self.latest: dict[int, Outcome] = {}
        self._rounds: dict[int, list[Round]] = defaultdict(list)
        self._good: dict[int, dict[int, Trial]] = defaultdict(dict)

    def add(self, record: Record) -> None:
        if isinstance(record, Ceilings):
            self.ceilings.append(record)
            return
        if isinstance(record, Pilot):
            self.pilots[record.case] = self.latest[record.case] = record
            return
        self.all_rounds.append(record)
        for trial in record.trials:
            self.latest[trial.case] = trial
            self._rounds[trial.case].append(record)
            if trial.status == "ok":
                self._good[trial.case][record.number] = trial

    def rounds(self, case: int) -> list[Round]:
        return self._rounds.get(case, [])

    def good_trials(self, case: int) -> dict[int, Trial]:
        """By round number."""
        return self._good.get(case, {})


class Journal:
    """A history that, given a file, writes each record through before it goes on."""

    def __init__(self, history: History, path: Path | None = None) -> None:
        self.history = history
        self._path = path

    def add(self, record: Record) -> None:
        if self._path is not None:
            fields = {"kind": type(record).__name__.lower(), **vars(record)}
            line = json.dumps(fields, default=vars, separators=(",", ":"))
            try:
                with self._path.open("ab") as file:
                    file.write(line.encode() + b"\n")
            except OSError as error:
                raise InputError(
                    f"Can't write to {self._path}: {error.strerror}. "
                    "The finished trials are kept; resume the run once that is mended."
                ) from None
        self.history.add(record)


def read(folder: Path) -> tuple[Manifest, History]:
    manifest = read_manifest(folder)
    history, path = History(), folder / TRIALS
    if not path.exists():
        return manifest, history
    with path.open("rb") as lines, uncollected():
        for number, line in enumerate((p for whole in lines for p in whole.splitlines(True)), 1):
            if not line.strip():
                continue
            try:
                history.add(as_record(_parsed(line), len(manifest["cases"])))
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                # Only a last line with no end is what a kill leaves behind.
                if line.endswith((b"\n", b"\r")):
                    raise InputError(f"{path}, line {number}, is damaged: {error}") from None
    return manifest, history


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For building many objects with no cycles, which the collector would walk again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _parsed(line: bytes) -> Any:
    try:
        return pydantic_core.from_json(line)
    except ValueError:  # it is quicker, but refuses the lone surrogates of odd file names
        return json.loads(line)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        below = sorted(found.parent for found in folder.glob(f"*/*/{MANIFEST}"))
        hint = f" Did you mean {below[0]}?" if below else ""
        raise InputError(f"{folder} holds no run: it has no {MANIFEST}.{hint}")
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        if version > FORMAT:
            raise InputError(
                f"{folder} is in format {version}, and this benchlib reads up to {FORMAT}. "
                "Upgrade benchlib."
            )
        check_manifest(manifest)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{path} is damaged or not benchlib's: {error!r}") from None
    return dict(manifest)


def check_vacant(folder: Path) -> None:
    if (folder / MANIFEST).exists() or (folder / TRIALS).exists():
        raise InputError(f"{folder} already holds a run. Resume it, or choose another folder.")


@contextlib.contextmanager
def open_run(folder: Path, manifest: Manifest, resume: bool) -> Iterator[tuple[Manifest, Journal]]:
    """Starts a run in the folder, or with `resume` continues the one that is there."""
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
            stored, history = read(folder)
            if changes := differences(stored, manifest):
                raise InputError(f"Can't resume {folder}. What changed: {'; '.join(changes)}.")
            _mend_last_line(folder / TRIALS)
            manifest = stored
        else:
            check_vacant(folder)
            write_whole(folder / MANIFEST, json.dumps(manifest, indent=1))
            history = History()
        yield manifest, Journal(history, folder / TRIALS)
    finally:
        lock.release()


def write_whole(path: Path, text: str) -> None:
    """A kill or a full disk leaves the old file or the new one, never a part."""
    draft = path.with_name(f".{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"Can't write {path}: {error.strerror}.") from None


def _mend_last_line(path: Path) -> None:
    data = path.read_bytes() if path.exists() else b""
    if tail := data[max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 :]:
        try:
            json.loads(tail)
        except ValueError:
            os.truncate(path, len(data) - len(tail))
        else:
            with path.open("ab") as file:
                file.write(b"\n")


def conditions(manifest: Manifest) -> dict[str, Any]:
    """The settings and surroundings that can change a time, as one flat dict."""
    flat = dict(manifest["settings"])
    for section in manifest["environment"].values():
        flat |= section
    for name, sections in list(manifest.get("environments", {}).items())[1:]:
        flat |= {f"{k} in {name}": v for section in sections.values() for k, v in section.items()}
    return flat


def changed_conditions(old: Manifest, new: Manifest, ignored: Collection[str]) -> list[str]:
    before, after = conditions(old), conditions(new)
    return [
        f"{name} ({before.get(name)} → {after.get(name)})"
        for name in before | after
        if before.get(name) != after.get(name) and name not in ignored
    ]


def differences(old: Manifest, new: Manifest) -> list[str]:
    """All that forbids adding the new measurement's trials to the old one's."""
    # A longer timeout is the usual cure for a case that hung.
    changes = changed_conditions(old, new, ["timeout"])
    digests = old["fingerprints"], new["fingerprints"]
    changed = [n for n in digests[0] | digests[1] if digests[0].get(n) != digests[1].get(n)]
    if old["cases"] != new["cases"]:
        return [*changes, f"the cases ({_case_change(old['cases'], new['cases'])})"]
    return [*changes, *changed]


def _case_change(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> str:
    for name in dict.fromkeys(name for case in (*old, *new) for name in case):
        before, after = (list(dict.fromkeys(c.get(name) for c in cases)) for cases in (old, new))
        if before != after:
            return f"{name}: {before} → {after}"
    return f"{len(old)} → {len(new)}, or their order"
