"""Selects cases by a pattern such as "model=resnet*,batch=32"."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from benchlib.errors import InputError, suggestion
from benchlib.spec.cases import Case, group_variants


class NoMatch(InputError):
    """Raised when no case matches a pattern.

    In a sweep, this only means that the pattern is meant for another config.
    """


class _Term(NamedTuple):
    axis: str  # empty if the value may be on any axis
    value: str  # may hold wildcards

    def fits(self, case: Case) -> bool:
        values = [value for name, value in case.items() if self.axis in ("", name.lower())]
        texts = map(_normalized, values)
        return any(text == self.value or fnmatchcase(text, self.value) for text in texts)


def _normalized(value: object) -> str:
    """Return a value as text, without capitals and without the spaces after commas."""
    return re.sub(r", +", ",", str(value).lower())


def select_cases(labels: Sequence[Case], patterns: Sequence[str], compare: str | None) -> list[int]:
    """Return the indices of the cases that match any of the patterns, and of their baselines.

    A case matches a pattern if it matches every term in it.
    """
    parsed = [_parse(pattern) for pattern in patterns]

    def is_wanted(case: Case) -> bool:
        return any(all(term.fits(case) for term in terms) for terms in parsed)

    selected: set[int] = set()
    for group in group_variants(labels, compare):
        if wanted := [index for index in group if is_wanted(labels[index])]:
            selected.update([group[0], *wanted])
    if selected:
        return sorted(selected)

    message = f"No case matches {' or '.join(map(repr, patterns))}."
    axes = dict.fromkeys(name.lower() for case in labels for name in case)
    named_axes = [term.axis for terms in parsed for term in terms if term.axis]
    if unknown := [axis for axis in named_axes if axis not in axes]:
        message += f" There is no axis {unknown[0]!r}. {suggestion(unknown[0], axes)}"
    raise NoMatch(message)


def _parse(pattern: str) -> list[_Term]:
    terms = []
    # A comma inside brackets belongs to a value such as (3, 4).
    for part in re.findall(r"(?:\([^()]*\)|[^,])+", _normalized(pattern)):
        axis, value = part.split("=", 1) if "=" in part else ("", part)
        if value.strip():
            terms.append(_Term(axis.strip(), value.strip()))
    if not terms:
        raise InputError(f"The pattern {pattern!r} is empty. Write one such as 'batch=32'.")
    return terms
