"""Each phase of a call gets its own interval and speed-up, by the method of the whole call."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import median

from benchlib.timing.analysis import caveats, stats
from benchlib.timing.spec.records import Trial

Trials = Mapping[int, Trial]  # by round


@dataclass
class PhaseResult:
    """A field's column is the phase's name and the field's, as in `forward_low_s`."""

    s: float
    low_s: float | None
    high_s: float | None
    speedup: float | None = None
    speedup_low: float | None = None
    speedup_high: float | None = None
    verdict: stats.Verdict | None = None


def phase_times(trials: list[Trial]) -> dict[str, PhaseResult]:
    results = {}
    for name in trials[0].phases:
        time = stats.mean_over_rounds([median(t.phases[name]) for t in trials if name in t.phases])
        results[name] = PhaseResult(time.value, time.low, time.high)
    return results


def add_speedup(phase: PhaseResult, name: str, baseline: Trials, candidate: Trials) -> None:
    """A phase that the baseline lacks gets none."""
    old, new = _only(name, baseline), _only(name, candidate)
    if ratio := stats.speedup(old, new):
        phase.speedup, phase.speedup_low, phase.speedup_high = ratio.value, ratio.low, ratio.high
        phase.verdict = stats.verdict(ratio)
        if caveats.contradiction(phase.verdict, ratio.value, old, new):
            phase.verdict = "inconclusive"


def _only(name: str, trials: Trials) -> dict[int, Trial]:
    """The trials as if their calls had only this phase."""
    return {n: replace(t, seconds=t.phases[name]) for n, t in trials.items() if name in t.phases}
