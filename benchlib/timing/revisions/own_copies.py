"""Gives each compared environment its own copy of the user's code, or says why it can't."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from benchlib.timing.revisions import git
from benchlib.timing.spec.environments import Environment
from benchlib.timing.spec.job import Checkout


def check_out(environments: Mapping[str, Environment], scratch: Path) -> dict[str, Checkout]:
    """A copy of each revision, by its text. They end with the scratch folder, also after a kill."""
    revisions = dict.fromkeys(e.revision for e in environments.values() if e.revision)
    if not revisions:
        return {}
    repository = git.find_repository(Path.cwd())
    commits = {revision: git.resolve(repository, revision) for revision in revisions}
    checkouts = {}
    for number, (revision, commit) in enumerate(commits.items()):
        folder = scratch.resolve() / f"revision-{number}"
        git.export(repository, commit, folder)
        checkouts[revision] = Checkout(f"git:{revision}", repository, commit, folder)
    return checkouts


def can_travel_by_name(
    function: Any, environments: Iterable[Environment], checkouts: Iterable[Checkout]
) -> bool:
    """Whether every side can import the function's module, and so take its own version of it."""
    spec = getattr(sys.modules[function.__module__], "__spec__", None)
    # A module that is measuring as it is imported would do so again in each worker.
    if spec is None or not spec.has_location or getattr(spec, "_initializing", False):
        return False
    name = getattr(function, "__qualname__", type(function).__qualname__).partition(".")[0]
    is_named = "<" not in getattr(function, "__qualname__", "")
    # Another Python may lack what a mere script imports, but may have its own copy of a package.
    is_in_package = bool(spec.parent) and is_named
    if not any(e.has_own_code or (e.python and is_in_package) for e in environments):
        return False
    top = spec.name.partition(".")[0]
    if not any(finder.find_spec(top, None) for finder in sys.meta_path):
        return False
    for checkout in checkouts:
        if copy := _copy_of(Path(spec.origin), checkout):
            pattern = re.escape(name).encode() if is_named else b""
            if not (copy.is_file() and re.search(pattern, copy.read_bytes())):
                return False
    return True


def _copy_of(file: Path, checkout: Checkout) -> Path | None:
    if not (file := file.resolve()).is_relative_to(checkout.repository):
        return None
    return checkout.folder / file.relative_to(checkout.repository)


def shared_code_warnings(
    files: Iterable[str], built_models: Iterable[str], checkouts: Iterable[Checkout]
) -> list[str]:
    """Takes the files whose code travels from the caller, and the classes of models that do."""
    warnings = [
        f"Every side runs the caller's {name}, built from the working tree. Build it in the set-up."
        for name in sorted(built_models)
    ]
    for checkout in checkouts:
        for file in filter(Path.is_file, map(Path, sorted(files))):
            if (copy := _copy_of(file, checkout)) is None:
                continue
            # A new script is expected to be missing there, but a package's module is not.
            in_package = file.with_name("__init__.py").exists()
            if copy.read_bytes() != file.read_bytes() if copy.is_file() else in_package:
                warnings.append(
                    f"{file.name} differs in {checkout.name}, but every side runs the set-up from "
                    "the working tree. Make it a plain function in a module that both have."
                )
    return warnings
