"""Checks that variants compute the same result, on the first call and on later calls.

The reference makes a series of *probes*, which are untimed calls, and writes their outputs to a
file. Each other variant then makes the same probes, and compares its outputs with that file.
"""

import contextlib
import pickle
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from benchlib.calls.draws import Draw
from benchlib.calls.feed import Feed
from benchlib.calls.prepared import PreparedCase
from benchlib.checks import gradient_noise
from benchlib.checks.arithmetic import least_precise
from benchlib.checks.closeness import Tolerance
from benchlib.checks.exchange import (
    Exchange,
    Header,
    Output,
    Probe,
    noise_file,
    read_entries,
    write_entry,
)
from benchlib.checks.gradient_agreement import (
    compare_gradients,
    gradients_repeat,
    missing_backward_pass,
)
from benchlib.checks.gradient_copier import GradientCopier
from benchlib.checks.gradients import first_missing_weight
from benchlib.checks.outputs import Agreement, compare_outputs
from benchlib.checks.own_check import ask_own_check
from benchlib.checks.snapshots import Numbers, snapshot
from benchlib.results.records import REPLAYED_ITEMS, Arithmetic
from benchlib.spec.failures import describe_failure
from benchlib.spec.workload import NetworkStep
from benchlib.values.contents import HUGE_BYTES, Contents, overwrite, public_arrays
from benchlib.values.reach import reach

# Later probes look only for large faults. A rounding error that barely passed on the first call
# must not fail on one of the many other inputs.
_LATER_TOLERANCE_SCALE = 4
# A workload repeats itself if its outputs differ by at most this share of the tolerance. The share
# is small, so that slowly changing state is detected.
_REPEAT_TOLERANCE_SCALE = 0.01
# This many calls in a row show whether a workload repeats itself, or cycles through a few batches.
_MAX_REPEATS = 16
# A slower workload gets only as many of those calls as fit in this time, but at least one.
_REPEAT_BUDGET_S = 0.005
# Workloads with state are compared after these calls. Optimizers differ from their second step on.
_EARLY_CALLS = (2, 3)
_LATER_CALLS = (6, 8, 12, 16, 32, 64, 128, 256, 512, 1024)
# Training can amplify rounding without limit. After this many calls, two variants are compared
# only as long as they have been exactly equal.
_MAX_INEXACT_CALLS = 16
# The numbers of these inputs are higher than any in a pool, so the inputs are new.
_FURTHER_INPUTS = (Probe("new input", number=3 << 20), Probe("new in place", number=4 << 20))


