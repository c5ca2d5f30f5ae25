"""The gate within one run: is each variant shown to be at most a margin slower than its baseline?

Each case's slowdown gets two one-sided bounds, from the trimmed mean of its turns:

    within    the upper bound is below the margin
    slower    the lower bound is above it
    unjudged  otherwise

A run passes only if every case does, so the number of cases needs no correction: one slow case
slips through no more often than it would alone.

With the setting `margin`, rounds are added until the bounds decide. Each look is another chance of
being wrong, so looks get rarer as the rounds go on, and only far stricter bounds end a run early.
The judgement itself can then keep its usual bounds, as in the Haybittle–Peto rule. A change right
at the margin passes in under 5% of runs, which `tests/test_margin.py` simulates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from benchlib.timing.analysis import pairing, slow_calls, stats
from benchlib.timing.analysis.case_results import CaseResult
from benchlib.timing.spec.cases import group_variants
from benchlib.timing.spec.manifest import Manifest
from benchlib.timing.spec.records import FAILURES, Trial
from benchlib.timing.store import History

Outcome = Literal["slower", "mismatch", "newly failing", "unjudged", "within"]  # by urgency

# The numbers of rounds after which the bounds are looked at. Each order of set-ups has half.
LOOKS = (8, 12, 18, 26, 38, 56, 84, 126, 190, 284, 426, 640)
# The chance that a bound lies on the wrong side of the truth: at each look, and in the judgement.
LOOK_MISS_RATE = 0.003
MISS_RATE = 0.025


@dataclass(frozen=True)
class Judgement:
    case: int
    outcome: Outcome
    slowdown: stats.Estimate | None = None  # the variant's time over the baseline's
    reason: str = ""  # if there is no slowdown to go by
    by_means: bool = False


def decide(slowdown: stats.Estimate, margin: float) -> Outcome:
    if slowdown.high is not None and slowdown.high <= 1 + margin:
        return "within"
    return "slower" if slowdown.low is not None and slowdown.low > 1 + margin else "unjudged"


def judge_times(
    baseline: Mapping[int, Trial], trials: Mapping[int, Trial], margin: float, miss_rate: float
) -> Judgement:
    """Rare slow calls can hide from the medians. With those, the means have to pass as well."""
    pairs = [
        (baseline[number], trials[number]) for number in sorted(baseline.keys() & trials.keys())
    ]
    case = pairs[0][1].case
    speedups = pairing.calm_speedups(pairs)
    if len(speedups) <= len(pairs) / 2:
        speedups = [pairing.turn_speedups(*pair) for pair in pairs]
    slowdowns = [[1 / speedup for speedup in of_round] for of_round in speedups]
    typical = stats.trimmed_mean_over_turns(slowdowns, miss_rate)
    outcome = decide(typical, margin)
    if outcome != "slower" and slow_calls.has_slow_calls([new for _, new in pairs]):
        ratios = [fmean(new.seconds) / fmean(old.seconds) for old, new in pairs]
        # These are not trimmed, since the slow calls may fall into only some of the rounds.
        of_means = stats.mean_over_rounds(ratios, miss_rate)
        if (by_means := decide(of_means, margin)) != "within":
            return Judgement(case, by_means, of_means, by_means=True)
    return Judgement(case, outcome, typical)


class MarginRule:
    """A stopping rule, which is satisfied when a variant is decided at one of the looks."""

    def __init__(self, margin: float) -> None:
        self._margin = margin

    def __call__(self, trials: Mapping[int, Trial], baseline: Mapping[int, Trial] | None) -> bool:
        if baseline is None:  # nothing can be decided, so a few rounds for its time are enough
            return len(trials) >= LOOKS[0]
        if len(trials.keys() & baseline.keys()) not in LOOKS:
            return False
        return judge_times(baseline, trials, self._margin, LOOK_MISS_RATE).outcome != "unjudged"


def judge_run(
    manifest: Manifest, history: History, results: Sequence[CaseResult], margin: float
) -> list[Judgement]:
    """One for each variant that is no baseline. A case that no side supports is left out."""
    settings, judgements = manifest["settings"], []
    for baseline, *others in group_variants(manifest["cases"], settings["compare"]):
        old = results[baseline]
        if not others:
            judgements.append(Judgement(baseline, "unjudged", reason="It has no baseline."))
        for case in others:
            new, cause = results[case], f"{results[case].status}: {results[case].reason}"
            if new.status == old.status == "unsupported":
                continue
            if new.status == "mismatch":
                judgement = Judgement(case, "mismatch", reason=new.reason)
            elif new.status in (*FAILURES, "unsupported") and old.status not in FAILURES:
                judgement = Judgement(case, "newly failing", reason=cause)
            elif new.status == "pending":
                judgement = Judgement(case, "unjudged", reason=new.reason)
            elif new.speedup is None:
                reason = f"The baseline has no time ({old.status}). {old.reason}".strip()
                judgement = Judgement(case, "unjudged", reason=reason)
            else:
                trials = history.good_trials(baseline), history.good_trials(case)
                judgement = judge_times(*trials, margin, MISS_RATE)
            judgements.append(judgement)
    return judgements
