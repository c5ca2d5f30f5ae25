"""Computes the result of each case from a run's records."""

import math
from statistics import geometric_mean, median
from typing import Any

from benchlib.results import gpu, inputs, notes, roofline
from benchlib.results.manifest import Manifest, thread_count
from benchlib.results.records import Pilot
from benchlib.results.row import CaseResult, PhaseResult
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import Trials, costs
from benchlib.results.stats.verdicts import verdict
from benchlib.results.store.history import History
from benchlib.spec.cases import Case, group_variants


def case_results(manifest: Manifest, history: History, baseline: Any = None) -> list[CaseResult]:
    """Return the result of each case.

    `baseline` is the value of the compared axis that speed-ups refer to. By default, it is the
    first.
    """
    cases, settings = manifest["cases"], manifest["settings"]
    results = [_outcome(history, case, axes) for case, axes in enumerate(cases)]
    ceilings = roofline.best_ceilings(history.ceilings)
    axis = settings["compare"]
    for group in group_variants(cases, axis):
        timed = {case: history.good_trials(case) for case in group if results[case].status == "ok"}
        for case, trials in timed.items():
            result, pilot = results[case], history.pilots[case]
            _add_times(result, trials)
            _add_pilot_figures(result, pilot)
            result.inputs = inputs.count_inputs(pilot, trials)
            if pilot.inputs and pilot.compilation.graphs:
                later = (trial.inputs.recompilations for trial in trials.values() if trial.inputs)
                result.recompilations = max([pilot.compilation.recompilations, *later])
            if pilot.gpu.use:
                rounds = [stored for stored in history.rounds(case) if stored.number in trials]
                result.gpu = gpu.figures(pilot, trials, rounds, gpu.is_on_device(settings))
            own_ceilings = ceilings.get(thread_count(result.axes, settings))
            if own_ceilings and result.mean_s:
                position = roofline.position(pilot, result.mean_s, own_ceilings)
                result.limit_share, result.bound = position or (None, None)

        baselines = group
        if axis and baseline is not None:
            baselines = [case for case in group if cases[case][axis] == baseline]
        if len(group) > 1 and baselines:
            _compare_group(results, group, baselines[0], history, settings["check"])
        notes.add_notes({case: results[case] for case in group}, manifest, history)
    return results


def _outcome(history: History, case: int, axes: Case) -> CaseResult:
    """Return a result that has the case's status, but no times yet."""
    pilot = history.pilots.get(case)
    rounds = len(history.good_trials(case))
    if pilot is None or history.status(case) == "pending":
        reason = "The run stopped before this case was timed."
        return CaseResult(axes=axes, status="pending", reason=reason, rounds=rounds)
    latest = history.latest[case]
    return CaseResult(
        axes=axes,
        details=pilot.details,
        status=latest.status,
        reason=latest.reason,
        traceback=latest.traceback,
        is_absent=pilot.is_absent,
        rounds=rounds,
        apart=history.rounds(case)[-1].apart if latest.status == "ok" else None,
        max_error=pilot.check.max_error,
        relative_error=pilot.check.relative_error,
    )


def _add_times(result: CaseResult, trials: Trials) -> None:
    result.costs = costs(trials)
    time = estimate.time(result.costs).estimate()
    result.mean_s, result.low_s, result.high_s = time.value, time.low, time.high
    for name in trials[min(result.costs)].phases:
        phase = estimate.time(costs(trials, [name])).estimate()
        result.phases[name] = PhaseResult(phase.value, phase.low, phase.high)

    used = [trials[number] for number in result.costs]
    by_round = [trial.counted(trial.seconds) for trial in used]
    result.median_s = geometric_mean(map(median, by_round))
    if (count := sum(map(len, by_round))) > 1:
        # statistics.stdev computes with exact fractions, which is too slow for a large run.
        squares = sum((seconds - time.value) ** 2 for samples in by_round for seconds in samples)
        result.std_s = math.sqrt(squares / (count - 1))
    result.calls = sum(trial.loops * len(trial.counted(trial.turns)) for trial in used)
    result.first_call_s = _median_of_known([trial.first_call_s for trial in trials.values()])
    result.page_faults = _median_of_known([trial.page_faults for trial in trials.values()])


