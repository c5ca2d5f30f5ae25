"""One measurement from start to end: it takes the locks, starts a pool and opens the run."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from benchlib.errors import InputError
from benchlib.progress import Progress
from benchlib.timing import store
from benchlib.timing.machine import lock
from benchlib.timing.processes.interpreters import check_python_version
from benchlib.timing.processes.scratch import scratch_folder
from benchlib.timing.schedule.manifest import build_manifest
from benchlib.timing.schedule.passes import Schedule
from benchlib.timing.schedule.placement import Placement
from benchlib.timing.schedule.request import Request
from benchlib.timing.spec.failures import CannotServe
from benchlib.timing.spec.manifest import Manifest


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

    with contextlib.ExitStack() as stack:
        stack.enter_context(lock.holding(lock.MACHINE, lock.TIMING))
        placement = Placement(request, stack.enter_context(scratch_folder()), out is not None)
        journal = None
        # A pool takes over where the last one has stopped, as a resumed run does.
        for pool in placement.pools():
            try:
                with contextlib.closing(pool):
                    if journal is None:
                        manifest = build_manifest(request, pool, out is not None, command)
                        journal = store.Journal(store.History())
                        if out is not None:
                            opened = store.open_run(out, manifest, resume)
                            manifest, journal = stack.enter_context(opened)
                        on_start(manifest)
                    Schedule(request, pool, journal).run(progress)
            except CannotServe as obstacle:
                placement.obstacle = str(obstacle)
            else:
                store.mark_finished(out, manifest, journal.history)
                return manifest, journal.history
    raise InputError(f"No process can serve: {placement.obstacle}.")