class Checker:
    """Makes one case's probes, and compares their outputs."""

    def __init__(self, case: PreparedCase, exchange: Exchange | None = None) -> None:
        self.arithmetic = exchange.arithmetic if exchange else Arithmetic()
        self._excused = exchange.excused if exchange else frozenset()
        self._case = case
        self._tolerance = Tolerance(case.workload.rtol, case.workload.atol)
        self._replayed_calls = 0  # the calls made so far in a replay
        self._gradients = GradientCopier(case)

    def keep(self, output: Any) -> Output:
        """Return a copy of the last call's output and gradients."""
        returned = cloudpickle.dumps(output) if self._case.own_check else snapshot(output)
        return Output(returned, self._gradients.copy(output))

    def repeats_itself(self, first: Output) -> bool:
        """Return whether later calls repeat the first output. If not, the workload has state."""
        return all(self._is_repeat(first, later) for later in self._repeated_outputs())

    def save(self, file: Path, first: Output | None, probes: Iterable[Probe]) -> None:
        """Write the reference's first output, if there is one, and its probes' outputs."""
        tolerance = self._tolerance._replace(arithmetic=self.arithmetic)
        weights = self._gradients.weights() if first and not self._replayed_calls else []
        write_entry(file, "wb", Header(tolerance, first, weights))
        write_entry(noise_file(file), "wb", {})
        # Each output is written at once, so that only one of them is in memory.
        for probe in probes:
            write_entry(file, "ab", (probe, self._run(probe)))

    def save_noise(self, file: Path, precisions: Iterable[torch.dtype], first: Any = None) -> None:
        """Measure the noise of the reference's gradients, and write it to the noise file.

        For a workload with state, the noise can be measured only on its first call.
        """
        first = first or next(read_entries(file)).first
        for precision in precisions:
            step = gradient_noise.step_for(precision, self.arithmetic)
            with contextlib.suppress(Exception), self._gradients.slightly_moved(step):
                moved = self._call()
                noise = gradient_noise.differences(first.gradients, moved.gradients)
                write_entry(noise_file(file), "ab", {precision: noise})

    def compare_first(self, file: Path, first: Output) -> Agreement:
        entries = read_entries(file)
        tolerance, expected, _ = next(entries)
        other = next((output for probe, output in entries if probe.kind == "new input"), None)
        return self._compare(expected, first, self._looser(tolerance), file, other=other)

    def missing_weight(self, file: Path) -> str:
        """Return the label of a reference weight whose values this variant lacks, or ""."""
        return first_missing_weight(next(read_entries(file)).weights, self._gradients.weights())

    def reference_follows_seed(self, file: Path) -> bool:
        """Return whether the reference gave another output under another seed."""
        entries = read_entries(file)
        first = next(entries).first
        reseeded = (output for probe, output in entries if probe == Probe("reseeded"))
        return not self._is_repeat(first, next(reseeded, first))

    def compare_repeats(self, file: Path) -> str:
        """Make several calls, and return the problem if one differs from the first output."""
        tolerance, expected, _ = next(read_entries(file))
        for later in self._repeated_outputs():
            agreement = self._compare(expected, later, self._looser(tolerance, later=True), file)
            if agreement.problem:
                return f"{Probe('same').describe()}, {agreement.problem}"
        return ""

    def compare_probes(self, file: Path, deadline: float = float("inf")) -> str:
        """Repeat the reference's probes, and return the problem with the first that differs."""
        entries = read_entries(file)
        tolerance, start, _ = next(entries)
        is_replay = self._replayed_calls > 0
        tolerance = self._looser(tolerance, later=not is_replay)
        was_exact = True
        other = start  # the last output for another input
        for probe, expected in entries:
            is_late = probe.calls > _EARLY_CALLS[-1] and time.perf_counter() > deadline
            if is_late or (probe.calls > _MAX_INEXACT_CALLS and not was_exact):
                break
            try:
                actual = self._run(probe)
            except Exception as error:
                if not probe.has_new_values or describe_failure(error)["status"] != "error":
                    raise
                raised = describe_failure(error)["reason"]
                return f"{self._describe(probe)}, only this variant raised {raised}"
            if expected is not None and actual is not None:
                agreement = self._compare(
                    expected,
                    actual,
                    tolerance,
                    file,
                    other if probe.has_new_values else None,
                    start if is_replay else None,
                )
                other = expected
                if agreement.problem:
                    return f"{self._describe(probe)}, {agreement.problem}"
                was_exact = agreement.max_error == 0
        return ""

    def further_inputs(self) -> tuple[Probe, ...]:
        """Return the probes with new values: one in new arrays, and one in the old arrays.

        The second probe finds a cache that recognises its inputs by their address.
        """
        feed = self._case.feed
        return _FURTHER_INPUTS if feed and feed.data is None else ()

    def save_after_timing(self, file: Path, first: Output, with_new_values: bool) -> bool:
        """Write the reference's outputs again after the timing.

        If its output differs from the first one, write nothing and return False.
        """
        probe = Probe("same")
        output = self._run(probe)
        if not self._is_repeat(first, output):
            return False
        self.save(file, None, [])
        write_entry(file, "ab", (probe, output))
        if first.gradients:
            self.save_noise(file, gradient_noise.precisions_for(self.arithmetic), first)
        if with_new_values:
            for probe in self.further_inputs():
                write_entry(file, "ab", (probe, self._run(probe)))
        return True

    def replay(self, exchange: Exchange, seconds: float) -> str:
        """Compare workloads with state after equal numbers of calls, and return any problem.

        The workload must be newly set up. The reference writes its outputs, and the other variants
        compare theirs with them.
        """
        deadline = time.perf_counter() + seconds
        first = self._run(Probe("call", 1))
        if not exchange.is_reference:
            return self.compare_probes(exchange.file, deadline)

        def probes() -> Iterator[Probe]:
            yield from (Probe("call", calls) for calls in _EARLY_CALLS)
            yield from self.further_inputs()
            data = self._case.feed.data if self._case.feed else None
            if data:
                for number in range(1, min(len(data.items), REPLAYED_ITEMS)):
                    yield Probe("new input", number=number)
            for calls in _LATER_CALLS:
                if time.perf_counter() < deadline:
                    yield Probe("call", calls)

        self.save(exchange.file, first, probes())
        return ""

    def find_unstable_parts(self, file: Path) -> frozenset[str]:
        """Return the parts of the reference's output that rounding alone changes.

        The reference must be newly set up. Its arrays are changed in their last digit, and it then
        replays its own calls.
        """
        if self._case.own_check:
            return frozenset()
        for found in reach(self._case.workload):
            if not found.is_internal:
                _move_by_last_digit(found.value)
        unstable: set[str] = set()
        entries = read_entries(file)
        tolerance, start, _ = next(entries)
        self._run(Probe("call", 1))
        for probe, expected in entries:
            if probe.calls > _MAX_INEXACT_CALLS:
                break
            if expected is not None and (actual := self._run(probe)) is not None:
                unstable |= compare_outputs(
                    expected.returned,
                    actual.returned,
                    tolerance,
                    start=start.returned,
                    explains=False,
                ).wrong_parts
        return frozenset(unstable)

    def _is_repeat(self, first: Output, later: Output) -> bool:
        tolerance = self._tolerance._replace(scale=_REPEAT_TOLERANCE_SCALE)
        if self._case.own_check:
            old, new = (Contents(pickle.loads(each.returned)) for each in (first, later))
            is_equal = old.equals(new)
        else:
            agreement = compare_outputs(first.returned, later.returned, tolerance, explains=False)
            is_equal = not agreement.problem
        return is_equal and gradients_repeat(first.gradients, later.gradients, tolerance)

    def _repeated_outputs(self) -> Iterator[Output]:
        deadline = time.perf_counter() + _REPEAT_BUDGET_S
        for _ in range(_MAX_REPEATS):
            yield self._run(Probe("same"))
            if time.perf_counter() > deadline:
                return

    def _call(self, draw: Draw | None = None, seed_offset: int = 1) -> Any:
        return self._case.call(self.keep, draw, seed_offset, self.watches_gradients)[1]

    @property
    def watches_gradients(self) -> bool:
        """Whether calls record their gradients.

        A replay compares no gradients, because they drift apart much sooner than the weights do.
        """
        return self._gradients.are_checked and not self._replayed_calls

    def _run(self, probe: Probe) -> Any:
        """Make the probe and return its `Output`, or None if the inputs don't allow it."""
        case = self._case
        if probe.kind == "call":
            self._replayed_calls += 1
            while self._replayed_calls < probe.calls:
                case.call(seed_offset=self._replayed_calls)
                self._replayed_calls += 1
            return self._call(seed_offset=self._replayed_calls)
        if probe.kind in ("same", "reseeded"):
            return self._call(seed_offset=1 if probe.kind == "same" else 2)
        if case.feed is None or (case.feed.data and probe.number >= len(case.feed.data.items)):
            return None
        if probe.kind == "new input":
            return case.call_on_new_input(probe.number, self.keep, self.watches_gradients)
        return self._with_new_values_in_place(case.feed, probe.number)

    def _with_new_values_in_place(self, feed: Feed, number: int) -> Any:
        draw = feed.get(feed.first)
        if draw.size_bytes > HUGE_BYTES:  # restoring it would need a huge copy
            return None
        old, new = Contents(draw.values), Contents(feed.make(number).values)
        if not (old.arrays and old.differs_only_in_values(new)):
            return None
        public = public_arrays(draw.values)
        pairs = [
            (target, source)
            for target, source in zip(old.arrays, new.arrays, strict=True)
            if target is not source
        ]
        if any(feed.is_users(target) or id(target) not in public for target, _ in pairs):
            return None  # never write to the user's own arrays, or inside a library's object
        with contextlib.ExitStack() as stack:
            for target, source in pairs:
                original = Contents(target, restorable=True)
                try:
                    overwrite(target, source)
                except (RuntimeError, ValueError):  # such as an expanded or read-only array
                    return None
                stack.callback(original.restore)
            stack.callback(setattr, self._case, "finds_changes", self._case.finds_changes)
            self._case.finds_changes = False
            return self._call(draw)

    def _describe(self, probe: Probe) -> str:
        feed = self._case.feed
        if probe.kind != "new input" or feed is None:
            return probe.describe()
        name = feed.make(probe.number).name
        if feed.data:
            return f"On input {name}"
        return f"{probe.describe()} ({name})" if name else probe.describe()

    def _looser(self, other: Tolerance, later: bool = False) -> Tolerance:
        """Return the looser of this variant's tolerance and the reference's."""
        rtol = _largest_given(self._tolerance.rtol, other.rtol)
        atol = _largest_given(self._tolerance.atol, other.atol)
        arithmetic = least_precise(self.arithmetic, other.arithmetic)
        workload = self._case.workload
        if arithmetic.tf32 and rtol and isinstance(workload, NetworkStep):
            rtol = max(rtol, workload.tf32_rtol)
        return Tolerance(rtol, atol, _LATER_TOLERANCE_SCALE if later else 1, arithmetic)

    def _compare(
        self,
        expected: Output,
        actual: Output,
        tolerance: Tolerance,
        file: Path,
        other: Output | None = None,
        start: Output | None = None,
    ) -> Agreement:
        old, new = expected.returned, actual.returned
        if own_check := self._case.own_check:
            agreement = ask_own_check(own_check, pickle.loads(old), pickle.loads(new))
        else:
            returned = [
                leaf for leaf in (*old.values(), *new.values()) if isinstance(leaf, Numbers)
            ]
            if problem := missing_backward_pass(expected.gradients, actual.gradients, returned):
                return Agreement(problem)
            control, first = (each.returned if each else None for each in (other, start))
            agreement = compare_outputs(old, new, tolerance, control, first, self._excused)
            workload = self._case.workload
            if isinstance(workload, NetworkStep) and workload.judge:
                is_first_call = tolerance.scale == 1 and not start
                agreement = workload.judge(old, new, agreement, is_first_call)
        if expected.gradients and actual.gradients and not agreement.problem:
            noise: gradient_noise.Noise = {}
            for entry in read_entries(noise_file(file)):
                noise |= entry
            compare_gradients(expected.gradients, actual.gradients, tolerance, noise, agreement)
        return agreement


def _largest_given(*values: float | None) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _move_by_last_digit(value: Any) -> None:
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # it can't be written
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            overwrite(value, value.detach() * (1 + torch.finfo(value.dtype).eps))
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
            value *= 1 + np.finfo(value.dtype).eps
