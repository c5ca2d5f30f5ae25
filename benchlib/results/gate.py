"""Judges whether each variant in a run is shown to be at most a margin slower than its baseline.

The gate uses the same speed-ups and intervals as the table. It needs no correction for multiple
comparisons: a run passes only if every case passes, so a slow case is no more likely to pass among
many cases than alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from benchlib.results.manifest import Manifest
from benchlib.results.records import FAILURES
from benchlib.results.row import CaseResult
from benchlib.results.stats.estimate import Estimate
from benchlib.results.stats.verdicts import is_no_slower, verdict
from benchlib.spec.cases import group_variants

# From the most urgent to the least.
Outcome = Literal["slower", "mismatch", "newly failing", "unjudged", "new", "removed", "within"]
PASSING: tuple[Outcome, ...] = ("new", "removed", "within")


@dataclass(frozen=True)
class Judgement:
    case: int
    outcome: Outcome
    speedup: Estimate | None = None
    reason: str = ""  # given only if there is no speed-up


def judge_run(manifest: Manifest, results: Sequence[CaseResult], margin: float) -> list[Judgement]:
    """Judge each variant against its baseline. Cases that neither side supports are left out."""
    judgements = []
    for baseline, *others in group_variants(manifest["cases"], manifest["settings"]["compare"]):
        if not others:
            judgements.append(Judgement(baseline, "unjudged", reason="It has no baseline."))
        for case in others:
            is_unsupported = results[case].status == results[baseline].status == "unsupported"
            if results[case].is_absent or not is_unsupported:
                judgements.append(_judge(case, results[baseline], results[case], margin))
    return judgements


def _judge(case: int, old: CaseResult, new: CaseResult, margin: float) -> Judgement:
    if new.status == "mismatch":
        return Judgement(case, "mismatch", reason=new.reason)
    if new.is_absent:
        return Judgement(case, "removed")
    if old.is_absent and new.status == "ok":
        return Judgement(case, "new")
    if new.status in (*FAILURES, "unsupported") and old.status not in FAILURES:
        return Judgement(case, "newly failing", reason=f"{new.status}: {new.reason}")
    if new.status == "pending":
        return Judgement(case, "unjudged", reason=new.reason)
    if (speedup := new.gain) is None:
        reason = f"The baseline has no time ({old.status}). {old.reason}".strip()
        if old.status == "ok":
            reason = "It was not checked against the baseline, or shares no round with it."
        if new.is_undecided:
            reason = "The outputs differ, but the variants did not start from the same state."
        if new.may_be_cached:
            reason = "One side may answer from a cache."
        return Judgement(case, "unjudged", reason=reason)
    if is_no_slower(speedup, margin):
        return Judgement(case, "within", speedup)
    if verdict(speedup, margin) == "slower":
        return Judgement(case, "slower", speedup)
    return Judgement(case, "unjudged", speedup)
