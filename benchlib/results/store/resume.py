"""Decides whether a new measurement may add its trials to a stored run."""

import os
import zlib
from pathlib import Path

from benchlib.files import content_digest
from benchlib.results.manifest import Manifest, conditions, describe_changes
from benchlib.results.records import Sources
from benchlib.results.store.history import History
from benchlib.spec.cases import Case


def obstacles_to_resuming(old: Manifest, new: Manifest) -> list[str]:
    """Return a phrase for each difference that prevents resuming."""
    if old["format"] != new["format"]:
        return [f"the format of stored runs ({old['format']} → {new['format']})"]
    # Timeouts may change, because raising one is the usual fix for a case that hung, or that
    # reached no verdict in time.
    ignored = ("timeout", "margin_timeout")
    changes = describe_changes(conditions(old), conditions(new), ignored)
    if old["cases"] != new["cases"]:
        return [*changes, f"the cases ({_describe_case_change(old['cases'], new['cases'])})"]
    before, after = old["fingerprints"], new["fingerprints"]
    return changes + [name for name in before | after if before.get(name) != after.get(name)]


def _describe_case_change(old: list[Case], new: list[Case]) -> str:
    for axis in dict.fromkeys(axis for case in (*old, *new) for axis in case):
        before, after = (list(dict.fromkeys(c.get(axis) for c in cases)) for cases in (old, new))
        if before != after:
            return f"{axis}: {before} → {after}"
    return f"{len(old)} → {len(new)}, or their order"


def add_digests(sources: Sources) -> None:
    """Add the digests of the files and environment variables that a case has read.

    The paths are made relative, so that the project can be moved.
    """
    sources.files = {_from_here(path): content_digest(Path(path)) for path in sources.files}
    sources.variables = {name: _variable_digest(name) for name in sources.variables}


def changed_sources(history: History) -> list[str]:
    """Return a phrase for each file, folder or variable that has changed since a case read it."""
    changes = set()
    for sources in (pilot.sources for pilot in history.pilots.values() if pilot.status == "ok"):
        for path, digest in sources.files.items():
            if content_digest(Path(path)) != digest:
                changes.add(_describe(Path(path).resolve()))
        for name, digest in sources.variables.items():
            if _variable_digest(name) != digest:
                changes.add(f"the variable {name}")
    return sorted(changes)


def _describe(path: Path) -> str:
    if path.name.startswith("*"):
        return f"the files {path.name} in {path.parent.name}"
    return f"the {'folder' if path.is_dir() else 'file'} {path.name}"


def _from_here(path: str) -> str:
    """Return a relative path for a file in the project, so that the project can be moved.

    The project is taken to start at most two levels above the working folder, but not at the root.
    """
    here = Path.cwd().resolve()
    folders = [folder for folder in (here, *here.parents[:2]) if folder != folder.parent]
    is_near = any(map(Path(path).is_relative_to, folders))
    return os.path.relpath(path, here) if is_near else path


def _variable_digest(name: str) -> str:
    """Return a 16-bit digest, which detects a change but is too short to reveal a secret."""
    return f"{zlib.crc32(ascii(os.environ.get(name)).encode()) & 0xFFFF:04x}"
