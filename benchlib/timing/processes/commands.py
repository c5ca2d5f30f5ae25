"""The commands that a worker obeys. With `in_process`, the caller runs the same ones itself."""

import functools
import importlib
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from benchlib.errors import InputError, Unsupported
from benchlib.timing.checks import decay
from benchlib.timing.checks.pilot import PilotOptions, run_pilot
from benchlib.timing.checks.probes import Checker, Exchange
from benchlib.timing.cuda.recorder import GpuTrialRecorder
from benchlib.timing.cuda.reuse import FreshState
from benchlib.timing.machine.compiling import use_private_cache
from benchlib.timing.machine.devices import Cuda, open_device
from benchlib.timing.machine.heap import age_allocator, shift_heap
from benchlib.timing.machine.system_info import system_info
from benchlib.timing.machine.threads import ThreadPinner, spread_threads
from benchlib.timing.profiling.recorder import ProfileRecorder
from benchlib.timing.revisions.imports import note_sources
from benchlib.timing.sampling.ceilings import measure_ceilings
from benchlib.timing.sampling.prepared import PreparedCase
from benchlib.timing.sampling.stopwatch import Stopwatch
from benchlib.timing.sampling.trial import SHORT_CALL_S, TrialRecorder
from benchlib.timing.sampling.turns import TurnOutcome, take_turns
from benchlib.timing.spec.failures import Failure, describe_failure
from benchlib.timing.spec.job import Job, Task
from benchlib.timing.spec.manifest import SystemInfo
from benchlib.timing.spec.records import CallProfile, Ceilings, HeldSampling, Pilot, Trial, Warmup
from benchlib.timing.transfer.user_code import UserCode, UserCodeLoader

# These are slow to import, are often imported lazily, and do no harm before a set-up.
_WORTH_PRELOADING = (
    "torch._dynamo",
    "torch.utils.serialization",
    "torchvision",
    "torchao",
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
)


T = TypeVar("T")
LocalSetups = Callable[[Task], UserCode]  # gives a case's code from the caller's own memory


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
    seed: int  # for the layout of the heap, and for the call at which the timing begins


