"""The commands that a worker obeys. In-process mode calls the same ones directly."""

import functools
import importlib
import linecache
import math
import pickle
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from benchlib.spec.errors import InputError, Unsupported
from benchlib.spec.records import Ceilings, Pilot, Trial
from benchlib.spec.workload import Setup, as_workload
from benchlib.worker.bench import Bench
from benchlib.worker.ceilings import measure_ceilings
from benchlib.worker.compiling import use_private_cache
from benchlib.worker.devices import open_device
from benchlib.worker.environment import environment
from benchlib.worker.failures import failure
from benchlib.worker.job import Job, Task
from benchlib.worker.pilot import PilotOrders, fly_pilot
from benchlib.worker.placement import Seating, settle
from benchlib.worker.state import seed_everything
from benchlib.worker.timing import Stopwatch
from benchlib.worker.turns import take_turns
from benchlib.worker.warmup import Scouting

# Slow to import, often imported lazily, and harmless to import ahead of a set-up.
_WORTH_PRELOADING = (
    "torch._dynamo",
    "torchvision",
    "scipy.linalg",
    "scipy.sparse",
    "scipy.special",
)


class Host:
    """Holds the cases that are set up in this process."""

    def __init__(self, job: Job, own_setup: Callable[[Task], Setup] | None = None) -> None:
        """`own_setup` is for in-process mode, where exceptions pass through to the debugger."""
        self._job = job
        self._own_setup = own_setup
        self._caught: Any = (Unsupported, NotImplementedError) if own_setup else BaseException
        self._benches: dict[int, Bench] = {}
        self._failed: dict[int, Trial] = {}
        self._padding: list[Any] = []
        self._seating = None if own_setup else Seating()

    def describe(self) -> dict[str, dict[str, Any]] | InputError:
        try:
            open_device(self._job.device)
        except InputError as error:
            return error
        return environment(self._job.device)

    def lacking(self, modules: list[str]) -> str:
        """Why one of these can't be imported here; empty if all can."""
        try:
            for name in modules:
                importlib.import_module(name)
        except Exception as error:
            return failure(error)["reason"]
        return ""

    def can_compute(self) -> bool:
        """Hangs or fails if an import started thread pools or CUDA before the fork."""
        try:
            return bool(torch.ones(1 << 17).add(1).to(self._job.device).any())
        except RuntimeError:
            return False

    def ceilings(self, dtypes: list[str], most_bytes: float) -> Ceilings:
        device = self._job.device
        return measure_ceilings(device, open_device(device), dtypes, most_bytes)

    def slow_imports(self) -> list[str]:
        # As it loads, the compiler fixes the folder of its headers, and may start GPU helpers.
        may_share_compiler = self._job.device == "cpu" and not self._job.cold_compile
        names = [*_WORTH_PRELOADING, *["torch._inductor.compile_fx"] * may_share_compiler]
        return [name for name in names if name in sys.modules]

    def pilot(self, task: Task, orders: PilotOrders) -> Pilot:
        try:
            open_device(self._job.device)
            return fly_pilot(task.case, lambda: self._set_up(task), self._job.device, orders)
        except self._caught as error:
            return Pilot(case=task.case, **failure(error))

    def prepare(
        self, task: Task, found: Scouting, round_s: float, watch_decay: bool, layout_seed: int
    ) -> bool:
        def work() -> None:
            self._shift_heap(random.Random(layout_seed))
            bench = Bench(task.case, self._set_up(task))
            bench.warm_up(found.call_s, found.warmup_calls, round_s, watch_decay)
            self._benches[task.case] = bench

        return self._attempt(task.case, work)

    def take_turns(self, round_s: float, order_seed: int) -> None:
        players = {
            case: functools.partial(self._attempt, case, bench.turn)
            for case, bench in self._benches.items()
        }
        # Only a comparison is worth waiting for: a lone case's time would be off all the same.
        turns = [bench.turn_s for bench in self._benches.values()]
        turn_s = max(turns) if len(turns) > 1 else math.inf
        take_turns(players, round_s, random.Random(order_seed), turn_s=turn_s)

    def rehearse(self, seconds: float, order_seed: int) -> dict[int, float]:
        """Each case's time in a short spell of turns, of which nothing is kept."""
        self.take_turns(seconds, order_seed)
        live = self._benches.keys() - self._failed.keys()
        return {case: self._benches[case].forget() for case in live}

    def visit(self, case: int, number: int, core: int | None) -> tuple[bool, int | None]:
        """Starts on `core`. Gives whether it worked, and the core on which it ended."""
        settle(core)
        return self._attempt(case, self._benches[case].visit, number), settle()

    def trial(self, case: int) -> Trial:
        try:
            return self._failed.get(case) or self._benches[case].trial()
        except self._caught as error:
            return Trial(case=case, **failure(error))

    def _attempt(self, case: int, work: Callable[..., None], *arguments: Any) -> bool:
        try:
            work(*arguments)
        except self._caught as error:
            self._failed[case] = Trial(case=case, **failure(error))
        return case not in self._failed

    def _set_up(self, task: Task) -> Stopwatch:
        job = self._job
        device = open_device(job.device)
        setup = self._own_setup(task) if self._own_setup else self._shipped_setup(task)
        if job.cold_compile:
            use_private_cache(job.code.with_name(f"compiled-{task.case}"))
        hooks: dict[str, Any] = {}
        if self._seating:
            self._seating.before_set_up()
            hooks["before_sample"] = self._seating.before_sample
        seed_everything(job.seed)
        workload = as_workload(setup())
        # Variants draw different amounts in set-up, yet must see the same dropout masks.
        seed_everything(job.seed + 1)
        return Stopwatch(workload, device, cold_cache=job.cold_cache, **hooks)

    def _shipped_setup(self, task: Task) -> Setup:
        """Unpickled for each case, so that variants share no captured data."""
        with self._job.code.open("rb") as file:
            sources: Mapping[str, list[str]] = pickle.load(file)
            for name, lines in sources.items():
                linecache.cache[name] = (0, None, lines, name)
            setups, anchor = pickle.load(file)
        # torch.compile may look a function's globals up in the module that it names.
        for name, value in anchor.__globals__.items():
            vars(sys.modules["__main__"]).setdefault(name, value)
        return functools.partial(setups[task.benchmark], **pickle.loads(task.arguments))

    def _shift_heap(self, rng: random.Random) -> None:
        """Forks inherit one layout, and a lucky alignment would repeat in every round."""
        self._padding += [bytearray(rng.randrange(16, limit)) for limit in (512, 4096, 65536)]
