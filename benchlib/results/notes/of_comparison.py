"""Notes on comparisons whose speed-up may have a different cause than the user expects."""

from collections.abc import Iterator

from benchlib import units
from benchlib.results import inputs
from benchlib.results.manifest import thread_count
from benchlib.results.notes.subject import Subject
from benchlib.results.records import PAGE_FAULT_S
from benchlib.results.row import CaseResult, Note
from benchlib.spec.environments import ENVIRONMENT_AXIS

_MAX_NAMED_INPUTS = 3
# Page faults are named if they can explain this share of a difference.
_FAULT_SHARE = 0.5
_WHY_UNCHECKED = {
    "not repeatable": "they differ even between two runs of the same revision",
    "not comparable": "benchlib can't compare them",
    "changed test": "they differ, and the test has changed",
}


def restored_inputs(subject: Subject) -> Iterator[Note]:
    by_all: set[int] = set()
    by_candidates: set[int] = set()
    for variant in subject.variants:
        by_all.update(variant.pilot.signs.changed_inputs)
        if variant.result.baseline is not None:
            by_candidates.update(variant.pilot.signs.changed_inputs)
    restored = "so both sides get their inputs restored, untimed."
    by_baseline_only = by_all - by_candidates
    if len(subject.group) > 1 and by_baseline_only:
        yield Note(
            "only the baseline changes inputs",
            f"Only the baseline changes {_arguments(by_baseline_only)}, {restored} "
            "If that change is part of the work, the candidate leaves it out.",
        )
    elif by_candidates:
        yield Note("restored inputs", f"A call changes {_arguments(by_all)}, {restored}")


def _arguments(positions: set[int]) -> str:
    numbers = ", ".join(str(position + 1) for position in sorted(positions))
    noun = "arguments" if len(positions) > 1 else "argument"
    return f"{noun} {numbers}"


def caches(subject: Subject) -> Iterator[Note]:
    if subject.result.may_be_cached:
        yield Note(
            "may be cached",
            "There is no verdict, because one side may be cached: it returns an old result when "
            "an input repeats. Pass `compare` a function that draws new inputs.",
        )
    elif subject.result.gain and inputs.has_cache(subject.pilot.signs) and subject.result.inputs:
        baseline = subject.baseline
        if subject.result.inputs > 1 and baseline and not inputs.has_cache(baseline.pilot.signs):
            yield Note(
                "has a cache",
                "The candidate caches its results, and it was timed only on inputs that were new "
                "to it. It may be faster in a program whose inputs repeat.",
            )


def losing_inputs(subject: Subject) -> Iterator[Note]:
    baseline = subject.baseline
    if not (subject.result.gain and baseline):
        return
    found = inputs.by_input((baseline.pilot, baseline.trials), (subject.pilot, subject.trials))
    losses = [each for each in found if each.loses]
    # If the candidate is slower on every input, the verdict already says so.
    if losses and any(each.candidate_s <= each.baseline_s for each in found):
        worst = "; ".join(
            f"{each.name} ({units.ratio(each.candidate_s / each.baseline_s)})"
            for each in losses[:_MAX_NAMED_INPUTS]
        )
        noun = "inputs" if subject.pilot.inputs and subject.pilot.inputs.data else "sizes of input"
        yield Note(
            "loses on some inputs",
            f"It is slower on {len(losses):,} of {len(found):,} {noun}, most on {worst}. "
            "by_input() lists them.",
        )


def unequal_work(subject: Subject) -> Iterator[Note]:
    """Report both sides' times for a mismatch. The times come from the pilots."""
    if (baseline := subject.baseline) is not None:
        own_s, old_s = (
            side.pilot.warmup.mean_s or side.pilot.warmup.call_s for side in (subject, baseline)
        )
        if own_s and old_s:
            yield Note(
                "unequal work",
                "The results differ, so these rough times from the warm-up are not comparable: "
                f"{_rough_duration(own_s)} a call, and {_rough_duration(old_s)} for the baseline.",
            )


def _rough_duration(seconds: float) -> str:
    return units.duration(float(f"{seconds:.2g}"), trim=True)


def train_mode(subject: Subject) -> Iterator[Note]:
    """Warn about a model in train mode.

    If both sides are in train mode and gradients are recorded, that is probably intended. It then
    gets a warning only if the outputs differ.
    """
    if (baseline := subject.baseline) is None:
        return
    sides = {"baseline": baseline.pilot.signs, "candidate": subject.pilot.signs}
    layers = {
        side: signs.layer_in_train_mode
        for side, signs in sides.items()
        if signs.layer_in_train_mode
    }
    if not layers:
        return
    on_both_sides = len(layers) == 2
    records_gradients = any(signs.records_gradients for signs in sides.values())
    if on_both_sides and records_gradients and subject.result.status != "mismatch":
        return
    side, layer = next(iter(layers.items()))
    who = "Both sides have" if on_both_sides else f"Only the {side} has"
    yield Note(
        "train mode",
        f"{who} a model in train mode, which changes its {layer}. "
        "For inference, call .eval() on it.",
    )


