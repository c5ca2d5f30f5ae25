"""Runs the pilots of a group, one after the other, and records them.

A pilot makes a case's first calls and checks its outputs, before the case is timed.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from benchlib.calls.prepared import Feeding
from benchlib.checks.exchange import Exchange
from benchlib.checks.gradient_noise import precisions_for
from benchlib.results.records import FINAL_STATUSES, MemoryUse, Pilot
from benchlib.results.store import Journal
from benchlib.results.store.resume import add_digests
from benchlib.spec.failures import CaseFailed
from benchlib.timing.memory_use import measure_memory
from benchlib.timing.pilot import (
    PilotOptions,
    find_unstable_parts,
    replay,
    run_pilot,
    save_gradient_noise,
)
from benchlib.timing.places import Place
from benchlib.timing.processes.new_imports import worth_preloading
from benchlib.timing.request import Request

# A workload that prints in a loop must not flood the notebook.
_MAX_SHOWN_LINES = 200
# A replay always makes its first few calls, and then continues for up to this long.
_MAX_REPLAY_S = 0.3

R = TypeVar("R")


class PilotRunner:
    def __init__(
        self, request: Request, place: Place, memory_place: Place | None, journal: Journal
    ) -> None:
        """Create the runner. `memory_place` is None if memory cannot be measured."""
        self._request, self._settings = request, request.settings
        self._place, self._memory_place, self._journal = place, memory_place, journal
        self._reference_outputs = place.job.scratch / "reference-outputs"
        self._replayed_outputs = place.job.scratch / "replayed-outputs"
        self._reference_repeats = False  # whether the reference gives the same output on every call
        self._finds_gpu = request.finds_device and not journal.history.all_rounds
        self._libraries: dict[str, None] = {}  # those that the pilots imported, in order
        self._shown_lines: set[str] = set()

    def run_group(self, cases: list[int]) -> None:
        """Run and record the pilots that a group still lacks.

        The first variant that works is the reference. The other variants' outputs are compared with
        its output.
        """
        pilots = self._journal.history.pilots
        is_variant = len(cases) > 1
        is_checked = self._settings.check and is_variant
        reference: int | None = None
        output_is_saved = False
        for case in cases:
            if not is_checked:
                if self._needs_pilot(case, reference=None):
                    self._record(self._examine(case, reference=None, is_variant=is_variant))
            elif reference is None:
                # No variant has worked so far, so try this one as the reference.
                if self._needs_pilot(case, reference=case):
                    self._record(self._examine(case, reference=case, is_variant=True))
                    output_is_saved = pilots[case].status == "ok"
                reference = case if pilots[case].status == "ok" else None
            elif self._needs_pilot(case, reference):
                if not output_is_saved:
                    # A resumed run has lost the reference's output, so run its pilot again. Do not
                    # record it, because a failure here must not undo the reference's results.
                    repeated = self._examine(reference, reference, is_variant=True)
                    output_is_saved = repeated.status == "ok"
                usable_reference = reference if output_is_saved else None
                self._record(self._examine(case, usable_reference, is_variant=True))

    def _needs_pilot(self, case: int, reference: int | None) -> bool:
        """Return whether the case's pilot must be run.

        A recorded pilot is run again if it had another reference, or if it failed in a way that may
        not happen again.
        """
        pilot = self._journal.history.pilots.get(case)
        if pilot is None:
            return True
        if pilot.status == "ok":
            return pilot.check.reference != reference
        return pilot.status not in FINAL_STATUSES

    def _record(self, pilot: Pilot) -> None:
        add_digests(pilot.sources)
        self._journal.add(pilot)

    def _examine(self, case: int, reference: int | None, is_variant: bool) -> Pilot:
        """Run a case's pilot, and compare its outputs with those of the case `reference`.

        If the case is the reference itself, it saves its outputs for the later variants instead. If
        `reference` is None, the outputs are not checked.
        """
        options = PilotOptions(self._settings.seconds, is_variant, self._finds_gpu)
        if reference is not None:
            exchange = Exchange(self._reference_outputs, is_reference=reference == case)
            options = options._replace(check=exchange, reference_repeats=self._reference_repeats)
        pilot = Pilot(case=case)
        # The pilots whose calls may have changed the state from which a check starts.
        predecessors: list[Pilot] = []
        if reference is not None and reference != case and not self._reference_repeats:
            predecessors.append(self._journal.history.pilots[reference])
        try:
            pilot, libraries = self._run(self._place, case, run_pilot, options)
            self._libraries |= dict.fromkeys(libraries)
            self._place.preload(worth_preloading(libraries, self._place.job))
            pilot.check.reference = reference
            if pilot.status == "ok" and reference == case:
                self._reference_repeats = pilot.check.repeats
                if pilot.check.gradients and not pilot.check.repeats:
                    self._save_gradient_noise(pilot)
            if pilot.status == "ok" and reference is not None and not self._reference_repeats:
                predecessors.append(pilot)
                self._replay(pilot, reference)
            if pilot.status == "ok" and self._settings.memory:
                pilot.memory = self._measure_memory(pilot)
        except CaseFailed as failed:
            pilot = replace(pilot, **failed.failure)
        # If earlier calls left changes that cannot be undone, a mismatch does not prove a fault.
        # The pilot is then repeated without the check, so that the case can still be timed.
        if pilot.status == "mismatch" and any(p.process.leaves_changes for p in predecessors):
            pilot = self._examine(case, None, is_variant)
            pilot.check.reference = reference
            pilot.check.is_undecided = True
        return pilot

    def _save_gradient_noise(self, pilot: Pilot) -> None:
        feeding = Feeding(changed=pilot.signs.changed_inputs)
        exchange = Exchange(
            self._reference_outputs, is_reference=True, arithmetic=pilot.check.arithmetic
        )
        for precision in precisions_for(exchange.arithmetic):
            self._run(self._place, pilot.case, save_gradient_noise, feeding, exchange, precision)

    def _replay(self, pilot: Pilot, reference: int) -> None:
        """Check a stateful workload against the reference, after equal numbers of calls.

        This needs a new side, which has made no calls yet. After a mismatch, the check is repeated
        without the parts of the state that rounding alone changes, if the reference has any.
        """
        file = self._replayed_outputs
        seconds = min(_MAX_REPLAY_S, self._settings.seconds)
        exchange = Exchange(file, reference == pilot.case, pilot.check.arithmetic)
        feeding = Feeding(changed=pilot.signs.changed_inputs)
        try:
            self._run(self._place, pilot.case, replay, feeding, exchange, seconds)
        except CaseFailed as failed:
            unstable: frozenset[str] = frozenset()
            if failed.failure["status"] == "mismatch":
                changed = self._journal.history.pilots[reference].signs.changed_inputs
                with contextlib.suppress(CaseFailed):
                    arguments = Feeding(changed=changed), file
                    unstable = self._run(self._place, reference, find_unstable_parts, *arguments)
            if not unstable:
                raise
            exchange = exchange._replace(excused=unstable)
            self._run(self._place, pilot.case, replay, feeding, exchange, seconds)

    def _measure_memory(self, pilot: Pilot) -> MemoryUse:
        place = self._memory_place
        if place is None:
            return MemoryUse(obstacle="no process")
        try:
            return self._run(place, pilot.case, measure_memory, pilot, list(self._libraries))
        except CaseFailed:
            if place is self._place:
                raise
            # The case has worked in the caller, so the new interpreter probably lacks something.
            return MemoryUse(obstacle="no process")

    def _run(self, place: Place, case: int, command: Callable[..., R], *arguments: Any) -> R:
        """Run one command on a new side, and show what the user's code printed there."""
        with contextlib.closing(place.open(case, self._request.process_configs[case])) as side:
            result = side.call(command, *arguments)
            for line in side.take_output().splitlines():
                if line not in self._shown_lines and len(self._shown_lines) < _MAX_SHOWN_LINES:
                    self._shown_lines.add(line)
                    print(line, file=sys.stderr)
        return result
