"""Decides whether variants may share a process, or would disturb each other there."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.sampling.trial import SHORT_CALL_S, SLOW_CALL_S
from benchlib.timing.sampling.warmup import lower_quartile
from benchlib.timing.schedule.rounds import PlannedCase, RoundOptions, awake, set_up
from benchlib.timing.spec.records import Pilot, Place, Trial
from benchlib.timing.spec.settings import Settings

# Times in two processes differ by less than this factor by chance, unless the machine is busy.
_DISTURBED_FACTOR = 1.2
# A ratio of two variants varies less between processes than their times do.
_DISTORTED_FACTOR = 1.12
# A change of the machine's speed since a pilot seldom hides a disturbance this exactly.
_AS_IN_THE_PILOT_FACTOR = 1.05
# A suspicion is tested up to this many times, so that a burst of other work can't decide it.
_MAX_PROBES = 20
# Slower calls are less noisy, so they get only as many probes as fit this time, but at least five.
_PROBE_BUDGET_S = 0.4
_MIN_PROBES_TO_PART = 5
# The test ends early if both estimates are within this share of each limit, after two probes.
_CLEARLY_WITHIN = 2 / 3
_MIN_PROBES_TO_SHARE = 2
# It also ends early if both are this many times a limit.
_CLEARLY_BEYOND = 2
# If a variant that is alone typically takes this many times its best, other work is the cause.
_NOISY_FACTOR = 1.25
# The same holds if its best is this many times its pilot's time. A CPU's speed varies less.
_SLOWED_FACTOR = 2.5
# Each probe takes a few samples of each case.
_PROBE_S = 0.003

Times = Mapping[int, Sequence[float]]  # by case, a time for each probe


def reason_to_run_apart(
    pilots: Sequence[Pilot],
    process_configs: Sequence[ProcessConfig],
    settings: Settings,
    place: Place,
) -> str:
    """Why these variants need a process each. It is empty if they may try sharing one."""
    if len(pilots) < 2:
        return ""
    if settings.apart:
        return "asked for"
    if len({process_configs[pilot.case].environment for pilot in pilots}) > 1:
        return "they run in different environments"
    if any(pilot.warmup.runs_ahead for pilot in pilots):
        return "one of them works between its calls"
    first = pilots[0].process.flags
    names = {name for pilot in pilots for name in pilot.process.flags}
    if differing := sorted(
        n for n in names if any(p.process.flags.get(n) != first.get(n) for p in pilots)
    ):
        return f"they differ in {', '.join(differing)}"
    if place == "caller":  # there, being apart parts only their threads and switches
        return ""
    if settings.cold_allocator:
        return "each needs an allocator of its own"
    if any(pilot.process.writes.objects for pilot in pilots):
        return "one of them changes objects that they would share"
    if sum(bool(pilot.compilation.graphs) for pilot in pilots) > 1:
        return "what one compiles could change the other's graph"
    if max(pilot.warmup.call_s for pilot in pilots) >= SLOW_CALL_S:
        return "calls this slow gain little from sharing"
    return ""


def have_rival_threads(pilots: Sequence[Pilot], shared_trials: Sequence[Trial]) -> bool:
    """Whether more threads work in the shared process than any variant needs alone.

    The variants then have separate pools, as torch and NumPy do, whose idle threads spin.
    """
    alone = max(map(_threads_alone, pilots))
    return any((trial.active_threads or 0) > alone for trial in shared_trials)


def _threads_alone(pilot: Pilot) -> float:
    """The most threads that a variant may need by itself.

    A worker may start torch's pool only to pin it, in a pilot or in a round, and it then spins.

    So one whole pool is always allowed, and a crowded pilot gets no more than that.
    """
    pool = max(pilot.process.flags.get("threads", [0]))
    if pool and pilot.process.is_crowded:
        return pool
    return max(pool, pilot.process.active_threads or math.inf)


def differ_from_pilots(
    pilots: Sequence[Pilot], shared_trials: Sequence[Trial], opens_gpu: bool
) -> bool:
    """Whether to test for a disturbance. Pilots ran alone, so times that match theirs show none.

    `opens_gpu` if the test's new processes would each have to. That makes it expensive, and so do
    long calls, of which a round has only one or two to judge by.
    """
    is_expensive = opens_gpu or max(pilot.warmup.call_s for pilot in pilots) >= SHORT_CALL_S
    limit = math.log(_DISTORTED_FACTOR if is_expensive else _AS_IN_THE_PILOT_FACTOR)
    for pilot, trial in zip(pilots, shared_trials, strict=True):
        wall_s = trial.both_clocks.wall_s if trial.both_clocks else trial.seconds
        if abs(_log_ratio(lower_quartile(wall_s), pilot.warmup.call_s)) > limit:
            return True
    return False


def disturbance(shared: Times, alone: Times, combine: Callable[[list[float]], float]) -> float:
    """The largest shift of a time or a ratio by sharing, as a multiple of its limit.

    `combine` joins two estimates of a shift: from typical probes, and from the best ones.
    Faster counts too: memory that one variant frees can spare the other its page faults.
    """
    typical = [median(map(_log_ratio, shared[case], alone[case])) for case in shared]
    best = [_log_ratio(min(shared[case]), min(alone[case])) for case in shared]
    shifts = list(zip(typical, best, strict=True))
    of_times = max(combine([sign * a, sign * b]) for a, b in shifts for sign in (1, -1))
    of_ratios = max(combine([a - c, b - d]) for a, b in shifts for c, d in shifts)
    return max(of_times / math.log(_DISTURBED_FACTOR), of_ratios / math.log(_DISTORTED_FACTOR))


def is_noisy(alone: Times) -> bool:
    return any(median(times) > _NOISY_FACTOR * min(times) for times in alone.values())


def _log_ratio(a: float, b: float) -> float:
    return math.log(a / b)


def disturb_each_other(
    pool: Pool,
    cases: list[PlannedCase],
    pilots: Sequence[Pilot],
    options: RoundOptions,
    shared_worker: WorkerHandle,
) -> bool:
    """Times each variant in the shared process and in one of its own, by turns."""
    shared: dict[int, list[float]] = {planned.case: [] for planned in cases}
    alone: dict[int, list[float]] = {planned.case: [] for planned in cases}
    with contextlib.suppress(ProcessLost), contextlib.ExitStack() as stack:
        shared_worker.suspend()
        stack.callback(shared_worker.resume)
        workers = [(shared_worker, shared)]
        for planned in cases:
            worker = pool.start_worker(planned.process_config, options.timeout * _MAX_PROBES)
            stack.callback(worker.close)
            if not set_up(worker, planned, replace(options, check_decay=False)):
                return True
            worker.suspend()
            workers.append((worker, alone))

        core, slowest_s = None, max(_PROBE_S, *(pilot.warmup.call_s for pilot in pilots))
        most = min(_MAX_PROBES, max(_MIN_PROBES_TO_PART, int(_PROBE_BUDGET_S / slowest_s)))
        for probes in range(1, most + 1):
            for worker, times in options.rng.sample(workers, len(workers)):
                with awake(worker):
                    probe = worker.call(Worker.probe_times, _PROBE_S, options.new_seed(), core)
                core = probe.core
                for case, seconds in probe.seconds.items():
                    times[case].append(seconds)
            if any(len(some) < probes for some in (*shared.values(), *alone.values())):
                return True  # one of them has failed
            # On a busy machine, one estimate within the limit would settle it in the end too.
            shift = disturbance(shared, alone, min if is_noisy(alone) else max)
            if probes >= _MIN_PROBES_TO_SHARE and shift < _CLEARLY_WITHIN:
                return False
            had_its_cores = all(
                min(alone[p.case]) < _SLOWED_FACTOR * p.warmup.call_s for p in pilots
            )
            may_part = probes >= _MIN_PROBES_TO_PART and had_its_cores and not is_noisy(alone)
            if may_part and disturbance(shared, alone, min) > _CLEARLY_BEYOND:
                return True
        if not had_its_cores:
            return False  # being alone was disturbed too, so the probes show nothing
        # On a busy machine either estimate can be far off, and parting costs the most precision.
        return disturbance(shared, alone, min if is_noisy(alone) else fmean) > 1
    return True
