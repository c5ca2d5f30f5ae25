"""Makes a new Python process import the user's modules from a git revision."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from benchlib.errors import InputError
from benchlib.machine.libraries import is_users_file
from benchlib.revisions import git
from benchlib.spec.job import Checkout

# Build tools generate these modules. git ignores them, and they don't affect speed.
VERSION_MODULES = ("_version", "version", "__version__")


class NotInRevision(ModuleNotFoundError):
    """The working tree has a module or a case that this revision lacks."""


def shows_new_benchmark(error: BaseException, checkout: Checkout) -> bool:
    """Return whether the error means that the benchmark is newer than the revision.

    That is so if the working tree's set-up asked for something that the revision does not have. If
    the revision's own code asked for it, the revision is broken.
    """
    files = (Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__))
    if any(_is_inside(file, checkout.folder) for file in files):
        return False
    if error.__cause__ and shows_new_benchmark(error.__cause__, checkout):
        return True
    module_file = error.path if isinstance(error, ImportError) else None
    if isinstance(error, AttributeError):
        module_file = getattr(inspect.getmodule(error.obj), "__file__", None)
    is_in_revision = module_file is not None and _is_inside(Path(module_file), checkout.folder)
    return is_in_revision or isinstance(error, NotInRevision)


def redirect(checkout: Checkout) -> None:
    sys.meta_path.insert(0, RevisionFinder(checkout))


def own_commit() -> str:
    """Return the commit that this process imports from, or an empty string if there is none."""
    return next((f.commit for f in sys.meta_path if isinstance(f, RevisionFinder)), "")


def own_path(path: Path) -> Path:
    """Return the revision's copy of a working-tree path, or the same path outside a revision."""
    finders = (finder for finder in sys.meta_path if isinstance(finder, RevisionFinder))
    return next((finder.redirected(path) for finder in finders), None) or path


class RevisionFinder:
    """An import finder that redirects imports from the working tree to a revision's copy.

    It comes first in `sys.meta_path`, so it covers the search path, editable installs, and folders
    that the user's code adds later.
    """

    def __init__(self, checkout: Checkout) -> None:
        self._checkout = checkout
        self.commit = checkout.commit

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: Any = None
    ) -> ModuleSpec | None:
        # `usual` is what Python would import without this finder. `own` is the revision's version
        # of the module, and `working` is the working tree's.
        specs = (f.find_spec(name, path, target) for f in sys.meta_path if f is not self)
        usual = next(filter(None, specs), None)
        if usual and not self.redirected(_location(usual)):
            if not _is_inside(_location(usual), self._checkout.folder):
                self._refuse_installed_copy(name, usual)
                return usual  # it is a library, or outside the repository
            own: ModuleSpec | None = usual
            working = PathFinder.find_spec(name, self._in_working_tree(path))
        else:
            own = self._find_in_revision(name, path, usual)
            working = usual or PathFinder.find_spec(name, self._in_working_tree(path))
        if _is_compiled(working) and not _is_compiled(own):
            # Don't raise ImportError, because the user's code might catch it and use a slower
            # fallback.
            raise InputError(
                f"{name} is a compiled module, so {self._checkout.name} needs a build step. Build "
                "each revision in an environment of its own, and compare those."
            )
        file = _location(working) if working else None
        for missing, why in self._checkout.missing.items():
            if _is_inside(file, self._checkout.repository / missing):
                raise InputError(f"{self._checkout.name} lacks {missing}: {why}")
        if own or file is None:
            return own
        if git.is_ignored(file):
            if file.stem in VERSION_MODULES:
                return working
            raise InputError(
                f"git ignores {name}, so {self._checkout.name} has no version of it. Commit it, "
                "or build each revision in an environment of its own."
            )
        raise NotInRevision(f"{self._checkout.name} has no module {name!r}", name=name)

    def _refuse_installed_copy(self, name: str, spec: ModuleSpec) -> None:
        """Raise an error if one of the repository's packages is imported from an installed copy.

        After `pip install .`, every revision would run that same copy.
        """
        if "." in name or name in sys.stdlib_module_names or not spec.has_location:
            return
        folders = [str(self._checkout.folder), str(self._checkout.folder / "src")]
        if (own := PathFinder.find_spec(name, folders)) and own.has_location:
            raise InputError(
                f"{name} is imported from an installed copy, which is the same on every side. "
                "Install the working tree with `pip install -e`."
            )

    def _find_in_revision(
        self, name: str, path: Sequence[str] | None, usual: ModuleSpec | None
    ) -> ModuleSpec | None:
        folders = [self.redirected(Path(folder)) for folder in path or sys.path]
        if usual and (counterpart := self.redirected(_location(usual))):
            if counterpart.is_file():
                return importlib.util.spec_from_file_location(name, counterpart)
            folders.insert(0, counterpart.parent)
            if path is None:  # the package may have moved into src/ since, or out of it
                folders += [self._checkout.folder, self._checkout.folder / "src"]
        spec = PathFinder.find_spec(name, [str(folder) for folder in folders if folder])
        if spec and spec.submodule_search_locations is not None:
            # A namespace package would otherwise look for its parts in `sys.path` again.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def redirected(self, path: Path | None) -> Path | None:
        """Return the revision's copy of a path, or None if the path is not in the working tree."""
        checkout = self._checkout
        if path is None or not is_users_file(str(path)) or _is_inside(path, checkout.folder):
            return None
        if not _is_inside(path, checkout.repository):
            return None
        return checkout.folder / path.resolve().relative_to(checkout.repository)

    def _in_working_tree(self, path: Sequence[str] | None) -> list[str]:
        """Return the working tree's folders that correspond to the revision's folders in `path`."""
        folder, repository = self._checkout.folder, self._checkout.repository
        inside = (Path(entry) for entry in path or () if _is_inside(Path(entry), folder))
        return [str(repository / entry.resolve().relative_to(folder)) for entry in inside]


def _location(spec: ModuleSpec) -> Path | None:
    """Return a module's file, or a namespace package's first folder."""
    if spec.has_location and spec.origin:
        return Path(spec.origin)
    return next(map(Path, spec.submodule_search_locations or ()), None)


def _is_inside(path: Path | None, folder: Path) -> bool:
    return path is not None and path.resolve().is_relative_to(folder)


def _is_compiled(spec: ModuleSpec | None) -> bool:
    return spec is not None and isinstance(spec.loader, ExtensionFileLoader)
