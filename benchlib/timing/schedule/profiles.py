"""The rounds of `explain=True`. They follow the timed ones, since the profiler slows a process."""

import contextlib
import functools
import random
from collections.abc import Mapping

from benchlib.timing.processes.commands import Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, WorkerHandle
from benchlib.timing.sampling.trial import SLOW_CALL_S
from benchlib.timing.sampling.turns import TurnOutcome, take_turns
from benchlib.timing.schedule.rounds import PlannedCase, RoundOptions, awake, set_up
from benchlib.timing.spec.records import CallProfile

# The intervals of the differences come from these rounds.
_ROUNDS = 6
_ROUNDS_OF_SLOW_CALLS = 4
# A round has about this much work for each case, within these numbers of turns.
_ROUND_S = 0.4
_MIN_TURNS = 3
_MAX_TURNS = 16
# On a busy machine, it may take this many more.
_EXTRA_TURNS = 32


def count_profile_rounds(cases: list[PlannedCase]) -> int:
    is_slow = max(planned.warmup.call_s for planned in cases) >= SLOW_CALL_S
    return _ROUNDS_OF_SLOW_CALLS if is_slow else _ROUNDS


def run_profile_round(
    pool: Pool, cases: list[PlannedCase], options: RoundOptions, apart: bool
) -> list[CallProfile]:
    """Sets the cases up, and profiles them by turns.

    A case that fails here gets a profile that holds only the reason, and keeps its time.
    """
    slowest_s = max(planned.warmup.call_s for planned in cases)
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
            counted = _take_turns(workers, slowest_s, options.rng)
            profiles = []
            for planned in cases:
                with awake(workers[planned.case]) as worker:
                    profiles.append(worker.call(Worker.finish_profile, planned.case, counted))
            return profiles
    except ProcessLost as lost:
        return [CallProfile(case=p.case, failure=lost.failure["reason"]) for p in cases]


def _take_turns(
    workers: Mapping[int, WorkerHandle], slowest_s: float, rng: random.Random
) -> list[int]:
    """Returns the turns to go by: those that were undisturbed for all cases, if there are enough.

    All cases get the same turns, because the machine's speed moves from one second to the next.
    """
    planned = max(_MIN_TURNS, min(_MAX_TURNS, round(_ROUND_S / max(slowest_s, 1e-9))))
    core, taken = None, 0

    def take_turn(case: int, turn: int) -> TurnOutcome:
        nonlocal core, taken
        with awake(workers[case]) as worker:
            outcome, core = worker.call(Worker.profile_one_turn, case, core)
        taken += 1
        return outcome

    takers = {case: functools.partial(take_turn, case) for case in workers}
    extra = 0 if slowest_s >= SLOW_CALL_S else _EXTRA_TURNS * len(workers)
    # The profiler's own time is unknown, so this round's clock counts turns.
    is_undisturbed = take_turns(takers, planned, rng, lambda: taken, extra)
    turns = range(len(is_undisturbed))
    undisturbed = [turn for turn in turns if is_undisturbed[turn]]
    return undisturbed if len(undisturbed) >= _MIN_TURNS else list(turns)
