"""Lets one process serve many pilots and rounds, since opening a GPU takes most of a second."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, TypeVar

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import Process, ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.spec.records import Status

# An earlier case may have caused these, so they count only if a fresh process repeats them.
# A timeout is left out, because waiting for it twice would cost too much.
DOUBTFUL_AFTER_REUSE: tuple[Status, ...] = ("mismatch", "error", "out_of_memory", "crashed")

P = ParamSpec("P")
R = TypeVar("R")


class GpuPool(Pool):
    """Keeps at most one idle worker, and takes new ones from another pool."""

    def __init__(self, source: Pool, can_reuse: bool) -> None:
        super().__init__(source.job, source.scratch)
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

    def close(self) -> None:
        self._source.close()

    def _take_back(self, config: ProcessConfig, process: Process[Worker]) -> str:
        with contextlib.suppress(ProcessLost):
            if process.is_idle and process.is_alive():
                process.resume()
                if process.call(Worker.forget_cases):
                    self._idle = config, process
                    return process.take_output()
        return _end(process)


def _end(process: Process[Worker]) -> str:
    """Waits for its death: the next one may need its memory, or the GPU all to itself."""
    return process.close(descendants=True)


class _Loan:
    """A `WorkerHandle` that gives its process back when it is closed."""

    def __init__(self, process: Process[Worker], give_back: Callable[[], str]) -> None:
        self._process = process
        self._give_back = give_back
        self._output: str | None = None

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return self._process.call(method, *args, **kwargs)

    def suspend(self) -> None:
        self._process.suspend()

    def resume(self) -> None:
        self._process.resume()

    def close(self) -> str:
        if self._output is None:
            self._output = self._give_back()
        return self._output
