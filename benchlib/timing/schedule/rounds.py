"""One round of a group of variants: together in one process, or apart in one process each."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from benchlib.timing.checks.probes import Exchange
from benchlib.timing.processes.commands import SetUpOptions, Worker
from benchlib.timing.processes.handles import ProcessLost
from benchlib.timing.processes.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.sampling.prepared import Feeding
from benchlib.timing.sampling.turns import TurnOutcome, take_turns
from benchlib.timing.spec.failures import Failure
from benchlib.timing.spec.records import Arithmetic, HeldSampling, Trial, Warmup, Writes

CheckAfterTiming = Literal["no", "one call", "new values"]

# Waking a process costs time, so a case that is apart takes samples for about this long in a turn.
TURN_APART_S = 0.004


@dataclass(frozen=True)
class PlannedCase:
    """A case that has passed its pilot, with all that a round needs to run it."""

    case: int
    process_config: ProcessConfig
    warmup: Warmup
    held_sampling: HeldSampling | None = None
    arithmetic: Arithmetic = field(default_factory=Arithmetic)


@dataclass(frozen=True)
class RoundOptions:
    round_s: float  # the timed seconds for each case
    timeout: float  # for each case
    check_decay: bool
    rng: random.Random
    setup_order: list[int]
    turn_s: float = 0.0  # how long each case's turn should be, if that is more than one sample
    extra_s: float = 0.0  # how much longer the round may wait for undisturbed turns
    check: CheckAfterTiming = "no"
    is_crowded: bool = False  # whether the variants have lately had to wait for cores
    writes: Writes = field(default_factory=Writes)  # of any variant
    moves_memory: bool = True  # whether the caller's arrays get new memory
    feeding: Feeding = field(default_factory=Feeding)
    in_sequence: bool = False  # whether each variant has its one turn right after its set-up
    reuse: bool = False  # whether variants that run together may get a process that has served

    def in_setup_order(self, cases: list[PlannedCase]) -> list[PlannedCase]:
        return sorted(cases, key=lambda planned: self.setup_order.index(planned.case))

    @property
    def turn_taking(self) -> tuple[float, float, int]:
        """The seconds, the extra seconds and the step for `take_turns`."""
        drawing = self.feeding.drawing
        if self.in_sequence or not drawing.may_repeat:
            return 0, 0, drawing.turns
        return self.round_s - drawing.fill_s, self.extra_s, drawing.turns

    def new_seed(self) -> int:
        return self.rng.getrandbits(32)


def set_up(worker: WorkerHandle, planned: PlannedCase, options: RoundOptions) -> bool:
    if options.is_crowded:
        worker.call(Worker.expect_crowding)
    own = SetUpOptions(
        options.round_s,
        options.turn_s,
        options.check_decay,
        options.writes,
        options.moves_memory,
        options.new_seed(),
    )
    return worker.call(
        Worker.set_up, planned.case, options.feeding, planned.warmup, planned.held_sampling, own
    )


def run_together(
    pool: Pool,
    cases: list[PlannedCase],
    options: RoundOptions,
    find_objection: Callable[[WorkerHandle, list[Trial]], str],
) -> tuple[list[Trial], str]:
    """Returns the trials, and what `find_objection` says against them while their process lives.

    If the process is lost, every case gets that failure, whichever of them caused it.
    """
    try:
        timeout = options.timeout * len(cases)
        worker = pool.start_worker(cases[0].process_config, timeout, options.reuse)
        with contextlib.closing(worker):
            for planned in options.in_setup_order(cases):
                set_up(worker, planned, options)
            worker.call(Worker.take_turns, *options.turn_taking, options.new_seed())
            trials = [worker.call(Worker.finish_trial, planned.case) for planned in cases]
            if objection := find_objection(worker, trials):
                return trials, objection
            workers = {planned.case: worker for planned in cases}
            return _check_outputs(pool, cases, trials, workers, options), ""
    except ProcessLost as lost:
        return [Trial(case=planned.case, **lost.failure) for planned in cases], ""


def run_apart(pool: Pool, cases: list[PlannedCase], options: RoundOptions) -> list[Trial]:
    """Gives each case a worker, and suspends it between its turns, since idle threads spin."""
    workers: dict[int, WorkerHandle] = {}
    trials: dict[int, Trial] = {}
    last_core: int | None = None
    options = replace(options, turn_s=max(options.turn_s, TURN_APART_S))

    def take_turn(case: int, turn: int) -> TurnOutcome:
        # Cores differ in speed, so each variant starts on the core that the last one has left.
        nonlocal last_core
        try:
            if options.in_sequence:
                return workers[case].call(Worker.take_one_turn, case, turn, None).outcome
            with awake(workers[case]) as worker:
                outcome, last_core = worker.call(Worker.take_one_turn, case, turn, last_core)
        except ProcessLost as lost:
            trials[case] = Trial(case=case, **lost.failure)
            outcome, last_core = "failed", None
        return outcome

    seconds, extra_s, step = options.turn_taking
    with contextlib.ExitStack() as stack:
        turn_takers = {}
        for planned in options.in_setup_order(cases):
            case = planned.case
            try:
                workers[case] = pool.start_worker(planned.process_config, options.timeout)
                stack.callback(workers[case].close)
                if set_up(workers[case], planned, options):
                    turn_takers[case] = functools.partial(take_turn, case)
                if options.in_sequence:  # its helpers must get no time to work ahead
                    take_turns(turn_takers, seconds, options.rng, step=step)
                    turn_takers.clear()
                workers[case].suspend()
            except ProcessLost as lost:
                trials[case] = Trial(case=case, **lost.failure)
        take_turns(turn_takers, seconds, options.rng, extra_s=extra_s, step=step)
        for case in workers.keys() - trials.keys():
            try:
                with awake(workers[case]) as worker:
                    trials[case] = worker.call(Worker.finish_trial, case)
            except ProcessLost as lost:
                trials[case] = Trial(case=case, **lost.failure)
        in_order = [trials[planned.case] for planned in cases]
        return _check_outputs(pool, cases, in_order, workers, options)


def _check_outputs(
    pool: Pool,
    cases: list[PlannedCase],
    trials: list[Trial],
    workers: Mapping[int, WorkerHandle],
    options: RoundOptions,
) -> list[Trial]:
    """Compares outputs in the processes that were timed. Returns the trials or their failures."""
    timed = [planned for planned, trial in zip(cases, trials, strict=True) if trial.status == "ok"]
    if options.check == "no" or len(timed) < 2:
        return trials
    reference, file = timed[0], pool.job.scratch / "outputs-after-timing"
    with_new_values = options.check == "new values"
    failures: dict[int, Failure] = {}
    for planned in timed:
        case, exchange = planned.case, Exchange(file, planned is reference, planned.arithmetic)
        try:
            with awake(workers[case]) as worker:
                failure = worker.call(Worker.check_after_timing, case, exchange, with_new_values)
        except ProcessLost as lost:
            failure = lost.failure
        if failure and failure["status"] == "mismatch":
            if _has_moved(pool, reference, file, options):
                break
            failure["reason"] = f"After the timing: {failure['reason']}"
        if failure:
            failures[case] = failure
            if planned is reference:
                break
    return [Trial(case=t.case, **failures[t.case]) if t.case in failures else t for t in trials]


def _has_moved(pool: Pool, reference: PlannedCase, file: Path, options: RoundOptions) -> bool:
    """Whether the reference's output has changed with its calls.

    State can move too slowly for a pilot to see. Variants then differ by their call counts.
    """
    with contextlib.suppress(ProcessLost):
        worker = pool.start_worker(reference.process_config, options.timeout)
        with contextlib.closing(worker):
            return not worker.call(Worker.starts_as_it_ended, reference.case, options.feeding, file)
    return False


@contextlib.contextmanager
def awake(worker: WorkerHandle) -> Iterator[WorkerHandle]:
    """Lets a suspended worker run for the length of a block."""
    worker.resume()
    try:
        yield worker
    finally:
        worker.suspend()
