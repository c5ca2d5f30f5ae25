"""One row of results for each case."""

import math
from statistics import fmean, median
from typing import Any

from benchlib.analysis import limits, stats
from benchlib.analysis.precision import is_within
from benchlib.spec.cases import groups
from benchlib.spec.records import Pilot, Trial
from benchlib.store import History, Manifest

Row = dict[str, Any]

_WIDE = 1.5  # an interval whose ends differ by more than this factor earns a warning
WIDE_TIME = "The rounds disagree widely on this time. Raise rounds, or quieten the machine."
_DRIFT = "The time never settled: it kept {}. Reset what calls change, or raise seconds."


def rows(manifest: Manifest, history: History, baseline_name: Any = None) -> list[Row]:
    """`baseline_name` picks another value of the compared axis than the first."""
    cases, compare = manifest["cases"], manifest["settings"]["compare"]
    result = [_case_row(history, index, axes) for index, axes in enumerate(cases)]
    _add_limits(result, history, manifest["settings"]["threads"])
    for group in groups(cases, compare) if compare else ():
        baseline, *others = sorted(
            group,
            key=lambda case: baseline_name is not None and cases[case][compare] != baseline_name,
        )
        for index in others:
            _add_comparison(result[index], index, baseline, history, manifest["settings"]["check"])
            _add_break_even(result[index], result[baseline])
        if others and result[baseline]["status"] == "ok":
            result[baseline]["speedup"] = 1.0
    for row in result:
        _add_shortfall(row, manifest["settings"].get("precision"))
        notes = row["warnings"] + (manifest["warnings"] if row["status"] == "ok" else [])
        row["warning_list"] = list(dict.fromkeys(notes))
        row["warnings"] = " ".join(row["warning_list"])
    return result


def _case_row(history: History, case: int, axes: Row) -> Row:
    pilot, latest = history.pilots.get(case), history.latest.get(case)
    trials = list(history.good_trials(case).values())
    row: Row = {**axes, "warnings": [], "rounds": len(trials), "traceback": ""}
    if pilot is None or latest is None or (latest.status == "ok" and not trials):
        return row | {"status": "pending", "reason": "The run stopped before this case was timed."}
    row = pilot.details | row
    row |= {"status": latest.status, "reason": latest.reason, "traceback": latest.traceback}
    row |= {"max_error": pilot.max_error, "relative_error": pilot.relative_error}
    if latest.status == "ok":
        row |= _times(trials) | {"peak_bytes": pilot.peak_bytes, "held_bytes": pilot.held_bytes}
        for name in ("flops", "bytes", "items"):
            if (amount := getattr(pilot, name)) is not None:
                row |= {name: amount, f"{name}_per_s": amount / row["median_s"]}
        row |= {n: getattr(pilot, n) for n in ("traffic", "compile_s", "graphs", "graph_breaks")}
        row["apart"] = history.rounds(case)[-1].apart
        row["warnings"] = _warnings(row, pilot, trials)
    return row


def _times(trials: list[Trial]) -> Row:
    time = stats.over_rounds([median(trial.seconds) for trial in trials])
    samples = [seconds for trial in trials for seconds in trial.seconds]
    mean = fmean(samples)
    squares = sum((seconds - mean) ** 2 for seconds in samples)
    faults = [trial.page_faults for trial in trials if trial.page_faults is not None]
    firsts = [trial.first_call_s for trial in trials if trial.first_call_s is not None]
    row = {
        "median_s": time.value,
        "low_s": time.low,
        "high_s": time.high,
        "mean_s": mean,
        "std_s": math.sqrt(squares / (len(samples) - 1)) if len(samples) > 1 else None,
        "first_call_s": median(firsts) if firsts else None,
        "page_faults": median(faults) if faults else None,
    }
    for name in trials[0].phases:
        medians = [median(trial.phases[name]) for trial in trials if name in trial.phases]
        row[f"{name}_s"] = stats.over_rounds(medians).value
    return row


def _warnings(row: Row, pilot: Pilot, trials: list[Trial]) -> list[str]:
    found = [*pilot.warnings, *(warning for trial in trials for warning in trial.warnings)]
    if direction := pilot.drift or stats.trend(trials):
        found.append(_DRIFT.format("rising" if direction > 0 else "falling"))
    if row["low_s"] is None:
        found.append("One round gives no interval. Raise rounds.")
    elif row["high_s"] > row["low_s"] * _WIDE:
        found.append(WIDE_TIME)
    return found


def _add_comparison(row: Row, case: int, baseline: int, history: History, check: bool) -> None:
    if row["status"] == "mismatch":
        row["verdict"] = "mismatch"
    if row["status"] != "ok":
        return
    reference = history.latest.get(baseline)
    ratio = stats.speedup(history.good_trials(baseline), history.good_trials(case))
    held_to = {history.pilots[c].reference for c in (case, baseline) if c in history.pilots}
    unchecked = check and (None in held_to or len(held_to) > 1)
    if reference is None or reference.status != "ok" or ratio is None or unchecked:
        row["warnings"].append(
            "There is no speed-up: the baseline has no result to set it against."
        )
        return
    row |= {"speedup": ratio.value, "speedup_low": ratio.low, "speedup_high": ratio.high}
    row["verdict"] = stats.verdict(ratio)
    if not check:
        row["warnings"].append("The outputs were not checked.")


def _add_shortfall(row: Row, precision: float | None) -> None:
    if not precision or row["status"] != "ok" or (row.get("speedup") and "verdict" not in row):
        return
    ends = ("speedup_low", "speedup_high") if "verdict" in row else ("low_s", "high_s")
    if not is_within(row[ends[0]], row[ends[1]], precision):
        row["warnings"].append(
            f"The interval is wider than the precision of {100 * precision:g}%. Raise rounds."
        )


def _add_break_even(row: Row, baseline: Row) -> None:
    """Missing unless it is clearly faster: otherwise no number of calls repays compiling."""
    if row.get("verdict") == "faster" and row["compile_s"] is not None:
        saved_s = baseline["median_s"] * (1 - 1 / row["speedup"])
        row["break_even_calls"] = math.ceil(row["compile_s"] / saved_s)


def _add_limits(result: list[Row], history: History, threads: int) -> None:
    best = limits.best_ceilings(history.ceilings)
    for case, row in enumerate(result if best else ()):
        if row["status"] == "ok" and (ceilings := best.get(int(row.get("threads", threads)))):
            row |= limits.against_limits(history.pilots[case], row["median_s"], ceilings)
            if row.get("limit_share", 0) > limits.ABOVE:
                row["warnings"].append(limits.excess_warning(row["bound"]))
