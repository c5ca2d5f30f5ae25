"""What the model notebook says about latency, throughput and memory."""

import numpy as np
import pandas as pd

from benchlib.machine.quotas import default_threads, usable_cores
from benchlib.report import claims, units
from benchlib.report.phrases import throughput, with_interval
from benchlib.report.sections import results
from benchlib.results.run_data import RunData
from benchlib.results.stats.tails import tail

_PERCENTILES = (95, 99)


def usual_threads(device: str) -> list[int]:
    """The thread counts to measure by default: all usable cores, and on a CPU also one."""
    most = default_threads(usable_cores())
    return [most, 1] if device == "cpu" and most > 1 else [most]


def time_of(results: pd.DataFrame, mode: str, batch: int) -> float:
    """The quickest time of that case, or 0 if it has none."""
    times = results["mean_s"][(results["mode"] == mode) & (results["batch"] == batch)]
    return float(times.min()) if len(times) else 0.0


def with_tails(run: RunData) -> pd.DataFrame:
    """The run's table, with `p95_s`, `p99_s` and their intervals where there are enough calls."""
    table = run.table()
    trials = [
        list(run.history.good_trials(case).values()) if status == "ok" else []
        for case, status in enumerate(table["status"])
    ]
    for percent in _PERCENTILES:
        estimates = [tail(some, percent / 100) for some in trials]
        for suffix, field in (("s", "value"), ("low_s", "low"), ("high_s", "high")):
            values = [getattr(estimate, field, np.nan) for estimate in estimates]
            table.insert(table.columns.get_loc("std_s"), f"p{percent}_{suffix}", values)
    return table


def best_within(
    rows: pd.DataFrame, latency_s: float | None, memory: int | None
) -> pd.Series | None:
    """The row with the best throughput in budget.

    Latency is the upper end of the interval of p95, or with too few calls, of the mean.
    """
    if latency_s is not None:
        latency = rows["p95_high_s"].fillna(rows["high_s"]).fillna(rows["mean_s"])
        rows = rows[latency <= latency_s]
    if memory is not None:
        rows = rows[_total_bytes(rows) <= memory]
    return None if rows.empty else rows.loc[rows["items_per_s"].idxmax()]


def cost_sentences(run: RunData, latency_s: float | None, memory: int | None) -> list[str]:
    """For each mode: its lowest latency, and its best throughput within the budgets."""
    results(run)  # stops the notebook if no case has a time
    budgets = [units.duration(latency_s, trim=True)] if latency_s else []
    budgets += [units.size(memory, trim=True)] if memory else []
    within = f" within {' and '.join(budgets)}" if budgets else ""
    sentences = []
    for mode, rows in with_tails(run).query("status == 'ok'").groupby("mode", sort=False):
        first, *tied = claims.highest(rows, 1 / rows["mean_s"])
        quickest, rank = (
            rows.loc[first],
            "among its quickest cases" if tied else "its quickest case",
        )
        case, time = _case(quickest, run), with_interval(quickest, "mean_s")
        sentences.append(f"Unchanged, {mode} takes {time} at {case}, which is {rank}.")
        sentences += _tails(quickest, case)
        if (best := best_within(rows, latency_s, memory)) is None:
            sentences.append(f"No measured case of {mode} is known to fit{within}.")
            continue
        rate = throughput(best, best["item_name"])
        size = f", with a peak memory of {units.size(_total_bytes(best))}"
        size *= bool(pd.notna(best["peak_bytes"]))
        slower = rows[rows["items_per_s"] <= best["items_per_s"]]
        is_clear = len(claims.highest(slower, slower["items_per_s"])) == 1
        which = "The best throughput" if is_clear else "One of the best throughputs"
        sentences.append(
            f"{which} of {mode}{within} was at {_case(best, run)}: "
            f"{rate}, in {units.duration(best['mean_s'])} a call{size}."
        )
    return sentences


def _total_bytes(rows: pd.DataFrame | pd.Series) -> pd.Series:
    return rows["peak_bytes"] + rows.get("held_bytes", 0)


def _case(row: pd.Series, run: RunData) -> str:
    threads = "" if run.is_on_gpu else f" on {units.counted(row['threads'], 'thread')}"
    return f"batch {row['batch']}{threads}"


def _tails(row: pd.Series, case: str) -> list[str]:
    known = [f"p{percent}" for percent in _PERCENTILES if pd.notna(row[f"p{percent}_s"])]
    tails = units.listed(f"a {name} of {with_interval(row, f'{name}_s')}" for name in known)
    return [f"Unchanged, single calls of {row['mode']} at {case} have {tails}."] * bool(known)
