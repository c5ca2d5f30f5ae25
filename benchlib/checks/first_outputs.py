"""Checks outputs during the pilots.

The reference saves its outputs, and each other variant is compared with them. For a workload with
state, only the first call is checked here. Its later calls are checked in a replay.
"""

from collections.abc import Iterator
from pathlib import Path

from benchlib.calls.feed import Feed
from benchlib.calls.prepared import PreparedCase
from benchlib.checks import new_inputs
from benchlib.checks.declared_work import finite_or_none, storable
from benchlib.checks.exchange import Output, Probe
from benchlib.checks.gradient_noise import precisions_for
from benchlib.checks.probes import Checker
from benchlib.results.records import Pilot
from benchlib.spec.failures import as_sentence
from benchlib.values.contents import Contents

_RANDOM_OUTPUT = (
    "The baseline's own output changes from call to call. If it is meant to be random, return a "
    "part that is not random, or pass your own function as `check`."
)
_UNSEEDED_INPUTS = (
    "`inputs` returns different values under the same seed, so the variants may have received "
    "different inputs. Draw them with a seeded generator, or pass the data itself as `inputs`."
)


def save_reference(
    pilot: Pilot,
    prepared: PreparedCase,
    checker: Checker,
    first: Output,
    file: Path,
    seconds: float,
) -> None:
    """Write the first output to the file. If later calls repeat it, add the probes' outputs."""
    pilot.check.repeats = checker.repeats_itself(first)
    probes = _reference_probes(pilot, prepared, checker, seconds)
    checker.save(file, first, probes if pilot.check.repeats else [])
    pilot.check.gradients = sum(gradient.is_written for gradient in first.gradients)
    if pilot.check.gradients and pilot.check.repeats:
        checker.save_noise(file, precisions_for(checker.arithmetic), first)


def compare_with_reference(
    pilot: Pilot,
    prepared: PreparedCase,
    checker: Checker,
    first: Output,
    file: Path,
    reference_repeats: bool,
) -> None:
    """Record in the pilot how well the outputs agree, or mark the pilot as a mismatch."""
    agreement = checker.compare_first(file, first)
    pilot.check.max_error = finite_or_none(agreement.max_error)
    pilot.check.relative_error = finite_or_none(agreement.relative_error)
    pilot.details |= storable(agreement.figures)
    problem = agreement.problem
    if problem and prepared.feed and prepared.feed.data:
        problem = f"On input {prepared.feed.make(0).name}, {problem}"
    if not problem and reference_repeats:
        problem = checker.compare_repeats(file) or checker.compare_probes(file)
    elif problem and not agreement.has_equal_outputs:
        cause = _likely_cause(checker, file, reference_repeats, bool(first.gradients))
        problem = f"{as_sentence(problem)} {cause}".strip()
    pilot.check.unchecked = list(agreement.unchecked)
    if problem:
        pilot.status = "mismatch"
        pilot.reason = as_sentence(with_advice_on_inputs(problem, prepared.feed))
    else:
        pilot.check.gradients = agreement.gradients
        pilot.check.is_informative = agreement.informative
        pilot.check.tells_apart = agreement.tells_apart
        pilot.check.loosened_for = agreement.loosened_for


def _likely_cause(checker: Checker, file: Path, reference_repeats: bool, trains: bool) -> str:
    """Return a reason, other than wrong code, why the first outputs may differ."""
    if not reference_repeats:
        return "" if trains else _RANDOM_OUTPUT
    if weight := checker.missing_weight(file):
        return (
            f"The weights may differ: this variant does not hold the baseline's values of {weight}."
        )
    return _RANDOM_OUTPUT if checker.reference_follows_seed(file) else ""


def with_advice_on_inputs(problem: str, feed: Feed | None) -> str:
    if problem and feed and not _are_seeded(feed):
        return f"{problem.rstrip('.')}. {_UNSEEDED_INPUTS}"
    return problem


def _reference_probes(
    pilot: Pilot, prepared: PreparedCase, checker: Checker, seconds: float
) -> Iterator[Probe]:
    yield Probe("reseeded")
    if prepared.feed and pilot.inputs and pilot.inputs.vary:
        for number in new_inputs.numbers_to_check(prepared.feed, seconds):
            yield Probe("new input", number=number)
        yield from (probe for probe in checker.further_inputs() if probe.kind == "new in place")


def _are_seeded(feed: Feed) -> bool:
    first, *others = (Contents(feed.make(0).values) for _ in range(3))
    return all(map(first.equals, others))