class Worker:
    """Holds the cases that are set up in one process.

    For a pilot, the schedule calls `run_pilot`. For a round, it calls `set_up` for each case, then
    `take_turns` (or `take_one_turn` many times, if the cases are apart), `finish_trial`, and
    last `check_after_timing`.
    On CUDA, `forget_cases` may then make it ready for the next pilot or round.
    A case that raises becomes a record with its failure, and does not end the worker.
    """

    def __init__(self, job: Job, local_setups: LocalSetups | None = None) -> None:
        """`local_setups` is for `in_process`, where exceptions pass through to the debugger."""
        self._job = job
        self._local_setups = local_setups
        self._caught: Any = (Unsupported, NotImplementedError) if local_setups else BaseException
        self._recorders: dict[int, TrialRecorder] = {}
        self._prepared: dict[int, PreparedCase] = {}
        self._profilers: dict[int, ProfileRecorder] = {}
        self._failed: dict[int, Trial] = {}
        self._special_values: dict[int, decay.SpecialValues] = {}  # after the first call
        self._padding: list[Any] = []
        self._loader = UserCodeLoader(job)
        self._fresh_state: FreshState | None = None
        self._pinner = None if local_setups else ThreadPinner()

    def describe_system(self) -> SystemInfo | InputError:
        """Returns the error, for the schedule to raise, if the job's device is absent."""
        try:
            open_device(self._job.device)
        except InputError as error:
            return error
        return system_info(self._job.device)

    def import_problem(self, modules: Sequence[str]) -> str:
        """Why one of these modules can't be imported here. It is empty if all can."""
        try:
            for name in modules:
                importlib.import_module(name)
        except Exception as error:
            return describe_failure(error)["reason"]
        return ""

    def remember_fresh_state(self) -> None:
        self._fresh_state = FreshState()

    def forget_cases(self) -> bool:
        """Drops all that the cases have made. Returns whether the process may serve others."""
        for held in (self._recorders, self._prepared, self._failed, self._special_values):
            held.clear()
        self._padding.clear()
        self._loader.forget()
        return self._fresh_state is not None and self._fresh_state.is_regained()

    def measure_ceilings(self, dtypes: list[str], max_bytes: float) -> Ceilings:
        with torch.autocast(self._job.device.partition(":")[0], enabled=False):
            return measure_ceilings(self._job.device, dtypes, max_bytes)

    def slow_imports(self) -> list[str]:
        """The slow modules that this process has imported, which later workers could inherit."""
        names = list(_WORTH_PRELOADING)
        # As it loads, the compiler fixes the folder of its headers, and may start GPU helpers.
        if self._job.device == "cpu" and not self._job.cold_compile:
            names.append("torch._inductor.compile_fx")
        return [name for name in names if name in sys.modules]

    def share_data(self) -> None:
        """From now on, the cases that are set up here share the caller's large tensors."""
        self._loader.shares_data = True

    def expect_crowding(self) -> None:
        """Earlier processes have had to wait for cores, so this one pins its threads at once."""
        if self._pinner:
            self._pinner.expects_crowding = True

    def share_mapped_data(self) -> None:
        """Like `share_data`, but they take no memory of their own. That is not for timed rounds."""
        self._loader.shares_data = self._loader.data.is_mapped = True

    def unchanged_bytes(self) -> int:
        """The size of the caller's large tensors. It is 0 if the cases have written to any."""
        return self._loader.data.unchanged_bytes()

    def run_pilot(self, task: Task, options: PilotOptions) -> Pilot:
        try:
            pilot = run_pilot(task.case, lambda: self._build(task), self._job.device, options)
        except self._caught as error:
            return Pilot(case=task.case, **describe_failure(error))
        if options.is_variant and not pilot.signs.changed_inputs:
            pilot.process.unchanged_bytes = self.unchanged_bytes()
        if self._job.compares_environments:
            note_sources(pilot, self._job)
        return pilot

    def replay(
        self, task: Task, changed_inputs: Sequence[int], exchange: Exchange, seconds: float
    ) -> Failure | None:
        """Checks a workload with state against the reference, after equal numbers of calls."""
        return self._check(
            lambda: Checker(self._build(task, changed_inputs), exchange.tf32).replay(
                exchange, seconds
            )
        )

    def starts_as_it_ended(self, task: Task, changed_inputs: Sequence[int], file: Path) -> bool:
        """Whether a case has no state that moved between its first call and the end of a round."""
        return Checker(self._build(task, changed_inputs)).starts_as_it_ended(file)

    def set_up(
        self,
        task: Task,
        changed_inputs: Sequence[int],
        warmup: Warmup,
        held: HeldSampling | None,
        options: SetUpOptions,
    ) -> bool:
        """Builds a case and warms it up for a round. Returns whether that succeeded."""
        case = task.case

        def build_and_warm_up() -> None:
            device, rng = open_device(self._job.device), random.Random(options.seed)
            self._padding += [*shift_heap(rng), *device.shift_memory(rng)]
            self._prepared[case] = self._build(task, changed_inputs)
            watch, on_device = self._prepared[case].watch, self._job.on_device_clock
            recorder = (
                GpuTrialRecorder(case, watch, warmup, device, held, on_device)
                if isinstance(device, Cuda)
                else TrialRecorder(case, watch, warmup)
            )
            output = recorder.make_first_call()
            if options.check_decay:
                self._special_values[case] = decay.find_special_values(watch.workload, output)
            del output  # later calls should find its memory free
            recorder.warm_up(options.round_s, options.turn_s, rng)
            self._recorders[case] = recorder

        self._attempt(case, build_and_warm_up)
        return case not in self._failed

    def take_turns(self, round_s: float, extra_s: float, order_seed: int) -> None:
        """Times all the cases of this process by turns, for about `round_s` seconds each."""
        takers = {case: functools.partial(self._take_turn, case) for case in self._recorders}
        take_turns(takers, round_s, random.Random(order_seed), extra_s=extra_s)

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
            self._profilers[case] = ProfileRecorder(case, self._prepared[case].watch, on_gpu)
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
            if (before := self._special_values.get(case)) is not None:
                watch = self._prepared[case].watch
                output = watch.call()[1] if min(trial.seconds) < SHORT_CALL_S else None
                now = decay.find_special_values(watch.workload, output)
                trial.decay = decay.find_decay(before, now)
        except self._caught as error:
            return Trial(case=case, **describe_failure(error))
        return trial

    def check_after_timing(
        self, case: int, exchange: Exchange, with_new_values: bool
    ) -> Failure | None:
        checker = Checker(self._prepared[case], exchange.tf32)
        return self._check(lambda: checker.check_after_timing(exchange, with_new_values))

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

    def _build(self, task: Task, changed_inputs: Sequence[int] = ()) -> PreparedCase:
        """Runs the user's set-up function. `changed_inputs` are restored before every call."""
        job = self._job
        age_allocator()
        new_stopwatch = functools.partial(
            Stopwatch,
            device=open_device(job.device),
            cold_cache=job.cold_cache,
            before_sample=self._pinner.before_sample if self._pinner else None,
        )
        code = self._local_setups(task) if self._local_setups else self._loader.load(task)
        if job.cold_compile:
            use_private_cache(job.code.with_name(f"compiled-{task.case}"))
        if self._pinner:
            self._pinner.before_set_up()
        prepared = PreparedCase(code.setup, new_stopwatch, job.seed, code.own_check)
        if prepared.inputs and changed_inputs:
            prepared.inputs.remember(changed_inputs)
            prepared.restore_before_each_call(changed_inputs)
        if self._pinner:
            self._pinner.after_set_up()
        return prepared
