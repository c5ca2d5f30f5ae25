"""Makes a worker import the user's modules from a git revision, and notes where they came from."""

import hashlib
import importlib.util
import subprocess
import sys
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from benchlib.errors import InputError
from benchlib.timing.machine.libraries import is_library, is_users_file
from benchlib.timing.spec.job import Checkout, Job
from benchlib.timing.spec.records import Pilot


class RevisionFinder:
    """Stands first in `sys.meta_path`. Whatever would come from the working tree is redirected.

    That covers the search path, editable installs, and folders that the user's code adds later.
    """

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        others = (finder for finder in sys.meta_path if finder is not self)
        usual = next(
            filter(None, (finder.find_spec(name, path, target) for finder in others)), None
        )
        if usual and not self._redirected(_location(usual)):
            if not _is_inside(_location(usual), self._checkout.folder):
                return usual
            own: ModuleSpec | None = usual
            twin = PathFinder.find_spec(name, self._in_working_tree(path))
        else:
            own = self._find_in_revision(name, path, usual)
            twin = usual or PathFinder.find_spec(name, self._in_working_tree(path))
        if _is_compiled(twin) and not _is_compiled(own):
            # This is no ImportError, which the user's code might answer with a slower fallback.
            raise InputError(
                f"{name} is a compiled module, so {self._checkout.name} needs a build step. Build "
                "each revision in an environment of its own, and compare those."
            )
        if own or twin is None:
            return own
        if self._is_ignored(_location(twin)):  # a generated file, such as _version.py
            return twin
        raise ModuleNotFoundError(f"{self._checkout.name} has no module {name!r}", name=name)

    def _find_in_revision(
        self, name: str, path: Sequence[str] | None, usual: ModuleSpec | None
    ) -> ModuleSpec | None:
        folders = [self._redirected(Path(folder)) for folder in path or sys.path]
        if usual and (same_place := self._redirected(_location(usual))):
            if same_place.is_file():
                return importlib.util.spec_from_file_location(name, same_place)
            folders.insert(0, same_place.parent)
            if path is None:  # the package may have moved into src/ since, or out of it
                folders += [self._checkout.folder, self._checkout.folder / "src"]
        spec = PathFinder.find_spec(name, [str(folder) for folder in folders if folder])
        if spec and spec.submodule_search_locations is not None:
            # A namespace package would otherwise look for its parts in `sys.path` again.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def _redirected(self, path: Path | None) -> Path | None:
        """The same place in the revision, or None unless this is the user's working tree."""
        checkout = self._checkout
        if path is None or not is_users_file(str(path)) or _is_inside(path, checkout.folder):
            return None
        if not _is_inside(path, checkout.repository):
            return None
        return checkout.folder / path.resolve().relative_to(checkout.repository)

    def _in_working_tree(self, path: Sequence[str] | None) -> list[str]:
        folder, repository = self._checkout.folder, self._checkout.repository
        inside = (Path(entry) for entry in path or () if _is_inside(Path(entry), folder))
        return [str(repository / entry.resolve().relative_to(folder)) for entry in inside]

    def _is_ignored(self, path: Path | None) -> bool:
        command = ["git", "check-ignore", "--quiet", "--", str(path)]
        done = subprocess.run(command, cwd=self._checkout.repository, capture_output=True)
        return done.returncode == 0


def _location(spec: ModuleSpec) -> Path | None:
    """A module's file, or a namespace package's first folder."""
    if spec.has_location and spec.origin:
        return Path(spec.origin)
    return next(map(Path, spec.submodule_search_locations or ()), None)


def _is_inside(path: Path | None, folder: Path) -> bool:
    return path is not None and path.resolve().is_relative_to(folder)


def _is_compiled(spec: ModuleSpec | None) -> bool:
    return spec is not None and isinstance(spec.loader, ExtensionFileLoader)


def note_sources(pilot: Pilot, job: Job) -> None:
    """Records where each of the user's packages came from. Reports get shared, so no full path."""
    checkout = job.checkout
    repository = next((each.repository for each in job.checkouts.values()), None)
    places: dict[str, str] = {}
    digest, borrowed = hashlib.sha256(), []
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_own = isinstance(file, str) and name not in ("__main__", "__mp_main__", "sitecustomize")
        if not is_own or is_library(name) or not (path := Path(str(file)).resolve()).is_file():
            continue
        digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
        path = path.parent if path.stem == "__init__" else path
        if checkout and path.is_relative_to(checkout.folder):
            place = f"{path.relative_to(checkout.folder).as_posix()} at {checkout.commit[:12]}"
        elif repository and path.is_relative_to(repository):
            place = f"{path.relative_to(repository).as_posix()} in the working tree"
            borrowed += [name] * bool(checkout)
        else:
            place = f"…/{path.parent.name}/{path.name}"
        places.setdefault(name.partition(".")[0], place)
    pilot.sources.digest = digest.hexdigest()[:16] if places else ""
    if places:
        pilot.details.setdefault("imported", ", ".join(places.values()))
    if checkout:
        pilot.sources.revision, pilot.sources.borrowed = checkout.name, borrowed
