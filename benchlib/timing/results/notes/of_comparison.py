"""Notes that a speed-up may have another cause than the user thinks."""

from collections.abc import Iterator
from typing import Any

from benchlib.timing.results.notes.subject import Subject
from benchlib.timing.results.row import CaseResult, Note
from benchlib.timing.spec.environments import ENVIRONMENT_AXIS
from benchlib.timing.spec.records import PAGE_FAULT_S, SUSPICIOUS_CACHE_FACTOR, Signs

# Returning an old result is worth a warning only if it makes a variant this much faster.
_CACHED_SPEEDUP = 2
# New values can also cost more through cold caches and branch prediction. That affects every
# variant, so the least affected one sets the standard, up to this factor.
_MAX_HONEST_FACTOR = 4
# The times of single calls that are shorter than this are mostly noise.
_SMALLEST_SAVING_S = 1e-5
# Page faults are named if they can explain this share of a difference.
_FAULT_SHARE = 0.5


def restored_inputs(subject: Subject) -> Iterator[Note]:
    variants = subject.variants
    by_all = {i for variant in variants for i in variant.pilot.signs.changed_inputs}
    by_candidates = {
        i for v in variants if v.result.baseline is not None for i in v.pilot.signs.changed_inputs
    }
    restored = "so both sides get their inputs restored, untimed."
    if len(subject.group) > 1 and (skipped := by_all - by_candidates):
        yield Note(
            "only the baseline changes inputs",
            f"Only the baseline changes {_arguments(skipped)}, {restored} "
            "If that change is part of the work, the candidate leaves it out.",
        )
    elif by_candidates:
        yield Note("restored inputs", f"A call changes {_arguments(by_all)}, {restored}")


def _arguments(positions: set[int]) -> str:
    numbers = ", ".join(str(position + 1) for position in sorted(positions))
    return f"argument{'s' * (len(positions) > 1)} {numbers}"


def faster_on_repeats(subject: Subject) -> Iterator[Note]:
    signs = subject.pilot.signs
    new_s, repeated_s = signs.new_values_s, signs.repeated_values_s
    if new_s is None or repeated_s is None or new_s - repeated_s < _SMALLEST_SAVING_S:
        return
    least = min(_new_value_factor(variant.pilot.signs) for variant in subject.variants)
    if _new_value_factor(signs) >= SUSPICIOUS_CACHE_FACTOR * min(_MAX_HONEST_FACTOR, max(1, least)):
        yield Note(
            "faster on repeats",
            f"A call takes {_duration(new_s)} on new values and {_duration(repeated_s)} on "
            "repeated ones, so it may be cached. The timed calls repeat their values.",
        )


def _new_value_factor(signs: Signs) -> float:
    if signs.new_values_s is None or not signs.repeated_values_s:
        return 1.0
    return signs.new_values_s / signs.repeated_values_s


def _duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"


def one_sided_change(subject: Subject) -> Iterator[Note]:
    if (baseline := subject.baseline) is None:
        return
    by_baseline = set(baseline.pilot.signs.changed_variables)
    for name in sorted(by_baseline ^ set(subject.pilot.signs.changed_variables)):
        yield Note(
            f"one side changes {name}",
            f"Only {'the baseline' if name in by_baseline else 'the candidate'} changes {name}, so "
            "its later calls get other data. Work on a copy, or use compare with inputs.",
        )


def no_comparison(subject: Subject) -> Iterator[Note]:
    result = subject.result
    if result.baseline is not None and result.gain is None:
        yield Note(
            "no baseline", "There is no speed-up: the baseline has no result to set it against."
        )
    if result.gain and not subject.settings["check"]:
        yield Note("unchecked", "The outputs were not checked.")


def same_code(subject: Subject) -> Iterator[Note]:
    """For environments that are meant to run other code than the rest."""
    if (baseline := subject.baseline) is None:
        return
    sides = {side.result.axes.get(ENVIRONMENT_AXIS) for side in (subject, baseline)}
    digest = subject.pilot.sources.digest
    if (
        sides & set(subject.manifest.get("own_code", ()))
        and digest == baseline.pilot.sources.digest
    ):
        cause = (
            "no module of yours that they imported differs"
            if digest
            else "they imported no module of yours. "
            "A script, a notebook or an installed copy is shared"
        )
        yield Note("same files", f"Both sides ran the same files: {cause}.")


def unequal_terms(subject: Subject) -> Iterator[Note]:
    """What the faster side of a clear difference takes or leaves out, unseen in the outputs."""
    baseline, speedup = subject.baseline, subject.result.speedup
    if not (baseline and speedup) or subject.result.verdict not in ("faster", "slower"):
        return
    winner, loser = (subject, baseline) if speedup > 1 else (baseline, subject)
    faster, slower = winner.pilot, loser.pilot
    only_cached = faster.signs.returns_old_result and not slower.signs.returns_old_result
    if only_cached and max(speedup, 1 / speedup) >= _CACHED_SPEEDUP:
        yield Note(
            "old result",
            "One side runs no operator and hands back an old result, so it may be cached.",
        )
    allowed: Any = winner.result.axes.get("threads", subject.settings["threads"] or 1)
    threads = faster.process.active_threads or 0
    if threads > max(int(allowed), slower.process.active_threads or 0):
        yield Note(
            "more threads", f"The faster side works on {threads} threads, not {int(allowed)}."
        )
    if slower.signs.records_gradients and not faster.signs.records_gradients:
        yield Note("gradients", "Only the slower side records gradients for its output.")
    if faster.gpu.uses_tf32 and not slower.gpu.uses_tf32:
        yield Note("tf32", "Only the faster side is seen to round its products to TF32.")
    if page_faults_explain(loser.result, winner.result):
        yield Note(
            "page faults",
            f"Page faults can explain the difference: {loser.result.page_faults:,.0f} a call on "
            f"the slower side, against {winner.result.page_faults:,.0f}. They depend on the "
            "allocator's state, which may differ in your program.",
        )


def page_faults_explain(slower: CaseResult, faster: CaseResult) -> bool:
    if slower.page_faults is None or faster.page_faults is None:
        return False
    saved_s = abs((slower.mean_s or 0) - (faster.mean_s or 0))
    return (slower.page_faults - faster.page_faults) * PAGE_FAULT_S >= _FAULT_SHARE * saved_s


RULES = (
    restored_inputs,
    faster_on_repeats,
    one_sided_change,
    no_comparison,
    same_code,
    unequal_terms,
)
