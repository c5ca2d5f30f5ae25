"""Chooses where a measurement runs. This is decided once, before any timing."""

import contextlib
import dataclasses
import json
import os
import random
import sys
from pathlib import Path
from typing import Any

import cloudpickle

from benchlib.errors import InputError
from benchlib.machine import lock
from benchlib.machine.switches import read_flags, read_modes
from benchlib.revisions import own_copies, pickling
from benchlib.revisions.side_pickling import ComparedModules
from benchlib.spec.job import Job, Surroundings
from benchlib.spec.workload import READY_SET_UPS, Given
from benchlib.timing.fork_safety import obstacle_to_forking, system_can_fork
from benchlib.timing.host_state import HostKind, HostState
from benchlib.timing.places import Caller, Place, Processes
from benchlib.timing.processes.forking import CannotFork
from benchlib.timing.processes.starters import CallerForks, NewPythons
from benchlib.timing.request import Request
from benchlib.timing.user_code import OwnCode, PickledCode
from benchlib.values.reach import reach

# These settings require separate processes, even if the caller cannot be forked.
_SETTINGS_THAT_NEED_PROCESSES = ("apart", "cold_compile", "fresh_processes")


def choose_place(request: Request, scratch: Path, out: Path | None, obstacle: str = "") -> Place:
    """Return the place in which the sides will run.

    Forks of the caller are used if they are safe. Otherwise the sides run in the caller, or in new
    interpreters if a setting requires separate processes. `obstacle` is a reason not to fork that
    is already known.
    """
    settings = request.settings
    job = job_for(request, scratch, out)
    code = _own_code(request)
    if settings.in_process:
        return _caller(request, job, "debugged", out)
    if request.environments:
        return _new_pythons(request, job)

    obstacle = obstacle or obstacle_to_forking(found.value for found in reach(code))
    if not obstacle and settings.cold_compile and "torch._inductor.compile_fx" in sys.modules:
        obstacle = "the caller has compiled code in its memory"
    if not obstacle:
        try:
            return Processes(job, CallerForks(job, code, request.process_configs), request.settings)
        except CannotFork as error:
            obstacle = str(error)

    place: Place
    needing_processes = [name for name in _SETTINGS_THAT_NEED_PROCESSES if getattr(settings, name)]
    if needing_processes:
        try:
            place = _new_pythons(request, job)
        except InputError as error:
            raise InputError(
                f"{needing_processes[0]} needs another process, and this one can't be forked, "
                f"because {obstacle}. {error}"
            ) from None
    else:
        place = _caller(request, job, "caller", out)
    place.why_no_fork = obstacle
    return place


def place_for_memory(request: Request, place: Place) -> Place | None:
    """Return the place in which to measure memory, or None if there is none.

    Usually this is `place` itself. On Linux, CPU memory can be measured only in a process that ends
    afterwards, so new interpreters replace the caller. Other systems cannot measure CPU memory, and
    a side in `place` reports that.
    """
    if place.name != "caller" or request.settings.device != "cpu" or sys.platform != "linux":
        return place
    if system_can_fork():
        with contextlib.suppress(InputError):
            return _new_pythons(request, place.job)
    return None


def callers_surroundings(threads: int) -> Surroundings:
    """Return the search path, working folder and variables for a child of this process."""
    # Without this variable, a measurement in the child would wait for the caller's locks.
    environ = os.environ | {lock.HELD_VARIABLE: f"{lock.MACHINE} {lock.TIMING}"}
    return Surroundings(tuple(sys.path), str(Path.cwd()), environ, threads)


def job_for(request: Request, scratch: Path, out: Path | None) -> Job:
    settings = request.settings
    assert settings.threads is not None
    has_users_set_up = not all(isinstance(s, READY_SET_UPS) for s in request.setups.values())
    has_given_workload = any(type(setup) is Given for setup in request.setups.values())
    return Job(
        scratch=scratch,
        surroundings=callers_surroundings(settings.threads),
        device=settings.device,
        backward=settings.backward,
        cold_cache=settings.cold_cache,
        cold_compile=settings.cold_compile,
        cold_allocator=settings.cold_allocator,
        seed=settings.seed,
        timeout=settings.timeout,
        inputs_seed=settings.seed,
        on_device_clock=settings.clock == "device",
        compares_environments=bool(request.environments),
        # A given workload comes from pytest, whose other revision runs in a second process.
        has_peer_process=bool(settings.compare) and has_given_workload,
        records_imports=bool(request.environments),
        records_sources=out is not None,
        resets_compiler=has_users_set_up or len(request.groups) > 1,
    )


def _own_code(request: Request) -> OwnCode:
    setups = [request.setups[str(case["benchmark"])] for case in request.labels]
    return OwnCode(setups, request.arguments, request.own_check)


def _caller(request: Request, job: Job, kind: HostKind, out: Path | None) -> Place:
    """Return the place that runs the sides in this process."""
    # The user's code may still have cached results from an earlier measurement in this process, so
    # each measurement draws different inputs.
    job = dataclasses.replace(job, inputs_seed=random.SystemRandom().getrandbits(32))
    # If the Jupyter kernel crashes, `benchlib run` identifies the running case by this name.
    case_names = [json.dumps([str(out), labels]) for labels in request.labels]
    return Caller(HostState(job, _own_code(request), kind), case_names)


def _new_pythons(request: Request, job: Job) -> Place:
    """Return a place of new interpreters. Raise InputError if pickling would change the work."""
    if not request.environments:
        for found in reach(_own_code(request)):
            if lost := pickling.lost_in_pickling(found.value):
                raise InputError(
                    f"Sending the benchmark to a new process as a pickle would lose {lost}. "
                    "Create that object in a set-up function."
                )
    job, code = _pickle_code(request, job)
    return Processes(job, NewPythons(job, code, request.process_configs), request.settings)


def _pickle_code(request: Request, job: Job) -> tuple[Job, PickledCode]:
    """Write the user's code to a file for new interpreters.

    Return the job with the git checkouts and torch's flags added, and the code to load.
    """
    environments = request.environments.values()
    checkouts = own_copies.check_out(request.environments, job.scratch)
    values = [request.own_check, *(value for case in request.arguments for value in case.values())]
    # The code of these modules goes into the pickle, because the sides must not import them.
    by_value = {
        function.__module__
        for function in pickling.entry_points(request.setups.values(), values)
        if not own_copies.can_travel_by_name(function, environments, checkouts.values())
    }
    folders = [folder for environment in environments for folder in environment.search_path]
    compared = ComparedModules(checkouts.values(), folders, by_value)
    new_pickler: Any = pickling.Pickler
    if checkouts or compared.modules:
        new_pickler = compared.new_pickler
        for setup in request.setups.values():
            compared.check_set_up(setup)
    names = (str(case["benchmark"]) for case in request.labels)
    path = job.scratch / "code"
    pickling.write_code(
        path,
        request.setups,
        request.own_check,
        list(zip(names, request.arguments, strict=True)),
        by_value,
        new_pickler,
    )
    # Compared environments get only the caller's modes, such as inference mode. They keep their own
    # defaults for torch's other flags, because those are part of the difference between versions.
    flags = cloudpickle.dumps(read_modes() if environments else read_flags())
    job = dataclasses.replace(job, checkouts=checkouts, flags=flags)
    variables = {} if environments else pickling.module_variables(_own_code(request))
    return job, PickledCode(path, variables)
