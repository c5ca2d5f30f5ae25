"""The model notebook's figures and sentences on latency, throughput and memory."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from benchlib import units
from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.report import claims
from benchlib.report.phrases import throughput, with_interval
from benchlib.report.sections import results
from benchlib.results.run_data import RunData
from benchlib.results.stats.tails import tail

_PERCENTILES = (95, 99)


def usual_threads(device: str) -> list[int]:
    """Return the default thread counts to measure: all usable cores, and on a CPU also one."""
    most = default_threads(usable_cores())
    return [most, 1] if device == "cpu" and most > 1 else [most]


def time_of(rows: pd.DataFrame, mode: str, batch: int) -> float:
    """Return the shortest mean time for that mode and batch size, or 0 if there is none."""
    times = rows["mean_s"][(rows["mode"] == mode) & (rows["batch"] == batch)]
    return float(times.min()) if len(times) else 0.0


def with_tails(run: RunData, percentiles: Sequence[float] = _PERCENTILES) -> pd.DataFrame:
    """Return the run's table with `p95_s`, `p99_s` and their intervals, given enough calls."""
    table = run.table()
    trials = [
        list(run.history.good_trials(case).values()) if status == "ok" else []
        for case, status in enumerate(table["status"])
    ]
    for percent in percentiles:
        estimates = [tail(some, percent / 100) for some in trials]
        for suffix, field in (("s", "value"), ("low_s", "low"), ("high_s", "high")):
            values = [getattr(estimate, field, np.nan) for estimate in estimates]
            table.insert(table.columns.get_loc("std_s"), f"p{percent:g}_{suffix}", values)
    return table


def cost_sentences(run: RunData) -> list[str]:
    """Describe the unchanged model's lowest latency and highest throughput in each mode."""
    results(run)  # stops the notebook if no case has a time
    sentences = []
    for mode, rows in with_tails(run).query("status == 'ok'").groupby("mode", sort=False):
        quickest = rows.loc[rows["mean_s"].idxmin()]
        case, time = case_in_words(quickest, run.is_on_gpu), with_interval(quickest, "mean_s")
        sentences.append(f"At {case}, {mode} with the unchanged model takes {time}.")
        sentences += _tails(quickest, case)

        first, *tied = claims.highest(rows, rows["items_per_s"])
        best = rows.loc[first]
        text = (
            f"In the run over all batch sizes, the unchanged model's highest {mode} throughput is "
            f"{throughput(best, best['item_name'])}, at {case_in_words(best, run.is_on_gpu)}"
        )
        if pd.notna(best["peak_bytes"]):
            text += f". That needs {units.size(total_bytes(best))} of memory"
        if tied:
            text += ". At least one other setting reaches this throughput within the timing noise"
        sentences.append(f"{text}.")
    return sentences


def total_bytes(rows: pd.DataFrame | pd.Series) -> pd.Series:
    return rows["peak_bytes"] + rows.get("held_bytes", 0)


def case_in_words(row: pd.Series, on_gpu: bool) -> str:
    threads = "" if on_gpu else f" on {units.counted(row['threads'], 'thread')}"
    return f"batch {row['batch']}{threads}"


def _tails(row: pd.Series, case: str) -> list[str]:
    known = [f"p{percent}" for percent in _PERCENTILES if pd.notna(row[f"p{percent}_s"])]
    if not known:
        return []
    tails = units.listed(f"a {name} latency of {with_interval(row, f'{name}_s')}" for name in known)
    return [f"At {case}, {row['mode']} with the unchanged model has {tails}."]
