"""The commands that a worker obeys. With `in_process`, the runner calls the same ones directly."""

import functools
import importlib
import linecache
import math
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchlib.errors import InputError, Unsupported
from benchlib.timing.spec.manifest import SystemInfo
from benchlib.timing.spec.records import Ceilings, Pilot, Trial
from benchlib.timing.spec.workload import Setup, as_workload
from benchlib.timing.worker.ceilings import measure_ceilings
from benchlib.timing.worker.compiling import use_private_cache
from benchlib.timing.worker.devices import open_device
from benchlib.timing.worker.failures import describe_failure
from benchlib.timing.worker.global_state import seed_everything
from benchlib.timing.worker.job import Job, Task
from benchlib.timing.worker.pilot import PilotOptions, run_pilot
from benchlib.timing.worker.stopwatch import Stopwatch
from benchlib.timing.worker.system_info import system_info
from benchlib.timing.worker.threads import PARALLEL_ELEMENTS, ThreadPinner, spread_threads
from benchlib.timing.worker.trial import TrialRecorder
from benchlib.timing.worker.turns import take_turns
from benchlib.timing.worker.warmup import WarmupEstimate

# These are slow to import, are often imported lazily, and do no harm before a set-up.
_WORTH_PRELOADING = (
    "torch._dynamo",
    "torchvision",
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
)
# One block of random size below each limit moves the allocator's small, medium and large blocks.
_PADDING_LIMITS = (512, 4096, 65536)

LocalSetups = Callable[[Task], Setup]  # gives a case's set-up from the caller's own memory


class TurnResult(NamedTuple):
    succeeded: bool
    core: int | None  # the core on which the turn ended


class Worker:
    """Holds the cases that are set up in one process.

    For a pilot, the runner calls `run_pilot`. For a round, it calls `set_up` for each case, then
    `take_turns` (or `take_one_turn` many times, if the cases are apart), and then `finish_trial`.
    A case that raises becomes a record with its failure, and does not end the worker.
    """

    def __init__(self, job: Job, local_setups: LocalSetups | None = None) -> None:
        """`local_setups` is for `in_process`, where exceptions pass through to the debugger."""
        self._job = job
        self._local_setups = local_setups
        self._caught: Any = (Unsupported, NotImplementedError) if local_setups else BaseException
        self._recorders: dict[int, TrialRecorder] = {}
        self._failed: dict[int, Trial] = {}
        self._padding: list[bytearray] = []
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

    def can_compute(self) -> bool:
        """Hangs or fails if an import started a thread pool or CUDA before the fork."""
        try:
            return bool(torch.ones(PARALLEL_ELEMENTS).add(1).to(self._job.device).any())
        except RuntimeError:
            return False

    def measure_ceilings(self, dtypes: list[str], max_bytes: float) -> Ceilings:
        return measure_ceilings(self._job.device, dtypes, max_bytes)

    def slow_imports(self) -> list[str]:
        """The slow modules that this process has imported, which later workers could inherit."""
        names = list(_WORTH_PRELOADING)
        # As it loads, the compiler fixes the folder of its headers, and may start GPU helpers.
        if self._job.device == "cpu" and not self._job.cold_compile:
            names.append("torch._inductor.compile_fx")
        return [name for name in names if name in sys.modules]

    def run_pilot(self, task: Task, options: PilotOptions) -> Pilot:
        try:
            open_device(self._job.device)
            return run_pilot(task.case, lambda: self._build(task), self._job.device, options)
        except self._caught as error:
            return Pilot(case=task.case, **describe_failure(error))

    def set_up(
        self, task: Task, warmup: WarmupEstimate, round_s: float, check_decay: bool, heap_seed: int
    ) -> bool:
        """Builds a case and warms it up for a round. Returns whether that succeeded."""

        def build_and_warm_up() -> None:
            self._shift_heap(random.Random(heap_seed))
            recorder = TrialRecorder(task.case, self._build(task))
            recorder.warm_up(warmup, round_s, check_decay)
            self._recorders[task.case] = recorder

        return self._attempt(task.case, build_and_warm_up)

    def take_turns(self, round_s: float, order_seed: int) -> None:
        """Times all the cases of this process by turns, for about `round_s` seconds each."""
        turn_takers = {
            case: functools.partial(self._attempt, case, recorder.take_sample)
            for case, recorder in self._recorders.items()
        }
        # Extra turns can rescue a ratio on a busy machine, but not the time of a single case.
        expected = [recorder.expected_sample_s for recorder in self._recorders.values()]
        turn_s = max(expected) if len(expected) > 1 else math.inf
        take_turns(turn_takers, round_s, random.Random(order_seed), expected_turn_s=turn_s)

    def probe_times(self, seconds: float, order_seed: int) -> dict[int, float]:
        """Each case's time per call over a few turns, whose samples are then discarded."""
        self.take_turns(seconds, order_seed)
        working = self._recorders.keys() - self._failed.keys()
        return {case: self._recorders[case].discard_samples() for case in working}

    def take_one_turn(self, case: int, turn: int, core: int | None) -> TurnResult:
        """One turn of a case that has this process to itself, starting on `core`."""
        spread_threads(core)
        succeeded = self._attempt(case, self._recorders[case].take_turn_after_waking, turn)
        return TurnResult(succeeded, spread_threads())

    def finish_trial(self, case: int) -> Trial:
        try:
            return self._failed.get(case) or self._recorders[case].finish()
        except self._caught as error:
            return Trial(case=case, **describe_failure(error))

    def _attempt(self, case: int, work: Callable[..., None], *arguments: Any) -> bool:
        """Records an exception as the case's failure. Returns whether the case still works."""
        try:
            work(*arguments)
        except self._caught as error:
            self._failed[case] = Trial(case=case, **describe_failure(error))
        return case not in self._failed

    def _build(self, task: Task) -> Stopwatch:
        """Runs the user's set-up function."""
        job = self._job
        device = open_device(job.device)
        setup = self._local_setups(task) if self._local_setups else self._unpickle_setup(task)
        if job.cold_compile:
            use_private_cache(job.code.with_name(f"compiled-{task.case}"))
        if self._pinner:
            self._pinner.before_set_up()
        seed_everything(job.seed)
        workload = as_workload(setup())
        # Variants draw different amounts in their set-ups, yet must get the same dropout masks.
        seed_everything(job.seed + 1)
        before_sample = self._pinner.before_sample if self._pinner else None
        return Stopwatch(workload, device, cold_cache=job.cold_cache, before_sample=before_sample)

    def _unpickle_setup(self, task: Task) -> Setup:
        """The code is unpickled again for each case, so that variants share no captured data."""
        with self._job.code.open("rb") as file:
            sources: Mapping[str, list[str]] = pickle.load(file)
            for name, lines in sources.items():
                linecache.cache[name] = (0, None, lines, name)
            setups, function_from_main = pickle.load(file)
        # torch.compile may look up a function's globals in the module that the function names.
        for name, value in function_from_main.__globals__.items():
            vars(sys.modules["__main__"]).setdefault(name, value)
        return functools.partial(setups[task.benchmark], **pickle.loads(task.arguments))

    def _shift_heap(self, rng: random.Random) -> None:
        """All forks inherit one memory layout, so a lucky alignment would repeat in every round."""
        self._padding += [bytearray(rng.randrange(16, limit)) for limit in _PADDING_LIMITS]
