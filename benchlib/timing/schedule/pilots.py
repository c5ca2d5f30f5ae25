"""Runs each case's pilot in a new process, and repeats it when its findings need confirming."""

import contextlib
import sys
from dataclasses import replace

from benchlib.timing.checks.pilot import PilotOptions
from benchlib.timing.checks.probes import Exchange
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, WorkerHandle
from benchlib.timing.processes.reuse import DOUBTFUL_AFTER_REUSE
from benchlib.timing.sampling.prepared import Feeding
from benchlib.timing.sampling.trial import SHORT_CALL_S, SLOW_CALL_S
from benchlib.timing.sampling.warmup import SAMPLE_S, USUAL_WARMUP_CALLS
from benchlib.timing.sampling.watching import PILOT_SAMPLES
from benchlib.timing.schedule.plan import count_rounds
from benchlib.timing.schedule.request import Request
from benchlib.timing.spec.failures import Failure
from benchlib.timing.spec.records import FINAL_STATUSES, Pilot
from benchlib.timing.store import Journal
from benchlib.timing.store.resume import add_digests

# A pilot watches for a warm-up for twice `seconds`, but a long run need not wait longer than this.
_MAX_WARMUP_WATCH_S = 5.0
# Other work can fake a warm-up or a trend in one process, but hardly in this many more.
_MAX_REPEATS = 2
# Such a pilot watches for this many times the calls of the warm-up, whose own are slower.
_CONFIRMING_FACTOR = 4
# If two threads share a core, each call takes some time slices.
_STUCK_CALL_S = 0.02
# A workload that prints in a loop must not flood the notebook.
_MAX_SHOWN_LINES = 200
# A replay makes its first few calls whatever they cost, and further ones for up to this long.
_MAX_REPLAY_S = 0.3
# A quicker set-up costs no more than the fork that would keep it.
_SLOW_SET_UP_S = 0.025


def _may_have_been_stuck(pilot: Pilot) -> bool:
    """Whether a pilot's threads may have shared a core.

    Two threads on one core make a quick call look slow, and it would then get few rounds.
    """
    is_threaded = (pilot.process.active_threads or 1) > 1
    return is_threaded and pilot.process.is_crowded and pilot.warmup.call_s >= _STUCK_CALL_S


def _is_worth_keeping(pilot: Pilot) -> bool:
    """A workload whose time keeps changing must begin each round anew."""
    is_slow = pilot.setup_s + (pilot.compilation.seconds or 0) >= _SLOW_SET_UP_S
    return pilot.status == "ok" and is_slow and not pilot.warmup.trend


