"""Finds what `file.py:name` or `package.module:name` stands for."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from benchlib.errors import InputError, suggestion
from benchlib.files import expand_user
from benchlib.machine.libraries import is_users_file
from benchlib.revisions.imports import own_path

_MAX_CAUSE_LENGTH = 300  # a state dict's error lists every key, and would fill the screen

_imported_sources: dict[Path, bytes] = {}  # each file's content when it was last imported


@contextlib.contextmanager
def as_input_error(what: str) -> Iterator[None]:
    """Turn an exception from the user's code into a one-line InputError with the file and line."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if is_users_file(f.filename)]
        location = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
        raise InputError(f"{what}: {type(error).__name__}: {cause}{location}") from None


def resolve(text: str) -> Any:
    """Import and return the object that `file.py:name` or `package.module:name` refers to."""
    source, _, name = (part.strip() for part in text.rpartition(":"))
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"Write {text!r} as file.py:function or package.module:function.")
    if source.lower().endswith(".py") or "/" in source or "\\" in source:
        value: Any = _from_file(own_path(expand_user(source).absolute()))
    else:
        with as_input_error(f"Can't import {source}"):
            value = importlib.import_module(source)
    for part in name.split("."):
        if not hasattr(value, part):
            known = [n for n, member in vars(value).items() if callable(member) and n[0] != "_"]
            raise InputError(f"{source} has no {part!r}. {suggestion(part, known)}")
        value = getattr(value, part)
    return value


def _from_file(path: Path) -> ModuleType:
    """Import a file, under a name by which new processes can import it and its neighbours."""
    if not path.is_file():
        others = [other.name for other in path.parent.glob("*.py")]
        hint = suggestion(path.name, others) if others else ""
        raise InputError(f"There is no file {path}. {hint}")
    if "." in path.stem or path.suffix != ".py":
        raise InputError(f"Python can't import {path.name}. Name it NAME.py, with one dot.")
    root = path.parent
    names = [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").exists():
        names.insert(0, root.name)
        root = root.parent
    # The root must come first, or net/net.py would hide its own package.
    folders = list(dict.fromkeys([str(root), str(path.parent)]))
    if not set(folders) <= set(sys.path):
        sys.path[:0] = folders
    importlib.invalidate_caches()
    name = ".".join(names)
    known = sys.modules.get(name)
    with as_input_error(f"Can't import {path.name}"):
        module = known or importlib.import_module(name)
        if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            raise InputError(f"Another module is already called {name!r}. Rename {path.name}.")
        # Reload only if the file was edited, because a reload duplicates its classes.
        source = path.read_bytes()
        if known and _imported_sources.get(path, source) != source:
            module = importlib.reload(module)
        _imported_sources[path] = source
        return module
