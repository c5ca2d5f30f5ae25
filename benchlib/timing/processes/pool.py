"""Starts new workers.

On Linux, each measurement forks its own template from a lasting one. That imports what the
benchmark needs, and ends with the measurement. Workers are forks of the measurement's template.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from benchlib.timing.machine.global_state import restored_afterwards
from benchlib.timing.processes.commands import LocalSetups, Worker
from benchlib.timing.processes.handles import Process, ProcessLost, TemplateProcess
from benchlib.timing.processes.interpreters import start_worker, users_folders
from benchlib.timing.processes.template import Template
from benchlib.timing.processes.templates import FORK_IS_SAFE, BaseTemplate, shared_base_template
from benchlib.timing.spec.environments import Environment
from benchlib.timing.spec.job import Job

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class ProcessConfig:
    """What must be fixed when a process starts."""

    threads: int
    environment: Environment = dataclasses.field(default_factory=Environment)


class WorkerHandle(Protocol):
    """How the caller talks to a worker, whether that is another process or its own."""

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Runs a method of `Worker` there, as in `worker.call(Worker.finish_trial, case)`."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...

    def close(self) -> str:
        """Ends the worker, and returns the end of what it printed."""


class Pool:
    """Starts each worker as a new interpreter, which is slow but safe on every system."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self.job = job
        self.scratch = scratch
        self._log_numbers = itertools.count()
        self._workers: list[Process[Worker]] = []
        self.can_reuse = False
        self.reuse_count = 0  # how often it has handed out a worker that had served before

    def start_worker(
        self, config: ProcessConfig, timeout: float, reuse: bool = False
    ) -> WorkerHandle:
        """All the worker's commands together may take `timeout` seconds.

        With `reuse`, the worker may have served before and may serve again, if the pool allows.
        """
        return self.start_process(config, timeout)

    def start_process(self, config: ProcessConfig, timeout: float) -> Process[Worker]:
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        worker = self._start(config, self.scratch / f"{next(self._log_numbers)}.log")
        worker.timeout = timeout
        return worker

    def prepare(self, configs: Sequence[ProcessConfig]) -> None:
        """Gets ready for all of these at once, if this kind of pool can."""

    def preload(self, modules: list[str]) -> None:
        """Imports these modules once for all later workers, if this kind of pool can."""

    def lost_templates(self) -> int:
        """How many templates have died so far, each with all its workers."""
        return 0

    def close(self) -> None:
        for worker in self._workers:
            worker.close(descendants=True)

    def _start(self, config: ProcessConfig, log: Path) -> Process[Worker]:
        worker = start_worker(config.environment.interpreter, log)
        self._workers.append(worker)
        worker.exchange((self._job_for(config), str(log)))
        return worker

    def _job_for(self, config: ProcessConfig) -> Job:
        checkout = self.job.checkouts.get(config.environment.revision or "")
        surroundings = self.job.surroundings._replace(threads=config.threads)
        if config.environment.interpreter != Environment():
            surroundings = surroundings._replace(
                environ=surroundings.environ | dict(config.environment.variables),
                sys_path=tuple(users_folders()),
                keeps_own_path=True,
            )
        return dataclasses.replace(self.job, surroundings=surroundings, checkout=checkout)


