"""One round of a group of variants: together in one process, or apart in one process each."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchlib.timing.runner.plan import MAX_ROUND_S
from benchlib.timing.runner.pool import Pool, ProcessConfig, WorkerHandle
from benchlib.timing.runner.processes import ProcessLost
from benchlib.timing.spec.records import HeldSampling, Trial
from benchlib.timing.worker.checks import Exchange
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.failures import Failure
from benchlib.timing.worker.job import Task
from benchlib.timing.worker.turns import take_turns
from benchlib.timing.worker.warmup import WarmupEstimate

CheckAfterTiming = Literal["no", "one call", "new values"]

# A round that waits for calm wants this share of its planned turns to be calm, or this many.
_CALM_SHARE = 2 / 3
_CALM_TURNS = 6
# For that, it may take this many times as long. Beyond that, a new round is worth more.
_MAX_EXTENSION = 3


@dataclass(frozen=True)
class PlannedCase:
    """A case that has passed its pilot, with all that a round needs to run it."""

    task: Task
    process_config: ProcessConfig
    warmup: WarmupEstimate
    changed_inputs: Sequence[int] = ()  # by any variant, so that all of them are treated alike
    held_sampling: HeldSampling | None = None
    uses_tf32: bool = False

    @property
    def case(self) -> int:
        return self.task.case


@dataclass(frozen=True)
class RoundOptions:
    round_s: float  # the timed seconds for each case
    timeout: float  # for each case
    check_decay: bool
    rng: random.Random
    setup_order: list[int]
    check: CheckAfterTiming = "no"
    # Until this moment of `time.monotonic`, a round apart goes on if it lacks calm turns.
    waits_for_calm_until: float | None = None
    is_crowded: bool = False  # whether the variants have lately had to wait for cores
    shares_data: bool = False  # whether variants that run together get the same large tensors
    reuse: bool = False  # whether variants that run together may get a process that has served

    def in_setup_order(self, cases: list[PlannedCase]) -> list[PlannedCase]:
        return sorted(cases, key=lambda planned: self.setup_order.index(planned.case))

    def new_seed(self) -> int:
        return self.rng.getrandbits(32)


def set_up(worker: WorkerHandle, planned: PlannedCase, options: RoundOptions) -> bool:
    if options.is_crowded:
        worker.call(Worker.expect_crowding)
    return worker.call(
        Worker.set_up,
        planned.task,
        planned.changed_inputs,
        planned.warmup,
        planned.held_sampling,
        # A round that waits for calm is long only to get more turns, and needs no longer warm-up.
        options.round_s
        if options.waits_for_calm_until is None
        else min(options.round_s, MAX_ROUND_S),
        options.check_decay,
        options.new_seed(),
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
            if options.shares_data:
                worker.call(Worker.share_data)
            for planned in options.in_setup_order(cases):
                set_up(worker, planned, options)
            worker.call(Worker.take_turns, options.round_s, options.new_seed())
            trials = [worker.call(Worker.finish_trial, planned.case) for planned in cases]
            if objection := find_objection(worker, trials):
                return trials, objection
            workers = {planned.case: worker for planned in cases}
            return _check_outputs(pool, cases, trials, workers, options), ""
    except ProcessLost as lost:
        return [Trial(case=planned.case, **lost.failure) for planned in cases], ""


def run_apart(pool: Pool, cases: list[PlannedCase], options: RoundOptions) -> list[Trial]:
    """Only the worker whose turn it is runs. The others are suspended, since idle threads spin."""
    workers: dict[int, WorkerHandle] = {}
    trials: dict[int, Trial] = {}
    last_core: int | None = None
    last_turn = 0
    calm_turns: dict[int, list[int]] = {planned.case: [] for planned in cases}
    # Other work may have slowed a pilot, so this goes by the quickest.
    planned_turns = options.round_s / max(1e-9, min(planned.warmup.call_s for planned in cases))
    wanted_calm = min(_CALM_TURNS, int(_CALM_SHARE * planned_turns))

    def take_turn(case: int, turn: int) -> bool:
        # Cores differ in speed, so each variant starts on the core that the last one has left.
        nonlocal last_core, last_turn
        last_turn = turn
        try:
            with awake(workers[case]) as worker:
                result = worker.call(Worker.take_one_turn, case, turn, last_core)
            succeeded, last_core, was_calm = result
            if was_calm:
                calm_turns[case].append(turn)
        except ProcessLost as lost:
            trials[case] = Trial(case=case, **lost.failure)
            succeeded, last_core = False, None
        return succeeded

    def lacks_calm_turns() -> bool:
        each = [set(calm_turns[case]) for case in calm_turns.keys() - trials.keys()]
        own_deadline = turns_began + _MAX_EXTENSION * options.round_s * len(cases)
        has_time = time.monotonic() < min(own_deadline, options.waits_for_calm_until or 0)
        if not (has_time and each):
            return False
        calm = set.intersection(*each)
        # Calm stretches are scarce on a crowded machine, so the next set-ups wait for this to end.
        return len(calm) < wanted_calm or (options.is_crowded and last_turn in calm)

    with contextlib.ExitStack() as stack:
        turn_takers = {}
        for planned in options.in_setup_order(cases):
            case = planned.case
            try:
                workers[case] = pool.start_worker(planned.process_config, options.timeout)
                stack.callback(workers[case].close)
                if set_up(workers[case], planned, options):
                    turn_takers[case] = functools.partial(take_turn, case)
                workers[case].suspend()
            except ProcessLost as lost:
                trials[case] = Trial(case=case, **lost.failure)
        slow_every = max(planned.warmup.slow_sample_every for planned in cases)
        turns_began = time.monotonic()
        take_turns(
            turn_takers,
            options.round_s,
            # Calm stretches are short, and strict alternation gets the most pairs out of them.
            options.rng if options.waits_for_calm_until is None else None,
            slow_sample_every=slow_every,
            needs_more=lacks_calm_turns,
        )
        for case in workers.keys() - trials.keys():
            try:
                with awake(workers[case]) as worker:
                    trials[case] = worker.call(Worker.finish_trial, case)
                if options.waits_for_calm_until is not None:
                    trials[case].calm_turns = calm_turns[case]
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
    reference, file = timed[0], pool.scratch / "outputs-after-timing"
    with_new_values = options.check == "new values"
    failures: dict[int, Failure] = {}
    for planned in timed:
        case, tf32 = planned.case, planned.uses_tf32 or reference.uses_tf32
        exchange = Exchange(file, planned is reference, tf32)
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
    """State can move too slowly for a pilot to see. Variants then differ by their call counts."""
    with contextlib.suppress(ProcessLost):
        worker = pool.start_worker(reference.process_config, options.timeout)
        with contextlib.closing(worker):
            task, changed_inputs = reference.task, reference.changed_inputs
            return not worker.call(Worker.starts_as_it_ended, task, changed_inputs, file)
    return False


@contextlib.contextmanager
def awake(worker: WorkerHandle) -> Iterator[WorkerHandle]:
    """Lets a suspended worker run for the length of a block."""
    worker.resume()
    try:
        yield worker
    finally:
        worker.suspend()
