"""What every report says of its run: how the cases ended, what to distrust, and the machine."""

import numbers
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from benchlib import units
from benchlib.results.manifest import conditions
from benchlib.results.row import BUSY_MACHINE
from benchlib.results.run_data import RunData

_MAX_NAMED_CASES = 3  # a note names this many of its cases, and counts the rest
# If more reasons than this differ only in their figures, only the first one is given.
_MAX_SIMILAR_REASONS = 8
_COUNTED_AXES = ("elements", "threads", "rows", "columns", "tokens", "workers", "layers")
_STATUS_WORDS = {
    "error": "with an error",
    "mismatch": "with a wrong output",
    "out_of_memory": "out of memory",
    "timeout": "timed out",
}
_STATUS_HEADINGS = {
    "out_of_memory": "Out of memory",
    "pending": "Not measured",
    "unsupported": "Skipped",
}
TOO_BUSY = (
    "The machine was too busy with other work, so these times are too long and can't be trusted. "
    "Measure again when it is idle, or with fewer threads."
)
# A text value such as "all" or "8x8" would mean nothing without the name of its axis.
_NEEDS_AXIS_NAME = re.compile(r"all|[\d.x]+")


def varying_axes(run: RunData, table: pd.DataFrame) -> list[str]:
    """Return the axes whose values differ between these rows, or all axes if none does."""
    axes = ["benchmark", *run.axes]
    return [a for a in axes if table[a].nunique(dropna=False) > 1] or run.axes or axes


def case_name(case: Mapping[Any, Any] | pd.Series, axes: list[str]) -> str:
    """Return a name such as "resnet18, batch 8, 2 threads", from the case's values on `axes`."""
    return ", ".join(_value_name(axis, case[axis]) for axis in axes if not pd.isna(case.get(axis)))


def _value_name(axis: str, value: object) -> str:
    if axis == "axis" and value == "all":
        return "all axes"
    if isinstance(value, str) and not _NEEDS_AXIS_NAME.fullmatch(value):
        return value
    if axis == "sparsity" and isinstance(value, float) and 0 <= value <= 1:
        return f"{100 * value:.6g}% zeros"
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        if axis in _COUNTED_AXES:
            return units.counted(int(value), axis.removesuffix("s"))
        if int(value) > 9999:
            value = f"{value:,}"
    return f"{axis} = {value}" if len(axis) == 1 else f"{axis} {value}"


def case_names(table: pd.DataFrame, axes: list[str]) -> list[str]:
    rows = table[list(dict.fromkeys(axes))].to_dict("records") if axes else [{}] * len(table)
    return [case_name(row, axes) for row in rows]


def tally(table: pd.DataFrame) -> str:
    """Counts the cases by status, as in "8 cases: 7 ok, 1 error"."""
    counts = table["status"].value_counts()
    total = units.counted(len(table), "case")
    return f"{total}: {', '.join(f'{count:,} {status}' for status, count in counts.items())}."


def outcome(runs: Sequence[RunData]) -> str:
    """Say how many cases have no time, and how many have a warning. It may be empty."""
    results = [result for run in runs for result in run.results]
    timed = [result for result in results if result.status == "ok"]
    statuses = Counter(result.status for result in results if result.status != "ok")
    sentences = []
    if skipped := statuses.pop("unsupported", 0):
        share = units.part(skipped, len(results), "case").capitalize()
        verb = "was" if skipped == 1 else "were"
        sentences.append(f"{share} {verb} skipped as unsupported.")
    if statuses:
        counts = (f"{count:,} {_STATUS_WORDS.get(name, name)}" for name, count in statuses.items())
        share = units.part(statuses.total(), len(results), "case").capitalize()
        sentences.append(f"{share} could not be timed: {units.listed(counts)}.")
    if warned := sum(bool(result.notes) for result in timed):
        verb = "has" if warned == 1 else "have"
        sentences.append(f"{units.counted(warned, 'case')} {verb} a warning.")
    return " ".join([*sentences, "The details are below."]) if sentences else ""


def was_too_busy(runs: Sequence[RunData]) -> bool:
    """Whether other work has disturbed most of the timed cases, in any of the runs."""
    for run in runs:
        timed = [result for result in run.results if result.status == "ok"]
        disturbed = [r for r in timed if any(note.kind == BUSY_MACHINE for note in r.notes)]
        if len(disturbed) > len(timed) / 2:
            return True
    return False


