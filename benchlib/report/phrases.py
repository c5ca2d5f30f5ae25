"""Pieces of the sentences in which a report states its findings."""

import math

import pandas as pd

from benchlib.report import claims, units
from benchlib.report.columns import NEAR_SHARE, interval_ends
from benchlib.report.summary import case_name, case_names, varying_axes
from benchlib.results.manifest import describe_changes, flatten
from benchlib.results.roofline import SUSPICIOUS_SHARE, peak_flops
from benchlib.results.run_data import RunData

# For the first part of a sentence, which names the baseline, and for later parts.
_VERDICT_WORDS = {
    "faster": ("faster than", "faster"),
    "slower": ("slower than", "slower"),
    "same": ("as fast as", "equally fast"),
    "inconclusive": ("not clearly different from", "not clearly different"),
}
_MAX_REGIONS = 2
_BOUNDS = {"compute": "arithmetic", "memory": "memory"}


def names(run: RunData, rows: pd.DataFrame, without: str | list[str] | None = None) -> list[str]:
    """A short name for each row, from the axes that vary."""
    left_out = [without] if isinstance(without, str) else without or []
    axes = [axis for axis in varying_axes(run, rows) if axis not in left_out]
    if not axes or run.axes[0] not in [*axes, *left_out]:
        axes = [*run.axes[:1], *axes]
    return case_names(rows, axes)


def throughput(row: pd.Series, things: str) -> str:
    """Such as "312 images/s [305, 319]"."""
    text = f"{units.number(row['items_per_s'])} {things}/s"
    if pd.isna(row["low_s"]):
        return text
    low, high = (units.number(row["items"] / row[end]) for end in ("high_s", "low_s"))
    return f"{text} [{low}, {high}]"


def with_interval(row: pd.Series, column: str, unit: str = "") -> str:
    """Such as "31 ms [29 ms, 33 ms]", or with a unit, "312 tokens/s [305, 319]"."""
    show = units.number if unit else units.duration
    text = f"{show(row[column])} {unit}".strip()
    low, high = (row.get(end) for end in interval_ends(column))
    return text if pd.isna(low) else f"{text} [{show(low)}, {show(high)}]"


def spread(values: pd.Series, style: str) -> str:
    """Such as "55% to 64%", or "55%" when the ends read the same."""
    return " to ".join(dict.fromkeys(format(end, style) for end in (values.min(), values.max())))


def speedup(row: pd.Series) -> str:
    """Such as "1.31x faster [1.27, 1.35]"."""
    return units.speedup(row["speedup"], row["speedup_low"], row["speedup_high"], row["verdict"])


def verdicts(run: RunData, variant: str, baseline: str) -> list[str]:
    """How often a variant wins, and which of its wins and losses are the clearest."""
    table, axis = run.table(), run.manifest["settings"]["compare"]
    rows = table[(table[axis] == variant) & table["speedup"].notna() & table["verdict"].notna()]
    if rows.empty:
        return []
    if len(rows) == 1:
        return [f"{variant} {against(rows.iloc[0], baseline)}."]
    if rows["speedup_low"].isna().all():
        return [f"{variant} can't be judged against {baseline} from a single round."]
    counts = rows["verdict"].value_counts()
    parts: list[str] = []
    for verdict, (first, later) in _VERDICT_WORDS.items():
        if count := counts.get(verdict, 0):
            share = units.part(count, len(rows), "comparison")
            parts.append(f"{later} in {count:,}" if parts else f"{first} {baseline} in {share}")
    sentences = [f"{variant} is {units.listed(parts)}."]
    axes = [name for name in varying_axes(run, rows) if name != axis]
    for verdict, index in (
        ("faster", rows["speedup_low"].fillna(0).idxmax()),
        ("slower", rows["speedup_high"].fillna(math.inf).idxmin()),
    ):
        if not (count := counts.get(verdict, 0)):
            continue
        row, rival = rows.loc[index], run.results[index].baseline
        assert rival is not None
        example = (
            f"ith {case_name(row, axes)}, it is {speedup(row)}: {units.duration(row['mean_s'])} "
            f"against {units.duration(run.results[rival].mean_s)}."
        )
        found = [r for r in claims.regions(rows, axes, verdict) if len(r.rows) > 1]
        places = [f"with {case_name(r.values, list(r.values))}" for r in found[:_MAX_REGIONS]]
        where = f"It is {verdict} in every case {'; and '.join(places)}. "
        sentences.append(where * bool(places and count < len(rows)) + f"W{example}")
    return sentences


