"""Gathers a new run's manifest. Asking a worker for its system also shows that workers can run."""

import contextlib
from typing import Any, cast

from benchlib.errors import InputError
from benchlib.timing import store
from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig
from benchlib.timing.revisions import git
from benchlib.timing.schedule.fingerprint import fingerprints
from benchlib.timing.schedule.request import Request
from benchlib.timing.spec.failures import CannotServe
from benchlib.timing.spec.manifest import Manifest, StoredSettings, SystemInfo

# Importing torch from a network file system can take minutes.
_START_TIMEOUT_S = 300.0


def build_manifest(request: Request, pool: Pool, resumable: bool, command: str) -> Manifest:
    systems = _describe_environments(request, pool)
    system = next(iter(systems.values()), None)
    system = system or _describe_system(request, pool, request.process_configs[0])
    settings = cast(StoredSettings, request.settings.model_dump())
    manifest = store.new_manifest(settings, system, request.labels)
    manifest["git_commit"] = git.working_commit()
    manifest["finished_rounds"] = None
    if command:
        manifest["command"] = command
    if systems:
        manifest["environments"] = systems
        manifest["own_code"] = [n for n, e in request.environments.items() if e.has_own_code]
    for name, environment in request.environments.items() if pool.job.checkouts else ():
        checkout = pool.job.checkouts.get(environment.revision or "")
        commit = checkout.commit[:12] if checkout else manifest["git_commit"]
        systems[name]["software"]["commit"] = commit
    if resumable:  # hashing captured data takes time, and only resuming needs it
        code: dict[str, Any] = {**request.setups, "the cases' values": request.arguments}
        if request.own_check:
            code["the check"] = request.own_check
        if systems:
            variables = [environment.variables for environment in request.environments.values()]
            code["the environments' variables"] = variables
        manifest["fingerprints"] = fingerprints(code)
    return manifest


def _describe_system(request: Request, pool: Pool, config: ProcessConfig) -> SystemInfo:
    with contextlib.closing(pool.start_worker(config, _START_TIMEOUT_S, reuse=True)) as worker:
        system = worker.call(Worker.describe_system)
        if problem := worker.call(Worker.loading_problem):
            raise InputError(problem) if request.environments else CannotServe(problem)
    if isinstance(system, InputError):
        raise system
    system["hardware"]["usable_cores"] = request.usable_cores
    return system


def _describe_environments(request: Request, pool: Pool) -> dict[str, SystemInfo]:
    systems = {}
    threads = request.process_configs[0].threads
    configs = {name: ProcessConfig(threads, each) for name, each in request.environments.items()}
    with contextlib.suppress(ProcessLost):  # the loop meets it again, and knows whose it is
        pool.prepare(list(dict.fromkeys(configs.values())))
    for name, config in configs.items():
        try:
            systems[name] = _describe_system(request, pool, config)
        except (ProcessLost, InputError) as error:
            cause = str(error).rpartition("\n")[2]
            raise InputError(f"The environment {name!r} can't serve: {cause}") from None
    return systems
