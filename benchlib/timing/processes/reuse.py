"""Lets one process serve many pilots and rounds, since opening a GPU takes most of a second."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import Process, ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.spec.records import Outcome, Status

# An earlier case may have caused these, so they count only if a fresh process repeats them.
# A timeout is left out, because waiting for it twice would cost too much.
DOUBTFUL_AFTER_REUSE: tuple[Status, ...] = ("mismatch", "error", "out_of_memory", "crashed")

P = ParamSpec("P")
R = TypeVar("R")


class GpuPool(Pool):
    """Keeps at most one idle worker, and takes new ones from another pool."""

    def __init__(self, source: Pool, can_reuse: bool) -> None:
        super().__init__(source.job, source.code)
        self.place, self.why_no_fork = source.place, source.why_no_fork
        self.is_last_resort = source.is_last_resort
        self.can_reuse = can_reuse
        self._source = source
        self._idle: tuple[ProcessConfig, Process[Worker]] | None = None

    def start_worker(
        self, config: ProcessConfig, timeout: float, reuse: bool = False
    ) -> WorkerHandle:
        reuse = reuse and self.can_reuse
        idle, self._idle = self._idle, None
        if idle and reuse and idle[0] == config and idle[1].is_alive():
            process = idle[1]
            process.restart_timeout(timeout)
            self.reuse_count += 1
        else:
            if idle:
                _end(idle[1])
            process = self._source.start_process(config, timeout)
            if reuse:
                process.call(Worker.remember_fresh_state)
        return _Loan(process, lambda: self._take_back(config, process) if reuse else _end(process))

    def prepare(self, configs: Sequence[ProcessConfig]) -> None:
        self._source.prepare(configs)

    def preload(self, modules: list[str]) -> None:
        self._source.preload(modules)

    def lost_templates(self) -> int:
        return self._source.lost_templates()

    def require_fit(self, outcome: Outcome) -> None:
        self._source.require_fit(outcome)

    def close(self) -> None:
        self._source.close()

    def _take_back(self, config: ProcessConfig, process: Process[Worker]) -> None:
        with contextlib.suppress(ProcessLost):
            if process.is_idle and process.is_alive():
                process.resume()
                if process.call(Worker.forget_cases):
                    self._idle = config, process
                    process.take_output()  # the next user must not get it
                    return
        _end(process)


def _end(process: Process[Worker]) -> None:
    """Waits for its death: the next one may need its memory, or the GPU all to itself."""
    process.close(descendants=True)


class _Loan:
    """A `WorkerHandle` that gives its process back when it is closed."""

    def __init__(self, process: Process[Worker], give_back: Callable[[], None]) -> None:
        self._process = process
        self._give_back = give_back
        self._is_closed = False

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return self._process.call(method, *args, **kwargs)

    def suspend(self) -> None:
        self._process.suspend()

    def resume(self) -> None:
        self._process.resume()

    def take_output(self) -> str:
        return self._process.take_output()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._give_back()
