"""Builds a new run's manifest. Asking a side to describe its system also tests that sides work."""

import contextlib
from typing import Any, cast

from benchlib.errors import InputError
from benchlib.results import store
from benchlib.results.manifest import Manifest, StoredSettings, SystemInfo
from benchlib.revisions import git
from benchlib.revisions.edited_modules import edited_modules
from benchlib.revisions.fingerprint import fingerprints
from benchlib.spec.failures import CaseFailed
from benchlib.spec.job import ProcessConfig
from benchlib.timing.machine_facts import TIMEOUT_S, describe_system
from benchlib.timing.places import NO_CASE, Place
from benchlib.timing.request import Request


def build_manifest(request: Request, place: Place, resumable: bool, command: str) -> Manifest:
    systems = _describe_environments(request, place)
    if systems:
        system = next(iter(systems.values()))  # the baseline's
    else:
        system = _describe_system(request, place, request.process_configs[0])
    settings = cast(StoredSettings, request.settings.model_dump())
    manifest = store.new_manifest(settings, system, request.labels)
    manifest["git_commit"] = git.working_commit()
    manifest["finished_rounds"] = None
    if command:
        manifest["command"] = command
    if place.name != "new" and (edited := edited_modules()):  # a new Python imports them again
        manifest["edited_modules"] = edited
    if systems:
        manifest["environments"] = systems
        manifest["own_code"] = [n for n, e in request.environments.items() if e.has_own_code]
    if place.job.checkouts:
        for name, environment in request.environments.items():
            checkout = place.job.checkouts.get(environment.revision or "")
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


def _describe_system(request: Request, place: Place, config: ProcessConfig) -> SystemInfo:
    with contextlib.closing(place.open(NO_CASE, config, TIMEOUT_S)) as side:
        system = side.call(describe_system)
    if isinstance(system, InputError):
        raise system
    system["hardware"]["usable_cores"] = request.usable_cores
    return system


def _describe_environments(request: Request, place: Place) -> dict[str, SystemInfo]:
    systems = {}
    threads = request.process_configs[0].threads
    for name, environment in request.environments.items():
        try:
            systems[name] = _describe_system(request, place, ProcessConfig(threads, environment))
        except (CaseFailed, InputError) as error:
            cause = str(error).rpartition("\n")[2]  # a traceback ends with its exception
            raise InputError(f"The environment {name!r} can't run the benchmark: {cause}") from None
    return systems
