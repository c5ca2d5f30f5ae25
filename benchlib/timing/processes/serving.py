"""What a new process does to become a worker: copy the caller's surroundings, then obey."""

import contextlib
import faulthandler
import gc
import importlib
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection

import psutil
import torch

from benchlib.timing.machine.global_state import (
    mark_as_worker,
    seed_everything,
    set_numba_threads,
    set_threads,
    thread_variables,
)
from benchlib.timing.machine.switches import apply_flags
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.memory_limit import limit_memory
from benchlib.timing.revisions import imports, sources
from benchlib.timing.spec.failures import CannotServe, ScratchFull
from benchlib.timing.spec.job import Job, Surroundings
from benchlib.timing.transfer.user_code import UserCode


def answer_command(connection: Connection, server: object) -> None:
    """Receives a method of the server's class with its arguments, and sends back the result."""
    method, arguments, keywords = connection.recv()
    try:
        answer = method(server, *arguments, **keywords)
    except (ScratchFull, CannotServe) as error:
        answer = error
    connection.send(answer)


def enter(surroundings: Surroundings) -> None:
    os.chdir(surroundings.cwd)
    own_path = sys.path if surroundings.keeps_own_path else []
    sys.path[:] = [*own_path, *surroundings.sys_path]
    os.environ.clear()
    os.environ.update(surroundings.environ)
    os.environ.update(thread_variables(surroundings.threads))
    importlib.invalidate_caches()


def apply_job(job: Job) -> None:
    """Gives this process the caller's folder, search path, variables and switches."""
    enter(job.surroundings)
    if job.checkouts:
        sys.dont_write_bytecode = True  # the working tree is to stay as it is
    if job.checkout:
        imports.redirect(job.checkout)
    if job.compares_environments:
        sources.start_recording()  # a module may read a file as it is imported
    torch.manual_seed(job.seed)  # also for any device that a worker opens later
    seed_everything(job.seed)  # its first call imports modules, which every fork would repeat
    set_threads(job.surroundings.threads)
    if job.flags:
        apply_flags(pickle.loads(job.flags))
    # Every new process would repeat this notice, and it would end up in the report.
    warnings.filterwarnings("ignore", "Sparse .* support is in beta")


def preload(modules: Iterable[str]) -> None:
    for name in modules:
        # A worker repeats a failed import, and there the failure becomes the case's result.
        with contextlib.suppress(BaseException):
            importlib.import_module(name)
    # Otherwise a worker's first garbage collection would touch, and so copy, every inherited page.
    gc.freeze()


def serve_as_worker(
    connection: Connection, job: Job, code: UserCode, log: str, memory_limit: int | None
) -> UserCode | None:
    """Answers commands until the caller closes the connection. All output goes to `log`.

    If the worker is told to keep its set-up, that is returned.
    """
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # The log gets a stack after a crash, and when the caller asks for one at a timeout.
    faulthandler.enable(2, all_threads=False)
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    limit_memory(memory_limit if job.device == "cpu" else None)
    set_numba_threads(job.surroundings.threads)
    mark_as_worker()
    worker = Worker(job, code)
    with contextlib.suppress(EOFError, ConnectionError):
        while worker.kept_code is None:
            answer_command(connection, worker)
    return worker.kept_code


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
