"""Notes that a speed-up may have another cause than the user thinks."""

from collections.abc import Iterator
from typing import Any

from benchlib.results import inputs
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


def caches(subject: Subject) -> Iterator[Note]:
    if subject.result.may_be_cached:
        yield Note(
            "may be cached",
            "There is no verdict, because one side may be cached: it hands back an old result for "
            "an input that repeats. Pass a function that draws new inputs to `compare`.",
        )
    elif subject.result.gain and inputs.has_cache(subject.pilot.signs) and subject.result.inputs:
        baseline = subject.baseline
        if subject.result.inputs > 1 and baseline and not inputs.has_cache(baseline.pilot.signs):
            yield Note(
                "has a cache",
                "It keeps its results, and no round has repeated an input for it. A long run "
                "whose inputs recur can gain more.",
            )


def losing_inputs(subject: Subject) -> Iterator[Note]:
    if not (subject.result.gain and (baseline := subject.baseline)):
        return
    found = inputs.by_input((baseline.pilot, baseline.trials), (subject.pilot, subject.trials))
    losses = [each for each in found if each.loses]
    # If it is slower everywhere, the verdict has said so.
    if losses and any(each.candidate_s <= each.baseline_s for each in found):
        worst = "; ".join(
            f"{each.name} ({each.candidate_s / each.baseline_s:.2f}x)"
            for each in losses[:_MAX_NAMED_INPUTS]
        )
        noun = "inputs" if subject.pilot.inputs and subject.pilot.inputs.data else "sizes of input"
        yield Note(
            "loses on some inputs",
            f"It is slower on {len(losses):,} of {len(found):,} {noun}, most on {worst}. "
            "by_input() lists them.",
        )


def unequal_work(subject: Subject) -> Iterator[Note]:
    """Notes both sides' times for a mismatch. They come from the pilots."""
    if (baseline := subject.baseline) is not None:
        own_s, old_s = (
            side.pilot.warmup.mean_s or side.pilot.warmup.call_s for side in (subject, baseline)
        )
        if own_s and old_s:
            yield Note(
                "unequal work",
                f"The results differ, so these times are not comparable: {_duration(own_s)} a "
                f"call, and {_duration(old_s)} for the baseline.",
            )


def _duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * factor:.2g}'):g} {unit}"


def train_mode(subject: Subject) -> Iterator[Note]:
    """For a forward pass that records gradients, train mode may be meant if both sides have it."""
    if (baseline := subject.baseline) is None:
        return
    sides = {"baseline": baseline.pilot.signs, "candidate": subject.pilot.signs}
    found = {
        side: signs.layer_in_train_mode
        for side, signs in sides.items()
        if signs.layer_in_train_mode
    }
    is_inference = not any(signs.records_gradients for signs in sides.values())
    if len(found) == 1 or (found and (is_inference or subject.result.status == "mismatch")):
        who = "Both sides have" if len(found) > 1 else f"Only the {min(found)} has"
        yield Note(
            "train mode",
            f"{who} a model in train mode, which changes its {min(found.values())}. "
            "For inference, call .eval() on it.",
        )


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
    baseline_pilot = (
        None if result.baseline is None else subject.history.pilots.get(result.baseline)
    )
    is_new = baseline_pilot is not None and baseline_pilot.is_absent
    if result.is_undecided:
        yield Note(
            "undecided",
            "There is no verdict. The outputs differ, but the variants did not start from the same "
            "state: the calls change an object that benchlib can't put back, such as a list, an "
            "iterator or a cache. Make it in `inputs` or in a set-up, or pass check=False.",
        )
    elif result.baseline is not None and not (result.gain or result.may_be_cached or is_new):
        yield Note(
            "no baseline", "There is no speed-up: the baseline has no result to set it against."
        )
    if result.gain and not subject.settings["check"]:
        yield Note("unchecked", "The outputs were not checked.")


def two_revisions_of_a_test(subject: Subject) -> Iterator[Note]:
    if subject.pilot.sources.has_changed_test:
        yield Note(
            "other test",
            "The benchmark's own test has changed, so the two sides may do other work.",
        )
    if obstacle := subject.pilot.check.obstacle:
        yield Note(obstacle, f"The outputs are unchecked, because {_WHY_UNCHECKED[obstacle]}.")


def same_code(subject: Subject) -> Iterator[Note]:
    """For environments that are meant to run other code than the rest."""
    if (baseline := subject.baseline) is None:
        return
    sides = {side.result.axes.get(ENVIRONMENT_AXIS) for side in (subject, baseline)}
    digest = subject.pilot.sources.digest
    systems = subject.manifest.get("environments", {})
    software = [systems[side]["software"] | {"commit": ""} for side in sides if side in systems]
    is_same = digest == baseline.pilot.sources.digest and software[:1] == software[-1:]
    if is_same and sides & set(subject.manifest.get("own_code", ())):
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
    allowed: Any = winner.result.axes.get("threads", subject.settings["threads"] or 1)
    threads = faster.process.active_threads or 0
    if (
        threads > max(int(allowed), slower.process.active_threads or 0)
        and not faster.warmup.runs_ahead
    ):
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
    caches,
    losing_inputs,
    train_mode,
    one_sided_change,
    no_comparison,
    two_revisions_of_a_test,
    same_code,
    unequal_terms,
)
