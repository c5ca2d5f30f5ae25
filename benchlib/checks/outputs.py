"""Decides whether two outputs agree, part by part."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from benchlib.checks import causes
from benchlib.checks.closeness import Closeness, Tolerance, compare_arrays
from benchlib.checks.snapshots import Labels, Numbers, Snapshot, Unchecked

# Adam turns a gradient that is pure rounding noise into a full step. So once a workload's state has
# changed, this share of each array's values may differ by any amount.
_UNSTABLE_SHARE = 0.1


@dataclass
class Agreement:
    """The result of comparing two outputs."""

    problem: str = ""  # empty when the outputs agree
    max_error: float | None = None
    relative_error: float | None = None
    informative: bool = False  # False when there was nothing but None, zeros and NaN to compare
    tells_apart: bool = True  # False if a wrong answer would have passed too
    loosened_for: str = ""  # the precision that set the tolerance, if not the outputs' dtype
    rounds_to_16_bits: bool = False  # whether either variant computes in 16 bits
    unchecked: list[str] = field(default_factory=list)  # the parts that were skipped
    wrong_parts: set[str] = field(default_factory=set)
    figures: dict[str, Any] = field(default_factory=dict)  # from a judge; they become columns
    gradients: int = 0  # the number of gradients that agree
    has_equal_outputs: bool = False  # if True, any problem is in the gradients alone

    def add(self, found: Closeness) -> None:
        self.informative |= found.magnitude > 0
        self.max_error = max(self.max_error or 0.0, found.max_error)
        self.relative_error = max(self.relative_error or 0.0, found.relative_error)
        self.tells_apart &= found.tells_apart
        self.loosened_for = self.loosened_for or found.loosened_for


def compare_outputs(
    expected: Snapshot,
    actual: Snapshot,
    tolerance: Tolerance,
    other: Snapshot | None = None,
    start: Snapshot | None = None,
    excused: Collection[str] = (),
    explains: bool = True,
) -> Agreement:
    """Compare two outputs, and describe the first part that differs.

    `other` is the expected output for another input, which serves as a control. For a workload with
    state, `start` is the expected output of its first call, and the values of the `excused` parts
    may differ. With `explains`, the description includes a likely cause.
    """
    unchecked = _unchecked(expected, actual) | _unchecked(actual, expected)
    old = _comparable(expected, actual, unchecked)
    new = _comparable(actual, expected, unchecked)
    if unmatched := old.keys() ^ new.keys():
        path = max(unmatched)
        return Agreement(_describe_unmatched(expected, actual, path, is_baselines=path in old))

    result = Agreement(unchecked=[f"{path} ({kind})" for path, kind in unchecked.items()])
    result.rounds_to_16_bits = bool(tolerance.arithmetic.operators)
    problems: dict[str, Closeness | str] = {}
    for path, leaf in old.items():
        if not (isinstance(leaf, Numbers) and isinstance(new[path], Numbers)):
            result.informative |= leaf is not None and not isinstance(leaf, Labels)
            if type(leaf) is not type(new[path]) or not bool(leaf == new[path]):
                problems[path] = _describe_unequal(leaf, new[path])
        elif leaf.values.shape != new[path].values.shape:
            new_shape, old_shape = tuple(new[path].values.shape), tuple(leaf.values.shape)
            problems[path] = f"has shape {new_shape}, and the baseline's has {old_shape}"
        else:
            control = _matching_part(leaf, other, path)
            first = _matching_part(leaf, start, path)
            found = compare_arrays(leaf, new[path], tolerance, control, first)
            result.add(found)
            is_unstable = path in excused or found.wrong_values <= _UNSTABLE_SHARE * found.values
            if found.problem and not (start and is_unstable):
                problems[path] = found

    result.wrong_parts = set(problems)
    if problems:
        path, problem = next(iter(problems.items()))
        subject = "the output" if path == "output" else path
        result.problem = f"{subject} {problem if isinstance(problem, str) else problem.problem}"
        if explains and isinstance(problem, Closeness):
            siblings = causes.siblings_of(path, old, result.wrong_parts)
            result.problem += f". {causes.explain(old[path], new[path], problem, siblings)}"
    return result


def _matching_part(leaf: Numbers, output: Snapshot | None, path: str) -> Numbers | None:
    """Return the part of `output` at this path, if it has the same shape as `leaf`."""
    part = output.get(path) if output else None
    return part if isinstance(part, Numbers) and part.values.shape == leaf.values.shape else None


def _unchecked(one: Snapshot, other: Snapshot) -> dict[str, str]:
    """Return the type names of the parts to skip, by path.

    A part that can't be compared is not skipped if the other output has a comparable value there.
    """
    return {
        path: leaf.kind
        for path, leaf in one.items()
        if isinstance(leaf, Unchecked) and isinstance(other.get(path), Unchecked | None)
    }


def _comparable(one: Snapshot, other: Snapshot, unchecked: Collection[str]) -> dict[str, Any]:
    """Return the parts of `one` without those that are skipped.

    A list of numbers is joined into an array if `other` has an array at that path.
    """
    parts = {
        path: leaf
        for path, leaf in one.items()
        if path not in unchecked and (path in other or not isinstance(leaf, Labels))
    }
    for path, leaf in other.items():
        if path not in parts and isinstance(leaf, Numbers) and leaf.values.dim() == 1:
            names = [name for name in parts if name.rpartition("[")[0] == path]
            items = [parts.get(f"{path}[{index}]") for index in range(len(names))]
            if items and all(isinstance(item, Numbers) and not item.values.dim() for item in items):
                numbers: list[Numbers] = [parts.pop(name) for name in names]
                values = torch.stack([number.values for number in numbers])
                parts[path] = Numbers(values, numbers[0].precision)
    return parts


def _describe_unmatched(expected: Snapshot, actual: Snapshot, path: str, is_baselines: bool) -> str:
    if expected.form != actual.form:
        return f"this variant returns {actual.form}, and the baseline {expected.form}"
    return f"only {'the baseline' if is_baselines else 'this variant'} has {path}"


def _describe_unequal(old: Any, new: Any) -> str:
    """Describe two unequal parts. If long ones begin alike, show them from where they differ."""
    old, new = (leaf.names if isinstance(leaf, Labels) else leaf for leaf in (old, new))
    where = ""
    if isinstance(old, str | bytes | list) and _shown(old) == _shown(new):
        length = min(len(old), len(new))
        start = next((index for index in range(length) if old[index] != new[index]), length)
        old, new = old[start:], new[start:]
        where = f"differs from the baseline's at [{start}]. From there on, it "
    return f"{where}is {_shown(new)}, and the baseline's is {_shown(old)}"


def _shown(leaf: Any) -> str:
    if not isinstance(leaf, Numbers):
        return f"{leaf!r:.60}"
    if not leaf.values.dim():
        return repr(leaf.values.item())
    return f"{'×'.join(map(str, leaf.values.shape))} numbers"
