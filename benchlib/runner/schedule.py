"""The order of work: every pilot, then passes in which each unfinished group gets one round."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from benchlib.runner.ceilings import CeilingWatch
from benchlib.runner.gauges import MemoryGauge, load
from benchlib.runner.pilots import Pilots
from benchlib.runner.plan import plan, round_cost
from benchlib.runner.pool import Pool
from benchlib.runner.progress import progress_bar
from benchlib.runner.rounds import Entrant, RoundOrders, run_apart, run_together
from benchlib.runner.sharing import disturb_each_other, reason_to_part
from benchlib.spec.environments import Venue
from benchlib.spec.records import Round, Trial
from benchlib.spec.settings import Settings
from benchlib.store import Journal
from benchlib.worker.job import Task
from benchlib.worker.warmup import Scouting

_FINAL = ("unsupported", "mismatch")  # trying again would change nothing

# Given a case's trials and its baseline's, by round: whether it needs no more.
Rule = Callable[[Mapping[int, Trial], Mapping[int, Trial] | None], bool]


@dataclass
class _Group:
    cases: list[int]  # the baseline first
    rounds: int = 0
    round_s: float = 0.0
    apart: str = ""
    may_share: bool = False
    in_pairs: bool = False
    sharp: bool = False
    lineup: list[int] = field(default_factory=list)


class Schedule:
    """Does whatever the journal still lacks, so a new run and a resumed one are the same."""

    def __init__(
        self,
        pool: Pool,
        journal: Journal,
        tasks: Sequence[Task],
        venues: Sequence[Venue],
        settings: Settings,
        rule: Rule | None,
    ) -> None:
        self._rule = rule
        self._pool = pool
        self._journal = journal
        self._history = journal.history
        self._tasks = tasks
        self._venues = venues
        self._settings = settings
        self._pilots = Pilots(pool, tasks, venues, settings)
        self._memory = MemoryGauge()
        self._failed: set[int] = set()
        # Not from `seed`: runs that shared their layouts and orders would share their luck too.
        self._rng = random.Random()

    def run(self, groups: list[list[int]], progress: bool) -> None:
        with progress_bar("Checking", len(self._tasks), progress) as bar:
            for cases in groups:
                self._run_pilots(cases)
                bar.update(len(cases))
        waiting = [group for group in map(self._plan, groups) if self._entrants(group)]
        costs = {id(group): self._cost(group) for group in waiting}
        total = sum(costs[id(group)] * self._rounds_left(group) for group in waiting)
        ceilings = CeilingWatch(self._pool, self._journal, self._venues)
        wants_ceilings = self._settings.ceilings and bool(waiting)
        with progress_bar("Timing  ", total, progress) as bar:
            # In passes, so that a case's rounds span the run and its interval sees the drift.
            while waiting:
                self._rng.shuffle(waiting)
                for group in waiting:
                    if wants_ceilings:
                        ceilings.measure_if_due()
                    before = self._rounds_left(group)
                    self._run_round(group)
                    done = costs[id(group)] * (before - self._rounds_left(group))
                    bar.update(min(done, total - bar.n))
                waiting = [group for group in waiting if self._entrants(group)]
        if wants_ceilings:
            ceilings.measure()

    def _run_pilots(self, cases: list[int]) -> None:
        """The first variant that works is the reference for the others' outputs."""
        pilots = self._history.pilots
        check = self._settings.check and len(cases) > 1
        reference, output_kept = None, False
        for case in cases:
            settled = case in pilots and pilots[case].status in ("ok", *_FINAL)
            if reference is None:
                stale = settled and pilots[case].status == "ok" and pilots[case].reference != case
                if not settled or (check and stale):
                    self._journal.add(self._pilots.run(case, case if check else None))
                    output_kept = pilots[case].status == "ok"
                reference = case if check and pilots[case].status == "ok" else None
            elif not settled or (
                pilots[case].status == "ok" and pilots[case].reference != reference
            ):
                # Not recorded: a passing failure here must not undo the reference's results.
                output_kept = output_kept or self._pilots.run(reference, reference).status == "ok"
                self._journal.add(self._pilots.run(case, reference if output_kept else None))

    def _plan(self, cases: list[int]) -> _Group:
        group = _Group(cases)
        if pilots := [self._history.pilots[case] for case in self._live(group)]:
            group.rounds, group.round_s = plan(pilots, self._settings)
            group.sharp = self._is_sharp(group)
            earlier = [found for case in cases for found in self._history.rounds(case)]
            group.apart = next(
                (found.apart for found in earlier if found.apart),
                reason_to_part(pilots, self._venues, self._settings),
            )
            group.may_share = any(len(found.trials) == len(pilots) for found in earlier)
        return group

    def _is_sharp(self, group: _Group) -> bool:
        if (rule := self._rule) is None:
            return False
        live, trials = self._live(group), self._history.good_trials
        if len(live) > 1 and live[0] == group.cases[0]:
            return all(rule(trials(case), trials(live[0])) for case in live[1:])
        return all(rule(trials(case), None) for case in live)

    def _live(self, group: _Group) -> list[int]:
        return [
            case
            for case in group.cases
            if self._history.pilots[case].status == "ok"
            and self._history.latest[case].status not in _FINAL
            and case not in self._failed
        ]

    def _owed(self, group: _Group) -> dict[int, int]:
        """Rounds that each live case lacks. A variant's count only if the baseline was in them."""
        live = self._live(group)
        done = {case: self._history.good_trials(case).keys() for case in live}
        baseline = done.get(group.cases[0])
        owed = {
            case: group.rounds - len(done[case] if baseline is None else done[case] & baseline)
            for case in live
        }
        owed = dict.fromkeys(owed, 0) if group.sharp else owed
        return {case: max(n, self._history.latest[case].status != "ok") for case, n in owed.items()}

    def _rounds_left(self, group: _Group) -> int:
        return max([0, *self._owed(group).values()])

    def _entrants(self, group: _Group) -> list[int]:
        owed = self._owed(group)
        if not any(count > 0 for count in owed.values()):
            return []
        entrants = [case for case, count in owed.items() if count > 0 or case == group.cases[0]]
        return entrants[:2] if group.in_pairs else entrants

    def _cost(self, group: _Group) -> float:
        return sum(round_cost(self._history.pilots[c], group.round_s) for c in self._live(group))

    def _run_round(self, group: _Group) -> None:
        numbers = [found.number for case in group.cases for found in self._history.rounds(case)]
        number = max(numbers, default=-1) + 1
        # Being set up first can cost a few percent, so each order is followed by its reverse.
        drawn = self._rng.sample(group.cases, len(group.cases))
        group.lineup = group.lineup[::-1] if number % 2 and group.lineup else drawn
        timeout = self._settings.timeout
        orders = RoundOrders(group.round_s, timeout, number == 0, self._rng, group.lineup)
        entrants = [self._entrant(case) for case in self._entrants(group)]
        trials = None if group.apart else self._try_sharing(group, entrants, orders)
        if trials is None:
            trials = run_apart(self._pool, entrants, orders)
        if len(trials) > 2 and any(trial.status == "out_of_memory" for trial in trials):
            # Each fitted alone in its pilot, so it may be the waiting ones that fill the memory.
            group.in_pairs = True
            return
        for trial in trials:
            trial.place = group.lineup.index(trial.case)
        self._failed |= {trial.case for trial in trials if trial.status != "ok"}
        state = {"load": load(), "copy_s": self._memory.read_if_due()}
        self._journal.add(Round(number=number, trials=trials, apart=group.apart, **state))
        group.sharp = self._is_sharp(group)

    def _entrant(self, case: int) -> Entrant:
        pilot = self._history.pilots[case]
        found = Scouting(pilot.call_s, pilot.warmup_calls, pilot.drift)
        return Entrant(self._tasks[case], self._venues[case], found)

    def _try_sharing(
        self, group: _Group, entrants: list[Entrant], orders: RoundOrders
    ) -> list[Trial] | None:
        """The trials from one shared process, or None after setting the group apart."""
        trials = run_together(self._pool, entrants, orders)
        if len(entrants) == 1 or self._settings.in_process:
            return trials
        if trials is None or any(trial.status != "ok" for trial in trials):
            # Alone, each failure has one owner, and none is the price of sharing.
            group.apart = "one of them failed in a shared process"
        elif not group.may_share and disturb_each_other(self._pool, entrants, trials, orders):
            group.apart = "they disturb each other in one process"
        group.may_share = not group.apart
        return trials if group.may_share else None
