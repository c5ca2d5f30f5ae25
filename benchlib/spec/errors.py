"""The exceptions that users see or raise."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A parameter, case or file is wrong. Raised before any timing."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of frames that would only hide the message."""
        return [f"{type(self).__name__}: {self}"]


class Unsupported(Exception):
    """Raise this in a set-up when the library or machine can't do the case. It is no failure."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known word, or else lists them."""
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(wrong.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    names = list(by_lower.values())
    return f"Choose from: {', '.join(names[:30]) or 'nothing'}{', ...' * (len(names) > 30)}."
