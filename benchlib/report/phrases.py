"""Pieces of the sentences in which a report states its findings."""

import pandas as pd

from benchlib import units
from benchlib.report import claims
from benchlib.report.columns import interval_ends
from benchlib.report.summary import case_name, case_names, varying_axes, was_too_busy
from benchlib.results.manifest import flatten
from benchlib.results.roofline import CACHED_FACTOR, SUSPICIOUS_SHARE
from benchlib.results.run_data import RunData

_VERDICT_WORDS = {
    "faster": "faster than",
    "slower": "slower than",
    "same": "as fast as",
    "inconclusive": "not clearly different from",
}
# For the later parts of a sentence, which do not name the baseline again.
_LATER_WORDS = {"same": "equally fast", "inconclusive": "not clearly different"}
_FACT_WORDS = {"instructions": "torch's CPU instruction set"}


def names(run: RunData, rows: pd.DataFrame, without: str | list[str] | None = None) -> list[str]:
    """Return a short name for each row, from the axes that vary."""
    left_out = [without] if isinstance(without, str) else without or []
    axes = [axis for axis in varying_axes(run, rows) if axis not in left_out]
    first = run.axes[:1]  # it usually says what is measured, so it is named even if it is constant
    if not axes or not set(first) <= {*axes, *left_out}:
        axes = [*first, *axes]
    return case_names(rows, axes)


def throughput(row: pd.Series, things: str) -> str:
    """Return a phrase such as "312 images/s", followed by its interval."""
    text = f"{units.number(row['items_per_s'])} {things}/s"
    if pd.isna(row["low_s"]):
        return text
    low, high = (units.number(row["items"] / row[end]) for end in ("high_s", "low_s"))
    return f"{text} {units.interval(low, high)}"


def with_interval(row: pd.Series, column: str, unit: str = "") -> str:
    """Format a column's value and its interval, as a duration ("31 ms") or in `unit`."""
    show = units.number if unit else units.duration
    text = f"{show(row[column])} {unit}".strip()
    low, high = (row.get(end) for end in interval_ends(column))
    return text if pd.isna(low) else f"{text} {units.interval(show(low), show(high))}"


def spread(values: pd.Series, style: str) -> str:
    """Return a range such as "55% to 64%", or "55%" when both ends read the same."""
    return " to ".join(dict.fromkeys(format(end, style) for end in (values.min(), values.max())))


def speedup(row: pd.Series, baseline: str = "") -> str:
    """Return a phrase such as "1.31x faster than NumPy (95% interval: 1.27x to 1.35x)"."""
    ends = row["speedup_low"], row["speedup_high"]
    return units.speedup(row["speedup"], *ends, row["verdict"], baseline)


def against(row: pd.Series, baseline: str) -> str:
    """Return the phrase of `speedup`, preceded by "is"."""
    return f"is {speedup(row, baseline)}"


def verdicts(run: RunData, variant: str, baseline: str, name: str = "") -> list[str]:
    """Describe where a variant wins and loses, and its largest gain and loss.

    `baseline` and `name` are what the sentences call the baseline and the variant.
    """
    table = run.table()
    axis = run.manifest["settings"]["compare"]
    name = name or variant
    rows = table[(table[axis] == variant) & table["speedup"].notna() & table["verdict"].notna()]
    if rows.empty:
        return []
    if len(rows) == 1:
        return [f"{name} {against(rows.iloc[0], baseline)}."]
    if rows["speedup_low"].isna().all():
        return [f"{name} can't be judged against {baseline} from a single round."]
    axes = [each for each in varying_axes(run, rows) if each != axis]
    sentences = [f"{name} is {_wins_and_losses(rows, axes, baseline)}."]
    for verdict, noun in (("faster", "speed-up"), ("slower", "slowdown")):
        speedups = rows["speedup"][rows["verdict"] == verdict]
        if speedups.empty:
            continue
        index = speedups.idxmax() if verdict == "faster" else speedups.idxmin()
        row, baseline_case = rows.loc[index], run.results[index].baseline
        if baseline_case is not None:
            own = units.duration(row["mean_s"])
            other = units.duration(run.results[baseline_case].mean_s)
            sentences.append(
                f'The largest {noun} is in the case "{case_name(row, axes)}". There, {name} '
                f"takes {own} instead of {other}, so it is {speedup(row)}."
            )
    return sentences