def highest(rows: pd.DataFrame, column: str) -> tuple[pd.Series, str]:
    """The row with the highest rate, and its `name`, with those that can't be told from it."""
    first, *tied = claims.highest(rows, rows[column])
    others = "; ".join(rows["name"][tied]) if len(tied) < _MAX_REGIONS else f"{len(tied)} others"
    return rows.loc[first], rows["name"][first] + f" (not clearly ahead of {others})" * bool(tied)


def against(row: pd.Series, baseline: str) -> str:
    """Such as "is 1.31x faster [1.27, 1.35] than the baseline", or what else the verdict says."""
    if row["verdict"] in ("faster", "slower"):
        return f"is {speedup(row)} than {baseline}"
    if pd.isna(row["speedup_low"]):
        return f"ran at {row['speedup']:.2f}x the speed of {baseline} in a single round"
    ratio = speedup(row).partition(": speed-up ")[2]
    return f"is {_VERDICT_WORDS[row['verdict']][0]} {baseline}, with a speed-up of {ratio}"


def limits(run: RunData) -> str:
    """The share of the machine's limit that the cases reach, and what bounds them."""
    table = run.table()
    if "limit_share" not in table:
        cached = any(ceilings.gpu_cache_bytes for ceilings in run.ceilings.values())
        return "No limit is given: the data is small enough to stay in the GPU's cache." * cached
    ceilings = run.ceilings[max(run.ceilings)]  # those of the most threads
    size, rate = ceilings.bytes_per_s[-1]
    # A 16-bit type that is slower than float32 is held to float32's limit.
    peaks = {k: v for k, v in ceilings.flops_per_s.items() if v == peak_flops(ceilings, k)}
    figures = [f"{units.rate(peak, 'FLOP/s')} in {dtype}" for dtype, peak in peaks.items()]
    figures.append(f"{units.rate(rate, 'B/s')} on {units.size(size, trim=True)} of data")
    has_several = len(run.ceilings) > 1
    figures[-1] += f", with {units.counted(max(run.ceilings), 'thread')}" * has_several
    sentences = [f"This {'GPU' if run.is_on_gpu else 'machine'} reaches {units.listed(figures)}."]
    rows = table.dropna(subset="limit_share")
    within = rows[rows["limit_share"] <= SUSPICIOUS_SHARE]
    if len(within):
        ends = within["limit_share"].clip(upper=1).agg(["min", "max"])
        reach = " to ".join(dict.fromkeys(map(units.share, ends)))
        whose = "for its number of threads" if has_several else "that applies"
        sentences.append(f"The work runs at {reach} of the limit {whose}.")
        near = within["bound"][within["limit_share"] >= NEAR_SHARE].map(_BOUNDS).value_counts()
        if causes := [f"{cause} in {units.counted(n, 'case')}" for cause, n in near.items()]:
            sentences.append(f"Half the time or more is needed for {units.listed(causes)}.")
    if beyond := len(rows) - len(within):
        cases = units.part(beyond, len(rows), "case")
        sentences.append(f"The limit does not describe {cases}, where the work outruns it.")
    return " ".join(sentences)


def environment_differences(run: RunData) -> list[str]:
    """The versions and switches in which each compared environment differs from the first."""
    (baseline, first), *others = run.manifest["environments"].items()
    return [
        f"From {baseline} to {name}, this differs: {'; '.join(changes)}."
        for name, other in others
        if (changes := describe_changes(flatten(first), flatten(other)))
    ]
