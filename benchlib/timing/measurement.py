"""Runs one measurement: chooses the place, runs the pilots, and then times the rounds."""

import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from pathlib import Path

from benchlib import units
from benchlib.errors import InputError
from benchlib.machine import lock
from benchlib.progress import Progress
from benchlib.results import store
from benchlib.results.manifest import Manifest
from benchlib.results.stats import estimate
from benchlib.results.stats.costs import Trials, costs
from benchlib.spec.failures import UsesGpu
from benchlib.timing.ceilings import CeilingMonitor
from benchlib.timing.group import Group
from benchlib.timing.manifest import build_manifest
from benchlib.timing.pilots import PilotRunner
from benchlib.timing.placement import choose_place, place_for_memory
from benchlib.timing.places import Place
from benchlib.timing.processes.interpreters import check_python_version
from benchlib.timing.processes.scratch import scratch_folder
from benchlib.timing.request import Request

PlaceChooser = Callable[[Request, Path, Path | None], Place]  # like `choose_place`


def run_measurement(
    request: Request,
    out: Path | None,
    resume: bool,
    progress: Progress,
    on_start: Callable[[Manifest], None],
    command: str = "",
    choose: PlaceChooser = choose_place,
) -> tuple[Manifest, store.History]:
    """Run the requested measurement. `on_start` gets the manifest before the first pilot."""
    if resume and out is None:
        raise InputError("resume needs out, the folder of the run to continue.")
    if out is not None and not resume:
        store.check_vacant(out)
    for name, environment in request.environments.items():
        check_python_version(name, environment)
    if request.finds_device and out is not None and (out / store.MANIFEST).exists():
        # A resumed run continues on the device that it used before.
        request = request.on_device(store.read_manifest(out)["settings"]["device"])

    with lock.holding(lock.MACHINE, lock.TIMING):
        try:
            return _measure(request, out, resume, progress, on_start, command, choose)
        except UsesGpu as gpu_use:
            request = request.on_device(gpu_use.device)
        # A pilot has found that the workload uses a GPU, so start again on that device.
        return _measure(request, out, resume, progress, on_start, command, choose)


def _measure(
    request: Request,
    out: Path | None,
    resume: bool,
    progress: Progress,
    on_start: Callable[[Manifest], None],
    command: str,
    choose: PlaceChooser,
) -> tuple[Manifest, store.History]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        place = stack.enter_context(contextlib.closing(choose(request, scratch, out)))
        manifest = build_manifest(request, place, out is not None, command)
        journal = store.Journal(store.History())
        if out is not None:
            manifest, journal = stack.enter_context(store.open_run(out, manifest, resume))
        on_start(manifest)
        for pilot in request.known_pilots:
            journal.add(pilot)

        try:
            _run_pilots(request, place, journal, progress)
        except UsesGpu:
            journal.discard()
            raise
        groups = [Group(cases, request, place, journal) for cases in request.groups]
        _run_rounds(groups, request, place, journal, progress)
        if request.settings.explain:  # this comes last, since the profiler slows a process
            progress.begin("Profiling", len(groups))
            place.begin_profiling()
            for group in groups:
                if request.explains_over is None or group.is_slower_than(request.explains_over):
                    group.profile()
                progress.advance()
        store.mark_finished(out, manifest, journal.history)
    return manifest, journal.history


def _run_pilots(request: Request, place: Place, journal: store.Journal, progress: Progress) -> None:
    progress.begin("Checking", len(request.labels))
    with contextlib.ExitStack() as stack:
        memory_place = place_for_memory(request, place) if request.settings.memory else None
        if memory_place not in (None, place):
            stack.callback(memory_place.close)
        runner = PilotRunner(request, place, memory_place, journal)
        for cases in request.groups:
            runner.run_group(cases)
            progress.advance(len(cases))
    place.end_pilots()


def _run_rounds(
    groups: list[Group], request: Request, place: Place, journal: store.Journal, progress: Progress
) -> None:
    """Run one round of each group in random order, and repeat until all groups have finished.

    This spreads each group's rounds over the whole run, so that its confidence intervals include
    slow changes in the machine's speed.
    """
    unfinished = [group for group in groups if group.rounds_left()]
    if not unfinished:
        return
    ceilings = CeilingMonitor(request, place, journal)
    rng = random.Random()
    progress.begin("Timing", sum(group.time_left() for group in unfinished))
    while unfinished:
        for group in rng.sample(unfinished, len(unfinished)):
            if not (group.has_sides or place.has_room()):
                continue  # this group must wait until others have finished and made room
            ceilings.measure_if_due()
            left_before_s = group.time_left()
            group.run_round()
            progress.advance(left_before_s - group.time_left())
            if len(groups) == 1:
                trials = [dict(journal.history.good_trials(case)) for case in group.cases]
                progress.report(functools.partial(_speedup_so_far, trials))
        unfinished = [group for group in unfinished if group.rounds_left()]
    ceilings.measure()


def _speedup_so_far(variants: Sequence[Trials]) -> str:
    """Return a text such as "1.31x (1.28x to 1.35x)" for each variant after the baseline."""
    texts = []
    for trials in variants[1:]:
        if ratio := estimate.speedup(costs(variants[0]), costs(trials)):
            speedup = ratio.estimate()
            # After only one or two rounds, the interval is often too wide to be worth showing.
            ends = (speedup.low, speedup.high) if speedup.half_width < 1 else ()
            texts.append(units.ratio(speedup.value, *ends))
    return f"so far {', '.join(texts)}" if texts else ""