def _median_of_known(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _add_pilot_figures(result: CaseResult, pilot: Pilot) -> None:
    def rate(amount: float | None) -> float | None:
        return None if amount is None or result.mean_s is None else amount / result.mean_s

    work, compilation = pilot.work, pilot.compilation
    result.flops, result.flops_per_s = work.flops, rate(work.flops)
    result.bytes, result.bytes_per_s = work.bytes, rate(work.bytes)
    result.items, result.items_per_s = work.items, rate(work.items)
    result.traffic, result.item_name = work.traffic, work.item_name
    result.peak_bytes, result.held_bytes = pilot.memory.peak_bytes, pilot.memory.held_bytes
    result.saved_bytes = pilot.memory.saved_bytes
    if pilot.check.reference != pilot.case:
        result.gradients = pilot.check.gradients or None
    result.compile_s = compilation.seconds
    result.graphs, result.graph_breaks = compilation.graphs, compilation.graph_breaks


def _compare_group(
    results: list[CaseResult], group: list[int], baseline: int, history: History, check: bool
) -> None:
    """Add the speed-up over the baseline to each other variant of a group."""
    old = results[baseline]
    if old.status == "ok":
        old.speedup = 1.0
        for phase in old.phases.values():
            phase.speedup = 1.0
    for case in set(group) - {baseline}:
        new = results[case]
        new.baseline = baseline
        if new.status == "mismatch":
            new.verdict = "mismatch"
        if new.status != "ok" or old.status != "ok":
            continue
        references = {history.pilots[side].check.reference for side in (baseline, case)}
        if check and (None in references or len(references) > 1):
            continue  # their outputs were not checked against the same reference
        if any(history.pilots[side].check.is_undecided for side in (baseline, case)):
            new.verdict = "inconclusive"
            new.is_undecided = True
            continue
        ratio = estimate.speedup(old.costs, new.costs)
        if ratio and _may_be_won_by_a_cache(history, baseline, case, ratio.value):
            new.verdict = "inconclusive"
            new.may_be_cached = True
            continue
        _set_speedup(new, ratio)
        new.has_fixed_luck = estimate.differ_in_fixed_memory(old.costs, new.costs)
        for name, phase in new.phases.items():
            both = (costs(history.good_trials(side), [name]) for side in (baseline, case))
            _set_speedup(phase, estimate.speedup(*both))
        new.break_even_calls = _break_even_calls(new, old)


def _may_be_won_by_a_cache(history: History, baseline: int, case: int, speedup: float) -> bool:
    if any(inputs.has_filled_its_cache(history.pilots[side]) for side in (baseline, case)):
        return True
    winner, loser = (case, baseline) if speedup > 1 else (baseline, case)
    records = history.pilots[winner], history.good_trials(winner)
    return inputs.may_be_won_by_a_cache(records, history.pilots[loser], max(speedup, 1 / speedup))


def _set_speedup(figures: CaseResult | PhaseResult, ratio: estimate.Ratio | None) -> None:
    if ratio is not None:
        speedup = ratio.estimate()
        figures.speedup = speedup.value
        figures.verdict = verdict(speedup)
        figures.speedup_low, figures.speedup_high = speedup.low, speedup.high


def _break_even_calls(result: CaseResult, baseline: CaseResult) -> int | None:
    """Return the number of calls after which a faster variant has repaid its compile time."""
    if result.verdict != "faster" or result.compile_s is None:
        return None
    assert baseline.mean_s is not None and result.speedup is not None
    saved_s = baseline.mean_s * (1 - 1 / result.speedup)
    return math.ceil(max(0.0, result.compile_s - (baseline.compile_s or 0)) / saved_s)
