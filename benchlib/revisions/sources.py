"""Records which of the user's files and environment variables a process reads.

The record shows whether a revision has used the working tree's files, and whether a run may be
resumed. It comes from Python's audit hooks, which don't see files that compiled code opens.
"""

import contextlib
import filecmp
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchlib.files import content_digest
from benchlib.machine.libraries import is_library, is_users_file
from benchlib.results.records import Pilot
from benchlib.revisions.command_lines import starts_python
from benchlib.revisions.imports import VERSION_MODULES
from benchlib.revisions.source_code import running_frames
from benchlib.spec.job import Checkout, Job

_EVENTS = frozenset({"open", "exec", "os.listdir", "os.scandir", "subprocess.Popen"})
# These modules open files only to build tracebacks, which does not count as reading.
_SOURCE_READERS = ("linecache",)
# These modules list folders only to search or clean them, which does not count either.
_SEARCHERS = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources", "tempfile", "shutil")
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib", "/usr/share/", "/usr/include/")
# The mode "r+", which `np.memmap` uses, sets none of these flags, so such a file is an input.
_OUTPUT_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_CACHE_FOLDER = re.compile(r"__pycache__|\.cache|\.triton|torchinductor_.*|benchlib-cache-.*")


@dataclass
class Record:
    read: set[str] = field(default_factory=set)  # files and folders
    run: set[str] = field(default_factory=set)  # files whose code was executed
    written: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # environment variables
    has_started_python: bool = False


_record: Record | None = None
_read_variable = type(os.environ).__getitem__


def start_recording() -> None:
    global _record
    _add_hook()
    _record = _record or Record()
    type(os.environ).__getitem__ = _note_variable  # type: ignore[method-assign,assignment]


def stop_recording() -> Record:
    global _record
    record, _record = _record or Record(), None
    type(os.environ).__getitem__ = _read_variable  # type: ignore[method-assign]
    return record


@functools.cache
def _add_hook() -> None:
    """Install the audit hook once, because it can't be removed.

    The hook adds about 0.1 µs to each audited function, such as `id`.
    """
    sys.addaudithook(_note_event)


def _note_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _record is None:
        return
    if event == "exec":
        _record.run.add(getattr(arguments[0], "co_filename", ""))
    elif event == "subprocess.Popen":
        # torch.compile's worker processes import none of the user's modules.
        if starts_python(arguments[1]) and not _comes_through(("torch",)):
            _record.has_started_python = True
    elif not isinstance(arguments[0], int):  # an integer is a file descriptor
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = os.path.abspath(os.fsdecode(arguments[0] or "."))  # noqa: PTH100
            flags = arguments[2] if event == "open" else 0
            if flags & _OUTPUT_FLAGS:
                _record.written.add(path)
            elif not _comes_through(_SOURCE_READERS if event == "open" else _SEARCHERS):
                _record.read.add(path)


def _comes_through(modules: tuple[str, ...]) -> bool:
    """Return whether one of these modules is on the stack between the user's code and the event."""
    for frame in running_frames():
        if is_users_file(frame.f_code.co_filename):
            return False
        if str(frame.f_globals.get("__name__")).startswith(modules):
            return True
    return False


def _note_variable(environ: Any, name: str) -> Any:
    """Read an environment variable, and record its name if the user's code reads it.

    Libraries read hundreds of variables, so theirs are not recorded.
    """
    wrappers = (__name__, running_frames.__module__, "os", "collections.abc")
    reader = next(
        (f for f in running_frames() if f.f_globals.get("__name__") not in wrappers), None
    )
    if _record and reader and isinstance(name, str) and is_users_file(reader.f_code.co_filename):
        _record.variables.add(name)
    return _read_variable(environ, name)


def note_sources(pilot: Pilot, record: Record, job: Job) -> None:
    """Store what the pilot has read. Fail a revision's pilot if it used the working tree."""
    code = _users_paths(record.run, job)
    data = _users_paths(record.read - record.written, job)
    scratch = job.scratch.resolve()
    data = {path for path in data if path.parent != scratch}
    if job.records_sources:  # the caller adds the digests
        permanent = (path for path in code | data if not path.is_relative_to(scratch))
        pilot.sources.files = dict.fromkeys(sorted(_with_patterns(permanent, data)), "")
        pilot.sources.variables = dict.fromkeys(sorted(record.variables), "")
    if job.compares_environments:
        _note_own_files(pilot, job, data)
    if job.checkout:
        _check_revision(pilot, record, code, data, job.checkout)


