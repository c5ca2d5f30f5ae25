"""Cases: the points of a grid, their labels, and which of them are compared."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from benchlib.errors import InputError, suggestion

Case = dict[str, Any]  # one value for each axis; the user chooses the axes' names

MAX_CASES = 100_000  # more would take days to measure, so it is most likely a mistake

# benchlib fills these columns, so no axis, phase or detail may take their names.
RESERVED_COLUMNS = frozenset(
    {
        *("benchmark", "status", "reason", "warnings", "traceback", "rounds"),
        *("median_s", "low_s", "high_s", "mean_s", "std_s", "first_call_s", "page_faults"),
        *("flops", "bytes", "items", "flops_per_s", "bytes_per_s", "items_per_s"),
        *("peak_bytes", "held_bytes", "max_error", "relative_error", "apart"),
        *("speedup", "speedup_low", "speedup_high", "verdict"),
        *("traffic", "limit_share", "bound"),
        *("compile_s", "graphs", "graph_breaks", "break_even_calls"),
        *("round", "turn", "loops", "time_s"),
    }
)


def grid(*coupled: Iterable[Mapping[str, Any]], **axes: Any) -> list[Case]:
    """Return every combination of the axes' values, as a list of dicts.

    Each keyword argument is an axis, with one value or several. Each positional argument is a list
    of dicts whose values vary together:

        grid([{"model": "alexnet", "size": 224}, {"model": "inception_v3", "size": 299}],
             batch=[1, 32])
    """
    factors = [_coupled_factor(points) for points in coupled]
    factors += [[{name: value} for value in _axis_values(name, axes[name])] for name in axes]
    count = math.prod(map(len, factors))
    if count > MAX_CASES:
        raise InputError(f"The grid has {count:,} cases; the limit is {MAX_CASES:,}.")
    seen: set[str] = set()
    for factor in factors:
        names = {name for point in factor for name in point}
        if repeated := names & seen:
            raise InputError(f"The axis {min(repeated)!r} is given twice.")
        seen |= names
    return [
        {name: value for point in points for name, value in point.items()}
        for points in itertools.product(*factors)
    ]


def _coupled_factor(points: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    factor = list(itertools.islice(points, MAX_CASES + 1)) if isinstance(points, Iterable) else []
    if not factor or not all(isinstance(point, Mapping) for point in factor):
        raise InputError(
            "A positional argument of grid must be a list of dicts, such as [{'n': 1, 'm': 2}]."
        )
    return factor


def _axis_values(name: str, given: Any) -> list[Any]:
    if hasattr(given, "tolist"):
        given = given.tolist()
    # A callable, such as an nn.Sequential, is one value even if it can be iterated.
    is_single = isinstance(given, str | bytes | Mapping) or callable(given)
    if is_single or not isinstance(given, Iterable):
        return [given]
    values = list(itertools.islice(given, MAX_CASES + 1))
    if not values:
        raise InputError(f"The axis {name!r} has no values.")
    if len(values) > MAX_CASES:
        raise InputError(f"The axis {name!r} has more than the limit of {MAX_CASES:,} values.")
    # A set's order changes between interpreters, and the first value is the baseline.
    return sorted(values, key=repr) if isinstance(given, set | frozenset) else values


def label(value: Any) -> str | int | float | bool | None:
    """Return an axis value as it is stored and shown: a scalar as it is, other objects by name."""
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return f"({', '.join(str(label(item)) for item in value)})"
    text = getattr(value, "__name__", None) or str(value)
    return " ".join(re.sub(r" at 0x\w+", "", text).split())


def describe(axes: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in axes.items())


def label_cases(cases: Sequence[Case]) -> list[Case]:
    """Return the cases as they are stored. Raise InputError if two would look the same."""
    labels = [{name: label(value) for name, value in case.items()} for case in cases]
    seen = set()
    for axes in labels:
        if (key := case_identity(axes)) in seen:
            raise InputError(
                f"The case ({describe(axes)}) appears twice. Give each value its own name."
            )
        seen.add(key)
    return labels


def group_variants(labels: Sequence[Case], compare: str | None) -> list[list[int]]:
    """Group the cases that differ only in the compared axis.

    Each group is a list of indices, with the baseline first. Without a compared axis, every case
    is a group of its own.
    """
    if compare is None:
        return [[index] for index in range(len(labels))]
    groups: dict[str, list[int]] = {}
    for index, axes in enumerate(labels):
        if compare not in axes:
            raise InputError(
                f"compare={compare!r} is not an axis of the case ({describe(axes)}). "
                + suggestion(compare, axes)
            )
        rest = {name: value for name, value in axes.items() if name != compare}
        groups.setdefault(case_identity(rest), []).append(index)
    # Every group lists its variants in the order in which they first appear in any case.
    variants = dict.fromkeys(axes[compare] for axes in labels)
    order = {value: rank for rank, value in enumerate(variants)}
    return [sorted(group, key=lambda i: order[labels[i][compare]]) for group in groups.values()]


def case_identity(axes: Case) -> str:
    return json.dumps(axes, sort_keys=True)
