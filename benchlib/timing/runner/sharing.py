"""Decides whether variants may share a process, or would disturb each other there."""

import contextlib
from collections.abc import Sequence
from statistics import median

from benchlib.timing.runner.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.runner.processes import ProcessLost
from benchlib.timing.runner.rounds import PlannedCase, RoundOptions, awake, set_up
from benchlib.timing.spec.records import Pilot, Trial
from benchlib.timing.spec.settings import Settings
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.trial import SLOW_CALL_S
from benchlib.timing.worker.warmup import lower_quartile

# Times in two processes differ by less than this factor by chance, unless the machine is busy.
_DISTURBED_FACTOR = 1.2
# A suspicion is tested this many times, so that one burst of other work can't decide it.
_PROBES = 5
# Each probe takes a few samples of each case.
_PROBE_S = 0.005
# A real disturbance shows in nearly every probe, so this many probes without it clear a case.
_CLEARING_PROBES = 2


def reason_to_run_apart(
    pilots: Sequence[Pilot], process_configs: Sequence[ProcessConfig], settings: Settings
) -> str:
    """Why these variants need a process each. It is empty if they may try sharing one."""
    if len(pilots) < 2 or settings.in_process:
        return ""
    if settings.apart:
        return "asked for"
    if len({process_configs[pilot.case].environment for pilot in pilots}) > 1:
        return "they run in different environments"
    first = pilots[0].flags
    names = {name for pilot in pilots for name in pilot.flags}
    if differing := sorted(n for n in names if any(p.flags.get(n) != first.get(n) for p in pilots)):
        return f"they differ in {', '.join(differing)}"
    if max(pilot.call_s for pilot in pilots) >= SLOW_CALL_S:
        return "calls this slow gain little from sharing"
    return ""


def disturb_each_other(
    pool: Pool, cases: list[PlannedCase], shared_trials: list[Trial], options: RoundOptions
) -> bool:
    """Whether any variant's time in a shared process differs from its time alone."""
    suspects = [
        planned
        for planned, trial in zip(cases, shared_trials, strict=True)
        if _is_disturbed(lower_quartile(trial.seconds) / max(planned.warmup.call_s, 1e-12))
    ]
    try:
        return bool(suspects) and _confirm(pool, cases, suspects, options)
    except ProcessLost:
        return True


def _is_disturbed(shared_over_alone: float) -> bool:
    """Faster counts too: memory that one variant frees can spare the other its page faults."""
    return not 1 / _DISTURBED_FACTOR <= shared_over_alone <= _DISTURBED_FACTOR


def _is_cleared(ratios: list[float]) -> bool:
    """Whether enough probes failed to show a disturbance in one and the same direction."""
    slower = sum(ratio > _DISTURBED_FACTOR for ratio in ratios)
    faster = sum(ratio < 1 / _DISTURBED_FACTOR for ratio in ratios)
    return len(ratios) - max(slower, faster) >= _CLEARING_PROBES


def _confirm(
    pool: Pool, cases: list[PlannedCase], suspects: list[PlannedCase], options: RoundOptions
) -> bool:
    """Times each suspect both ways by turns, since the machine may have changed after its pilot."""
    with contextlib.ExitStack() as stack:

        def start(members: list[PlannedCase]) -> WorkerHandle:
            timeout = options.timeout * len(members) * _PROBES
            worker = pool.start_worker(members[0].process_config, timeout)
            stack.callback(worker.close)
            for member in members:
                set_up(worker, member, options)
            worker.suspend()
            return worker

        def probe(worker: WorkerHandle) -> dict[int, float]:
            with awake(worker):
                return worker.call(Worker.probe_times, _PROBE_S, options.new_seed())

        shared_worker = start(cases)
        own_workers = {suspect.case: start([suspect]) for suspect in suspects}
        ratios: dict[int, list[float]] = {case: [] for case in own_workers}
        for _ in range(_PROBES):
            together = probe(shared_worker)
            for case in list(ratios):
                alone = probe(own_workers[case])
                if case not in together or case not in alone:  # it failed
                    return True
                ratios[case].append(together[case] / alone[case])
                if _is_cleared(ratios[case]):
                    del ratios[case]
            if not ratios:
                break
    return any(_is_disturbed(median(some)) for some in ratios.values())