class _ForkPool(Pool):
    """Forks each worker from a template, which takes milliseconds."""

    def __init__(self, job: Job, scratch: Path) -> None:
        super().__init__(job, scratch)
        self._templates: dict[ProcessConfig, TemplateProcess] = {}
        self._other_bases: dict[Environment, BaseTemplate] = {}
        self._may_preload = True
        self._spoilt: set[ProcessConfig] = set()  # their templates are to be replaced
        self._replaced = 0  # templates that had died
        self._untested: set[ProcessConfig] = set()  # whether their forks can compute

    def prepare(self, configs: Sequence[ProcessConfig]) -> None:
        self._untested |= set(configs) if self.job.imports else set()
        self._renew_templates(configs)

    def preload(self, modules: list[str]) -> None:
        if self._may_preload and (new := [m for m in modules if m not in self.job.imports]):
            for template in self._templates.values():
                template.call(Template.preload, new)
            if any(t.call(Template.has_started_cuda) for t in self._templates.values()):
                self._may_preload, self._spoilt = False, set(self._templates)
            else:
                self.job = dataclasses.replace(self.job, imports=(*self.job.imports, *new))

    def lost_templates(self) -> int:
        return self._replaced + sum(not t.is_alive() for t in self._templates.values())

    def close(self) -> None:
        for template in self._templates.values():
            template.close(descendants=True)
        self._templates.clear()
        for base in self._other_bases.values():
            base.close()
        super().close()

    def _start(self, config: ProcessConfig, log: Path) -> Process[Worker]:
        if config in self._spoilt:
            self._spoilt.remove(config)
            self._renew_templates([config])
        if config not in self._templates or not self._templates[config].is_alive():
            self._replaced += config in self._templates
            self.prepare([config])
        if config in self._untested:
            self._untested.remove(config)
            if not self._templates[config].forks_can_compute():
                # From now on, each worker imports the benchmark's modules for itself.
                self._may_preload = False
                self.job = dataclasses.replace(self.job, imports=(), libraries=())
                self._renew_templates([config])
        self._workers.append(self._templates[config].fork_worker(log))
        return self._workers[-1]

    def _fork_template(self, config: ProcessConfig) -> TemplateProcess:
        if (interpreter := config.environment.interpreter) != Environment():
            if interpreter not in self._other_bases:
                self._other_bases[interpreter] = BaseTemplate(interpreter)
            return self._other_bases[interpreter].fork_template()
        base, job = shared_base_template(), self.job
        # The library template serves one thread count, since libraries read it as they load.
        is_usual = config.threads == job.surroundings.threads
        if is_usual and (with_libraries := base.with_libraries(job.libraries, job.surroundings)):
            with contextlib.suppress(ProcessLost):
                return with_libraries.fork_template()
        return base.fork_template()

    def _renew_templates(self, configs: Sequence[ProcessConfig]) -> None:
        """They import at the same time. If that kills one, `forks_can_compute` notices."""
        for config in configs:
            if config in self._templates:
                self._templates.pop(config).close(descendants=True)
        forks = {config: self._fork_template(config) for config in configs}
        self._templates |= forks
        for config, template in forks.items():
            with contextlib.suppress(ProcessLost):
                template.send((Template.apply_job, (self._job_for(config),), {}))
        for template in forks.values():
            with contextlib.suppress(ProcessLost):
                template.receive()


class _InProcessWorker:
    """A `WorkerHandle` for a worker in the caller's own process."""

    def __init__(self, worker: Worker, threads: int) -> None:
        self._worker = worker
        self._callers_state = contextlib.ExitStack()
        self._callers_state.enter_context(restored_afterwards(threads))

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return method(self._worker, *args, **kwargs)

    def suspend(self) -> None:
        """Does nothing, because the caller has to go on."""

    def resume(self) -> None:
        """Does nothing."""

    def close(self) -> str:
        self._callers_state.close()
        return ""


class _InProcessPool(Pool):
    def __init__(self, job: Job, scratch: Path, local_setups: LocalSetups) -> None:
        super().__init__(job, scratch)
        self._local_setups = local_setups

    def start_worker(
        self, config: ProcessConfig, timeout: float, reuse: bool = False
    ) -> WorkerHandle:
        return _InProcessWorker(Worker(self.job, self._local_setups), config.threads)


def new_pool(job: Job, scratch: Path, local_setups: LocalSetups | None) -> Pool:
    """Chooses where the workers run.

    With `local_setups`, everything runs in the caller's own process.
    """
    if local_setups is not None:
        return _InProcessPool(job, scratch, local_setups)
    return _ForkPool(job, scratch) if FORK_IS_SAFE else Pool(job, scratch)
