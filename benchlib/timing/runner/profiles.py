"""The rounds of `explain=True`. They follow the timed ones, since the profiler slows a process."""

import contextlib

from benchlib.timing.runner.pool import Pool, WorkerHandle
from benchlib.timing.runner.processes import ProcessLost
from benchlib.timing.runner.rounds import PlannedCase, RoundOptions, awake, set_up
from benchlib.timing.spec.records import CallProfile
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.trial import SLOW_CALL_S

# The intervals of the differences come from these rounds.
_ROUNDS = 6
_ROUNDS_OF_SLOW_CALLS = 4
# A round has about this much work for each case, within these numbers of turns.
_ROUND_S = 0.3
_MIN_TURNS = 3
_MAX_TURNS = 16


def count_profile_rounds(cases: list[PlannedCase]) -> int:
    is_slow = max(planned.warmup.call_s for planned in cases) >= SLOW_CALL_S
    return _ROUNDS_OF_SLOW_CALLS if is_slow else _ROUNDS


def run_profile_round(
    pool: Pool, cases: list[PlannedCase], options: RoundOptions, apart: bool
) -> list[CallProfile]:
    """A case that fails here gets a profile that holds only the reason, and keeps its time."""
    slowest_s = max(planned.warmup.call_s for planned in cases)
    turns = max(_MIN_TURNS, min(_MAX_TURNS, round(_ROUND_S / max(slowest_s, 1e-9))))
    workers: dict[int, WorkerHandle] = {}
    try:
        with contextlib.ExitStack() as stack:
            worker = None
            for planned in options.in_setup_order(cases):
                if apart or worker is None:
                    worker = pool.start_worker(planned.process_config, options.timeout * len(cases))
                    stack.callback(worker.close)
                with awake(workers.setdefault(planned.case, worker)):
                    set_up(worker, planned, options)
            core = None
            for _ in range(turns):
                for case in options.rng.sample(list(workers), len(workers)):
                    with awake(workers[case]) as worker:
                        core = worker.call(Worker.profile_one_turn, case, core).core
            profiles = []
            for planned in cases:
                with awake(workers[planned.case]) as worker:
                    profiles.append(worker.call(Worker.finish_profile, planned.case))
            return profiles
    except ProcessLost as lost:
        return [CallProfile(case=p.case, failure=lost.failure["reason"]) for p in cases]
