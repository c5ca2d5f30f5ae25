"""What the schedule needs of a source of workers, and the simplest one: a new Python for each."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import Process
from benchlib.timing.processes.interpreters import start_worker, users_folders
from benchlib.timing.spec.environments import Environment
from benchlib.timing.spec.failures import CannotServe
from benchlib.timing.spec.job import Job
from benchlib.timing.spec.records import Outcome, Place
from benchlib.timing.transfer.user_code import UserCode

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class ProcessConfig:
    """What must be fixed when a process starts."""

    threads: int
    environment: Environment = dataclasses.field(default_factory=Environment)
    kept_case: int | None = None  # the case whose set-up it inherits, after `Pool.keep`


class WorkerHandle(Protocol):
    """How the caller talks to a worker, whether that is another process or its own."""

    def call(
        self, method: Callable[Concatenate[Worker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Runs a method of `Worker` there, as in `worker.call(Worker.finish_trial, case)`."""

    def suspend(self) -> None: ...

    def resume(self) -> None: ...

    def take_output(self) -> str:
        """The end of what it has printed since the last time."""

    def close(self) -> object: ...


class Pool:
    """Starts each worker as a new interpreter, which is slow but safe on every system."""

    place: Place = "new"
    can_keep = False

    def __init__(self, job: Job, code: UserCode) -> None:
        self.job = job
        self.code = code
        self.why_no_fork = ""
        self.is_last_resort = True  # if not, work that it can't serve goes to another pool
        self.can_reuse = False
        self.reuse_count = 0  # how often it has handed out a worker that had served before
        self._log_numbers = itertools.count()
        self.workers: list[Process[Worker]] = []

    def start_worker(
        self, config: ProcessConfig, timeout: float, reuse: bool = False
    ) -> WorkerHandle:
        """All the worker's commands together may take `timeout` seconds.

        With `reuse`, the worker may have served before and may serve again, if the pool allows.
        """
        return self.start_process(config, timeout)

    def start_process(self, config: ProcessConfig, timeout: float) -> Process[Worker]:
        self.workers = [worker for worker in self.workers if worker.is_alive()]
        worker = self._start(config, self.new_log())
        worker.timeout = timeout
        return worker

    def prepare(self, configs: Sequence[ProcessConfig]) -> None:
        """Gets ready for all of these at once, if this kind of pool can."""

    def preload(self, modules: list[str]) -> None:
        """Imports these modules once for all later workers, if this kind of pool can."""

    def keep(self, worker: WorkerHandle, config: ProcessConfig) -> bool:
        """Takes over a pilot's worker, for `config.kept_case`. If it can't, it returns False."""
        return False

    def has_kept(self, config: ProcessConfig) -> bool:
        return False

    def release(self, config: ProcessConfig) -> None:
        """Ends what `keep` has kept."""

    def lost_templates(self) -> int:
        """How many templates have died so far, each with all its workers."""
        return 0

    def require_fit(self, outcome: Outcome) -> None:
        """Raises CannotServe if the process, and not the case, is the cause of a failure."""
        if not self.is_last_resort and re.match(r"AttributeError: '_OpNamespace'", outcome.reason):
            raise CannotServe("a new Python lacks an operator that the caller has defined")

    def close(self) -> None:
        for worker in self.workers:
            worker.close(descendants=True)

    def new_log(self) -> Path:
        return self.job.scratch / f"{id(self):x}-{next(self._log_numbers)}.log"

    def _start(self, config: ProcessConfig, log: Path) -> Process[Worker]:
        worker = start_worker(config.environment.interpreter, log)
        self.workers.append(worker)
        worker.exchange((self.job_for(config), self.code, str(log)))
        return worker

    def job_for(self, config: ProcessConfig) -> Job:
        checkout = self.job.checkouts.get(config.environment.revision or "")
        surroundings = self.job.surroundings._replace(threads=config.threads)
        if config.environment.interpreter != Environment():
            surroundings = surroundings._replace(
                environ=surroundings.environ | dict(config.environment.variables),
                sys_path=tuple(users_folders()),
                keeps_own_path=True,
            )
        shared_code = self.job.shared_code if config.environment.has_own_code else ""
        return dataclasses.replace(
            self.job, surroundings=surroundings, checkout=checkout, shared_code=shared_code
        )
