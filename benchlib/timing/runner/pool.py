"""Starts new workers.

On Linux, one base template imports torch and lives as long as the caller. Each measurement forks
its own template from that one, which imports what the benchmark needs and ends with the
measurement. Workers are forks of the measurement's template.
"""

import atexit
import contextlib
import dataclasses
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from benchlib.timing.runner.interpreters import start_template, start_worker, users_folders
from benchlib.timing.runner.processes import Process, ProcessLost, TemplateProcess
from benchlib.timing.spec.environments import Environment
from benchlib.timing.worker.commands import LocalSetups, Worker
from benchlib.timing.worker.global_state import restored_afterwards
from benchlib.timing.worker.job import Job
from benchlib.timing.worker.quotas import given_cores
from benchlib.timing.worker.template import Template

FORK_IS_SAFE = sys.platform == "linux"
# A fork that can compute answers in milliseconds, so after this long it has hung.
_FORK_TEST_TIMEOUT_S = 5.0

# Libraries read variables with these prefixes as they load, so a change needs a new base template.
_READ_AT_START = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "NPY_", "THP_"),
    *("MALLOC_", "GLIBC_", "LD_", "CUDA_", "NVIDIA_", "TORCH_", "PYTORCH_", "PYTHON"),
)

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(frozen=True)
class ProcessConfig:
    """What must be fixed when a process starts."""

    threads: int
    environment: Environment = dataclasses.field(default_factory=Environment)


class WorkerHandle(Protocol):
    """How the runner talks to a worker, whether that is another process or the caller's own."""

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
        job = dataclasses.replace(self.job, threads=config.threads, checkout=checkout)
        if config.environment.interpreter == Environment():
            return job
        environ = job.environ | dict(config.environment.variables)
        return dataclasses.replace(
            job, environ=environ, sys_path=tuple(users_folders()), keeps_own_path=True
        )


class _BaseTemplate:
    """An interpreter that has imported torch and nothing of the user's."""

    def __init__(self, environment: Environment) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="benchlib-"))
        self._environment = environment
        self._owner = os.getpid()
        self._inherited = _inherited_state()
        self.process = start_template(environment, self.scratch)
        atexit.register(self.close)

    def is_reusable(self) -> bool:
        is_ours = self._owner == os.getpid() and self.scratch.exists()
        is_busy = self.process.is_alive() and not self.process.is_idle  # after an interrupt
        return is_ours and not is_busy and self._inherited == _inherited_state()

    def fork_template(self) -> TemplateProcess:
        """If the process was killed, a new one takes over its folder, which holds the code."""
        with contextlib.suppress(ProcessLost):
            if self.process.is_alive():
                return self.process.fork_template()
        self.process.close()
        self.process = start_template(self._environment, self.scratch)
        return self.process.fork_template()

    def close(self) -> None:
        if self._owner == os.getpid():  # a fork of the caller must leave it alone
            self.process.close(descendants=True)
            shutil.rmtree(self.scratch, ignore_errors=True)


def _inherited_state() -> tuple[dict[str, str], set[int]]:
    """What a new interpreter would inherit from the caller and could not change later."""
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START)}
    return variables, given_cores()


_shared_base: _BaseTemplate | None = None
_shared_base_lock = threading.RLock()


def _shared_base_template() -> _BaseTemplate:
    global _shared_base
    if _shared_base is None or not _shared_base.is_reusable():
        if _shared_base is not None:
            _shared_base.close()
        _shared_base = _BaseTemplate(Environment())
    return _shared_base


class _ForkPool(Pool):
    """Forks each worker from a template, which takes milliseconds."""

    def __init__(self, job: Job, scratch: Path) -> None:
        super().__init__(job, scratch)
        self._templates: dict[ProcessConfig, TemplateProcess] = {}
        self._other_bases: dict[Environment, _BaseTemplate] = {}
        self._may_preload = True
        self._spoilt: set[ProcessConfig] = set()  # their templates are to be replaced
        self._replaced = 0  # templates that had died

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
            self._renew_template(config)
        if config not in self._templates or not self._templates[config].is_alive():
            self._replaced += config in self._templates
            self._renew_template(config)
            if self.job.imports and not self._forks_can_compute(config, log):
                # From now on, each worker imports the benchmark's modules for itself.
                self._may_preload = False
                self.job = dataclasses.replace(self.job, imports=())
                self._renew_template(config)
        self._workers.append(self._templates[config].fork_worker(log))
        return self._workers[-1]

    def _base_template(self, environment: Environment) -> _BaseTemplate:
        if environment == Environment():
            return _shared_base_template()
        if environment not in self._other_bases:
            self._other_bases[environment] = _BaseTemplate(environment)
        return self._other_bases[environment]

    def _renew_template(self, config: ProcessConfig) -> None:
        if config in self._templates:
            self._templates.pop(config).close(descendants=True)
        base = self._base_template(config.environment.interpreter)
        self._templates[config] = base.fork_template()
        # If an import kills the template, `_forks_can_compute` notices.
        with contextlib.suppress(ProcessLost):
            self._templates[config].call(Template.apply_job, self._job_for(config))

    def _forks_can_compute(self, config: ProcessConfig, log: Path) -> bool:
        """A module that computes as it is imported leaves a template whose forks hang.

        One that starts CUDA leaves forks that can't use it, whatever the declared device.
        """
        with contextlib.suppress(ProcessLost):
            if self._templates[config].call(Template.has_started_cuda):
                return False
            worker = self._templates[config].fork_worker(log)
            worker.timeout = _FORK_TEST_TIMEOUT_S
            with contextlib.closing(worker):
                return worker.call(Worker.can_compute)
        return False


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


@contextlib.contextmanager
def scratch_folder(in_process: bool) -> Iterator[Path]:
    """A temporary folder for one measurement. Other threads' measurements wait meanwhile.

    It lies inside the base template's folder, which the template removes if the caller is killed.
    """
    with _shared_base_lock:
        parent = _shared_base_template().scratch if FORK_IS_SAFE and not in_process else None
        with tempfile.TemporaryDirectory(prefix="benchlib-", dir=parent) as folder:
            yield Path(folder)


def new_pool(job: Job, scratch: Path, local_setups: LocalSetups | None) -> Pool:
    """With `local_setups`, everything runs in the caller's own process."""
    if local_setups is not None:
        return _InProcessPool(job, scratch, local_setups)
    return _ForkPool(job, scratch) if FORK_IS_SAFE else Pool(job, scratch)
