"""Runs the rounds of a group of variants, or of a single case."""

import contextlib
import math
import random
import time
from collections.abc import Sequence

from benchlib.calls.durations import LONG_CALL_S, SLOW_CALL_S
from benchlib.checks.exchange import Exchange
from benchlib.results.records import FINAL_STATUSES, CallProfile, Profiles, Round, Trial
from benchlib.results.stats import estimate, stopping
from benchlib.results.stats.costs import costs
from benchlib.results.stats.verdicts import verdict
from benchlib.results.store import Journal
from benchlib.spec.failures import CaseFailed, Failure
from benchlib.timing.places import Place, SideHandle
from benchlib.timing.planner import MIN_ROUNDS, make_plan
from benchlib.timing.request import Request
from benchlib.timing.rounds import SideFailed, TurnTaker, blaming
from benchlib.timing.side import Side

# The minimum and maximum number of rounds for `explain=True`, and of turns in each round. Slow
# calls get the minimum.
_MIN_PROFILED_ROUNDS, _MAX_PROFILED_ROUNDS = 4, 6
_MIN_PROFILED_TURNS, _MAX_PROFILED_TURNS = 3, 8


class Group:
    """Times cases whose pilots have run. A resumed run continues from the journal's records."""

    def __init__(self, cases: list[int], request: Request, place: Place, journal: Journal) -> None:
        self.cases = cases
        self._baseline = cases[0]
        self._request, self._settings = request, request.settings
        self._place, self._journal, self._history = place, journal, journal.history
        # This does not use `seed`, because runs with the same memory layouts and turn orders would
        # all have the same bias.
        self._rng = random.Random()
        self._sides: dict[int, SideHandle] = {}
        self._failed: set[int] = set()  # cases that only a resumed run will try again
        self._has_enough = False  # whether `precision` or `margin` needs no more rounds
        self._spent_s = 0.0

        pilots = [self._history.pilots[case] for case in self._working_cases()]
        if pilots:
            can_wait = len(request.groups) == 1 or all(p.process.can_wait for p in pilots)
            must_renew = not (can_wait and place.keeps_sides)
            self._plan = make_plan(
                pilots, self._settings, must_renew, place.min_round_s, place.open_s
            )
            self._turn_taker = TurnTaker(self._plan, self._rng)
            self._look_at_results(next_round_s=0.0)

    @property
    def has_sides(self) -> bool:
        return bool(self._sides)

    def rounds_left(self) -> int:
        return max(self._missing_rounds().values(), default=0)

    def time_left(self) -> float:
        """Return the expected wall time of the remaining rounds."""
        if not (rounds := self.rounds_left()):
            return 0.0
        return min(self._plan.round_cost_s * rounds, max(0.0, self._time_limit_s() - self._spent_s))

    def run_round(self) -> None:
        """Run one round, and append it to the journal."""
        start = time.monotonic()
        missing = self._missing_rounds()
        cases = [case for case in missing if missing[case] or case == self._baseline]
        numbers = [stored.number for case in self.cases for stored in self._history.rounds(case)]
        number = max(numbers, default=-1) + 1
        is_first = not all(map(self._history.good_trials, cases))
        is_last = self.rounds_left() == 1
        is_reused = False
        try:
            is_reused = not self._begin_round(cases, number)
            retaken = self._turn_taker.take_turns(self._sides, number)
            trials = self._end_round(cases, retaken, looks_for_decay=is_first or is_last)
            if is_first or is_last or self._plan.checks_every_round:
                failures = self._check_outputs(cases, with_new_values=is_first)
                trials |= {case: Trial(case=case, **failures[case]) for case in failures}
        except SideFailed as failed:
            trials = {failed.case: Trial(case=failed.case, **failed.failure)}

        is_apart = len(self.cases) > 1 and (
            self._place.separates_sides or bool(self._request.environments)
        )
        self._journal.add(
            Round(
                number=number,
                trials=list(trials.values()),
                apart="each variant has its own process" if is_apart else "",
                reused_process=is_reused,
                place=self._place.name,
                why_no_fork=self._place.why_no_fork,
            )
        )
        failed_cases = {case for case, trial in trials.items() if trial.status != "ok"}
        self._failed |= failed_cases
        round_s = time.monotonic() - start
        self._spent_s += round_s
        self._look_at_results(next_round_s=round_s)
        if failed_cases or self._plan.renews_sides or not self.rounds_left():
            self._close_sides()

    def is_slower_than(self, margin: float) -> bool:
        """Return whether any variant is shown to be slower by more than the margin."""
        baseline, *others = (costs(self._history.good_trials(case)) for case in self.cases)
        speedups = filter(None, (estimate.speedup(baseline, other) for other in others))
        return any(verdict(each.estimate(), margin) == "slower" for each in speedups)

    def profile(self) -> None:
        """Run the profiled rounds of `explain=True`. A case that fails in them keeps its time."""
        cases = [case for case in self._working_cases() if self._history.good_trials(case)]
        if not cases or (len(self.cases) > 1 and (self._baseline not in cases or len(cases) < 2)):
            return
        slowest_s = max(self._plan.turns[case].call_s for case in cases)
        rounds = _MIN_PROFILED_ROUNDS if slowest_s >= SLOW_CALL_S else _MAX_PROFILED_ROUNDS
        turns = round(self._settings.seconds / slowest_s)
        turns = max(_MIN_PROFILED_TURNS, min(_MAX_PROFILED_TURNS, turns))
        taker = TurnTaker(self._plan, self._rng, Side.take_profiled_turn)
        try:
            for number in range(min(len(self._history.profiles(case)) for case in cases), rounds):
                self._begin_round(cases, number)
                retaken = taker.take_turns(self._sides, number, least=turns)
                profiles = []
                for case in cases:
                    with blaming(case):
                        profiles.append(self._sides[case].call(Side.end_profiled_round, retaken))
                self._journal.add(Profiles(profiles=profiles))
                if self._plan.renews_sides:
                    self._close_sides()
        except SideFailed as failed:
            reason = failed.failure["reason"]
            failures = [CallProfile(case=case, failure=reason) for case in cases]
            self._journal.add(Profiles(profiles=failures))
        self._close_sides()

    def _begin_round(self, cases: list[int], number: int) -> bool:
        """Begin a round, on new sides if necessary. Return whether a new process was started."""
        # In a shared process, being first can cost a few percent, so the order alternates.
        order = cases[::-1] if number % 2 else cases
        is_new_process = False
        if set(self._sides) != set(cases) or not all(s.is_alive() for s in self._sides.values()):
            self._close_sides()
            for case in order:
                with blaming(case):
                    side = self._set_up(case, number, is_first_case=case == cases[0])
                    is_new_process |= side.is_new_process
        for case in order:
            with blaming(case):
                self._sides[case].call(Side.begin_round, number, self._rng.getrandbits(32))
        return is_new_process

    def _set_up(self, case: int, number: int, is_first_case: bool) -> SideHandle:
        side = self._sides[case] = self._place.open(case, self._request.process_configs[case])
        changes_given = any(self._history.pilots[each].process.changes_given for each in self.cases)
        is_reference = is_first_case and self._is_checked()
        side.call(Side.set_up, self._plan, number, changes_given, is_reference)
        return side

    def _end_round(
        self, cases: list[int], retaken: list[int], looks_for_decay: bool
    ) -> dict[int, Trial]:
        trials = {}
        for case in cases:
            with blaming(case):
                trials[case] = self._sides[case].call(Side.end_round, retaken, looks_for_decay)
            trials[case].keeps_luck |= self._place.has_lasting_luck
        return trials

    def _is_checked(self) -> bool:
        """Return whether outputs can be compared after the timing.

        The outputs of a stateful workload can be compared only in the pilots.
        """
        pilots = (self._history.pilots[case] for case in self.cases)
        return any(p.check.reference == p.case and p.check.repeats for p in pilots)

    def _check_outputs(self, cases: Sequence[int], with_new_values: bool) -> dict[int, Failure]:
        """Compare the outputs of the timed sides, and return the failures by case."""
        failures: dict[int, Failure] = {}
        file = self._place.job.scratch / "outputs-after-timing"
        is_cheap = all(self._plan.turns[case].call_s < LONG_CALL_S for case in cases)
        if len(cases) < 2 or not self._is_checked():
            return failures
        for case in cases:
            arithmetic = self._history.pilots[case].check.arithmetic
            exchange = Exchange(file, case == cases[0], arithmetic)
            try:
                side = self._sides[case]
                if not side.call(Side.check_output, exchange, with_new_values and is_cheap):
                    break
            except CaseFailed as failed:
                failures[case] = failed.failure
                if exchange.is_reference or failed.failure["status"] != "mismatch":
                    break  # a shared process ends with such a failure
        return failures

    def _close_sides(self) -> None:
        with contextlib.ExitStack() as stack:
            for side in self._sides.values():
                stack.callback(side.close)
            self._sides = {}

    def _working_cases(self) -> list[int]:
        return [
            case
            for case in self.cases
            if self._history.pilots[case].status == "ok"
            and self._history.latest[case].status not in FINAL_STATUSES
            and case not in self._failed
        ]

    def _missing_rounds(self) -> dict[int, int]:
        """Return how many rounds each working case still lacks."""
        working = self._working_cases()
        missing = {}
        for case in working:
            done = set(self._history.good_trials(case))
            if self._baseline in working:  # a round without the baseline gives no speed-up
                done &= self._history.good_trials(self._baseline).keys()
            missing[case] = 0 if self._has_enough else max(0, self._plan.rounds - len(done))
            if self._history.latest[case].status != "ok":  # only a new trial clears a failure
                missing[case] = max(1, missing[case])
        return missing

    def _time_limit_s(self) -> float:
        """Return the maximum wall time of the rounds."""
        if self._settings.margin is not None:
            return self._settings.margin_timeout
        has_limit = self._settings.precision is not None and self._settings.rounds is None
        return stopping.PRECISION_TIMEOUT_S if has_limit else math.inf

    def _look_at_results(self, next_round_s: float) -> None:
        """With `precision` or `margin`, decide whether the group has had enough rounds."""
        precision, margin = self._settings.precision, self._settings.margin
        if precision is None and margin is None:
            return
        trials = {case: self._history.good_trials(case) for case in self._working_cases()}
        baseline = self._baseline if self._baseline in trials and len(trials) > 1 else None
        done = stopping.cases_with_enough(trials, baseline, precision, margin)
        if self._spent_s + next_round_s > self._time_limit_s():
            done |= {case for case in trials if len(trials[case]) >= MIN_ROUNDS}
        # All variants continue until the last one is done, to keep their times comparable.
        self._has_enough = done >= trials.keys() - {baseline}
