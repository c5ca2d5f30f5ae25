"""Computes the result of each case from a run's records. A result is one row of the table."""

import math
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from benchlib.timing.analysis import caveats, gpu, phases, roofline, slow_calls, stats
from benchlib.timing.analysis.gpu import GpuFigures
from benchlib.timing.analysis.phases import PhaseResult
from benchlib.timing.analysis.precision import is_within
from benchlib.timing.spec.cases import Case, group_variants
from benchlib.timing.spec.environments import ENVIRONMENT_AXIS
from benchlib.timing.spec.manifest import Manifest, StoredSettings
from benchlib.timing.spec.records import Ceilings, Pilot, Trial
from benchlib.timing.store.history import CaseStatus, History

# If the ends of its interval differ by more than this factor, a time says little.
_WIDE_INTERVAL_FACTOR = 1.5
WIDE_INTERVAL_WARNING = (
    "The rounds disagree widely on this time. Raise rounds, or quieten the machine."
)
_UNSETTLED = "The time never settled"


@dataclass(kw_only=True)
class CaseResult:
    """What is known of one case. None means unknown. docs/runs.md explains each column."""

    # These two become one column for each of their keys.
    axes: Case
    details: dict[str, Any] = field(default_factory=dict)
    # The table adds the columns of these three, unless the user has such names.
    phases: dict[str, PhaseResult] = field(default_factory=dict)
    gpu: GpuFigures | None = None
    item_name: str | None = None

    status: CaseStatus
    reason: str = ""
    traceback: str = ""
    warnings: list[str] = field(default_factory=list)
    rounds: int = 0
    apart: str | None = None

    median_s: float | None = None
    low_s: float | None = None
    high_s: float | None = None
    mean_s: float | None = None
    std_s: float | None = None
    first_call_s: float | None = None
    page_faults: float | None = None

    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: stats.Verdict | None = None
    max_error: float | None = None
    relative_error: float | None = None

    flops: float | None = None
    bytes: float | None = None
    items: float | None = None
    traffic: float | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    items_per_s: float | None = None
    limit_share: float | None = None
    bound: roofline.Bound | None = None

    peak_bytes: int | None = None
    held_bytes: int | None = None

    compile_s: float | None = None
    graphs: int | None = None
    graph_breaks: int | None = None
    break_even_calls: int | None = None

    def as_row(self) -> dict[str, Any]:
        """The known values by column name, for pandas."""
        known = {name: value for name, value in vars(self).items() if value is not None}
        for name in ("details", "axes", "phases", "gpu", "item_name"):
            known.pop(name, None)
        times = {f"{name}_s": phase.s for name, phase in self.phases.items()}
        return self.details | self.axes | known | times | {"warnings": " ".join(self.warnings)}


def case_results(manifest: Manifest, history: History, baseline: Any = None) -> list[CaseResult]:
    """A result for each case. `baseline` is a value of the compared axis; by default its first."""
    cases, settings = manifest["cases"], manifest["settings"]
    results = [_single_result(history, case, axes) for case, axes in enumerate(cases)]
    for case, result in enumerate(results):
        if result.status == "ok" and history.pilots[case].gpu_use:
            _add_gpu_figures(result, history, case, _is_on_device_clock(settings))

    ceilings = roofline.best_ceilings(history.ceilings)
    for case, result in enumerate(results):
        if ceilings and result.status == "ok":
            threads: Any = result.axes.get("threads", settings["threads"])
            _add_roofline(result, history.pilots[case], ceilings.get(int(threads)))

    if axis := settings["compare"]:
        for group in group_variants(cases, axis):
            named = [case for case in group if baseline is None or cases[case][axis] == baseline]
            if named:
                _compare_group(results, group, named[0], history, settings)
                _drop_shared_trend(results, group, named[0], history)
                _warn_of_same_code(results, group, named[0], history, manifest.get("own_code", []))

    for result in results:
        if result.status == "ok":
            _warn_if_imprecise(result, settings.get("precision"))
            result.warnings = list(dict.fromkeys([*result.warnings, *manifest["warnings"]]))
    return results


def _single_result(history: History, case: int, axes: Case) -> CaseResult:
    """All that can be said of a case without looking at any other."""
    pilot, trials = history.pilots.get(case), list(history.good_trials(case).values())
    if pilot is None or history.status(case) == "pending":
        reason = "The run stopped before this case was timed."
        return CaseResult(axes=axes, status="pending", reason=reason, rounds=len(trials))
    latest = history.latest[case]
    result = CaseResult(
        axes=axes,
        details=pilot.details,
        status=latest.status,
        reason=latest.reason,
        traceback=latest.traceback,
        rounds=len(trials),
        max_error=pilot.max_error,
        relative_error=pilot.relative_error,
    )
    if result.status == "ok":
        result.apart = history.rounds(case)[-1].apart
        _add_times(result, trials)
        result.warnings = _timing_warnings(result, pilot, trials)
        assert result.mean_s is not None and result.median_s is not None
        if result.mean_s > result.median_s and slow_calls.has_slow_calls(trials):
            cost_s = result.mean_s
            result.warnings.append(
                f"Rare slow calls make the mean {caveats.duration(result.mean_s)}, while the "
                f"median is {caveats.duration(result.median_s)}."
            )
        else:
            cost_s = result.median_s
        _add_pilot_figures(result, pilot, cost_s)
    return result


