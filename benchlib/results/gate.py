"""The gate within one run: is each variant shown to be at most a margin slower than its baseline?

It reads the table's own speed-ups and intervals. A run passes only if every case does, so the
number of cases needs no correction: one slow case slips through no more often than it would alone.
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

# These are in the order of their urgency.
Outcome = Literal["slower", "mismatch", "newly failing", "unjudged", "new", "removed", "within"]
PASSING: tuple[Outcome, ...] = ("new", "removed", "within")


@dataclass(frozen=True)
class Judgement:
    case: int
    outcome: Outcome
    speedup: Estimate | None = None
    reason: str = ""  # if there is no speed-up to go by


def judge_run(manifest: Manifest, results: Sequence[CaseResult], margin: float) -> list[Judgement]:
    """One for each variant that is no baseline. A case that no side supports is left out."""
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
        if new.may_be_cached:
            reason = "One side may answer from a cache."
        return Judgement(case, "unjudged", reason=reason)
    if is_no_slower(speedup, margin):
        return Judgement(case, "within", speedup)
    return Judgement(
        case, "slower" if verdict(speedup, margin) == "slower" else "unjudged", speedup
    )