def _wins_and_losses(rows: pd.DataFrame, axes: list[str], baseline: str) -> str:
    """Count the verdicts in words.

    If one axis decides them, report only its values at which the variant does best and worst.
    """
    parts: list[str] = []

    def add(verdict: str, among: pd.DataFrame, where: str = "") -> None:
        count = int((among["verdict"] == verdict).sum())
        if parts:
            words = _LATER_WORDS.get(verdict, verdict)
        else:
            words = f"{_VERDICT_WORDS[verdict]} {baseline}"
        if where and len(among) == 1:
            parts.append(f"{words}{where}")
        elif where or not parts:
            parts.append(f"{words} in {units.part(count, len(among), 'case')}{where}")
        else:
            parts.append(f"{words} in {count:,}")

    if split := claims.deciding_axis(rows, axes):
        for verdict, value in (("faster", split.best), ("slower", split.worst)):
            where = f" with {case_name({split.axis: value}, [split.axis])}"
            if isinstance(value, str):
                where = f" where the {split.axis} is {value}"
            add(verdict, rows[rows[split.axis] == value], where)
        return ", and ".join(parts)
    for verdict in _VERDICT_WORDS:
        if (rows["verdict"] == verdict).any():
            add(verdict, rows)
    return units.listed(parts)


def highest(rows: pd.DataFrame, column: str) -> tuple[pd.Series, str]:
    """Return the row with the highest value in `column`, and its `name`."""
    first = rows[column].idxmax()
    return rows.loc[first], rows["name"][first]


def limits(run: RunData) -> str:
    """Describe how close the best cases come to the hardware's limits, if the machine was quiet."""
    table = run.table()
    if "limit_share" not in table:
        caches = [ceilings.gpu_cache_bytes or 0 for ceilings in run.ceilings.values()]
        sizes = [p.work.bytes for p in run.history.pilots.values() if p.gpu.use != "none"]
        if 0 < max(filter(None, sizes), default=0) <= CACHED_FACTOR * max(caches, default=0):
            return "The data fits into the GPU's cache, for which no limit is known."
        return ""
    rows = table[table["limit_share"].notna()]
    if rows.empty or was_too_busy([run]):
        return ""
    owner = "this GPU's" if run.is_on_gpu else "this machine's"
    groups = rows.groupby("mode", sort=False) if "mode" in run.axes else [("", rows)]
    parts: list[str] = []
    last_limit = ""
    for name, own in groups:
        best = own.loc[own["limit_share"].idxmax()]
        is_arithmetic = pd.notna(best["flops"]) and best["bound"] != "memory"
        limit = "peak FLOP rate" if is_arithmetic else "memory bandwidth"
        share = units.share(min(1, best["limit_share"]))
        name = name or f"the case “{case_name(best, varying_axes(run, rows))}”"
        if best["limit_share"] > SUSPICIOUS_SHARE:
            parts.append(f"{name} exceeds what was measured as {owner} {limit}")
            last_limit = ""
        elif limit == last_limit:
            parts.append(f"{name} {share}")
        else:
            parts.append(f"{name} reaches {share} of {owner} {limit}")
            last_limit = limit
    return f"At best, {', and '.join(parts)}."


def environment_differences(run: RunData) -> list[str]:
    """Describe the versions and switches in which each environment differs from the first."""
    first, *others = run.manifest["environments"]
    facts = {name: flatten(system) for name, system in run.manifest["environments"].items()}
    sentences = []
    for name in others:
        old, new = facts[first], facts[name]
        # A switch that the environment's name already gives, such as A=1, is not repeated.
        changes = [
            _difference(_FACT_WORDS.get(key, key), old.get(key), new.get(key))
            for key in old | new
            if old.get(key) != new.get(key) and f"{key}={new.get(key)}" not in name
        ]
        if changes:
            sentences.append(f"With {name}, {'; '.join(changes)}.")
    return sentences


def _difference(subject: str, old: object, new: object) -> str:
    if new is None:
        return f"{subject} is not set"
    if old is None:
        return f"{subject} is set to {new}"
    if new == "DEFAULT":  # torch's name for its kernels without vector instructions
        return f"torch does not use its {old} vector instructions"
    return f"{subject} is {new} instead of {old}"
