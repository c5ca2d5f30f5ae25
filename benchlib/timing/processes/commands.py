"""The commands that a worker obeys. If no other process can, the caller runs them itself."""

import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from benchlib.errors import InputError, Unsupported
from benchlib.timing.checks import decay
from benchlib.timing.checks.first_outputs import with_advice_on_inputs
from benchlib.timing.checks.pilot import PilotOptions, run_pilot
from benchlib.timing.checks.probes import Checker, Exchange
from benchlib.timing.cuda.recorder import GpuTrialRecorder
from benchlib.timing.cuda.reuse import FreshState
from benchlib.timing.machine import compiling
from benchlib.timing.machine.devices import Cuda, open_device
from benchlib.timing.machine.heap import fill_heap_gaps, shift_heap
from benchlib.timing.machine.system_info import system_info
from benchlib.timing.machine.threads import ThreadPinner, spread_threads
from benchlib.timing.processes.borrowing import Borrower
from benchlib.timing.processes.building import build_case
from benchlib.timing.processes.keeping import Keeper, KeptCode
from benchlib.timing.processes.new_imports import NewImports
from benchlib.timing.profiling.recorder import ProfileRecorder
from benchlib.timing.revisions import sources
from benchlib.timing.sampling.ceilings import measure_ceilings
from benchlib.timing.sampling.prepared import Feeding, PreparedCase
from benchlib.timing.sampling.trial import SHORT_CALL_S, TrialRecorder
from benchlib.timing.sampling.turns import TurnOutcome, take_turns
from benchlib.timing.spec.drawing import Drawing
from benchlib.timing.spec.failures import Failure, describe_failure
from benchlib.timing.spec.job import Job
from benchlib.timing.spec.manifest import SystemInfo
from benchlib.timing.spec.records import (
    CallProfile,
    Ceilings,
    HeldSampling,
    Pilot,
    Trial,
    Warmup,
    Writes,
)
from benchlib.timing.transfer.user_code import UserCode
from benchlib.timing.values.compiled import runs_compiled_code

T = TypeVar("T")


class ProbeTimes(NamedTuple):
    seconds: dict[int, float]  # for each case that still works
    core: int | None  # the core on which the probe ended


class TurnResult(NamedTuple):
    outcome: TurnOutcome
    core: int | None  # the core on which the turn ended


class SetUpOptions(NamedTuple):
    round_s: float  # the timed seconds for this case
    turn_s: float  # how long a turn should be, if that is more than one sample
    check_decay: bool
    writes: Writes  # of all the variants, so that they are treated alike
    moves_memory: bool
    seed: int  # for the layout of the heap, and for the call at which the timing begins


