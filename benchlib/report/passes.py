"""Sentences on the phases of a comparison, and on the gradients that were checked."""

from benchlib import units
from benchlib.results.row import CaseResult
from benchlib.results.run_data import RunData


def phase_changes(result: CaseResult) -> str:
    """Describe how each phase has changed. Return an empty string for fewer than two phases."""
    parts = [
        f"{name} is {units.speedup(p.speedup, p.speedup_low, p.speedup_high, p.verdict)}"
        if p.verdict in ("faster", "slower")
        else f"{name} is not clearly different"
        for name, p in result.phases.items()
        if p.speedup is not None and p.verdict
    ]
    return units.listed(parts) if len(parts) > 1 else ""


def what_agrees(counts: list[int]) -> str:
    """Return a phrase like "outputs and 3 gradients agree", from each variant's gradient count."""
    if not any(counts):
        return "outputs agree"
    fewest = f"{min(counts):,} to " if min(counts) < max(counts) else ""
    return f"outputs and {fewest}{units.counted(max(counts), 'gradient')} agree"


def checked_gradients(run: RunData) -> str:
    """Return a sentence on the gradients that agree, or an empty string if none were checked."""
    counts = [result.gradients for result in run.results if result.gradients]
    if not counts:
        return ""
    has_mismatch = any(result.status == "mismatch" for result in run.results)
    start = "Where there is no mismatch, the" if has_mismatch else "The"
    return f"{start} {what_agrees(counts)} with the baseline's."
