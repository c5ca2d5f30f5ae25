"""Tables and sentences for the sparse notebooks: when sparse is faster, and what libraries lack."""

import math

import pandas as pd

from benchlib.report.phrases import against
from benchlib.report.units import duration, listed
from benchlib.results.leaders import beats
from benchlib.results.run_data import RunData

_MAX_FILES = 4  # each gets a sentence for every kernel, and more would bury the findings


def crossover(verdicts: dict[float, str]) -> str:
    """The range of sparsities in which a variant starts to be faster and then stays so."""
    levels = sorted(verdicts)
    losing = [level for level in levels if verdicts[level] != "faster"]
    if not losing:
        return f"at or below {levels[0]:g}"
    if losing[-1] == levels[-1]:
        clear = verdicts[levels[-1]] != "inconclusive"
        return f"{'none' if clear else 'not clear'} up to {levels[-1]:g}"
    upper = levels[levels.index(losing[-1]) + 1]
    # An inconclusive level may lie on either side, so the range must span it.
    decided = [level for level in losing if verdicts[level] != "inconclusive"]
    return f"{decided[-1]:g} to {upper:g}" if decided else f"at or below {upper:g}"


def _against_dense(run: RunData) -> pd.DataFrame:
    """The sparse variants that have a speed-up over dense torch."""
    rows = run.table()
    if "reference" in rows:
        rows = rows[rows["reference"].isna()]
    return rows[rows["speedup"].notna() & ~rows["variant"].str.endswith(" dense")]


def _crossover_of(rows: pd.DataFrame) -> str:
    return crossover(dict(zip(rows["sparsity"], rows["verdict"], strict=True)))


def table(run: RunData, by: str, of: str) -> pd.DataFrame:
    """Crossovers: a row for each value of `by` and variant, a column for each value of `of`."""
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for (name, variant, subject), rows in _against_dense(run).groupby(
        [by, "variant", of], sort=False
    ):
        if len(rows) > 1:
            line = lines.setdefault((name, variant), {by: name, "variant": variant})
            line[subject] = _crossover_of(rows)
    return pd.DataFrame(lines.values())


def costs(run: RunData) -> pd.DataFrame:
    """Storage and one-off costs, with the calls after which converting from dense is repaid."""
    rows = run.table()
    rows = rows[rows["status"] == "ok"].copy()
    saved_s = (rows["mean_s"] * (rows["speedup"] - 1)).where(rows["verdict"] == "faster")
    calls = rows["convert_s"].astype(float) / saved_s
    rows["calls_to_repay_conversion"] = calls.map(math.ceil, na_action="ignore").astype(float)
    columns = ["mean_s", "storage_bytes", "convert_s", "calls_to_repay_conversion", "compile_s"]
    return rows[["benchmark", *run.axes, *(name for name in columns if name in rows), "result"]]


def support(run: RunData, by: str) -> pd.DataFrame:
    """For each variant and each value of `by`: whether it ran."""

    def summary(statuses: pd.Series) -> str:
        words = {"ok": "yes", "unsupported": "no"}
        return " / ".join(words.get(status, status) for status in statuses.unique())

    cells = run.table().groupby(["variant", by], sort=False)["status"].agg(summary)
    return cells.unstack(sort=False).reset_index().rename_axis(columns=None)


def findings(run: RunData, by: str, of: str) -> list[str]:
    """The best sparse variant for each value of `by`, on the last few inputs in the axis `of`."""
    rows = run.table()
    rows = rows[rows["speedup"].notna() & ~rows["variant"].str.endswith(" dense")]
    sentences = []
    for name, group in rows[rows[by] != "nop"].groupby(by, sort=False):
        # Of generated inputs, which have several sparsities, the largest stands for all.
        are_generated = group.groupby(of)["sparsity"].nunique().max() > 1
        for subject in group[of].unique()[-1 if are_generated else -_MAX_FILES :]:
            sentences.append(f"For {name} on {subject}, {_best(run, group[group[of] == subject])}.")
    if sentences:
        untimed = [name for name in run.table()[by].unique() if name not in set(rows[by])]
        sentences += [f"For {name}, no sparse variant runs, as the notes say." for name in untimed]
    return sentences or ["No sparse variant gave a speed-up to report."]


def _best(run: RunData, rows: pd.DataFrame) -> str:
    """The variant whose interval begins highest, and those that can't be told from it."""
    top = rows[rows["sparsity"] == rows["sparsity"].max()]
    best = top.loc[top["speedup_low"].fillna(top["speedup"]).idxmax()]
    time = duration(best["mean_s"])
    if pd.notna(best.get("reference")):
        gain = f", and {against(best, 'SciPy')}" if best["verdict"] == "faster" else ""
        return f"the dense form does not fit. {best['variant']} takes {time}{gain}"
    own, lead = rows[rows["variant"] == best["variant"]], ""
    if best["verdict"] != "faster":
        lead = "sparse is not shown to pay. "
    elif len(own) > 1:
        span = _crossover_of(own)
        start = f"somewhere between the sparsities {span.replace(' to ', ' and ')}"
        if span.startswith("at"):
            start = span.replace("at or below", "at a sparsity of") + " or less"
        lead = f"{best['variant']} begins to pay {start}. "
    level = f"{'At' if lead else 'at'} sparsity {best['sparsity']:g}"
    gain = f" and {against(best, 'dense')}" if pd.notna(best["verdict"]) else ""
    who = "it" if lead.startswith(best["variant"]) else best["variant"]
    tied = [top["variant"][i] for i in top.index.drop(best.name) if not beats(run, best.name, i)]
    rivals = f". It is not clearly ahead of {listed(tied, 2, 'or')}" * bool(tied)
    return f"{lead}{level}, {who} takes {time}{gain}{rivals}"
