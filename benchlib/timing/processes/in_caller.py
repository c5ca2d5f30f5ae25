"""The pool whose workers are the caller itself, for work that no other process can do."""

import asyncio
import dataclasses
import random
import sys
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import torch

from benchlib.timing.machine.global_state import GlobalState, set_numba_threads, thread_pools
from benchlib.timing.machine.threads import running_threads
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.spec.job import Job
from benchlib.timing.transfer.user_code import UserCode

# A pool's threads spin for up to about this long after their last work.
_MAX_SPINNING_S = 0.3
# Other threads' CPU time is counted at the system's ticks, so a look must outlast one of those.
_LOOK_S = 0.02

P = ParamSpec("P")
R = TypeVar("R")


class CallerPool(Pool):
    place = "caller"

    def __init__(self, job: Job, code: UserCode, is_asked_for: bool) -> None:
        """`is_asked_for` with `in_process`: exceptions then pass through, and changes stay."""
        # A cache in the caller outlasts a measurement, so the next one must draw other inputs.
        super().__init__(
            dataclasses.replace(job, inputs_seed=random.SystemRandom().getrandbits(32)), code
        )
        self._is_asked_for = is_asked_for

    def start_worker(
        self, config: ProcessConfig, timeout: float, reuse: bool = False
    ) -> WorkerHandle:
        worker = Worker(self.job, self.code, in_caller=True, is_debugged=self._is_asked_for)
        return _CallerAsWorker(worker, config.threads)


class _CallerAsWorker:
    """Each has its own threads and switches, which hold while it is not suspended."""

    def __init__(self, worker: Worker, threads: int) -> None:
        self._worker, self._threads = worker, threads
        self._callers_state = GlobalState()
        self._own_state: GlobalState | None = None  # while it is suspended
        thread_pools().limit(limits=threads)
        torch.set_num_threads(threads)
        _wait_for_spinning_threads()

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        # A kernel's running loop would keep the worker from finishing a coroutine.
        loop, numba_threads = asyncio._get_running_loop(), set_numba_threads(self._threads)
        asyncio._set_running_loop(None)
        try:
            return method(self._worker, *args, **kwargs)
        finally:
            asyncio._set_running_loop(loop)
            if numba_threads:
                set_numba_threads(numba_threads)

    def suspend(self) -> None:
        if self._own_state is None:
            self._own_state = GlobalState()
            self._callers_state.restore()
            _wait_for_spinning_threads()

    def resume(self) -> None:
        if self._own_state is not None:
            self._own_state.restore()
            self._own_state = None

    def take_output(self) -> str:
        return ""  # the user has seen it

    def close(self) -> None:
        try:
            self._worker.give_back()
        finally:
            self._callers_state.restore()


def _wait_for_spinning_threads() -> None:
    """They would take cores from the next variant."""
    deadline = time.perf_counter() + _MAX_SPINNING_S
    while time.perf_counter() < deadline:
        if sys.platform == "linux":
            is_quiet = len(running_threads()) <= 1
        else:
            before = time.process_time()
            time.sleep(_LOOK_S)
            is_quiet = time.process_time() - before < _LOOK_S / 4
        if is_quiet:
            return
