"""Runs each case's pilot in a new process, and repeats it when its findings need confirming."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace

from benchlib.timing.runner.plan import count_rounds
from benchlib.timing.runner.pool import Pool
from benchlib.timing.runner.processes import ProcessLost
from benchlib.timing.runner.request import Request
from benchlib.timing.spec.records import FINAL_STATUSES, Pilot
from benchlib.timing.store import Journal
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.job import Task
from benchlib.timing.worker.pilot import PilotOptions
from benchlib.timing.worker.trial import SLOW_CALL_S
from benchlib.timing.worker.warmup import PILOT_SAMPLES, SAMPLE_S

# A pilot watches for a warm-up for twice `seconds`, but a long run need not wait longer than this.
_MAX_WARMUP_WATCH_S = 5.0
# Other work can fake a warm-up or a trend in one process, but hardly in this many more.
_MAX_REPEATS = 2
# A workload that prints in a loop must not flood the notebook.
_MAX_SHOWN_LINES = 200


class PilotRunner:
    def __init__(
        self, request: Request, tasks: Sequence[Task], pool: Pool, journal: Journal
    ) -> None:
        self._request = request
        self._settings = request.settings
        self._tasks = tasks
        self._pool = pool
        self._journal = journal
        self._timing_only = PilotOptions(min(2 * self._settings.seconds, _MAX_WARMUP_WATCH_S))
        self._reference_output = pool.scratch / "reference-output"
        self._shown_lines: set[str] = set()

    def run_group(self, cases: list[int]) -> None:
        """Records the pilots that a group of variants still lacks.

        The first variant that works is the reference: the others' outputs are compared with its.
        """
        pilots = self._journal.history.pilots
        check = self._settings.check and len(cases) > 1
        reference: int | None = None
        output_is_saved = False
        for case in cases:
            if not check:
                if self._needs_pilot(case, None):
                    self._journal.add(self._run_case(case, None))
            elif reference is None:
                if self._needs_pilot(case, case):
                    self._journal.add(self._run_case(case, case))
                    output_is_saved = pilots[case].status == "ok"
                reference = case if pilots[case].status == "ok" else None
            elif self._needs_pilot(case, reference):
                if not output_is_saved:
                    # A resumed run has lost the reference's output. This pilot is not recorded,
                    # because a transient failure here must not undo the reference's results.
                    output_is_saved = self._run_case(reference, reference).status == "ok"
                self._journal.add(self._run_case(case, reference if output_is_saved else None))

    def _needs_pilot(self, case: int, reference: int | None) -> bool:
        """Whether it has none yet, has a failure that may be transient, or has a new reference."""
        pilot = self._journal.history.pilots.get(case)
        if pilot is None:
            return True
        if pilot.status == "ok":
            return pilot.reference != reference
        return pilot.status not in FINAL_STATUSES

    def _run_case(self, case: int, reference: int | None) -> Pilot:
        """A case that is its own reference saves its output for the variants after it."""
        options = replace(
            self._timing_only,
            memory=self._settings.memory,
            details=True,
            save_output_to=self._reference_output if reference == case else None,
            check_output_against=None if reference in (None, case) else self._reference_output,
        )
        pilot = replace(self._run_process(case, options), reference=reference)
        if pilot.status != "ok":
            return pilot
        # Measuring memory can double a call's time, so the times are taken again unless the call
        # is slow even at half of it.
        if options.memory and pilot.call_s < 2 * SLOW_CALL_S:
            if (again := self._run_process(case, self._timing_only)).status != "ok":
                return again
            pilot.setup_s, pilot.first_call_s = again.setup_s, again.first_call_s
            pilot.call_s, pilot.warmup_calls = again.call_s, again.warmup_calls
            pilot.trend = again.trend
        # A real warm-up or trend shows in every process, and a burst of other work does not.
        for _ in range(_MAX_REPEATS):
            if not (pilot.trend or self._warmup_is_expensive(pilot)):
                break
            if (again := self._run_process(case, self._timing_only)).status != "ok":
                return again
            pilot.warmup_calls = min(pilot.warmup_calls, again.warmup_calls)
            pilot.call_s = min(pilot.call_s, again.call_s)
            if again.trend != pilot.trend:
                pilot.trend = 0
        return pilot

    def _warmup_is_expensive(self, pilot: Pilot) -> bool:
        """Whether the warm-up would cost the rounds more than another pilot costs."""
        watch_s = min(self._timing_only.warmup_watch_s, PILOT_SAMPLES * max(SAMPLE_S, pilot.call_s))
        warmups_s = count_rounds([pilot], self._settings) * pilot.warmup_calls * pilot.call_s
        return warmups_s > pilot.setup_s + pilot.first_call_s + watch_s

    def _run_process(self, case: int, options: PilotOptions) -> Pilot:
        config = self._request.process_configs[case]
        try:
            worker = self._pool.start_worker(config, self._settings.timeout)
            with contextlib.closing(worker):
                pilot = worker.call(Worker.run_pilot, self._tasks[case], options)
                imports = worker.call(Worker.slow_imports)
        except ProcessLost as lost:
            return Pilot(case=case, **lost.failure)
        self._pool.preload(imports)
        self._show_output(worker.close())
        return pilot

    def _show_output(self, output: str) -> None:
        """Shows what the user's code printed, each line only once."""
        for line in output.splitlines():
            if line not in self._shown_lines and len(self._shown_lines) < _MAX_SHOWN_LINES:
                self._shown_lines.add(line)
                print(line, file=sys.stderr)