def one_sided_change(subject: Subject) -> Iterator[Note]:
    if (baseline := subject.baseline) is None:
        return
    by_baseline = set(baseline.pilot.signs.changed_variables)
    for name in sorted(by_baseline ^ set(subject.pilot.signs.changed_variables)):
        who = "the baseline" if name in by_baseline else "the candidate"
        yield Note(
            f"one side changes {name}",
            f"Only {who} changes {name}, so its later calls get different data. "
            "Work on a copy, or use compare with inputs.",
        )


def no_comparison(subject: Subject) -> Iterator[Note]:
    result = subject.result
    if result.baseline is None:
        return
    baseline_pilot = subject.history.pilots.get(result.baseline)
    is_new_benchmark = baseline_pilot is not None and baseline_pilot.is_absent
    if result.is_undecided:
        yield Note(
            "undecided",
            "There is no verdict. The outputs differ, but the variants did not start from the "
            "same state: the calls change an object that benchlib can't restore, such as a list, "
            "an iterator or a cache. Create that object in `inputs` or in a set-up, or pass "
            "check=False.",
        )
    elif not (result.gain or result.may_be_cached or is_new_benchmark):
        cause = "the baseline has no result to compare with"
        if subject.baseline:
            cause = "it was not checked against the baseline, or shares no round with it"
        yield Note("no baseline", f"There is no speed-up, because {cause}.")
    if result.gain and not subject.settings["check"]:
        yield Note("unchecked", "The outputs were not checked.")


def two_revisions_of_a_test(subject: Subject) -> Iterator[Note]:
    if subject.pilot.sources.has_changed_test:
        yield Note(
            "other test",
            "The benchmark's own test has changed, so the two sides may do different work.",
        )
    if obstacle := subject.pilot.check.obstacle:
        yield Note(obstacle, f"The outputs are unchecked, because {_WHY_UNCHECKED[obstacle]}.")


def same_code(subject: Subject) -> Iterator[Note]:
    """Warn if two environments that should run different code ran the same files."""
    if (baseline := subject.baseline) is None:
        return
    names = {side.result.axes.get(ENVIRONMENT_AXIS) for side in (subject, baseline)}
    if names.isdisjoint(subject.manifest.get("own_code", ())):
        return
    systems = subject.manifest.get("environments", {})
    # Two different commits can still have the same files.
    software = [systems[name]["software"] | {"commit": ""} for name in names if name in systems]
    has_same_software = all(each == software[0] for each in software)
    digest = subject.pilot.sources.digest
    if has_same_software and digest == baseline.pilot.sources.digest:
        if digest:
            cause = "no module of yours that they imported differs"
        else:
            cause = (
                "they imported no module of yours. Code in a script, a notebook or an installed "
                "package is the same for both"
            )
        yield Note("same files", f"Both sides ran the same files: {cause}.")


def unequal_terms(subject: Subject) -> Iterator[Note]:
    """Warn about advantages of the faster side that do not show in the outputs."""
    baseline, speedup = subject.baseline, subject.result.speedup
    if not (baseline and speedup) or subject.result.verdict not in ("faster", "slower"):
        return
    winner, loser = (subject, baseline) if speedup > 1 else (baseline, subject)
    faster, slower = winner.pilot, loser.pilot
    allowed = thread_count(winner.result.axes, subject.settings) or 1
    threads = faster.process.active_threads or 0
    has_more_threads = threads > max(allowed, slower.process.active_threads or 0)
    if has_more_threads and not faster.warmup.runs_ahead:
        yield Note("more threads", f"The faster side works on {threads} threads, not {allowed}.")
    if slower.signs.records_gradients and not faster.signs.records_gradients:
        yield Note("gradients", "Only the slower side records gradients for its output.")
    if faster.gpu.uses_tf32 and not slower.gpu.uses_tf32:
        yield Note("tf32", "Only the faster side is seen to round its products to TF32.")
    # With `cold_allocator`, the user has asked for the page faults of a new script.
    wants_faults = subject.settings.get("cold_allocator")
    if page_faults_explain(loser.result, winner.result) and not wants_faults:
        slow, fast = "This variant", "the baseline"
        if winner is subject:
            slow, fast = "The baseline", "this variant"
        yield Note(
            "page faults",
            f"{slow} has {loser.result.page_faults:,.0f} page faults in each call, and {fast} has "
            f"{winner.result.page_faults:,.0f}. That can explain the difference in speed. Your "
            "program may see another speed-up, since page faults depend on its memory allocator.",
        )


def page_faults_explain(slower: CaseResult, faster: CaseResult) -> bool:
    """Return whether the slower side's extra page faults can explain much of the difference."""
    if slower.page_faults is None or faster.page_faults is None:
        return False
    saved_s = abs((slower.mean_s or 0) - (faster.mean_s or 0))
    return (slower.page_faults - faster.page_faults) * PAGE_FAULT_S >= _FAULT_SHARE * saved_s


RULES = (
    restored_inputs,
    caches,
    losing_inputs,
    train_mode,
    one_sided_change,
    no_comparison,
    two_revisions_of_a_test,
    same_code,
    unequal_terms,
)
