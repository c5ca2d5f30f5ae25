"""Warnings that a speed-up may have another cause than the user thinks."""

from collections.abc import Mapping, Sequence

from benchlib.timing.analysis import pairing, slow_calls, stats
from benchlib.timing.spec.records import SUSPICIOUS_CACHE_FACTOR, Pilot, Trial

# Returning an old result is worth a warning only if it makes a variant this much faster.
_CACHED_SPEEDUP = 2
# New values can also cost more through cold caches and branch prediction. That affects every
# variant, so the least affected one sets the standard, up to this factor.
_MAX_HONEST_FACTOR = 4
# The times of single calls that are shorter than this are mostly noise.
_SMALLEST_SAVING_S = 1e-5
# About what a page fault costs, with the clearing of its page.
_PAGE_FAULT_S = 1e-6
# Page faults are named if they can explain this share of a difference.
_FAULT_SHARE = 0.5
# A reader who divides two times would not stumble over a smaller gap to the speed-up.
_NOTICEABLE_FACTOR = 1.25


def duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.3g} {unit}"


def contradiction(
    verdict: stats.Verdict,
    speedup: float,
    baseline: Mapping[int, Trial],
    trials: Mapping[int, Trial],
) -> str:
    """What speaks against the verdict of the medians. It is empty if nothing does."""
    if of_means := slow_calls.contradicting_speedup(verdict, baseline, trials):
        return (
            f"The mean and the median disagree: the speed-up is {speedup:.3g}x for a "
            f"typical call, and {of_means:.3g}x on average."
        )
    if any(map(pairing.is_crowded, [*baseline.values(), *trials.values()])):
        plain = stats.speedup(baseline, trials, allow_for_load=False)
        if plain and {verdict, stats.verdict(plain)} == {"faster", "slower"}:
            return (
                f"On this busy machine, the speed-up is {speedup:.3g}x in the quickest "
                f"turns, and {plain.value:.3g}x in all of them. Quieten the machine."
            )
    return ""


def other_ratio(speedup: stats.Estimate, of_times: float, trials: Sequence[Trial]) -> list[str]:
    """Explains why a reader who divides the two times gets another figure than the speed-up."""
    low, high = speedup.low or speedup.value, speedup.high or speedup.value
    is_near = 1 / _NOTICEABLE_FACTOR < of_times / speedup.value < _NOTICEABLE_FACTOR
    if is_near or low <= of_times <= high:
        return []
    cause = "it compares neighbouring turns, and the machine's speed varied."
    if any(map(pairing.is_crowded, trials)):
        cause = (
            "it comes from the turns that other work left alone, while the times include waiting "
            "for a core. Lower threads, or quieten the machine."
        )
    return [f"The ratio of the two times is {of_times:.3g}x. The speed-up differs because {cause}"]


def restored_inputs(baseline: Pilot, group: Sequence[Pilot]) -> list[str]:
    others = {i for pilot in group if pilot is not baseline for i in pilot.changed_inputs}
    if not (changed := others | set(baseline.changed_inputs)):
        return []
    restored = "so both sides get their inputs restored, untimed."
    if skipped := changed - others:
        return [
            f"Only the baseline changes {_arguments(skipped)}, {restored} "
            "If that change is part of the work, the candidate leaves it out."
        ]
    return [f"A call changes {_arguments(changed)}, {restored}"]


def _arguments(positions: set[int]) -> str:
    numbers = ", ".join(str(position + 1) for position in sorted(positions))
    return f"argument{'s' * (len(positions) > 1)} {numbers}"


def unequal_terms(faster: Pilot, slower: Pilot, allowed_threads: int) -> list[str]:
    """What the faster variant takes or leaves out, though the outputs don't show it."""
    warnings = []
    threads = faster.active_threads or 0
    if threads > max(allowed_threads, slower.active_threads or 0):
        warnings.append(f"The faster side works on {threads} threads, not {allowed_threads}.")
    if slower.records_gradients and not faster.records_gradients:
        warnings.append("Only the slower side records gradients for its output.")
    if faster.uses_tf32 and not slower.uses_tf32:
        warnings.append("Only the faster side is seen to round its products to TF32.")
    return warnings


def same_code(pilot: Pilot, baseline: Pilot) -> list[str]:
    if pilot.source_digest != baseline.source_digest:
        return []
    cause = (
        "no module of yours that they imported differs"
        if pilot.source_digest
        else "they imported no module of yours. A script, a notebook or an installed copy is shared"
    )
    return [f"Both sides ran the same files: {cause}."]


def one_sided_change(pilot: Pilot, baseline: Pilot) -> list[str]:
    names = sorted(set(pilot.changed_variables) ^ set(baseline.changed_variables))
    return [
        f"Only {'the baseline' if name in baseline.changed_variables else 'the candidate'} changes "
        f"{name}, so its later calls get other data. Work on a copy, or use compare with inputs."
        for name in names
    ]


def old_result(pilot: Pilot, other: Pilot, speedup: float) -> list[str]:
    """`speedup` is that of `pilot`'s case over the other."""
    if pilot.returns_old_result and not other.returns_old_result and speedup >= _CACHED_SPEEDUP:
        return ["One side runs no operator and hands back an old result, so it may be cached."]
    return []


def _new_value_factor(pilot: Pilot) -> float:
    if pilot.new_values_s is None or not pilot.repeated_values_s:
        return 1.0
    return pilot.new_values_s / pilot.repeated_values_s


def faster_on_repeats(pilot: Pilot, group: Sequence[Pilot]) -> list[str]:
    new_s, repeated_s = pilot.new_values_s, pilot.repeated_values_s
    if new_s is None or repeated_s is None or new_s - repeated_s < _SMALLEST_SAVING_S:
        return []
    honest = min(_MAX_HONEST_FACTOR, max(1, min(map(_new_value_factor, group))))
    if _new_value_factor(pilot) < SUSPICIOUS_CACHE_FACTOR * honest:
        return []
    return [
        f"A call takes {duration(new_s)} on new values and {duration(repeated_s)} on repeated "
        "ones, so it may be cached. The timed calls repeat their values."
    ]


def page_faults(slower: float | None, faster: float | None, saved_s: float) -> list[str]:
    """Takes the page faults in one call of the slower and of the faster variant."""
    if slower is None or faster is None:
        return []
    if (slower - faster) * _PAGE_FAULT_S < _FAULT_SHARE * saved_s:
        return []
    return [
        f"Page faults can explain the difference: {slower:,.0f} a call on the slower side, against "
        f"{faster:,.0f}. They depend on the allocator's state, which may differ in your program."
    ]