def _add_times(result: CaseResult, trials: list[Trial]) -> None:
    time = stats.mean_over_rounds([median(trial.seconds) for trial in trials])
    result.median_s, result.low_s, result.high_s = time.value, time.low, time.high
    result.phases = phases.phase_times(trials)

    samples = [seconds for trial in trials for seconds in trial.seconds]
    result.mean_s = mean = fmean(samples)
    if len(samples) > 1:
        # statistics.stdev computes with exact fractions, which is too slow for a large run.
        result.std_s = math.sqrt(sum((s - mean) ** 2 for s in samples) / (len(samples) - 1))
    result.first_call_s = _median_of_known([trial.first_call_s for trial in trials])
    result.page_faults = _median_of_known([trial.page_faults for trial in trials])


def _median_of_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _add_pilot_figures(result: CaseResult, pilot: Pilot, cost_s: float) -> None:
    def rate(amount: float | None) -> float | None:
        return None if amount is None else amount / cost_s

    result.flops, result.flops_per_s = pilot.flops, rate(pilot.flops)
    result.bytes, result.bytes_per_s = pilot.bytes, rate(pilot.bytes)
    result.items, result.items_per_s = pilot.items, rate(pilot.items)
    result.traffic, result.item_name = pilot.traffic, pilot.item_name
    result.peak_bytes, result.held_bytes = pilot.peak_bytes, pilot.held_bytes
    result.compile_s = pilot.compile_s
    result.graphs, result.graph_breaks = pilot.graphs, pilot.graph_breaks


def _timing_warnings(result: CaseResult, pilot: Pilot, trials: list[Trial]) -> list[str]:
    warnings = [*pilot.warnings, *(warning for trial in trials for warning in trial.warnings)]
    if trend := pilot.trend or stats.trend(trials):
        warnings.append(
            f"{_UNSETTLED}: it kept {'rising' if trend > 0 else 'falling'}. "
            "Reset what calls change, or raise seconds."
        )
    if result.low_s is None or result.high_s is None:
        warnings.append("One round gives no interval. Raise rounds.")
    elif result.high_s > result.low_s * _WIDE_INTERVAL_FACTOR:
        warnings.append(WIDE_INTERVAL_WARNING)
    return warnings


def _is_on_device_clock(settings: StoredSettings) -> bool:
    return settings.get("clock") == "device"


def _add_gpu_figures(result: CaseResult, history: History, case: int, on_device: bool) -> None:
    pilot, trials = history.pilots[case], history.good_trials(case)
    rounds = [stored for stored in history.rounds(case) if stored.number in trials]
    result.gpu = gpu.figures(pilot, list(trials.values()), rounds, on_device)
    result.warnings += gpu.warnings(pilot, list(trials.values()), result.gpu, on_device)


def _add_roofline(result: CaseResult, pilot: Pilot, ceilings: Ceilings | None) -> None:
    if ceilings is None or result.median_s is None:
        return
    if position := roofline.position(pilot, result.median_s, ceilings):
        result.limit_share, result.bound = position
        if warning := roofline.warning(position):
            result.warnings.append(warning)


def _compare_group(
    results: list[CaseResult],
    group: list[int],
    baseline: int,
    history: History,
    settings: StoredSettings,
) -> None:
    """Adds the speed-up over the baseline to each other variant of a group."""
    if len(group) > 1 and results[baseline].status == "ok":
        results[baseline].speedup = 1.0
        for phase in results[baseline].phases.values():
            phase.speedup = 1.0
    pilots = [history.pilots[case] for case in group if case in history.pilots]
    for case in group:
        result = results[case]
        if result.status == "ok":
            result.warnings += caveats.restored_inputs(
                history.pilots.get(baseline, pilots[0]), pilots
            )
            result.warnings += caveats.faster_on_repeats(history.pilots[case], pilots)
        if case == baseline:
            continue
        if result.status in ("ok", "mismatch") and results[baseline].status == "ok":
            result.warnings += caveats.one_sided_change(
                history.pilots[case], history.pilots[baseline]
            )
        if result.status == "mismatch":
            result.verdict = "mismatch"
        if result.status != "ok":
            continue
        ratio = _checked_speedup(history, baseline, case, settings["check"])
        if ratio is None:
            result.warnings.append(
                "There is no speed-up: the baseline has no result to set it against."
            )
            continue
        result.speedup, result.speedup_low, result.speedup_high = ratio.value, ratio.low, ratio.high
        result.verdict = stats.verdict(ratio)
        trials = history.good_trials(baseline), history.good_trials(case)
        if reason := caveats.contradiction(result.verdict, ratio.value, *trials):
            result.verdict = "inconclusive"
            result.warnings.append(reason)
        of_times = (results[baseline].median_s or 0) / (result.median_s or 1)
        both = [trial for side in trials for trial in side.values()]
        result.warnings += caveats.other_ratio(ratio, of_times, both)
        for name, phase in result.phases.items():
            phases.add_speedup(phase, name, *trials)
        result.warnings += _other_causes(results, history, baseline, case, settings.get("threads"))
        if any(side.gpu and side.gpu.bound_by == "host" for side in (result, results[baseline])):
            result.warnings += gpu.other_clock(*trials, _is_on_device_clock(settings))
        _drop_idle_warning(result, results[baseline], ratio)
        result.break_even_calls = _break_even_calls(result, results[baseline])
        if not settings["check"]:
            result.warnings.append("The outputs were not checked.")