def _check_revision(
    pilot: Pilot, record: Record, code: set[Path], data: set[Path], checkout: Checkout
) -> None:
    if pilot.status != "ok":  # a file that could not be copied may explain the failure
        for path, why in checkout.missing.items():
            if why not in pilot.reason:
                pilot.reason += f" ({checkout.name} lacks {path}: {why})"
    elif record.has_started_python:
        pilot.status = "error"
        pilot.reason = (
            f"{checkout.name} has started another Python, which would import the working tree. "
            "Build each revision in an environment of its own."
        )
    elif file := _working_tree_file(code, data, checkout):
        pilot.status = "error"
        pilot.reason = (
            f"{checkout.name} has read the working tree's {file}, which differs from its own. "
            "Import it by name, or build its path from the `__file__` of an imported module."
        )


def _users_paths(names: set[str], job: Job) -> set[Path]:
    """Return the existing paths that are not libraries, caches or system files.

    A project's files are kept even if the project is inside a system or cache folder.
    """
    projects = [Path(job.surroundings.cwd).resolve()]
    for checkout in job.checkouts.values():
        projects = [checkout.folder, checkout.repository, *projects]
    projects = [folder for folder in projects if folder != folder.parent]  # never the root
    paths = set()
    for name in filter(is_users_file, names - {""}):
        with contextlib.suppress(OSError, ValueError):
            path = Path(name).resolve()
            project = next((p for p in projects if path.is_relative_to(p)), None)
            is_system_file = not project and f"{name}/".startswith(_SYSTEM_FOLDERS)
            parts = path.relative_to(project).parts if project else path.parts
            is_cached = any(map(_CACHE_FOLDER.fullmatch, parts))
            if path.exists() and is_users_file(str(path)) and not (is_system_file or is_cached):
                paths.add(path)
    return paths


def _with_patterns(paths: Iterable[Path], read: set[Path]) -> Iterator[str]:
    """Yield the paths, replacing a folder by patterns for the file types that were read in it."""
    for path in paths:
        suffixes = {file.suffix for file in read if file.parent == path} if path.is_dir() else set()
        if suffixes:
            yield from (str(path / f"*{suffix}") for suffix in suffixes)
        else:
            yield str(path)


def _working_tree_file(code: set[Path], data: set[Path], checkout: Checkout) -> str:
    """Return a working-tree file that was used instead of the revision's different one, or "".

    Data files that the revision lacks are allowed.
    """
    for path in sorted(code | data):
        is_in_copy = path.is_relative_to(checkout.folder)
        is_in_tree = path.is_relative_to(checkout.repository) and not is_in_copy
        if is_in_tree and path.is_file() and path.stem not in VERSION_MODULES:
            name = path.relative_to(checkout.repository)
            if (own := checkout.folder / name).is_file():
                if not (own.samefile(path) or filecmp.cmp(own, path, shallow=False)):
                    return name.as_posix()
            elif path in code or any(map(name.is_relative_to, checkout.missing)):
                return name.as_posix()
    return ""


def _note_own_files(pilot: Pilot, job: Job, data: set[Path]) -> None:
    """Record where each of the user's packages came from, and a digest of their files.

    Full paths are left out, because reports are shared.
    """
    checkout = job.checkout
    repository = next((each.repository for each in job.checkouts.values()), None)
    origins: dict[str, str] = {}
    files: set[Path] = set()
    for name, module in sorted(sys.modules.copy().items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_own = isinstance(file, str) and name not in ("__main__", "__mp_main__", "sitecustomize")
        # numpy and torch always count as libraries, but a user may compare two builds of them
        # through PYTHONPATH.
        is_compared = name in ("numpy", "torch") and is_users_file(str(file))
        if not is_own or (is_library(name) and not is_compared):
            continue
        path = Path(str(file)).resolve()
        if not path.is_file():
            continue
        files.add(path)
        path = path.parent if path.stem == "__init__" else path
        if checkout and path.is_relative_to(checkout.folder):
            origin = f"{path.relative_to(checkout.folder).as_posix()} at {checkout.commit[:12]}"
        elif repository and path.is_relative_to(repository):
            origin = f"{path.relative_to(repository).as_posix()} in the working tree"
        else:
            origin = f"…/{path.parent.name}/{path.name}"
        origins.setdefault(name.partition(".")[0], origin)
    if origins:
        pilot.details.setdefault("imported", ", ".join(origins.values()))
    digests = sorted(path.name + content_digest(path) for path in files | data if path.is_file())
    # Two builds of numpy or torch may differ only in compiled libraries, so their paths count too.
    digests += [str(sys.modules[name].__file__) for name in ("numpy", "torch") if name in origins]
    pilot.sources.digest = (
        hashlib.sha256("".join(digests).encode()).hexdigest()[:16] if digests else ""
    )
