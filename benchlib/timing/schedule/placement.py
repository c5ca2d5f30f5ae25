"""Chooses where a measurement runs: in forks of the caller, in new Pythons, or in the caller."""

import dataclasses
import multiprocessing.connection
import os
import subprocess
import sys
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import cloudpickle

from benchlib.errors import InputError
from benchlib.timing.machine import lock
from benchlib.timing.machine.devices import has_started_cuda
from benchlib.timing.machine.switches import read_flags, read_modes
from benchlib.timing.processes import forks
from benchlib.timing.processes.in_caller import CallerPool
from benchlib.timing.processes.pool import Pool
from benchlib.timing.processes.reuse import GpuPool
from benchlib.timing.revisions import own_copies
from benchlib.timing.revisions.side_pickling import Sides
from benchlib.timing.schedule.request import Request
from benchlib.timing.spec.job import Job, Surroundings
from benchlib.timing.transfer import pickling
from benchlib.timing.transfer.user_code import OwnCode, PickledCode
from benchlib.timing.values.new_buffers import places_of
from benchlib.timing.values.reach import reach

# A fork would share these with the caller, and could leave them locked or half read.
_OTHER_PROCESSES = (BaseProcess, subprocess.Popen, multiprocessing.connection._ConnectionBase)
# Preparing a template for its forks takes up to a second, and saves about 25 ms for each case.
_MANY_CASES = 32


class Placement:
    """Gives the pools that may serve a request, the best one first."""

    def __init__(self, request: Request, scratch: Path, records_sources: bool) -> None:
        self.obstacle = ""  # why the last pool could not serve
        self._request, self._settings = request, request.settings
        self._why_no_fork = ""
        assert self._settings.threads is not None
        self._job = Job(
            scratch=scratch,
            surroundings=callers_surroundings(self._settings.threads),
            device=self._settings.device,
            cold_cache=self._settings.cold_cache,
            cold_compile=self._settings.cold_compile,
            cold_allocator=self._settings.cold_allocator,
            seed=self._settings.seed,
            timeout=self._settings.timeout,
            inputs_seed=self._settings.seed,
            on_device_clock=self._settings.clock == "device",
            compares_environments=bool(request.environments),
            records_sources=records_sources,
        )
        setups = [request.setups[str(case["benchmark"])] for case in request.labels]
        self._code = OwnCode(setups, request.arguments, request.own_check)

    def pools(self) -> Iterator[Pool]:
        """Ask for another only after the last one has raised CannotServe, and set `obstacle`."""
        settings = self._settings
        for pool in self._pools():
            pool.why_no_fork = self._why_no_fork
            if settings.on_cuda and pool.place != "caller":
                pool = GpuPool(pool, can_reuse=not (settings.fresh_processes or settings.apart))
            yield pool

    def _pools(self) -> Iterator[Pool]:
        settings = self._settings
        if settings.in_process:
            yield CallerPool(self._job, self._code, is_asked_for=True)
            return
        if self._request.environments:
            yield from self._new_pythons(is_last_resort=True)
            return

        values = [found.value for found in reach(self._code)]
        self._why_no_fork = _obstacle_to_forking(values, settings.cold_compile)
        if not self._why_no_fork:
            is_long = len(self._request.labels) >= _MANY_CASES
            pool = forks.CallerForks(self._job, self._code, is_long and not places_of(values))
            pool.is_last_resort = False
            yield pool
            self._why_no_fork = self.obstacle

        needs = [
            name
            for name in ("memory", "apart", "cold_compile", "fresh_processes")
            if getattr(settings, name)
        ]
        lost = next(filter(None, map(pickling.lost_in_pickling, values)), "")
        self.obstacle = lost and f"A pickle would lose {lost}. Make that in a set-up function."
        if not lost and (needs or not self._request.is_of_callers_objects):
            yield from self._new_pythons(is_last_resort=False)
        if needs:
            raise InputError(
                f"{needs[0]} needs another process, and no fork can serve, because "
                f"{self._why_no_fork}. {self.obstacle}"
            )
        yield CallerPool(self._job, self._code, is_asked_for=False)

    def _new_pythons(self, is_last_resort: bool) -> Iterator[Pool]:
        try:
            job, code = self._pickled()
        except InputError as error:
            if is_last_resort:
                raise
            self.obstacle = str(error)
            return
        if forks.FORK_IS_SAFE:
            pool: Pool = forks.NewPythonForks(job, code, preloads_code=True)
            pool.is_last_resort = False
            yield pool
        pool = forks.NewPythonForks(job, code, False) if forks.FORK_IS_SAFE else Pool(job, code)
        pool.is_last_resort = is_last_resort
        yield pool

    def _pickled(self) -> tuple[Job, PickledCode]:
        request, environments = self._request, self._request.environments.values()
        checkouts = own_copies.check_out(request.environments, self._job.scratch)
        values = [request.own_check, *(v for case in request.arguments for v in case.values())]
        by_value = {
            function.__module__
            for function in pickling.entry_points(request.setups.values(), values)
            if not own_copies.can_travel_by_name(function, environments, checkouts.values())
        }
        sides = None
        if own_code := [each for each in environments if each.has_own_code]:
            any_folder = not all(each.revision for each in own_code)
            sides = Sides(checkouts.values(), by_value, any_folder)
            sides.check_arguments(request.setups.values(), values)
        names = (str(case["benchmark"]) for case in request.labels)
        pickling.write_code(
            path := self._job.scratch / "code",
            request.setups,
            request.own_check,
            list(zip(names, request.arguments, strict=True)),
            by_value,
            sides.new_pickler if sides else pickling.Pickler,
        )
        # Compared environments keep their own defaults, which are part of how two versions differ.
        flags = cloudpickle.dumps(read_modes() if environments else read_flags())
        shared_code = sides.problem if sides else ""
        job = dataclasses.replace(
            self._job, checkouts=checkouts, flags=flags, shared_code=shared_code
        )
        return job, PickledCode(path)


def callers_surroundings(threads: int) -> Surroundings:
    environ = os.environ | {lock.HELD_VARIABLE: f"{lock.MACHINE} {lock.TIMING}"}
    return Surroundings(tuple(sys.path), str(Path.cwd()), environ, threads)


def _obstacle_to_forking(values: list[Any], cold_compile: bool) -> str:
    """What is known beforehand. `values` are all that the benchmark can reach."""
    if not forks.FORK_IS_SAFE:
        return "this system has no safe fork"
    if has_started_cuda():
        return "the caller has opened CUDA"
    if any(issubclass(type(value), _OTHER_PROCESSES) for value in values):
        return "the work uses the caller's child processes"
    if cold_compile and "torch._inductor.compile_fx" in sys.modules:
        return "the caller has compiled code in its memory"
    return ""
