"""Turns a new process into a host: it copies the caller's environment, and then runs commands."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
from multiprocessing.connection import Connection

import torch

from benchlib.machine.global_state import (
    mark_as_worker,
    seed_everything,
    set_numba_threads,
    set_threads,
    thread_variables,
)
from benchlib.machine.switches import apply_flags
from benchlib.revisions import imports, sources
from benchlib.spec.job import Job, Surroundings
from benchlib.timing.host import Host
from benchlib.timing.host_state import HostKind, HostState
from benchlib.timing.processes.memory_limit import limit_memory
from benchlib.timing.processes.process import answer_command
from benchlib.timing.user_code import UserCode


def enter(surroundings: Surroundings) -> None:
    """Set this process's working folder, search path and environment variables."""
    os.chdir(surroundings.cwd)
    own_path = sys.path if surroundings.keeps_own_path else []
    sys.path[:] = [*own_path, *surroundings.sys_path]
    os.environ.clear()
    os.environ.update(surroundings.environ)
    os.environ.update(thread_variables(surroundings.threads))
    importlib.invalidate_caches()


def apply_job(job: Job) -> None:
    """Give this process the job's surroundings, git revision, seed and torch settings."""
    enter(job.surroundings)
    if job.checkouts:
        sys.dont_write_bytecode = True  # write no files into the working tree
    if job.checkout:
        imports.redirect(job.checkout)
    if job.records_imports:
        sources.start_recording()  # a module may read a file as it is imported
    torch.manual_seed(job.seed)  # also for any device that a side opens later
    seed_everything(job.seed)  # its first call imports modules, which every fork would repeat
    set_threads(job.surroundings.threads)
    if job.flags:
        apply_flags(pickle.loads(job.flags))
    # Every new process would repeat this notice, and it would end up in the report.
    warnings.filterwarnings("ignore", "Sparse .* support is in beta")


def serve_as_host(
    connection: Connection, job: Job, code: UserCode, kind: HostKind, log: str
) -> None:
    """Answer commands until the caller closes the connection. All output goes to `log`."""
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    # The log gets a stack after a crash, and when the caller asks for one at a timeout.
    faulthandler.enable(2, all_threads=False)
    if hasattr(faulthandler, "register"):
        faulthandler.register(signal.SIGUSR1, 2, all_threads=False)
    limit_memory(caps_allocations=job.device == "cpu")
    set_numba_threads(job.surroundings.threads)
    mark_as_worker()
    # A host is killed with its children, so a DataLoader's workers could not remove their folders.
    multiprocessing.current_process()._config["tempdir"] = str(job.scratch)  # type: ignore[attr-defined]
    host = Host(HostState(job, code, kind))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answer_command(connection, host)