def failing_variants(run: RunData) -> list[str]:
    """Return a sentence for each compared variant that has no time in at least one case."""
    if (axis := run.manifest["settings"]["compare"]) is None:
        return []
    sentences = []
    for name, rows in run.table().groupby(axis, sort=False):
        if len(bad := rows["status"][rows["status"] != "ok"]):
            where = f" in {units.part(len(bad), len(rows), 'case')}" if len(rows) > 1 else ""
            sentences.append(f"{name} has no time{where}: {units.listed(bad.unique())}.")
    return sentences


def _first_few(names: list[str], total: int = 0) -> str:
    """List the first few cases by name, or say "every case" if there are `total` of them."""
    if len(names) == total > 1:
        return "every case"
    return units.listed([f"“{name}”" for name in names], _MAX_NAMED_CASES)


def _with_cases(text: str, cases: str, similar_cases: list[str]) -> str:
    """Add a sentence that names the cases to which a reason or a warning applies."""
    ending = "" if text.endswith((".", "?", "!")) else "."
    text = f"{text}{ending} This applies to {cases}"
    if similar_cases:
        return f"{text}, and with other figures to {_first_few(similar_cases)}."
    return f"{text}."


def without_numbers(text: str) -> str:
    return re.sub(r"\d[\d.,e+-]*", "#", text)


def problems(run: RunData) -> list[tuple[str, str]]:
    """Return a sentence and a traceback for each distinct reason why cases have no time."""
    table = run.table()
    table["name"] = case_names(table, varying_axes(run, table))
    bad = table[table["status"] != "ok"]
    found = []
    for _, alike in bad.groupby([bad["status"], bad["reason"].map(without_numbers)], sort=False):
        groups = [rows for _, rows in alike.groupby("reason", sort=False)]
        similar = []
        if len(groups) > _MAX_SIMILAR_REASONS:  # the table has the figures of each
            similar = list(pd.concat(groups[1:])["name"])
            groups = groups[:1]
        for rows in groups:
            first, names = rows.iloc[0], _first_few(list(rows["name"]))
            heading = _STATUS_HEADINGS.get(first["status"], first["status"].capitalize())
            text = _with_cases(f"{heading}: {first['reason']}", names, similar)
            found.append((text, first["traceback"]))
    return found


def warnings(run: RunData) -> list[str]:
    """Return a text for each kind of warning, with its cases and the first case's figures."""
    table = run.table()
    names = case_names(table, varying_axes(run, table))
    kinds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, result in zip(names, run.results, strict=True):
        for note in result.notes:
            kinds[note.kind][note.text].append(name)
    notes = []
    for cases_by_text in kinds.values():
        (warning, cases), *others = cases_by_text.items()
        alike = [name for _, more in others for name in more]
        notes.append(_with_cases(warning, _first_few(cases, len(names)), alike))
    return notes


def limits(run: RunData) -> pd.DataFrame:
    """A row for each rate that was measured as a limit."""
    rows = []
    for threads, ceilings in run.ceilings.items():
        common = {} if run.is_on_gpu else {"threads": threads}
        for dtype, rate in ceilings.flops_per_s.items():
            rows.append({"limit": f"products in {dtype}", **common, "flops_per_s": rate})
        for size, rate in ceilings.bytes_per_s:
            name = f"{units.size(size, trim=True)} of data"
            rows.append({"limit": name, **common, "bytes_per_s": rate})
    return pd.DataFrame(rows)


def machine(run: RunData) -> dict[str, str]:
    """The lines of a report's footer, by topic."""
    manifest = run.manifest
    if "imported_from" in manifest:
        return {"Source": f"imported from {manifest['imported_from']}"}
    facts, environment = conditions(manifest), manifest["environment"]
    hardware = [
        f"{facts['cpu']} ({facts['instructions']})",
        f"{facts['usable_cores']:g} of {facts['logical_cores']} logical cores",
        f"{facts['memory_gib']} GiB",
        facts.get("gpu"),
    ]
    when = [manifest["created"]]
    if manifest["git_commit"]:
        when.append(f"commit {manifest['git_commit']}")

    settings = dict(manifest["settings"])
    if settings.get("margin") is None:
        settings.pop("margin_timeout", None)

    def listed(values: dict[str, object]) -> str:
        return ", ".join(f"{k} {v}" for k, v in values.items() if v is not None)

    return {
        "Machine": ", ".join(filter(None, hardware)),
        "Software": listed(environment["software"]),
        **{
            f"In {name}": listed(system["software"] | system["variables"])
            for name, system in manifest.get("environments", {}).items()
        },
        "Settings": listed({k: v for k, v in settings.items() if v is not False}),
        "Switches": listed(environment["flags"] | environment["variables"]),
        "Started": ", ".join(filter(None, when)),
    }