class Worker:
    """Holds the cases that are set up in one process.

    For a pilot, the schedule calls `run_pilot`. For a round, it calls `set_up` for each case, then
    `take_turns` (or `take_one_turn` many times, if the cases are apart), `finish_trial`, and
    last `check_after_timing`.
    On CUDA, `forget_cases` may then make it ready for the next pilot or round.
    A case that raises becomes a record with its failure, and does not end the worker.
    """

    def __init__(
        self, job: Job, code: UserCode, in_caller: bool = False, is_debugged: bool = False
    ) -> None:
        """With `is_debugged`, exceptions pass through, and changes to the caller's objects stay."""
        self._job, self._code = job, code
        self._caught: Any = (Exception, SystemExit) if in_caller else BaseException
        if is_debugged:
            self._caught = (Unsupported, NotImplementedError)
        self._recorders: dict[int, TrialRecorder] = {}
        self._prepared: dict[int, PreparedCase] = {}
        self._profilers: dict[int, ProfileRecorder] = {}
        self._failed: dict[int, Trial] = {}
        self._special_values: dict[int, decay.SpecialValues] = {}  # after the first call
        self._padding: list[Any] = []
        self._borrower = Borrower(code, in_caller, restores=in_caller and not is_debugged)
        self._fixed_memory: dict[int, int | None] = {}
        self._has_changed_objects = False
        self._compiled_at_start = compiling.activity()
        self._imports = NewImports()
        self._keeper: Keeper | None = None
        self.kept_code: KeptCode | None = None  # once it has this, it serves as a template
        self._fresh_state: FreshState | None = None
        self._pinner = None if in_caller else ThreadPinner()
        self._build = functools.partial(build_case, job, self._pinner)
        self._fills_gaps = job.cold_allocator and not in_caller

    def describe_system(self) -> SystemInfo | InputError:
        """Returns the error, for the schedule to raise, if the job's device is absent."""
        try:
            open_device(self._job.device)
        except InputError as error:
            return error
        return system_info(self._job.device)

    def loading_problem(self) -> str:
        """Why the code can't be loaded here. It is empty if it can."""
        try:
            self._code.load(0)
        except Exception as error:
            # For a revision that merely lacks a name, each pilot gives the reason.
            if isinstance(error, ImportError) or not self._job.compares_environments:
                return describe_failure(error)["reason"]
        return ""

    def remember_fresh_state(self) -> None:
        self._fresh_state = FreshState()

    def forget_cases(self) -> bool:
        """Drops all that the cases have made. Returns whether the process may serve others."""
        for held in (self._recorders, self._prepared, self._failed, self._special_values):
            held.clear()
        self._padding.clear()
        self.give_back()
        if self._fresh_state is None or self._has_changed_objects:
            return False
        return self._fresh_state.is_regained()

    def give_back(self) -> None:
        """Leaves the caller's objects as it found them, unless it is being debugged."""
        sources.stop_recording()  # after an exception
        self._borrower.give_back()

    def measure_ceilings(self, dtypes: list[str], max_bytes: float) -> Ceilings:
        with torch.autocast(self._job.device.partition(":")[0], enabled=False):
            return measure_ceilings(self._job.device, dtypes, max_bytes)

    def slow_imports(self) -> list[str]:
        """The slow modules that this process has imported, which later workers could inherit."""
        return self._imports.worth_preloading(self._job)

    def imported_libraries(self) -> list[str]:
        """The installed modules that this process has imported since it started."""
        return self._imports.libraries()

    def expect_crowding(self) -> None:
        """Earlier processes have had to wait for cores, so this one pins its threads at once."""
        if self._pinner:
            self._pinner.expects_crowding = True

    def run_pilot(self, case: int, options: PilotOptions) -> Pilot:
        job = self._job
        if job.shared_code:
            return Pilot(case=case, status="error", reason=job.shared_code)
        try:
            if job.records_sources:
                sources.start_recording()
            loaded = self._code.load(case)

            def build() -> PreparedCase:
                prepared = self._build(case, loaded, Feeding(Drawing(stream=options.stream)))
                if belongings and options.is_variant:
                    self._borrower.require_unchanged(loaded, belongings)
                self._keeper = Keeper(prepared.workload) if options.may_be_kept else None
                return prepared

            # The record would keep objects alive that the workload frees, and spoil its memory.
            belongings = None if options.memory else self._borrower.watch(loaded)
            pilot = run_pilot(case, build, loaded.setup, belongings, job.device, options)
        except self._caught as error:
            pilot = Pilot(case=case, **describe_failure(error))
        self._has_changed_objects |= pilot.status != "ok" or pilot.process.writes.objects
        if job.records_sources or job.compares_environments:
            sources.note_sources(pilot, job)
        return pilot

    def keep(self) -> bool:
        """After a pilot: tries to become a template, whose forks inherit the workload."""
        self.kept_code = self._keeper.kept_code() if self._keeper else None
        self._keeper = None
        if self._pinner:
            self._pinner.unpin()
        return self.kept_code is not None

    def replay(
        self, case: int, feeding: Feeding, exchange: Exchange, seconds: float
    ) -> Failure | None:
        """Checks a workload with state against the reference, after equal numbers of calls."""
        return self._check(
            lambda: Checker(self._build_for_a_check(case, feeding), exchange).replay(
                exchange, seconds
            )
        )

    def find_unstable_parts(self, case: int, feeding: Feeding, file: Path) -> frozenset[str]:
        return Checker(self._build_for_a_check(case, feeding)).find_unstable_parts(file)

    def starts_as_it_ended(self, case: int, feeding: Feeding, file: Path) -> bool:
        """Whether a case has no state that moved between its first call and the end of a round."""
        return Checker(self._build_for_a_check(case, feeding)).starts_as_it_ended(file)

    def set_up(
        self,
        case: int,
        feeding: Feeding,
        warmup: Warmup,
        held: HeldSampling | None,
        options: SetUpOptions,
    ) -> bool:
        """Builds a case and warms it up for a round. Returns whether that succeeded."""

        def build_and_warm_up() -> None:
            device, rng = open_device(self._job.device), random.Random(options.seed)
            self._padding += [*shift_heap(rng), *device.shift_memory(rng)]
            loaded = self._code.load(case)
            self._borrower.prepare_round(loaded, options.writes, options.moves_memory, rng)
            self._has_changed_objects |= options.writes.objects
            self._padding += fill_heap_gaps() if self._fills_gaps else []
            self._prepared[case] = self._build(case, loaded, feeding)
            self._fixed_memory[case] = self._borrower.fixed_memory(self._prepared[case].workload)
            watch, on_device = self._prepared[case].watch, self._job.on_device_clock
            recorder = (
                GpuTrialRecorder(case, watch, warmup, device, held, on_device)
                if isinstance(device, Cuda)
                else TrialRecorder(case, watch, warmup)
            )
            output = recorder.make_first_call()
            if options.check_decay:
                output = None if watch.feed else output  # other inputs give other outputs
                self._special_values[case] = decay.find_special_values(watch.workload, output)
            del output  # later calls should find its memory free
            recorder.warm_up(options.round_s, options.turn_s, rng)
            self._recorders[case] = recorder

        self._attempt(case, build_and_warm_up)
        return case not in self._failed

    def take_turns(self, round_s: float, extra_s: float, step: int, order_seed: int) -> None:
        """Times all the cases of this process by turns, for about `round_s` seconds each."""
        for case, recorder in self._recorders.items():
            if self._prepared[case].feed:  # a later pool may have taken its results' memory
                self._attempt(case, recorder.rewarm)
        takers = {case: functools.partial(self._take_turn, case) for case in self._recorders}
        take_turns(takers, round_s, random.Random(order_seed), extra_s=extra_s, step=step)

    def probe_times(self, seconds: float, order_seed: int, core: int | None) -> ProbeTimes:
        """Each case's best time over a few more turns, which belong to no trial."""
        spread_threads(core)
        best: dict[int, float] = {}

        def probe(case: int, turn: int) -> TurnOutcome:
            if (call_s := self._attempt(case, self._recorders[case].probe)) is None:
                return "failed"
            best[case] = min(call_s, best.get(case, call_s))
            return "undisturbed"

        for case, recorder in self._recorders.items():
            self._attempt(case, recorder.rewarm)
        takers = {case: functools.partial(probe, case) for case in self._recorders}
        take_turns(takers, seconds, random.Random(order_seed))
        times = {case: best[case] for case in best.keys() - self._failed.keys()}
        return ProbeTimes(times, spread_threads())

    def take_one_turn(self, case: int, turn: int, core: int | None) -> TurnResult:
        """One turn of a case that has this process to itself, starting on `core`."""
        spread_threads(core)
        self._attempt(case, self._recorders[case].rewarm)
        return self._end_turn(self._take_turn(case, turn))

    def profile_one_turn(self, case: int, core: int | None) -> TurnResult:
        """Like `take_one_turn`, under the profiler. `finish_profile` ends such a round."""
        spread_threads(core)
        if case in self._failed:
            return self._end_turn("failed")
        if case not in self._profilers:
            on_gpu = self._job.device.startswith("cuda")
            watch = self._prepared[case].watch
            is_compiled = runs_compiled_code(watch.workload, self._compiled_at_start)
            self._profilers[case] = ProfileRecorder(case, watch, on_gpu, is_compiled)
        return self._end_turn(self._attempt(case, self._profilers[case].take_turn) or "failed")

    def finish_profile(self, case: int, turns: Sequence[int]) -> CallProfile:
        """The case's profile, or its failure.

        Only those turns count.
        """
        if case in self._failed:
            return CallProfile(case=case, failure=self._failed[case].reason)
        try:
            return self._profilers[case].finish(turns)
        except self._caught as error:
            return CallProfile(case=case, failure=describe_failure(error)["reason"])

    def finish_trial(self, case: int) -> Trial:
        """The case's samples, or its failure."""
        if case in self._failed:
            return self._failed[case]
        try:
            trial = self._recorders[case].finish()
            trial.fixed_memory = self._fixed_memory[case]
            if (before := self._special_values.get(case)) is not None:
                watch = self._prepared[case].watch
                output = (
                    watch.call()[1]
                    if min(trial.seconds) < SHORT_CALL_S and not watch.feed
                    else None
                )
                now = decay.find_special_values(watch.workload, output)
                trial.decay = decay.find_decay(before, now)
        except self._caught as error:
            return Trial(case=case, **describe_failure(error))
        return trial

    def check_after_timing(
        self, case: int, exchange: Exchange, with_new_values: bool
    ) -> Failure | None:
        def find_problem() -> str:
            problem = Checker(prepared, exchange).check_after_timing(exchange, with_new_values)
            return with_advice_on_inputs(problem, prepared.feed)

        prepared = self._prepared[case]
        return self._check(find_problem)

    def _check(self, find_problem: Callable[[], str]) -> Failure | None:
        try:
            problem = find_problem()
        except self._caught as error:
            return describe_failure(error)
        return Failure(status="mismatch", reason=problem, traceback="") if problem else None

    def _attempt(self, case: int, work: Callable[..., T], *arguments: Any) -> T | None:
        """Does the work. If that raises, it records the case's failure and returns None."""
        try:
            return work(*arguments)
        except self._caught as error:
            self._failed[case] = Trial(case=case, **describe_failure(error))
            return None

    def _take_turn(self, case: int, turn: int) -> TurnOutcome:
        if case in self._failed:
            return "failed"
        return self._attempt(case, self._recorders[case].take_turn, turn) or "failed"

    def _end_turn(self, outcome: TurnOutcome) -> TurnResult:
        """For a process that is suspended next."""
        if self._pinner:
            self._pinner.after_turn()
        return TurnResult(outcome, spread_threads())

    def _build_for_a_check(self, case: int, feeding: Feeding) -> PreparedCase:
        loaded, self._has_changed_objects = self._code.load(case), True
        self._borrower.protect(loaded)
        return self._build(case, loaded, feeding)