class PilotRunner:
    def __init__(self, request: Request, pool: Pool, journal: Journal) -> None:
        self._request = request
        self._settings = request.settings
        self._pool = pool
        self._journal = journal
        self._timing_only = PilotOptions(
            min(2 * self._settings.seconds, _MAX_WARMUP_WATCH_S), self._settings.seconds
        )
        self._variants = {case for group in request.groups if len(group) > 1 for case in group}
        self._reference_outputs = pool.job.scratch / "reference-outputs"
        self._replayed_outputs = pool.job.scratch / "replayed-outputs"
        self._reference_repeats = False
        self._reuse = False  # whether a pilot may get a process that has served before
        self._imported_in_pilots: dict[str, None] = {}  # by those that measure memory
        self._shown_lines: set[str] = set()

    def run_group(self, cases: list[int]) -> None:
        """Records the pilots that a group of variants still lacks.

        The first variant that works is the reference: the others' outputs are compared with its.
        """
        pilots = self._journal.history.pilots
        check = self._settings.check and len(cases) > 1
        reference: int | None = None
        output_is_saved, self._reuse = False, self._pool.can_reuse
        for case in cases:
            if not check:
                if self._needs_pilot(case, None):
                    self._record(case, None)
            elif reference is None:
                if self._needs_pilot(case, case):
                    self._record(case, case)
                    output_is_saved = pilots[case].status == "ok"
                reference = case if pilots[case].status == "ok" else None
            elif self._needs_pilot(case, reference):
                if not output_is_saved:
                    # A resumed run has lost the reference's output. This pilot is not recorded,
                    # because a transient failure here must not undo the reference's results.
                    output_is_saved = self._run_case(reference, reference).status == "ok"
                self._record(case, reference if output_is_saved else None)

    def _record(self, case: int, reference: int | None) -> None:
        pilot = self._run_case(case, reference)
        if self._reuse and pilot.status in DOUBTFUL_AFTER_REUSE:
            self._reuse = False
            if (
                reference is None
                or reference == case
                or self._run_case(reference, reference).status == "ok"
            ):
                pilot = self._run_case(case, reference)
        self._pool.require_fit(pilot)
        add_digests(pilot.sources)
        self._journal.add(pilot)

    def _needs_pilot(self, case: int, reference: int | None) -> bool:
        """Whether it has none yet, has a failure that may be transient, or has a new reference."""
        pilot = self._journal.history.pilots.get(case)
        if pilot is None:
            return True
        if pilot.status == "ok":
            return pilot.check.reference != reference
        return pilot.status not in FINAL_STATUSES

    def _run_case(self, case: int, reference: int | None) -> Pilot:
        """Runs a case's pilot, with all the further processes that it needs.

        A case that is its own reference saves its outputs for the variants after it.
        """
        options = replace(
            self._timing_only,
            is_variant=case in self._variants,
            may_be_kept=self._may_keep(case),
            gpu_use=True,
            needs_device_clock=self._settings.clock == "device",
        )
        if reference is not None:
            exchange = Exchange(self._reference_outputs, reference == case)
            options = replace(options, check=exchange, reference_repeats=self._reference_repeats)
        if self._settings.memory:
            pilot = self._run_with_memory(case, options)
        else:
            pilot = self._run_process(case, replace(options, details=True))
        pilot.check.reference = reference
        if pilot.status == "ok" and reference == case:
            self._reference_repeats = pilot.check.repeats
        if pilot.status == "ok" and reference is not None and not self._reference_repeats:
            pilot = self._replay(pilot)
        return self._confirm_timing(pilot) if pilot.status == "ok" else pilot

    def _may_keep(self, case: int) -> bool:
        """Whether this case's rounds may be forks of one set-up.

        Variants get a new set-up in each round, or their luck with memory would last.
        """
        settings = self._settings
        is_cold = settings.cold_compile or settings.cold_allocator
        needs_new_set_ups = settings.fresh_processes or is_cold or settings.rounds == 1
        is_single = case not in self._variants and not self._pool.has_kept(
            self._request.kept_config(case)
        )
        return (
            self._pool.can_keep and is_single and settings.device == "cpu" and not needs_new_set_ups
        )

    def _run_with_memory(self, case: int, options: PilotOptions) -> Pilot:
        """Runs one pilot for the memory and, if needed, another for the rest.

        Measuring memory spoils a process's times, and checks would spoil its memory.
        """
        known = tuple(self._imported_in_pilots)
        for_memory = replace(self._timing_only, memory=True, details=True, imports=known)
        first = self._run_process(case, for_memory)
        if first.status == "ok" and len(self._imported_in_pilots) > len(known):
            # A library's own memory is no part of the workload, and later cases would not pay it.
            compilation, known = first.compilation, tuple(self._imported_in_pilots)
            first = self._run_process(case, replace(for_memory, imports=known))
            first.compilation = compilation
        # It can double a call's time, so this call is slow even at half of it.
        is_enough = first.warmup.call_s >= 2 * SLOW_CALL_S and not (
            options.is_variant or first.inputs
        )
        if first.status != "ok" or (is_enough and not self._settings.on_cuda):
            return first
        pilot = self._run_process(case, options)
        # The first one has also compiled, and has evaluated the details.
        first.compilation.reached_limit |= pilot.compilation.reached_limit
        first.compilation.recompilations = pilot.compilation.recompilations
        return replace(
            pilot,
            memory=first.memory,
            work=first.work,
            details=first.details,
            compilation=first.compilation,
        )

    def _replay(self, pilot: Pilot) -> Pilot:
        """Checks a workload with state in a new process, in which its calls can be counted."""
        reference = pilot.check.reference
        assert reference is not None
        exchange = Exchange(self._replayed_outputs, reference == pilot.case, pilot.check.arithmetic)
        failure = self._replay_once(pilot, exchange)
        if failure and failure["status"] == "mismatch":
            feeding = Feeding(changed=self._journal.history.pilots[reference].signs.changed_inputs)
            unstable: frozenset[str] = frozenset()
            with (
                contextlib.suppress(ProcessLost),
                contextlib.closing(self._start_worker(reference)) as worker,
            ):
                unstable = worker.call(
                    Worker.find_unstable_parts, reference, feeding, exchange.file
                )
            if unstable:
                failure = self._replay_once(pilot, exchange._replace(excused=unstable))
        return replace(pilot, **failure) if failure else pilot

    def _replay_once(self, pilot: Pilot, exchange: Exchange) -> Failure | None:
        seconds = min(_MAX_REPLAY_S, self._settings.seconds)
        feeding = Feeding(changed=pilot.signs.changed_inputs)
        try:
            with contextlib.closing(self._start_worker(pilot.case)) as worker:
                return worker.call(Worker.replay, pilot.case, feeding, exchange, seconds)
        except ProcessLost as lost:
            return lost.failure

    def _confirm_timing(self, pilot: Pilot) -> Pilot:
        """Repeats an unusual pilot. A real warm-up or trend shows in every process."""
        warmup = pilot.warmup
        for repeat in range(_MAX_REPEATS):
            is_unusual = warmup.trend or self._warmup_is_expensive(pilot)
            if not (is_unusual or (repeat == 0 and _may_have_been_stuck(pilot))):
                break
            options = replace(
                self._timing_only, stream=-1 - repeat, may_be_kept=self._may_keep(pilot.case)
            )
            if is_unusual and not warmup.trend:  # it need only outlast the warm-up
                needed_s = _CONFIRMING_FACTOR * warmup.calls * max(SAMPLE_S, warmup.call_s)
                options = replace(options, warmup_watch_s=min(options.warmup_watch_s, needed_s))
            if (again := self._run_process(pilot.case, options)).status != "ok":
                return again
            warmup.calls = min(warmup.calls, again.warmup.calls)
            warmup.call_s = min(warmup.call_s, again.warmup.call_s)
            warmup.mean_s = min(warmup.mean_s, again.warmup.mean_s)
            if again.warmup.cycle_calls:
                warmup.cycle_calls, warmup.cycle_s = again.warmup.cycle_calls, again.warmup.cycle_s
            if again.warmup.trend != warmup.trend:
                warmup.trend = 0
        return pilot

    def _warmup_is_expensive(self, pilot: Pilot) -> bool:
        """Whether the warm-up would cost the rounds more than another pilot costs."""
        call_s = pilot.warmup.call_s
        watch_s = min(self._timing_only.warmup_watch_s, PILOT_SAMPLES * max(SAMPLE_S, call_s))
        calls = pilot.warmup.calls - (USUAL_WARMUP_CALLS if call_s < SHORT_CALL_S else 0)
        warmups_s = count_rounds([pilot], self._settings) * calls * call_s
        return warmups_s > pilot.setup_s + pilot.first_call_s + watch_s

    def _start_worker(self, case: int) -> WorkerHandle:
        config = self._request.process_configs[case]
        return self._pool.start_worker(config, self._settings.timeout, self._reuse)

    def _run_process(self, case: int, options: PilotOptions) -> Pilot:
        try:
            with contextlib.ExitStack() as stack:
                worker = self._start_worker(case)
                stack.callback(worker.close)
                pilot = worker.call(Worker.run_pilot, case, options)
                imports = worker.call(Worker.slow_imports)
                if options.memory:
                    libraries = worker.call(Worker.imported_libraries)
                    self._imported_in_pilots |= dict.fromkeys(libraries)
                self._show_output(worker.take_output())
                if (
                    options.may_be_kept
                    and _is_worth_keeping(pilot)
                    and self._pool.keep(worker, self._request.kept_config(case))
                ):
                    stack.pop_all()
        except ProcessLost as lost:
            return Pilot(case=case, **lost.failure)
        self._pool.preload(imports)
        return pilot

    def _show_output(self, output: str) -> None:
        """Shows what the user's code printed, each line only once."""
        for line in output.splitlines():
            if line not in self._shown_lines and len(self._shown_lines) < _MAX_SHOWN_LINES:
                self._shown_lines.add(line)
                print(line, file=sys.stderr)
