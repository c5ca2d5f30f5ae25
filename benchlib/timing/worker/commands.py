"""The commands that a worker obeys. With `in_process`, the runner calls the same ones directly."""

import functools
import importlib
import math
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchlib.errors import InputError, Unsupported
from benchlib.timing.spec.manifest import SystemInfo
from benchlib.timing.spec.records import CallProfile, Ceilings, HeldSampling, Pilot, Trial
from benchlib.timing.worker.ceilings import measure_ceilings
from benchlib.timing.worker.checks import Checker, Exchange
from benchlib.timing.worker.compiling import use_private_cache
from benchlib.timing.worker.devices import Cuda, open_device
from benchlib.timing.worker.failures import Failure, describe_failure
from benchlib.timing.worker.gpu.recorder import GpuTrialRecorder
from benchlib.timing.worker.gpu.reuse import FreshState
from benchlib.timing.worker.heap import shift_heap
from benchlib.timing.worker.job import Job, Task
from benchlib.timing.worker.pilot import PilotOptions, run_pilot
from benchlib.timing.worker.prepared import PreparedCase
from benchlib.timing.worker.profiling.recorder import ProfileRecorder
from benchlib.timing.worker.revision import note_sources
from benchlib.timing.worker.stopwatch import Stopwatch
from benchlib.timing.worker.system_info import system_info
from benchlib.timing.worker.threads import ThreadPinner, spread_threads
from benchlib.timing.worker.trial import TrialRecorder
from benchlib.timing.worker.turns import TurnTaker, take_turns
from benchlib.timing.worker.user_code import UserCode, UserCodeLoader
from benchlib.timing.worker.warmup import WarmupEstimate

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
# A sample that has lost a time slice is slower by more than this factor.
_LOPSIDED_FACTOR = 1.5


LocalSetups = Callable[[Task], UserCode]  # gives a case's code from the caller's own memory


class ProbeTimes(NamedTuple):
    seconds: dict[int, float]  # for each case that still works
    core: int | None  # the core on which the probe ended


class TurnResult(NamedTuple):
    succeeded: bool
    core: int | None  # the core on which the turn ended
    was_calm: bool  # whether other work left its cores alone


class Worker:
    """Holds the cases that are set up in one process.

    For a pilot, the runner calls `run_pilot`. For a round, it calls `set_up` for each case, then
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
        self._padding: list[Any] = []
        self._loader = UserCodeLoader(job)
        self._fresh_state: FreshState | None = None
        self._pinner = None if local_setups else ThreadPinner()

    def describe_system(self) -> SystemInfo | InputError:
        """Returns the error, for the runner to raise, if the job's device is absent."""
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
        for held in (self._recorders, self._prepared, self._failed, self._padding):
            held.clear()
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
        if options.is_variant and not pilot.changed_inputs:
            pilot.unchanged_bytes = self.unchanged_bytes()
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
        warmup: WarmupEstimate,
        held: HeldSampling | None,
        round_s: float,
        check_decay: bool,
        heap_seed: int,
    ) -> bool:
        """Builds a case and warms it up for a round. Returns whether that succeeded."""

        def build_and_warm_up() -> None:
            device, rng = open_device(self._job.device), random.Random(heap_seed)
            self._padding += [*shift_heap(rng), *device.shift_memory(rng)]
            self._prepared[task.case] = self._build(task, changed_inputs)
            watch, on_device = self._prepared[task.case].watch, self._job.on_device_clock
            recorder = (
                GpuTrialRecorder(task.case, watch, device, held, on_device)
                if isinstance(device, Cuda)
                else TrialRecorder(task.case, watch)
            )
            recorder.warm_up(warmup, round_s, check_decay)
            self._recorders[task.case] = recorder

        return self._attempt(task.case, build_and_warm_up)

    def take_turns(self, round_s: float, order_seed: int) -> None:
        """Times all the cases of this process by turns, for about `round_s` seconds each."""
        recorders = self._recorders.values()
        # Extra turns can rescue a ratio on a busy machine, but not the time of a single case.
        expected = [recorder.expected_sample_s for recorder in recorders]
        take_turns(
            self._turn_takers(),
            round_s,
            random.Random(order_seed),
            expected_turn_s=max(expected) if len(expected) > 1 else math.inf,
            slow_sample_every=max((r.slow_sample_every for r in recorders), default=0),
            needs_more=self._is_lopsided,
        )

    def probe_times(self, seconds: float, order_seed: int, core: int | None) -> ProbeTimes:
        """Each case's best time over a few more turns, which belong to no trial."""
        spread_threads(core)
        counts = {case: recorder.sample_count for case, recorder in self._recorders.items()}
        for case, recorder in self._recorders.items():
            self._attempt(case, recorder.rewarm)
        take_turns(self._turn_takers(), seconds, random.Random(order_seed))
        working = self._recorders.keys() - self._failed.keys()
        times = {case: self._recorders[case].best_time_since(counts[case]) for case in working}
        return ProbeTimes(times, spread_threads())

    def take_one_turn(self, case: int, turn: int, core: int | None) -> TurnResult:
        """One turn of a case that has this process to itself, starting on `core`."""
        spread_threads(core)
        succeeded = self._attempt(case, self._recorders[case].take_turn_after_waking, turn)
        if self._pinner:
            self._pinner.after_turn()
        return TurnResult(succeeded, spread_threads(), self._recorders[case].was_calm)

    def profile_one_turn(self, case: int, core: int | None) -> TurnResult:
        """Like `take_one_turn`, under the profiler. `finish_profile` ends such a round."""
        spread_threads(core)
        if case not in self._failed:
            if case not in self._profilers:
                on_gpu = self._job.device.startswith("cuda")
                self._profilers[case] = ProfileRecorder(case, self._prepared[case].watch, on_gpu)
            self._attempt(case, self._profilers[case].take_turn)
        if self._pinner:
            self._pinner.after_turn()
        succeeded = case not in self._failed
        return TurnResult(
            succeeded, spread_threads(), not succeeded or self._profilers[case].was_calm
        )

    def finish_profile(self, case: int, turns: Sequence[int]) -> CallProfile:
        """Only those turns count."""
        if case in self._failed:
            return CallProfile(case=case, failure=self._failed[case].reason)
        try:
            return self._profilers[case].finish(turns)
        except self._caught as error:
            return CallProfile(case=case, failure=describe_failure(error)["reason"])

    def finish_trial(self, case: int) -> Trial:
        try:
            return self._failed.get(case) or self._recorders[case].finish()
        except self._caught as error:
            return Trial(case=case, **describe_failure(error))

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

    def _attempt(self, case: int, work: Callable[..., None], *arguments: Any) -> bool:
        """Records an exception as the case's failure. Returns whether the case still works."""
        try:
            work(*arguments)
        except self._caught as error:
            self._failed[case] = Trial(case=case, **describe_failure(error))
        return case not in self._failed

    def _is_lopsided(self) -> bool:
        """Whether one variant has had a calm sample and some have too few, which fakes a ratio."""
        each = [recorder.slowdowns_by_other_work() for recorder in self._recorders.values()]
        return len(each) > 1 and max(map(max, each)) > _LOPSIDED_FACTOR * min(map(min, each))

    def _turn_takers(self) -> dict[int, TurnTaker]:
        return {
            case: functools.partial(self._attempt, case, recorder.take_sample)
            for case, recorder in self._recorders.items()
        }

    def _build(self, task: Task, changed_inputs: Sequence[int] = ()) -> PreparedCase:
        """Runs the user's set-up function. `changed_inputs` are restored before every call."""
        job = self._job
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
