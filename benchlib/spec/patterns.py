"""Picks cases by a pattern such as "model=resnet*,batch=32"."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchlib.spec.cases import Case, groups
from benchlib.spec.errors import InputError, suggestion


class NoMatch(InputError):
    """In a sweep, this only means that the pattern is meant for another config."""


def matching(labels: Sequence[Case], patterns: Sequence[str], compare: str | None) -> list[int]:
    """The cases that fit all the terms of any pattern, and the baselines that they need."""
    wanted = [_terms(pattern) for pattern in patterns]
    kept: set[int] = set()
    for group in groups(labels, compare):
        found = [i for i in group if any(all(_fits(labels[i], *t) for t in ts) for ts in wanted)]
        kept.update([group[0], *found] if found else ())
    if not kept:
        axes = {name.lower(): None for case in labels for name in case}
        unknown = [name for terms in wanted for name, _ in terms if name and name not in axes]
        hint = (
            f" There is no axis {unknown[0]!r}. {suggestion(unknown[0], axes)}" if unknown else ""
        )
        raise NoMatch(f"No case matches {' or '.join(map(repr, patterns))}.{hint}")
    return sorted(kept)


def _terms(pattern: str) -> list[tuple[str, str]]:
    # A comma inside brackets belongs to a value such as (3, 4).
    parts = re.findall(r"(?:\([^()]*\)|[^,])+", str(pattern).lower())
    split = [part.partition("=") if "=" in part else ("", "", part) for part in parts]
    if not (terms := [(name.strip(), value.strip()) for name, _, value in split if value.strip()]):
        raise InputError(f"The pattern {pattern!r} is empty. Write one such as 'batch=32'.")
    return terms


def _fits(case: Case, axis: str, pattern: str) -> bool:
    texts = (str(value).lower() for name, value in case.items() if axis in ("", name.lower()))
    return any(text == pattern or fnmatchcase(text, pattern) for text in texts)
