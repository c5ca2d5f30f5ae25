"""The exceptions that users see or raise."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_MAX_LISTED_CHOICES = 30  # a longer list would bury the message


class WithoutTraceback:
    """Makes IPython show an exception's message alone, because the frames would only hide it."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class NoTime(WithoutTraceback, RuntimeError):
    """Nothing was timed that a result needs. A notebook shows the cause and its line of code."""

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(f"{cause}\n{details}".strip())

    def _render_traceback_(self) -> list[str]:
        cause, _, details = str(self).partition("\n")
        frames = re.findall(r'File "(.*)", line \d+.*\n +(.+)', details)
        own = [code for file, code in frames if "site-packages" not in file and "File " not in code]
        return [cause, *(f"    in: {code}" for code in own[-1:])]


@contextlib.contextmanager
def interrupt_in_one_line(what_is_kept: Callable[[], str]) -> Iterator[None]:
    """It stays a plain KeyboardInterrupt, for programs that catch one."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.args = (message := f"Stopped. {what_is_kept()}",)
        vars(interrupt)["_render_traceback_"] = lambda: [message]
        raise


def how_to_resume(folder: Path | None) -> str:
    if folder is None:
        return "Nothing is kept, since no folder was given as out."
    if not (folder.is_dir() and any(folder.glob("*.json"))):
        return "Nothing was measured yet."
    if (folder.parent / "manifest.json").exists():  # a notebook's further run, inside its first
        folder = folder.parent
    return f"What was measured is kept. To go on, set out={str(folder)!r} and resume=True."


class InputError(WithoutTraceback, ValueError):
    """A parameter, case or file is wrong. It is raised before any timing."""


class Unsupported(Exception):
    """Raise this in a set-up when the library or machine can't do the case. It is not a failure."""


class MissingFigure(Exception):
    """An amount of work can't be counted. The row lacks it, and gives this message as a warning."""


def suggestion(wrong: str, known: Iterable[str], or_list: bool = True) -> str:
    """A sentence that names the closest known word, or else lists the known words."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    if not or_list:
        return ""
    names = list(by_lower.values())
    more = ", ..." if len(names) > _MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_CHOICES]) or 'nothing'}{more}."
