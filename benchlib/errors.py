"""The exceptions that users see or raise."""

import contextlib
import difflib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_MAX_LISTED_CHOICES = 30  # a longer list would bury the message
# One frame of a formatted traceback. The groups are its file and its line of code.
_FRAME = re.compile(r'File "(.*)", line \d+.*\n +(?! |File ")(.+)')
_INSTALLED_FILE = re.compile(r"(site|dist)-packages")


class WithoutTraceback:
    """A mixin that makes IPython show an exception's message without the traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class NoTime(WithoutTraceback, RuntimeError):
    """A result needs a time that could not be measured.

    A notebook shows only the cause and the user's line of code.
    """

    def __init__(self, cause: str, details: str = "") -> None:
        super().__init__(f"{cause}\n{details}".strip())

    def _render_traceback_(self) -> list[str]:
        cause, _, details = str(self).partition("\n")
        own = [code for file, code in _FRAME.findall(details) if not _INSTALLED_FILE.search(file)]
        return [cause, f"    in: {own[-1]}"] if own else [cause]


@contextlib.contextmanager
def interrupt_in_one_line(what_is_kept: Callable[[], str]) -> Iterator[None]:
    """Make Ctrl-C show one line that says what was kept, instead of a traceback.

    The exception stays a plain KeyboardInterrupt, so that programs can still catch it.
    """
    try:
        yield
    except KeyboardInterrupt as interrupt:
        message = f"Stopped. {what_is_kept()}"
        interrupt.args = (message,)
        vars(interrupt)["_render_traceback_"] = lambda: [message]
        raise


def how_to_resume(folder: Path | None) -> str:
    if folder is None:
        return "Nothing is kept, since no folder was given as out."
    if not (folder.is_dir() and any(folder.glob("*.json"))):
        return "Nothing was measured yet."
    # A notebook stores extra runs inside its main run.
    if (folder.parent / "manifest.json").exists():
        folder = folder.parent
    return f"What was measured is kept. To go on, set out={str(folder)!r} and resume=True."


class InputError(WithoutTraceback, ValueError):
    """Raised before any timing if a parameter, a case or a file is invalid."""


class Unsupported(Exception):
    """Raise this in a set-up if the library or the machine does not support the case.

    The case gets the status `unsupported`, which does not count as a failure.
    """


class MissingFigure(Exception):
    """Raised if an amount of work can't be counted. The message becomes a warning in the row."""


def suggestion(wrong: str, known: Iterable[str], or_list: bool = True) -> str:
    """Return a sentence that suggests the closest known word, or else lists the known words."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    if not or_list:
        return ""
    names = list(by_lower.values())
    more = ", ..." if len(names) > _MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_CHOICES]) or 'nothing'}{more}."
