"""Runs each case's pilot in a fresh process, and has surprising findings confirmed."""

import contextlib
import sys
from collections.abc import Sequence
from dataclasses import replace

from benchlib.runner.plan import plan_rounds
from benchlib.runner.pool import Pool
from benchlib.runner.processes import Lost
from benchlib.spec.environments import Venue
from benchlib.spec.records import Pilot
from benchlib.spec.settings import Settings
from benchlib.worker.bench import SLOW_CALL_S
from benchlib.worker.job import Task
from benchlib.worker.pilot import PilotOrders
from benchlib.worker.warmup import SAMPLE_S, SCOUT_SAMPLES

_SECOND_OPINIONS = 2


class Pilots:
    def __init__(
        self, pool: Pool, tasks: Sequence[Task], venues: Sequence[Venue], settings: Settings
    ) -> None:
        self._pool = pool
        self._tasks = tasks
        self._venues = venues
        self._settings = settings
        self._scouting = PilotOrders(scout_s=min(2 * settings.seconds, 5.0))
        self._reference = pool.scratch / "baseline-output"
        self._printed: set[str] = set()

    def run(self, case: int, reference: int | None) -> Pilot:
        """A case that is its own `reference` keeps its output, for those after it to be held to."""
        orders = replace(
            self._scouting,
            memory=self._settings.memory,
            details=True,
            save_to=self._reference if reference == case else None,
            check_against=self._reference if reference not in (None, case) else None,
        )
        pilot = replace(self._fly(case, orders), reference=reference)
        if pilot.status != "ok":
            return pilot
        # The memory meter distorts times, and this much slowness may be its doing.
        if orders.memory and pilot.call_s < 2 * SLOW_CALL_S:
            if (again := self._fly(case, self._scouting)).status != "ok":
                return again
            pilot.call_s, pilot.warmup_calls = again.call_s, again.warmup_calls
            pilot.setup_s, pilot.first_call_s = again.setup_s, again.first_call_s
            pilot.drift = again.drift
        # A real warm-up or drift shows in every process; a neighbour's burst of work does not.
        for _ in range(_SECOND_OPINIONS):
            if not (pilot.drift or self._warm_up_is_dear(pilot)):
                break
            if (again := self._fly(case, self._scouting)).status != "ok":
                return again
            pilot.warmup_calls = min(pilot.warmup_calls, again.warmup_calls)
            pilot.call_s = min(pilot.call_s, again.call_s)
            pilot.drift *= pilot.drift == again.drift
        return pilot

    def _warm_up_is_dear(self, pilot: Pilot) -> bool:
        """Whether it costs the rounds more than another look would."""
        watching = min(self._scouting.scout_s, SCOUT_SAMPLES * max(SAMPLE_S, pilot.call_s))
        warming = plan_rounds([pilot], self._settings) * pilot.warmup_calls * pilot.call_s
        return warming > pilot.setup_s + pilot.first_call_s + watching

    def _fly(self, case: int, orders: PilotOrders) -> Pilot:
        try:
            worker = self._pool.worker(self._venues[case], self._settings.timeout)
            with contextlib.closing(worker):
                pilot: Pilot = worker.call("pilot", self._tasks[case], orders)
                imports = worker.call("slow_imports")
        except Lost as lost:
            return Pilot(case=case, **lost.failure)
        self._pool.preload(imports)
        self._relay(worker.close())
        return pilot

    def _relay(self, output: str) -> None:
        """Shows what the user's code printed, each line once."""
        for line in output.splitlines():
            if line not in self._printed and len(self._printed) < 200:
                self._printed.add(line)
                print(line, file=sys.stderr)
