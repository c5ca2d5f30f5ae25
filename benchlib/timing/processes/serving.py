"""What a new process does to become a worker: copy the caller's surroundings, then obey."""

import contextlib
import faulthandler
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterable
from multiprocessing.connection import Connection

import psutil
import torch

from benchlib.timing.machine.global_state import THREAD_VARIABLES, seed_everything, set_threads
from benchlib.timing.machine.switches import apply_flags
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.memory_limit import limit_memory
from benchlib.timing.revisions.imports import RevisionFinder
from benchlib.timing.spec.failures import ScratchFull
from benchlib.timing.spec.job import Job, Surroundings
from benchlib.timing.transfer.data_file import DataFile
from benchlib.timing.transfer.load_extensions import FileFinder


def answer_command(connection: Connection, server: object) -> None:
    """Receives a method of the server's class with its arguments, and sends back the result."""
    method, arguments, keywords = connection.recv()
    try:
        answer = method(server, *arguments, **keywords)
    except ScratchFull as error:
        answer = error
    connection.send(answer)


def enter(surroundings: Surroundings) -> None:
    os.chdir(surroundings.cwd)
    own_path = sys.path if surroundings.keeps_own_path else []
    sys.path[:] = [*own_path, *surroundings.sys_path]
    os.environ.clear()
    os.environ.update(surroundings.environ)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(surroundings.threads)))
    importlib.invalidate_caches()


def apply_job(job: Job) -> None:
    """Gives this process the caller's folder, search path, variables, imports and switches."""
    enter(job.surroundings)
    if job.checkouts:
        sys.dont_write_bytecode = True  # the working tree is to stay as it is
    if job.checkout:
        sys.meta_path.insert(0, RevisionFinder(job.checkout))
    if job.module_files:
        sys.meta_path.append(FileFinder(job.module_files))
    torch.manual_seed(job.seed)  # also for any device that a worker opens later
    seed_everything(job.seed)  # its first call imports modules, which every fork would repeat
    preload(job.imports)
    set_threads(job.surroundings.threads)
    apply_flags(*DataFile(job.data).load([job.flags], share=False))
    # Every new process would repeat this notice, and it would end up in the report.
    warnings.filterwarnings("ignore", "Sparse .* support is in beta")
    # These are about the ways in which benchlib rebuilds the caller's objects.
    warnings.filterwarnings(
        "ignore", ".*deprecated", module=r"torch\.(_utils|jit\._serialization)$"
    )


def preload(modules: Iterable[str]) -> None:
    for name in modules:
        # A worker repeats a failed import, and there the failure becomes the case's result.
        with contextlib.suppress(BaseException):
            importlib.import_module(name)
    # Otherwise a worker's first garbage collection would touch, and so copy, every inherited page.
    gc.freeze()


def serve_as_worker(connection: Connection, job: Job, log: str, memory_limit: int | None) -> None:
    """Answers commands until the caller closes the connection. All output goes to `log`."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # The log gets a stack after a crash, and when the caller asks for one at a timeout.
    faulthandler.enable(all_threads=False)
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGUSR1, all_threads=False)
    limit_memory(memory_limit if job.device == "cpu" else None)
    worker = Worker(job)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer_command(connection, worker)


def kill_descendants() -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
