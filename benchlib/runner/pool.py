"""Hands out fresh workers.

On Linux, one base template imports torch and lives as long as the caller. Each measurement forks
its own template from it, which imports what that benchmark needs and is dropped afterwards, so no
import outlives its measurement. Workers are forks of that one.
"""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from benchlib.runner.interpreters import start_interpreter, users_folders
from benchlib.runner.processes import Lost, Peer, fork_from
from benchlib.spec.environments import Environment, Venue
from benchlib.spec.workload import Setup
from benchlib.worker.host import Host
from benchlib.worker.job import Job, Task
from benchlib.worker.state import borrowed

FORK_IS_SAFE = sys.platform == "linux"
_CANARY_S = 5.0
_CUDA_START_S = 60.0

# Libraries read these once, as they load, so a change calls for a new base template.
_READ_AT_START = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "NPY_", "THP_"),
    *("MALLOC_", "GLIBC_", "LD_", "CUDA_", "NVIDIA_", "TORCH_", "PYTORCH_", "PYTHON"),
)


class Worker(Protocol):
    def call(self, command: Any, *arguments: Any) -> Any: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def close(self) -> str: ...


class _Base:
    def __init__(self, environment: Environment) -> None:
        self.surroundings = _surroundings()
        self.scratch = Path(tempfile.mkdtemp(prefix="benchlib-"))
        self.peer = start_interpreter(
            "template_main", str(self.scratch), self.scratch / "log", environment
        )
        atexit.register(self.close)

    def fits(self) -> bool:
        usable = self.peer.in_step and self.peer.alive() and self.scratch.exists()
        return usable and self.surroundings == _surroundings()

    def close(self) -> None:
        if self.surroundings[0] == os.getpid():
            self.peer.close(descendants=True)
            shutil.rmtree(self.scratch, ignore_errors=True)


def _surroundings() -> tuple[Any, ...]:
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_AT_START)}
    return os.getpid(), variables, os.sched_getaffinity(0)


_base: _Base | None = None
_one_at_a_time = threading.RLock()


def _base_template() -> _Base:
    global _base
    if _base is None or not _base.fits():
        if _base is not None:
            _base.close()
        _base = _Base(Environment())
    return _base


class Pool:
    """Workers that each start a new interpreter: slow, and safe everywhere."""

    def __init__(self, job: Job, scratch: Path) -> None:
        self.job = job
        self.scratch = scratch
        self._numbers = itertools.count()
        self._open: list[Peer] = []

    def worker(self, venue: Venue, timeout: float) -> Worker:
        worker = self._start(venue, self.scratch / f"{next(self._numbers)}.log")
        worker.timeout = timeout
        self._open = [peer for peer in self._open if peer.alive()] + [worker]
        return worker

    def preload(self, names: list[str]) -> None:
        """Imports these ahead of later workers, where the pool can."""

    def close(self) -> None:
        for peer in self._open:
            peer.close(descendants=True)

    def _job_at(self, venue: Venue) -> Job:
        job = dataclasses.replace(self.job, threads=venue.threads)
        if venue.environment == Environment():
            return job
        environ = job.environ | dict(venue.environment.variables)
        return dataclasses.replace(
            job, environ=environ, sys_path=tuple(users_folders()), keeps_own_path=True
        )

    def _start(self, venue: Venue, log: Path) -> Peer:
        worker = start_interpreter("worker_main", str(os.getpid()), log, venue.environment)
        self._open.append(worker)
        worker.call(self._job_at(venue), str(log))
        return worker


class _ForkPool(Pool):
    def __init__(self, job: Job, scratch: Path) -> None:
        super().__init__(job, scratch)
        self._templates: dict[Venue, Peer] = {}
        self._other_bases: dict[Environment, _Base] = {}
        self._may_preload = True

    def preload(self, names: list[str]) -> None:
        if self._may_preload and (new := [n for n in names if n not in self.job.imports]):
            self.job = dataclasses.replace(self.job, imports=(*self.job.imports, *new))
            for template in self._templates.values():
                template.call("preload", new)

    def close(self) -> None:
        for template in self._templates.values():
            template.close(descendants=True)
        self._templates.clear()
        for base in self._other_bases.values():
            base.close()
        super().close()

    def _start(self, venue: Venue, log: Path) -> Peer:
        known = self._templates.get(venue)
        if known is None or not known.alive():
            self._adopt(venue)
            if self.job.imports and not self._forks_work(venue, log):
                self._may_preload = False
                self.job = dataclasses.replace(self.job, imports=())
                self._adopt(venue)
        return fork_from(self._templates[venue], log)

    def _base_of(self, environment: Environment) -> _Base:
        if environment == Environment():
            return _base_template()
        if environment not in self._other_bases:
            self._other_bases[environment] = _Base(environment)
        return self._other_bases[environment]

    def _adopt(self, venue: Venue) -> None:
        if venue in self._templates:
            self._templates.pop(venue).close(descendants=True)
        template = self._templates[venue] = fork_from(self._base_of(venue.environment).peer, None)
        # An import that kills the template is caught by the check that follows.
        with contextlib.suppress(Lost):
            template.call("adopt", self._job_at(venue))

    def _forks_work(self, venue: Venue, log: Path) -> bool:
        """A module that computes as it is imported leaves a template whose forks hang."""
        with contextlib.suppress(Lost):
            canary = fork_from(self._templates[venue], log)
            canary.timeout = _CANARY_S if self.job.device == "cpu" else _CUDA_START_S
            with contextlib.closing(canary):
                return bool(canary.call("can_compute"))
        return False


class _OwnProcess:
    def __init__(self, host: Host, threads: int) -> None:
        self._host = host
        self._state = contextlib.ExitStack()
        self._state.enter_context(borrowed(threads))

    def call(self, command: Any, *arguments: Any) -> Any:
        return getattr(self._host, command)(*arguments)

    def suspend(self) -> None:
        """A process can't suspend itself and go on."""

    resume = suspend

    def close(self) -> str:
        self._state.close()
        return ""


class _InProcessPool(Pool):
    def __init__(self, job: Job, scratch: Path, own_setup: Callable[[Task], Setup]) -> None:
        super().__init__(job, scratch)
        self._host = functools.partial(Host, job, own_setup)

    def worker(self, venue: Venue, timeout: float) -> Worker:
        return _OwnProcess(self._host(), venue.threads)


@contextlib.contextmanager
def open_pool(
    make_job: Callable[[Path], Job], own_setup: Callable[[Task], Setup] | None
) -> Iterator[Pool]:
    """`make_job` gets a scratch folder. With `own_setup`, everything runs in this process."""
    forking = FORK_IS_SAFE and own_setup is None
    with _one_at_a_time:
        parent = _base_template().scratch if forking else None
        with tempfile.TemporaryDirectory(prefix="benchlib-", dir=parent) as folder:
            job, scratch = make_job(Path(folder)), Path(folder)
            if own_setup is not None:
                pool: Pool = _InProcessPool(job, scratch, own_setup)
            else:
                pool = (_ForkPool if forking else Pool)(job, scratch)
            with contextlib.closing(pool):
                yield pool
