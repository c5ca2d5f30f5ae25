"""Explains why one variant is slower, by comparing two profiles operator by operator."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from statistics import fmean, stdev
from typing import NamedTuple, TypeVar

from benchlib.results.notes.of_comparison import page_faults_explain
from benchlib.results.records import OUTSIDE_OPERATORS, ROOT_MODULE, CallProfile, ProfilePart
from benchlib.results.row import CaseResult
from benchlib.results.stats.estimate import MISS_RATE, t_quantile

# An operator is blamed only for at least this share of the whole difference.
_SMALLEST_BLAMED_SHARE = 0.1
# If the timed rounds are inconclusive, the largest change of an operator still counts if it is at
# least this share of a call, and is significant at this level.
_SMALLEST_CHANGE = 0.02
_SIGNIFICANCE_LEVEL = 0.002
# A module or an input is named if it has at least this share of an operator's change.
_DOMINANT_SHARE = 0.5

Key = TypeVar("Key", bound=Hashable)


class Location(NamedTuple):
    """Where an operator is called. A part that is unknown is empty."""

    line: str = ""  # the file, the line's number and its code
    module: str = ""
    called_by: str = ""  # the operator that the user's code called

    def __str__(self) -> str:
        module = f"in {self.module}" if self.module else ""
        caller = f"through {self.called_by}" if self.called_by else ""
        return ", ".join(filter(None, [self.line.rstrip(","), module, caller]))


@dataclass(kw_only=True)
class OperatorChange:
    """A row of `Run.explanation`. Times and calls are for one call of the workload."""

    operator: str
    baseline_s: float
    candidate_s: float
    difference_s: float  # positive if the candidate takes longer
    difference_low_s: float | None
    difference_high_s: float | None
    baseline_calls: float
    candidate_calls: float
    blamed: bool = False
    where: Location = field(default_factory=Location)
    note: str = ""


@dataclass(frozen=True)
class Explanation:
    case: int
    baseline: int
    changes: list[OperatorChange]  # the biggest clear change first; empty if there is a `failure`
    # Both are shares of the baseline's time, because the machine's speed may change between timing
    # and profiling.
    profiled_change: float = 0.0
    measured_change: float = 0.0
    measured_interval: tuple[float, ...] = ()  # empty if there is only one round
    has_difference: bool = False  # whether the timed rounds or the profiles show a clear difference
    failure: str = ""


def mean_parts(profiles: Sequence[CallProfile]) -> list[ProfilePart]:
    """Return the parts of all rounds, scaled so that their sums are means over the rounds."""
    count = len(profiles)
    return [
        replace(part, own_s=part.own_s / count, calls=part.calls / count)
        for profile in profiles
        for part in profile.parts
    ]


def explain(
    case: int,
    baseline: int,
    pairs: Sequence[tuple[CallProfile, CallProfile]],
    results: Sequence[CaseResult],
) -> Explanation:
    """Find the operators that cause the difference between a variant and its baseline.

    `pairs` holds the baseline's and the candidate's profile for each round.
    """
    failures = [profile.failure for pair in pairs for profile in pair if profile.failure]
    pairs = [(old, new) for old, new in pairs if not (old.failure or new.failure)]
    if not pairs:
        failure = failures[0] if failures else "The run stopped before the profiling."
        return Explanation(case, baseline, [], failure=failure)
    old = [profile for profile, _ in pairs]
    new = [profile for _, profile in pairs]
    old_rounds = [_totals(profile.parts, lambda part: part.operator) for profile in old]
    new_rounds = [_totals(profile.parts, lambda part: part.operator) for profile in new]
    old_parts, new_parts = mean_parts(old), mean_parts(new)
    old_dtypes = {part.dtypes for part in old_parts}
    new_dtypes = {part.dtypes for part in new_parts}

    changes = []
    for operator in dict.fromkeys(part.operator for part in (*old_parts, *new_parts)):
        before = [part for part in old_parts if part.operator == operator]
        after = [part for part in new_parts if part.operator == operator]
        differences = [
            new_s[operator] - old_s[operator]
            for old_s, new_s in zip(old_rounds, new_rounds, strict=True)
        ]
        change = _operator_change(operator, before, after, differences)
        more, less = (after, before) if change.difference_s > 0 else (before, after)
        change.where = _where(more, less, abs(change.difference_s))
        change.note = _changed_inputs(before, after, old_dtypes, new_dtypes)
        changes.append(change)
    # Clear changes come first, since a large operator's noise can exceed a small one's change.
    least_s = _SMALLEST_BLAMED_SHARE * max(abs(change.difference_s) for change in changes)
    changes.sort(key=lambda change: (not _is_clear(change, least_s), -abs(change.difference_s)))

    result = results[case]
    total_s = sum(change.difference_s for change in changes)
    call_s = fmean(profile.unprofiled_s for profile in old)
    has_difference = result.verdict in ("faster", "slower")
    if has_difference:
        _note_page_faults(changes, result, results[baseline])
    elif result.verdict == "inconclusive":
        has_difference = _is_beyond_doubt(changes[0], len(pairs), call_s)
    if has_difference:
        _blame(changes, total_s)
    assert result.speedup is not None
    measured = 1 / result.speedup - 1
    interval = tuple(1 / end - 1 for end in (result.speedup_high, result.speedup_low) if end)
    return Explanation(
        case, baseline, changes, total_s / call_s, measured, interval, has_difference
    )


def _totals(parts: Sequence[ProfilePart], key: Callable[[ProfilePart], Key]) -> dict[Key, float]:
    totals: dict[Key, float] = defaultdict(float)
    for part in parts:
        totals[key(part)] += part.own_s
    return totals


def _operator_change(
    operator: str, before: list[ProfilePart], after: list[ProfilePart], differences: list[float]
) -> OperatorChange:
    """Return an operator's change, with Student's t interval over the rounds' differences."""
    mean = fmean(differences)
    count = len(differences)
    margin = None
    if count > 1:
        margin = t_quantile(count - 1, MISS_RATE) * stdev(differences) / math.sqrt(count)
    return OperatorChange(
        operator=operator,
        baseline_s=sum(part.own_s for part in before),
        candidate_s=sum(part.own_s for part in after),
        difference_s=mean,
        difference_low_s=None if margin is None else mean - margin,
        difference_high_s=None if margin is None else mean + margin,
        baseline_calls=round(sum(part.calls for part in before), 1),
        candidate_calls=round(sum(part.calls for part in after), 1),
    )


