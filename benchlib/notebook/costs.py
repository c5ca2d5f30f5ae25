"""What the model notebook says of latency, throughput and memory."""

import numpy as np
import pandas as pd

from benchlib.analysis.run import Run
from benchlib.notebook.phrases import throughput
from benchlib.notebook.sections import results
from benchlib.report import units
from benchlib.worker.limits import default_threads, usable_cores

# With fewer calls, even the slowest may lie below the percentile more than once in twenty.
_FEWEST_CALLS = {95: 59, 99: 299}


def usual_threads(device: str) -> list[int]:
    """All the usable cores, and on a CPU also one."""
    return sorted({default_threads(usable_cores()), *[1] * (device == "cpu")}, reverse=True)


def with_tails(run: Run) -> pd.DataFrame:
    """The run's table, with `p95_s` and `p99_s` of single calls where there are enough."""
    table = run.table()
    for percent, fewest in _FEWEST_CALLS.items():
        tails = []
        for case, status in enumerate(table["status"]):
            trials = run._history.good_trials(case).values()
            calls = [s for trial in trials if trial.loops == 1 for s in trial.seconds]
            known = status == "ok" and len(calls) >= fewest
            tails.append(np.percentile(calls, percent) if known else np.nan)
        table.insert(table.columns.get_loc("mean_s"), f"p{percent}_s", tails)
    return table


def best_within(
    rows: pd.DataFrame, latency_s: float | None, memory: int | None
) -> pd.Series | None:
    """The highest throughput in budget. Latency is p95 where that is known, and else the median."""
    if latency_s is not None:
        rows = rows[rows["p95_s"].fillna(rows["median_s"]) <= latency_s]
    if memory is not None:
        rows = rows[_memory(rows) <= memory]
    return None if rows.empty else rows.loc[rows["items_per_s"].idxmax()]


def _memory(rows: pd.DataFrame | pd.Series) -> pd.Series:
    return rows["peak_bytes"] + rows.get("held_bytes", 0)


def _case(row: pd.Series) -> str:
    return f"batch {row['batch']} on {row['threads']} thread{'s' * int(row['threads'] != 1)}"


def _latency(row: pd.Series) -> str:
    tails = (p for p in _FEWEST_CALLS if pd.notna(row[f"p{p}_s"]))
    texts = [f"p{p} {units.duration(row[f'p{p}_s'])}" for p in tails]
    return units.duration(row["median_s"]) + f" ({', '.join(texts)})" * bool(texts)


def cost_sentences(run: Run, latency_s: float | None, memory: int | None) -> list[str]:
    results(run)
    limits = [units.duration(latency_s, trim=True)] if latency_s else []
    budget = " and ".join(limits + ([units.size(memory, trim=True)] if memory else []))
    sentences = []
    for mode, rows in with_tails(run).query("status == 'ok'").groupby("mode", sort=False):
        quickest = rows.loc[rows["median_s"].idxmin()]
        text = f"{mode.capitalize()} takes {_latency(quickest)} at its quickest, {_case(quickest)}."
        if (best := best_within(rows, latency_s, memory)) is None:
            sentences.append(f"{text} No measured case is known to fit within {budget}.")
            continue
        size = f" and {units.size(_memory(best))}" if pd.notna(best["peak_bytes"]) else ""
        sentences.append(
            f"{text} The best throughput{f' within {budget}' * bool(budget)} is at {_case(best)}: "
            f"{throughput(best, 'examples')}, in {units.duration(best['median_s'])} a call{size}."
        )
    return sentences
