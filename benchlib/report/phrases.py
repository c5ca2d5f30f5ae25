"""Pieces of the sentences in which a report states its findings."""

import math

import pandas as pd

from benchlib.report import units
from benchlib.report.summary import case_names, varying_axes
from benchlib.timing.analysis.run_data import RunData
from benchlib.timing.spec.manifest import describe_changes, flatten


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
    if not math.isclose(row["items_per_s"] * row["median_s"], row["items"]):
        return f"{text} on average"  # the interval is the median's
    low, high = (units.number(row["items"] / row[end]) for end in ("high_s", "low_s"))
    return f"{text} [{low}, {high}]"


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
    counts = rows["verdict"].value_counts()
    faster, slower, same, unclear = (
        counts.get(verdict, 0) for verdict in ("faster", "slower", "same", "inconclusive")
    )
    sentences = [
        f"Of {len(rows):,} comparisons with {baseline}, {variant} is faster in {faster:,}, slower "
        f"in {slower:,} and the same in {same:,}; inconclusive: {unclear:,}."
    ]
    rows = rows.assign(name=names(run, rows, without=axis))
    if faster:
        win = rows.loc[rows["speedup_low"].idxmax()]
        sentences.append(f"Its clearest win is {win['name']}: {speedup(win)}.")
    if slower:
        loss = rows.loc[rows["speedup_high"].idxmin()]
        sentences.append(f"Its clearest loss is {loss['name']}: {speedup(loss)}.")
    return sentences


def limits(run: RunData) -> str:
    """The share of the machine's limit that the cases reach, and what bounds them."""
    table = run.table()
    if "limit_share" not in table:
        cached = any(ceilings.gpu_cache_bytes for ceilings in run.ceilings.values())
        return "No limit is given: the data is small enough to stay in the GPU's cache." * cached
    ceilings = run.ceilings[max(run.ceilings)]  # those of the most threads
    size, rate = ceilings.bytes_per_s[-1]
    figures = [f"{units.rate(v, 'FLOP/s')} in {k}" for k, v in ceilings.flops_per_s.items()]
    figures.append(f"{units.rate(rate, 'B/s')} on {units.size(size, trim=True)} of data")
    owner = "GPU" if run._is_on_gpu else "machine"
    bounds = table["bound"].replace("overhead", "call overhead").value_counts()
    shares = table["limit_share"].dropna()
    reach = " to ".join(dict.fromkeys(map(units.share, (shares.min(), shares.max()))))
    return (
        f"The cases reach {reach} of this {owner}'s limit ({', '.join(figures)}). What bounds "
        f"them: {', '.join(f'{name} in {count:,}' for name, count in bounds.items())}."
    )


def environment_differences(run: RunData) -> list[str]:
    """The versions and switches in which each compared environment differs from the first."""
    (baseline, first), *others = run.manifest["environments"].items()
    return [
        f"From {baseline} to {name}, this differs: {'; '.join(changes)}."
        for name, other in others
        if (changes := describe_changes(flatten(first), flatten(other)))
    ]