def _is_clear(change: OperatorChange, least_s: float = 0.0) -> bool:
    excludes_zero = (change.difference_low_s or 0) > 0 or (change.difference_high_s or 0) < 0
    return excludes_zero and abs(change.difference_s) >= least_s


def _is_beyond_doubt(change: OperatorChange, rounds: int, call_s: float) -> bool:
    """Return whether an operator's change is too clear to be chance.

    One operator can show a clear change even if the noise of all the others hides it in the total.
    """
    if change.difference_high_s is None or abs(change.difference_s) < _SMALLEST_CHANGE * call_s:
        return False
    margin_s = change.difference_high_s - change.difference_s
    standard_error_s = margin_s / t_quantile(rounds - 1, MISS_RATE)
    critical_t = t_quantile(rounds - 1, _SIGNIFICANCE_LEVEL / 2)
    return abs(change.difference_s) > critical_t * standard_error_s


def _blame(changes: list[OperatorChange], total_s: float) -> None:
    """Mark the changes that are clear, and large relative to the total and the largest change."""
    clear = list(filter(_is_clear, changes))
    scale_s = max([abs(total_s), *(abs(change.difference_s) for change in clear)])
    for change in clear:
        change.blamed = abs(change.difference_s) >= _SMALLEST_BLAMED_SHARE * scale_s


def _largest_gain(
    more: list[ProfilePart], less: list[ProfilePart], key: Callable[[ProfilePart], Key]
) -> tuple[ProfilePart, float]:
    """Return a part whose key has gained the most time, and the seconds that it has gained."""
    gains, others = _totals(more, key), _totals(less, key)
    best = max(more, key=lambda part: (gains[key(part)] - others[key(part)], part.own_s))
    return best, gains[key(best)] - others[key(best)]


def _where(more: list[ProfilePart], less: list[ProfilePart], change_s: float) -> Location:
    """Return the line and the module with most of an operator's change.

    `more` and `less` are the operator's parts in the variants that spend more and less time on it.
    Lines are matched by their text.
    """
    more = [part for part in more if part.module or part.line or part.called_by]
    if not more:
        return Location()
    part, _ = _largest_gain(more, less, lambda part: (part.code, part.called_by))
    on_line = [
        other for other in more if (other.code, other.called_by) == (part.code, part.called_by)
    ]
    in_module, gain_s = _largest_gain(on_line, less, lambda part: part.module)
    line = f"{part.line}: {part.code}".removesuffix(": ") if part.line else ""
    module = ""
    if in_module.module and not (line and in_module.module == ROOT_MODULE):
        others = "" if gain_s >= _DOMINANT_SHARE * change_s else " and others"
        module = f"{in_module.module} ({in_module.module_type}){others}"
    return Location(line, module, part.called_by)


def _changed_inputs(
    before: list[ProfilePart], after: list[ProfilePart], old_dtypes: set[str], new_dtypes: set[str]
) -> str:
    """Return a sentence on the most expensive inputs that only one variant has."""

    old, new = _costliest_own_input(before, after), _costliest_own_input(after, before)
    if old and new and old.dtypes != new.dtypes:
        return f"Its dtype changes from {old.dtypes} to {new.dtypes}."
    if old and new:
        return f"Its shapes change from {old.shapes} to {new.shapes}."
    if new and new.dtypes not in old_dtypes:
        return f"It works on {new.dtypes}, which the baseline does not use."
    if old and old.dtypes not in new_dtypes:
        return f"The baseline runs it on {old.dtypes}, which the candidate does not use."
    return ""


def _costliest_own_input(parts: list[ProfilePart], others: list[ProfilePart]) -> ProfilePart | None:
    """Return a part with the dtypes and shapes that take most time, of those that `others` lack."""
    inputs_of = attrgetter("dtypes", "shapes")
    known = set(map(inputs_of, others))
    own = [part for part in parts if part.shapes and inputs_of(part) not in known]
    totals = _totals(own, inputs_of)
    return max(own, key=lambda part: totals[inputs_of(part)], default=None)


def _note_page_faults(
    changes: list[OperatorChange], result: CaseResult, baseline: CaseResult
) -> None:
    """Mention page faults in the note of the operator that has changed most.

    Page faults are counted for whole calls, and not for single operators.
    """
    assert result.speedup is not None
    slower, faster = (result, baseline) if result.speedup < 1 else (baseline, result)
    if page_faults_explain(slower, faster):
        first = next((c for c in changes if c.operator != OUTSIDE_OPERATORS), changes[0])
        first.note = (
            f"{first.note} A call has {result.page_faults:,.0f} page faults, and the baseline's "
            f"{baseline.page_faults:,.0f}."
        ).strip()
