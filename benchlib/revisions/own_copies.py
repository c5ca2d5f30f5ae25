"""Gives each compared environment its own copy of the user's modules."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchlib.revisions import git
from benchlib.revisions.export import export
from benchlib.spec.environments import Environment
from benchlib.spec.job import Checkout


def check_out(environments: Mapping[str, Environment], scratch: Path) -> dict[str, Checkout]:
    """Copy each revision into the scratch folder, and return the copies by revision name.

    The copies are removed with that folder, even if the process is killed.
    """
    revisions = dict.fromkeys(e.revision for e in environments.values() if e.revision)
    if not revisions:
        return {}
    repository = git.find_repository(Path.cwd())
    commits = {revision: git.resolve(repository, revision) for revision in revisions}
    return {
        revision: copy_revision(repository, revision, commit, scratch / f"revision-{number}")
        for number, (revision, commit) in enumerate(commits.items())
    }


def copy_revision(repository: Path, revision: str, commit: str, folder: Path) -> Checkout:
    folder = folder.resolve()
    missing = export(repository, commit, folder)
    return Checkout(f"git:{revision}", repository, commit, folder, missing)


def can_travel_by_name(
    function: Any, environments: Iterable[Environment], checkouts: Iterable[Checkout]
) -> bool:
    """Return whether every side can import the function's module, and so use its own version."""
    if not is_importable(module := sys.modules[function.__module__]):
        return False
    spec: Any = module.__spec__
    name = getattr(function, "__qualname__", type(function).__qualname__).partition(".")[0]
    is_named = "<" not in getattr(function, "__qualname__", "")  # neither <lambda> nor <locals>
    # Another interpreter may have its own copy of a package. It should not import a plain script,
    # whose own imports it may lack.
    is_in_package = bool(spec.parent) and is_named
    if not any(e.has_own_code or (e.python and is_in_package) for e in environments):
        return False
    for checkout in checkouts:
        if (copy := copy_of(Path(spec.origin), checkout)) is None:
            continue
        if not copy.is_file() or (is_named and name.encode() not in copy.read_bytes()):
            return False  # the function is newer than this revision
    return True


def is_importable(module: Any) -> bool:
    """Return whether a new process would find the module by its name, and could import it."""
    spec = getattr(module, "__dict__", {}).get("__spec__")
    # A module that measures while it is being imported would measure again in each new process.
    if spec is None or not spec.has_location or getattr(spec, "_initializing", False):
        return False
    top = spec.name.partition(".")[0]
    return module.__name__ != "__main__" and any(f.find_spec(top, None) for f in sys.meta_path)


def copy_of(file: Path, checkout: Checkout) -> Path | None:
    """Return where the revision would have this file, or None if it is outside the repository."""
    file = file.resolve()
    if not file.is_relative_to(checkout.repository):
        return None
    return checkout.folder / file.relative_to(checkout.repository)
