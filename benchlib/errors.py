"""The exceptions that users see or raise."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 30  # a longer list would bury the message


class WithoutTraceback:
    """Makes IPython show an exception's message alone, because the frames would only hide it."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class InputError(WithoutTraceback, ValueError):
    """A parameter, case or file is wrong. It is raised before any timing."""


class Unsupported(Exception):
    """Raise this in a set-up when the library or machine can't do the case. It is not a failure."""


class MissingFigure(Exception):
    """An amount of work can't be counted. The row lacks it, and gives this message as a warning."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else lists the known words."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    names = list(by_lower.values())
    more = ", ..." if len(names) > _MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_CHOICES]) or 'nothing'}{more}."