def _drop_idle_warning(result: CaseResult, baseline: CaseResult, ratio: stats.Estimate) -> None:
    """Two times can vary together while their ratio, which is what is read, stays sharp."""
    is_wide = ratio.low is None or (ratio.high or 0) > ratio.low * _WIDE_INTERVAL_FACTOR
    is_unclear = result.verdict == "inconclusive" and is_wide
    for side in [baseline] if is_unclear else [baseline, result]:
        side.warnings = [text for text in side.warnings if text != WIDE_INTERVAL_WARNING]


def _drop_shared_trend(
    results: list[CaseResult], group: list[int], baseline: int, history: History
) -> None:
    """Rounds that warm up alike on all sides leave the speed-ups alone. A pilot's trend stays."""
    warned = [c for c in group if any(w.startswith(_UNSETTLED) for w in results[c].warnings)]
    compared = [case for case in group if results[case].verdict and results[case].speedup]
    if not (warned and compared):
        return
    trials = history.good_trials
    if all(stats.speedup_trend(trials(baseline), trials(case)) == 0 for case in compared):
        for case in warned:
            if not history.pilots[case].trend:
                kept = [text for text in results[case].warnings if not text.startswith(_UNSETTLED)]
                results[case].warnings = kept


def _warn_of_same_code(
    results: list[CaseResult], group: list[int], baseline: int, history: History, meant: list[str]
) -> None:
    """`meant` are the environments that should run other code than the rest."""
    for case in group:
        pair = (case, baseline)
        is_meant = any(results[c].axes.get(ENVIRONMENT_AXIS) in meant for c in pair)
        if is_meant and case != baseline and all(results[c].status == "ok" for c in pair):
            results[case].warnings += caveats.same_code(*(history.pilots[c] for c in pair))


def _other_causes(
    results: list[CaseResult], history: History, baseline: int, case: int, threads: int | None
) -> list[str]:
    """Warnings that a clear difference may have another cause than better code."""
    speedup, baseline_s = results[case].speedup, results[baseline].median_s
    if results[case].verdict not in ("faster", "slower") or speedup is None or baseline_s is None:
        return []
    faster, slower = (case, baseline) if speedup > 1 else (baseline, case)
    pilots = history.pilots[faster], history.pilots[slower]
    allowed: Any = results[faster].axes.get("threads", threads or 1)
    saved_s = abs(baseline_s * (1 - 1 / speedup))
    return [
        *caveats.old_result(*pilots, max(speedup, 1 / speedup)),
        *caveats.unequal_terms(*pilots, int(allowed)),
        *caveats.page_faults(results[slower].page_faults, results[faster].page_faults, saved_s),
    ]


def _checked_speedup(
    history: History, baseline: int, case: int, check: bool
) -> stats.Estimate | None:
    """None unless the baseline has a time, and both outputs were compared with the same one."""
    if history.status(baseline) != "ok":
        return None
    references = {history.pilots[c].reference for c in (case, baseline) if c in history.pilots}
    if check and (None in references or len(references) > 1):
        return None
    return stats.speedup(history.good_trials(baseline), history.good_trials(case))


def _break_even_calls(result: CaseResult, baseline: CaseResult) -> int | None:
    """The number of calls that repays compiling. Only a variant that is clearly faster has one."""
    if result.verdict != "faster" or result.compile_s is None:
        return None
    assert baseline.median_s is not None and result.speedup is not None
    saved_s = baseline.median_s * (1 - 1 / result.speedup)
    return math.ceil(result.compile_s / saved_s)


def _warn_if_imprecise(result: CaseResult, precision: float | None) -> None:
    is_baseline = result.speedup is not None and result.verdict is None
    if not precision or is_baseline:
        return
    if result.verdict is None:
        is_precise = is_within(result.low_s, result.high_s, precision)
    else:
        is_precise = is_within(result.speedup_low, result.speedup_high, precision)
    if not is_precise:
        result.warnings.append(
            f"The interval is wider than the precision of {100 * precision:g}%. Raise rounds."
        )
