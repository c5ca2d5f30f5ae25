"""Whether variants may share a process, or disturb each other there."""

import contextlib
from collections.abc import Sequence
from statistics import median

from benchlib.runner.pool import Pool, Worker
from benchlib.runner.processes import Lost
from benchlib.runner.rounds import Entrant, RoundOrders, prepare
from benchlib.spec.environments import Venue
from benchlib.spec.records import Pilot, Trial
from benchlib.spec.settings import Settings
from benchlib.worker.bench import SLOW_CALL_S
from benchlib.worker.warmup import typical

DISTURBED = 1.2
_BURSTS, _BURST_S = 5, 0.005


def reason_to_part(pilots: Sequence[Pilot], venues: Sequence[Venue], settings: Settings) -> str:
    """Why these variants need a process each; empty if they may try sharing one."""
    if len(pilots) < 2 or settings.in_process:
        return ""
    if settings.apart:
        return "asked for"
    if len({venues[pilot.case].environment for pilot in pilots}) > 1:
        return "they run in different environments"
    first = pilots[0].flags
    names = {name for pilot in pilots for name in first.keys() | pilot.flags.keys()}
    if differing := sorted(n for n in names if any(p.flags.get(n) != first.get(n) for p in pilots)):
        return f"they differ in {', '.join(differing)}"
    if max(pilot.call_s for pilot in pilots) >= SLOW_CALL_S:
        return "calls this slow gain little from sharing"
    return ""


def _is_off(ratio: float) -> bool:
    """Faster counts too: one variant's freed memory can spare the other its page faults."""
    return not 1 / DISTURBED <= ratio <= DISTURBED


def disturb_each_other(
    pool: Pool, entrants: list[Entrant], trials: list[Trial], orders: RoundOrders
) -> bool:
    """Whether any variant's time in these shared trials is not its time alone."""
    suspects = [
        entrant
        for entrant, trial in zip(entrants, trials, strict=True)
        if _is_off(typical(trial.seconds) / max(entrant.found.call_s, 1e-12))
    ]
    try:
        return bool(suspects) and _confirmed(pool, entrants, suspects, orders)
    except Lost:
        return True


def _confirmed(
    pool: Pool, entrants: list[Entrant], suspects: list[Entrant], orders: RoundOrders
) -> bool:
    """The machine may have changed speed since the pilots, so both ways now take turns."""
    with contextlib.ExitStack() as stack:

        def start(members: list[Entrant]) -> Worker:
            worker = pool.worker(members[0].venue, orders.timeout * len(members) * _BURSTS)
            stack.callback(worker.close)
            for member in members:
                prepare(worker, member, orders)
            worker.suspend()
            return worker

        def burst(worker: Worker) -> dict[int, float]:
            worker.resume()
            times = worker.call("rehearse", _BURST_S, orders.rng.getrandbits(32))
            worker.suspend()
            return dict(times)

        shared = start(entrants)
        solos = {suspect.task.case: start([suspect]) for suspect in suspects}
        ratios: dict[int, list[float]] = {case: [] for case in solos}
        for _ in range(_BURSTS):
            together = burst(shared)
            for case, solo in list(solos.items()):
                alone = burst(solo)
                if case not in together or case not in alone:
                    return True
                ratios[case].append(together[case] / alone[case])
                # A real disturbance shows in nearly every burst, and always the same way.
                slower = sum(ratio > DISTURBED for ratio in ratios[case])
                faster = sum(ratio < 1 / DISTURBED for ratio in ratios[case])
                if len(ratios[case]) - max(slower, faster) == 2:
                    del solos[case]
            if not solos:
                break
    return any(_is_off(median(ratios[case])) for case in solos)
