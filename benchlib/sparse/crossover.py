"""Tables and sentences for the sparse notebooks: when sparse is faster, and what libraries lack."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from benchlib.report.phrases import against
from benchlib.results.leaders import beats
from benchlib.results.run_data import RunData
from benchlib.sparse.workloads import variant_in_words
from benchlib.units import duration, listed

_MAX_FILES = 4  # each gets a sentence for every kernel, and more would bury the findings


class _Crossover(NamedTuple):
    """The sparsities between which a variant becomes faster. An end is None if it was not seen."""

    low: float | None  # the highest sparsity at which the variant is clearly not faster
    high: float | None  # from this sparsity on, it is always faster


def _find_crossover(verdicts: dict[float, str]) -> _Crossover:
    levels = sorted(verdicts)
    losing = [level for level in levels if verdicts[level] != "faster"]
    winning = [level for level in levels if not losing or level > losing[-1]]
    # An inconclusive level may lie on either side, so the range must span it.
    decided = [level for level in losing if verdicts[level] != "inconclusive"]
    return _Crossover(max(decided, default=None), min(winning, default=None))


def crossover(verdicts: dict[float, str]) -> str:
    """Describe the range of sparsities in which a variant becomes faster and then stays faster."""
    low, high = _find_crossover(verdicts)
    if high is None:
        highest = max(verdicts)
        answer = "none" if low == highest else "not clear"
        return f"{answer} up to {highest:g}"
    return f"at or below {high:g}" if low is None else f"{low:g} to {high:g}"


def _sparse_rows(run: RunData) -> pd.DataFrame:
    """Return the rows of the sparse variants that have a speed-up."""
    rows = run.table()
    return rows[rows["speedup"].notna() & ~rows["variant"].str.endswith(" dense")]


def _against_dense(run: RunData) -> pd.DataFrame:
    """Return the rows of the sparse variants that were compared with dense torch."""
    rows = _sparse_rows(run)
    # The notebooks set `reference` to "scipy" where the dense form does not fit into memory.
    if "reference" in rows:
        rows = rows[rows["reference"].isna()]
    return rows


def _verdicts(rows: pd.DataFrame) -> dict[float, str]:
    return dict(zip(rows["sparsity"], rows["verdict"], strict=True))


def table(run: RunData, by: str, of: str) -> pd.DataFrame:
    """Return a table of the crossovers.

    `by` is the axis of the kernels, and `of` the axis of the inputs. The table has a row for each
    variant and kernel, and a column for each input.
    """
    lines: dict[tuple[str, str], dict[str, str]] = {}
    groups = _against_dense(run).groupby([by, "variant", of], sort=False)
    for (name, variant, subject), rows in groups:
        if len(rows) > 1:
            line = lines.setdefault((name, variant), {by: name, "variant": variant})
            line[subject] = crossover(_verdicts(rows))
    return pd.DataFrame(lines.values())


def costs(run: RunData) -> pd.DataFrame:
    """Return a table of storage and one-off costs.

    It includes the number of calls after which converting from the dense form has paid off.
    """
    rows = run.table()
    rows = rows[rows["status"] == "ok"].copy()
    saved_s = (rows["mean_s"] * (rows["speedup"] - 1)).where(rows["verdict"] == "faster")
    calls = rows["convert_s"].astype(float) / saved_s
    rows["calls_to_repay_conversion"] = calls.map(math.ceil, na_action="ignore").astype(float)
    columns = ["mean_s", "storage_bytes", "convert_s", "calls_to_repay_conversion", "compile_s"]
    return rows[["benchmark", *run.axes, *(name for name in columns if name in rows), "result"]]


def support(run: RunData, by: str) -> pd.DataFrame:
    """Return a table that says whether each variant ran, for each value of `by`."""

    def summary(statuses: pd.Series) -> str:
        words = {"ok": "yes", "unsupported": "no"}
        return " / ".join(words.get(status, status) for status in statuses.unique())

    cells = run.table().groupby(["variant", by], sort=False)["status"].agg(summary)
    return cells.unstack(sort=False).reset_index().rename_axis(columns=None)


def findings(
    run: RunData, by: str, of: str, descriptions: Mapping[str, str] | None = None
) -> list[str]:
    """Return sentences on the best sparse variant of each kernel.

    `by` is the axis of the kernels, and `of` the axis of the inputs. Only the largest generated
    input, or the last few files, are described. `descriptions` maps an input's name to its text.
    """
    rows = _sparse_rows(run)
    sentences = []
    for name, group in rows[rows[by] != "nop"].groupby(by, sort=False):
        # Generated inputs have several sparsities each, and only the largest input is described.
        are_generated = group.groupby(of)["sparsity"].nunique().max() > 1
        count = 1 if are_generated else _MAX_FILES
        for subject in group[of].unique()[-count:]:
            answer = _best(run, group[group[of] == subject])
            sentences.append(
                f"For {name} on {(descriptions or {}).get(subject, subject)}, {answer}"
            )
    if sentences:
        untimed = [name for name in run.table()[by].unique() if name not in set(rows[by])]
        sentences += [
            f"For {name}, no sparse variant could be timed. The reasons are below."
            for name in untimed
        ]
    return sentences or ["No sparse variant gave a speed-up to report."]


def _best(run: RunData, rows: pd.DataFrame) -> str:
    """Say from which sparsity the best variant wins, and how fast it is at the highest one."""
    top = rows[rows["sparsity"] == rows["sparsity"].max()]
    # Pick the variant that is most surely faster. If none is, pick the one that might be fastest.
    end = "speedup_low" if (top["verdict"] == "faster").any() else "speedup_high"
    best = top.loc[top[end].fillna(top["speedup"]).idxmax()]
    name, zeros = variant_in_words(best["variant"]), _zeros(best["sparsity"])
    versus_dense = against(best, "dense torch")
    if pd.notna(best.get("reference")):  # SciPy is the baseline
        gain = f", and {against(best, 'SciPy')}" if best["verdict"] == "faster" else ""
        return f"the dense form does not fit. {name} takes {duration(best['mean_s'])}{gain}."
    if best["verdict"] == "inconclusive":
        return f"it is unclear whether sparse wins. With {zeros}, {name} {versus_dense}."
    if best["verdict"] != "faster":
        return f"sparse does not win. Even with {zeros}, {name} {versus_dense}."
    start = "sparse wins."
    own = rows[rows["variant"] == best["variant"]]
    if len(own) > 1:
        low, high = _find_crossover(_verdicts(own))
        assert high is not None
        start = f"sparse already wins with {_zeros(high)}."
        if low is not None:
            start = f"sparse starts to win somewhere between {100 * low:.6g}% and {_zeros(high)}."
    text = f"{start} With {zeros}, {name} {versus_dense}."
    rivals = top.drop(best.name)["variant"]
    tied = [variant_in_words(rivals[i]) for i in rivals.index if not beats(run, best.name, i)]
    if tied:
        text += f" Another variant may be just as fast: {listed(tied, 2, 'or')}."
    return text


def _zeros(sparsity: float) -> str:
    return f"{100 * sparsity:.6g}% zeros"
