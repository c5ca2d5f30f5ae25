"""One round of a group of cases: in one process, or in one process each."""

import contextlib
import functools
import random
from dataclasses import dataclass
from typing import Any

from benchlib.runner.pool import Pool, Worker
from benchlib.runner.processes import Lost
from benchlib.spec.environments import Venue
from benchlib.spec.records import Trial
from benchlib.worker.job import Task
from benchlib.worker.turns import take_turns
from benchlib.worker.warmup import Scouting


@dataclass(frozen=True)
class Entrant:
    task: Task
    venue: Venue
    found: Scouting


@dataclass(frozen=True)
class RoundOrders:
    seconds: float  # of turns, for each entrant
    timeout: float
    watch_decay: bool
    rng: random.Random
    lineup: list[int]  # the cases in the order of their set-ups

    def in_order(self, entrants: list[Entrant]) -> list[Entrant]:
        return sorted(entrants, key=lambda entrant: self.lineup.index(entrant.task.case))


def prepare(worker: Worker, entrant: Entrant, orders: RoundOrders) -> bool:
    arguments = (entrant.task, entrant.found, orders.seconds, orders.watch_decay)
    return bool(worker.call("prepare", *arguments, orders.rng.getrandbits(32)))


def run_together(pool: Pool, entrants: list[Entrant], orders: RoundOrders) -> list[Trial] | None:
    """None when the process was lost and it is unclear through whom."""
    try:
        timeout = orders.timeout * len(entrants)
        with contextlib.closing(pool.worker(entrants[0].venue, timeout)) as worker:
            for entrant in orders.in_order(entrants):
                prepare(worker, entrant, orders)
            worker.call("take_turns", orders.seconds, orders.rng.getrandbits(32))
            return [worker.call("trial", entrant.task.case) for entrant in entrants]
    except Lost as lost:
        return [Trial(case=entrants[0].task.case, **lost.failure)] if len(entrants) == 1 else None


def run_apart(pool: Pool, entrants: list[Entrant], orders: RoundOrders) -> list[Trial]:
    """Whoever waits is suspended, since an idle thread pool spins."""
    workers: dict[int, Worker] = {}
    trials: dict[int, Trial] = {}
    core: int | None = None

    def wake(case: int, command: str, *arguments: int | None) -> Any:
        try:
            workers[case].resume()
            return workers[case].call(command, case, *arguments)
        except Lost as lost:
            trials[case] = Trial(case=case, **lost.failure)
            return None
        finally:
            workers[case].suspend()

    def visit(case: int, number: int) -> bool:
        # Cores differ in speed, so each variant starts on the one that the last has left.
        nonlocal core
        worked, core = wake(case, "visit", number, core) or (False, None)
        return bool(worked)

    with contextlib.ExitStack() as stack:
        players = {}
        for entrant in orders.in_order(entrants):
            case = entrant.task.case
            try:
                workers[case] = pool.worker(entrant.venue, orders.timeout)
                stack.callback(workers[case].close)
                if prepare(workers[case], entrant, orders):
                    players[case] = functools.partial(visit, case)
                workers[case].suspend()
            except Lost as lost:
                trials[case] = Trial(case=case, **lost.failure)
        take_turns(players, orders.seconds, orders.rng)
        for case in workers.keys() - trials.keys():
            if isinstance(trial := wake(case, "trial"), Trial):
                trials[case] = trial
    return [trials[entrant.task.case] for entrant in entrants]
