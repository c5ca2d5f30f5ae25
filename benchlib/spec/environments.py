"""The revisions, interpreters and environment variables under which one benchmark is compared."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchlib.errors import InputError

ENVIRONMENT_AXIS = "environment"
CURRENT = "current"
_GIT = "git:"
MAX_ENVIRONMENTS = 16  # each one keeps an interpreter with torch in memory
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Environment:
    """An interpreter, extra variables and a git revision. The defaults mean the caller's own."""

    python: str | None = None
    variables: tuple[tuple[str, str], ...] = ()
    revision: str | None = None  # as the user wrote it

    @property
    def without_revision(self) -> "Environment":
        """The part of the environment that is fixed when Python starts.

        Revisions with the same interpreter can share a process to fork from, so that its chance
        effects on speed are the same for all of them.
        """
        return Environment(self.python, self.variables)

    @property
    def search_path(self) -> list[str]:
        """The folders in this environment's PYTHONPATH."""
        return list(filter(None, dict(self.variables).get("PYTHONPATH", "").split(os.pathsep)))

    @property
    def has_own_code(self) -> bool:
        """Whether this environment is meant to provide another version of the user's modules."""
        return self.revision is not None or "PYTHONPATH" in dict(self.variables)


def parse_environments(given: Mapping[str, Any] | Iterable[Any]) -> dict[str, Environment]:
    """Parse the environments that the user has given, and return them by name.

    Each entry is written as `NAME=VALUE ... PYTHON git:REV`. Any part may be absent.
    """
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError("environments must be a list or a dict, such as ['current', 'old/venv'].")
    texts = list(given.values() if isinstance(given, Mapping) else given)
    if not 2 <= len(texts) <= MAX_ENVIRONMENTS:
        raise InputError(f"environments takes 2 to {MAX_ENVIRONMENTS} entries, not {len(texts)}.")
    found = [_parse(text) for text in texts]
    if isinstance(given, Mapping):
        return dict(zip(map(str, given), found, strict=True))
    names = [_short_name(environment) for environment in found]
    return {
        name if names.count(name) == 1 else f"{name} #{number}": environment
        for number, (name, environment) in enumerate(zip(names, found, strict=True), 1)
    }


def _parse(given: Any) -> Environment:
    if isinstance(given, os.PathLike) or (isinstance(given, str) and _is_a_path(given)):
        return Environment(_find_interpreter(os.fspath(given)))
    if not isinstance(given, str | None):
        raise InputError(f"An environment must be a string such as 'NAME=1 venv', not {given!r}.")
    try:
        words = split_words(given or "", on_windows=os.name == "nt")
    except ValueError as error:
        raise InputError(f"Can't read the environment {given!r}: {error}.") from None
    variables: dict[str, str] = {}
    revisions, interpreters = [], []
    for word in map(os.path.expandvars, words):
        if assignment := _ASSIGNMENT.fullmatch(word):
            name, value = assignment.groups()
            variables[name] = _checked_variable(name, value)
        elif word.lower().startswith(_GIT):
            revisions.append(word[len(_GIT) :])
        elif word.lower() != CURRENT:
            interpreters.append(word)
    if len(revisions) > 1 or "" in revisions:
        raise InputError(f"The environment {given!r} must name one revision, such as git:main.")
    if len(interpreters) > 1:
        raise InputError(
            f"The environment {given!r} names more than one interpreter. Write NAME=VALUE without "
            "spaces, and put double quotes around a path that contains spaces."
        )
    python = _find_interpreter(interpreters[0]) if interpreters else None
    return Environment(python, tuple(variables.items()), revisions[0] if revisions else None)


def split_words(text: str, on_windows: bool) -> list[str]:
    """Split a text as a shell does. On Windows, backslashes and apostrophes belong to paths."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if on_windows:
        lexer.escape, lexer.quotes = "", '"'
    return list(lexer)


def _checked_variable(name: str, value: str) -> str:
    """Return a variable's value with each `~` expanded, or raise InputError."""
    if name.endswith("_NUM_THREADS"):
        raise InputError(
            f"benchlib sets {name} itself. To compare thread counts, use an axis named threads."
        )
    value = ":".join(map(os.path.expanduser, value.split(":")))
    if name == "LD_PRELOAD":
        # The loader ignores a missing library, and both sides would then run the same code.
        for library in re.split(r"[: ]", value):
            if library and not ("/" in library and os.path.isfile(library)):  # noqa: PTH113
                raise InputError(f"LD_PRELOAD names {library}, which is not a file's full path.")
    return _checked_search_path(value) if name == "PYTHONPATH" else value


def _is_a_path(text: str) -> bool:
    """Return whether the whole text is an existing path, whose spaces then need no quotes.

    A keyword takes precedence over a file of the same name.
    """
    first = text.strip().lower().partition(" ")[0]
    is_keyword = first == CURRENT or first.startswith(_GIT) or _ASSIGNMENT.fullmatch(first)
    return not is_keyword and os.path.exists(text)  # noqa: PTH110


def _checked_search_path(text: str) -> str:
    """Return the search path, or raise InputError if one of its folders does not exist.

    Python ignores a missing folder, and both sides would then run the same code.
    """
    # An unset variable, as in `old:$PYTHONPATH`, and a stale inherited entry are not errors.
    entries = [entry for entry in text.split(os.pathsep) if not re.fullmatch(r"\$\{?\w+\}?", entry)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    for entry in entries:
        if entry and entry not in inherited and not os.path.exists(entry):  # noqa: PTH110
            raise InputError(f"PYTHONPATH names {entry}, which does not exist.")
    return os.pathsep.join(entries)


def _find_interpreter(text: str) -> str:
    # A Path would drop the "./" of "./python", and `which` would then search PATH.
    path = os.path.expanduser(text)  # noqa: PTH111
    in_folder = [f"{path}/{name}" for name in ("bin/python", "Scripts/python.exe", "python.exe")]
    for candidate in (*in_folder, path):
        if found := shutil.which(candidate):
            # Links are not resolved, because a virtual environment's python is a link out of it.
            return os.path.abspath(found)  # noqa: PTH100
    raise InputError(
        f"There is no Python at {text}. Give an interpreter or its environment's folder."
    )


def _short_name(environment: Environment) -> str:
    """Return a short name. Reports get shared, so a path is cut down to one folder's name."""
    words = [
        f"{name}={Path(value).name if os.path.isabs(value) else value}"  # noqa: PTH117
        for name, value in environment.variables
    ]
    if environment.python:
        folders = reversed(Path(environment.python).parent.parts)
        words.append(next(f for f in folders if f not in ("bin", "Scripts", ".venv", "venv")))
    if environment.revision:
        words.append(_GIT + environment.revision)
    return " ".join(words) or CURRENT
