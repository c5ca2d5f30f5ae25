"""One measurement from start to end: it takes the locks, starts a pool and opens the run."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchlib.errors import InputError
from benchlib.progress import Progress
from benchlib.timing import store
from benchlib.timing.machine import lock
from benchlib.timing.machine.libraries import is_library
from benchlib.timing.machine.switches import config_modules, read_flags, read_modes
from benchlib.timing.processes.interpreters import check_python_version
from benchlib.timing.processes.pool import new_pool
from benchlib.timing.processes.reuse import GpuPool
from benchlib.timing.processes.templates import callers_surroundings, scratch_folder
from benchlib.timing.revisions import own_copies
from benchlib.timing.schedule.manifest import build_manifest
from benchlib.timing.schedule.passes import Schedule
from benchlib.timing.schedule.request import Request
from benchlib.timing.spec.cases import describe
from benchlib.timing.spec.job import Job, Task
from benchlib.timing.spec.manifest import Manifest
from benchlib.timing.spec.workload import FunctionPair
from benchlib.timing.transfer.find_extensions import files_off_the_path
from benchlib.timing.transfer.patches import patch_warnings
from benchlib.timing.transfer.pickling import CodePickler
from benchlib.timing.transfer.user_code import UserCode


def run_measurement(
    request: Request,
    out: Path | None,
    resume: bool,
    progress: Progress,
    on_start: Callable[[Manifest], None],
    command: str = "",
) -> tuple[Manifest, store.History]:
    """Measures what is requested. `on_start` gets the manifest before the first pilot."""
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run to continue.")
    if out is not None and not resume:
        store.check_vacant(out)
    for name, environment in request.environments.items():
        check_python_version(name, environment)

    settings, in_process = request.settings, request.settings.in_process
    with contextlib.ExitStack() as stack:
        stack.enter_context(lock.holding(lock.MACHINE, lock.TIMING))
        scratch = stack.enter_context(scratch_folder(in_process))
        job, tasks, cautions = _pickle_request(request, scratch)
        pool = new_pool(job, scratch, partial(_local_code, request) if in_process else None)
        if settings.on_cuda and not in_process:
            pool = GpuPool(pool, can_reuse=not (settings.fresh_processes or settings.apart))
        stack.callback(pool.close)

        manifest = build_manifest(request, pool, resumable=out is not None)
        manifest["warnings"] += cautions
        manifest["finished_rounds"] = None
        if command:
            manifest["command"] = command
        journal = store.Journal(store.History())
        if out is not None:
            manifest, journal = stack.enter_context(store.open_run(out, manifest, resume))
        on_start(manifest)
        Schedule(request, tasks, pool, journal).run(progress)
        store.mark_finished(out, manifest, journal.history)
    return manifest, journal.history


def _local_code(request: Request, task: Task) -> UserCode:
    setup = partial(request.setups[task.benchmark], **request.arguments[task.case])
    return UserCode(setup, request.own_check)


def _pickle_request(request: Request, scratch: Path) -> tuple[Job, list[Task], list[str]]:
    """Describes the work for the workers, and writes the user's code where they will find it.

    It also returns warnings of code that will not be in the workers what the caller expects.
    """
    settings = request.settings
    functions = [value for case in request.arguments for value in case.values() if callable(value)]
    for setup in request.setups.values():
        functions += vars(setup).values() if isinstance(setup, FunctionPair) else [setup]
    environments = request.environments.values()
    checkouts = own_copies.check_out(request.environments, scratch)
    pickler = CodePickler(
        [*functions, request.own_check],
        scratch / "data",
        lambda function: own_copies.can_travel_by_name(function, environments, checkouts.values()),
    )

    tasks = []
    for case, axes in enumerate(request.labels):
        arguments = b""
        if not settings.in_process:
            arguments = pickler.dumps(request.arguments[case], f"the case ({describe(axes)})")
        tasks.append(Task(case, axes["benchmark"], arguments))
    if not settings.in_process:
        # Compared environments must each bring their own operators.
        pickler.write_setups(request.setups, request.own_check, scratch / "code", not environments)

    # Compared environments keep their own defaults, which are part of how two versions differ.
    flags = read_modes() if request.environments else read_flags()
    assert settings.threads is not None
    pickler.imports |= config_modules(flags)
    imports = pickler.modules_to_preload()
    job = Job(
        code=scratch / "code",
        data=scratch / "data",
        imports=imports,
        # What an environment imports is part of how it differs from the others.
        libraries=() if environments else tuple(filter(is_library, imports)),
        surroundings=callers_surroundings(settings.threads),
        flags=pickler.dumps(flags, "torch's settings"),
        device=settings.device,
        cold_cache=settings.cold_cache,
        cold_compile=settings.cold_compile,
        seed=settings.seed,
        on_device_clock=settings.clock == "device",
        compares_environments=bool(environments),
        module_files={} if environments else files_off_the_path(pickler.imports),
        checkouts=checkouts,
    )
    cautions = []
    if not settings.in_process:
        cautions = patch_warnings(pickler.imports, pickler.classes, pickler.by_value)
    if not any(environment.has_own_code for environment in environments):
        return job, tasks, cautions
    models = [model.__name__ for model in pickler.built_models if model.__module__ != "__main__"]
    cautions += own_copies.shared_code_warnings(pickler.sources, models, checkouts.values())
    return job, tasks, cautions
