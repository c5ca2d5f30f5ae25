"""A run's explanations, as sentences and as a table."""

import dataclasses

import pandas as pd

from benchlib import units
from benchlib.report import breakdown, summary
from benchlib.report.columns import axis_columns
from benchlib.results.explanation import Explanation, Location, OperatorChange
from benchlib.results.records import OUTSIDE_OPERATORS
from benchlib.results.run_data import RunData

_MAX_NAMED_OPERATORS = 3
# The profile is called rough if its total change lies outside the measured change's interval, and
# differs from the measured change by more than this fraction.
_MAX_DISTORTION = 0.3
_COLUMNS = [field.name for field in dataclasses.fields(OperatorChange)]


def comparison_name(run: RunData, case: int) -> str:
    """Return the variant's name, followed by the axes that identify its comparison."""
    cases, axis = run.manifest["cases"], run.manifest["settings"]["compare"] or ""
    others = [a for a in summary.varying_axes(run, pd.DataFrame(cases, dtype=object)) if a != axis]
    variant = summary.case_name(cases[case], [axis])
    comparison = summary.case_name(cases[case], others)
    if comparison and variant == "current" and len(run.manifest.get("environments", ())) == 2:
        return comparison  # the working tree is the only candidate, so its name says nothing
    return f"{variant} ({comparison})" if comparison else variant


def signed(seconds: float) -> str:
    duration = units.duration(abs(seconds))
    if not seconds:
        return duration
    return f"+{duration}" if seconds > 0 else f"−{duration}"


def _phrase(change: OperatorChange, previous: Location) -> str:
    """Describe an operator's change. `previous` is the place that the sentence before has named."""
    is_outside = change.operator == OUTSIDE_OPERATORS
    name = "Time outside operators" if is_outside else change.operator
    text = f"{name} changes by {signed(change.difference_s)}"
    if change.difference_low_s is not None and change.difference_high_s is not None:
        ends = signed(change.difference_low_s), signed(change.difference_high_s)
        text += f" {units.interval(*ends)}"
    if change.baseline_calls != change.candidate_calls:
        text += f", from {change.baseline_calls:,g} to {change.candidate_calls:,g} calls"
    where = change.where
    is_same_place = where.line == previous.line and where.module == previous.module
    if is_same_place and (where.line or where.module):
        text += ", in the same place"
        where = Location(called_by=where.called_by)
    if where.line:
        text += f", at {where}"
    elif any(where):
        text += f", {where}"
    return f"{text}. {change.note}".strip()


def sentence(explanation: Explanation) -> str:
    if explanation.failure:
        return f"There is no explanation. {explanation.failure}"
    if not explanation.has_difference:
        return "The times do not clearly differ, so no operator is blamed."
    blamed = [change for change in explanation.changes if change.blamed][:_MAX_NAMED_OPERATORS]
    phrases = map(_phrase, blamed, [Location(), *(change.where for change in blamed)])
    cause = " ".join(phrases) or "No single operator has clearly changed."
    profiled, measured = explanation.profiled_change, explanation.measured_change
    low, high = explanation.measured_interval or (measured, measured)
    is_near = low <= profiled <= high or abs(profiled - measured) <= _MAX_DISTORTION * abs(measured)
    if not is_near:
        return (
            f"{cause} The profiler distorts the times, so these figures are rough. Without it, the "
            f"whole call's time changes by {measured:+.1%}."
        )
    return (
        f"{cause} The whole call's time changes by {profiled:+.1%} under the profiler, and by "
        f"{measured:+.1%} without it."
    )


def sentences(run: RunData) -> list[str]:
    """Return a sentence for each variant that clearly differs from its baseline."""
    settings = run.manifest["settings"]
    if settings.get("explain") and not settings["compare"]:
        return breakdown.sentences(run)
    lines = []
    for found in run.explanations:
        name, verdict = comparison_name(run, found.case), run.results[found.case].verdict
        if verdict in ("faster", "slower"):
            lines.append(f"Why {name} is {verdict}: {sentence(found)}")
        elif found.has_difference:
            lines.append(f"The time of {name} is inconclusive, but this differs: {sentence(found)}")
    return lines


def table(run: RunData) -> pd.DataFrame:
    """Return a row for each operator change of each explained case."""
    names = axis_columns(["benchmark", *run.axes], _COLUMNS)
    rows = [
        {names[axis]: value for axis, value in run.manifest["cases"][found.case].items()}
        | vars(change)
        | {"where": str(change.where)}
        for found in run.explanations
        for change in found.changes
    ]
    frame = pd.DataFrame(rows, columns=[*names.values(), *_COLUMNS])
    frame.attrs["sentences"] = [sentence(found) for found in run.explanations]
    return frame.astype({name: float for name in _COLUMNS if name.endswith(("_s", "_calls"))})
