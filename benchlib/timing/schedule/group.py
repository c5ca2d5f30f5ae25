"""A group of variants, or a single case: its plan, and the rounds that it still lacks."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from benchlib.timing.sampling.prepared import Feeding
from benchlib.timing.sampling.trial import SLOW_CALL_S
from benchlib.timing.schedule.drawing import plan_drawing
from benchlib.timing.schedule.expected_times import expected_warmups
from benchlib.timing.schedule.plan import MIN_ROUNDS, Plan, plan_group, trial_cost_s
from benchlib.timing.schedule.request import Request
from benchlib.timing.schedule.rounds import TURN_APART_S, CheckAfterTiming, RoundOptions
from benchlib.timing.schedule.sharing import reason_to_run_apart
from benchlib.timing.spec.records import FINAL_STATUSES, Pilot, Place, Round, Trial, Warmup, Writes
from benchlib.timing.stats import stopping
from benchlib.timing.store import History

# Outputs are checked after every round if that takes less than this share of a round.
_CHEAP_CHECK_SHARE = 0.02
# A burst of other work seldom lasts longer than this, so a round may wait that long for its end.
_MAX_EXTRA_S = 2.0
# A user who has asked for very short rounds waits at most this many times their length.
_MAX_EXTRA_FACTOR = 40
# Copying more takes longer than the rest of a round's preparation.
_CHEAP_TO_COPY_BYTES = 64 << 20


def _has_undisturbed_turn(stored: Round) -> bool:
    turns = {turn for trial in stored.trials for turn in trial.turns}
    return bool(turns.difference(*(trial.disturbed for trial in stored.trials)))


class Group:
    """Plans the rounds of cases that have had their pilots, and decides when they have enough."""

    def __init__(self, cases: list[int], request: Request, history: History, place: Place) -> None:
        self.cases, self.baseline = cases, cases[0]
        self.failed: set[int] = set()  # cases that only a resumed run will try again
        self.apart = ""  # why each variant needs its own process, if it does
        self.sharing_is_tested = False
        self.needs_fresh_processes = False  # after a failure in one that had served before
        self.is_kept = False  # whether its rounds are forks of one set-up
        self.may_move_memory = True  # until a round fails with moved memory
        self.in_pairs = False  # after running out of memory: one at a time meets the baseline
        self._settings = request.settings
        self._history = history
        self._place = place
        self._plan = Plan(rounds=0, round_s=0.0, turn_s=0.0)
        self._round_cost_s = 0.0  # the expected wall time of a round, for the progress bar
        self._finished: set[int] = set()  # cases whose target is met, or whose time is up
        self._spent_s = dict.fromkeys(cases, 0.0)  # the wall time of the rounds that each was in
        self._drawn_order: list[int] = []  # of the set-ups, in the last round of an even number
        if pilots := self._pilots():
            self.plan_rounds(is_kept=False)
            self._update_finished(next_round_s=0.0)
            # A resumed run keeps what its earlier rounds found out about sharing.
            earlier = [stored for case in cases for stored in history.rounds(case)]
            self.apart = next((stored.apart for stored in earlier if stored.apart), "")
            self.apart = self.apart or reason_to_run_apart(
                pilots, request.process_configs, self._settings, place
            )
            self.sharing_is_tested = any(len(stored.trials) == len(pilots) for stored in earlier)

    def plan_rounds(self, is_kept: bool) -> None:
        self.is_kept, pilots = is_kept, self._pilots()
        self._plan = plan_group(pilots, self._settings, is_kept)
        self._round_cost_s = sum(trial_cost_s(p, self._plan.round_s, is_kept) for p in pilots)

    def working_cases(self) -> list[int]:
        return [
            case
            for case in self.cases
            if self._history.pilots[case].status == "ok"
            and self._history.latest[case].status not in FINAL_STATUSES
            and case not in self.failed
        ]

    def rounds_left(self) -> int:
        return max(self._missing_rounds().values(), default=0)

    def time_left(self) -> float:
        """The expected wall time of the remaining rounds."""
        until_limit_s = self._time_limit_s() - min(self._spent_s.values())
        return min(self._round_cost_s * self.rounds_left(), max(0.0, until_limit_s))

    def cases_for_next_round(self) -> list[int]:
        missing = self._missing_rounds()
        cases = [case for case in missing if missing[case] or case == self.baseline]
        return cases[:2] if self.in_pairs else cases

    def warmups(self) -> dict[int, Warmup]:
        """What the next round goes by, for each working case."""
        cases = self.working_cases()
        return expected_warmups(
            {case: self._history.pilots[case].warmup for case in cases},
            {case: list(self._history.good_trials(case).values()) for case in cases},
        )

    def begin_round(self, number: int, rng: random.Random, can_reuse: bool) -> RoundOptions:
        # Being set up first can cost a few percent, so each order is followed by its reverse.
        if not (number % 2 and self._drawn_order):
            self._drawn_order = rng.sample(self.cases, len(self.cases))
        is_first = not all(map(self._history.rounds, self.cases_for_next_round()))
        extra_s = min(_MAX_EXTRA_S, _MAX_EXTRA_FACTOR * self._plan.round_s)
        in_sequence = any(pilot.warmup.runs_ahead for pilot in self._pilots())
        least_turn_s = self._plan.round_s if in_sequence else TURN_APART_S if self.apart else 0
        plan = self._plan._replace(turn_s=max(self._plan.turn_s, least_turn_s))
        return RoundOptions(
            round_s=plan.round_s,
            turn_s=plan.turn_s,
            feeding=self._feeding(plan, number),
            in_sequence=in_sequence,
            extra_s=extra_s if self._may_outwait_other_work() else 0.0,
            timeout=self._settings.timeout,
            check_decay=is_first,
            rng=rng,
            setup_order=self._drawn_order[::-1] if number % 2 else self._drawn_order,
            check=self._check_after_timing(is_first),
            is_crowded=self._was_crowded(),
            writes=self._writes(),
            moves_memory=self.may_move_memory and not self._share_much_memory(),
            reuse=can_reuse and not self.needs_fresh_processes,
        )

    def end_round(self, cases: Sequence[int], wall_s: float) -> None:
        """Charges a round's time to the cases that were in it."""
        for case in cases:
            self._spent_s[case] += wall_s
        self._update_finished(next_round_s=wall_s)

    def _pilots(self) -> list[Pilot]:
        return [self._history.pilots[case] for case in self.working_cases()]

    def _feeding(self, plan: Plan, number: int) -> Feeding:
        warmups, in_caller = self.warmups(), self._place == "caller"
        pilots = [replace(pilot, warmup=warmups[pilot.case]) for pilot in self._pilots()]
        changed = {position for pilot in pilots for position in pilot.signs.changed_inputs}
        return Feeding(plan_drawing(pilots, plan, self._settings, number, in_caller), changed)

    def _writes(self) -> Writes:
        each = [vars(pilot.process.writes) for pilot in self._pilots()]
        return Writes(**{name: any(writes[name] for writes in each) for name in each[0]})

    def _share_much_memory(self) -> bool:
        """Whether all variants only read the same large arrays. They then share their luck."""
        uses = [pilot.process for pilot in self._pilots()]
        is_same = len(uses) > 1 and len({use.given_memory for use in uses}) == 1
        return is_same and uses[0].given_bytes > _CHEAP_TO_COPY_BYTES and not self._writes().objects

    def _may_outwait_other_work(self) -> bool:
        """Whether waiting for undisturbed turns is worth the time.

        A case alone has no verdict that it would rescue. And if the last two rounds have waited in
        vain, the other work is no burst.
        """
        last_two = self._history.rounds(self.baseline)[-2:]
        was_in_vain = len(last_two) == 2 and not any(map(_has_undisturbed_turn, last_two))
        return len(self.cases) > 1 and not was_in_vain

    def _planned_rounds(self) -> int:
        """The number of rounds that the group should have.

        Rounds that other work has ruined are made up for, until enough are left to go by.
        """
        planned, rounds = self._plan.rounds, self._history.rounds(self.baseline)
        if self._settings.rounds or len(rounds) < planned or not self._may_outwait_other_work():
            return planned
        has_too_few = sum(map(_has_undisturbed_turn, rounds)) < MIN_ROUNDS
        return min(len(rounds) + 1, planned + MIN_ROUNDS) if has_too_few else planned

    def _was_crowded(self) -> bool:
        """Whether other work has held up every variant in the last round, or in its pilot."""
        latest = [self._history.latest[case] for case in self.working_cases()]
        crowded = (x.is_crowded if isinstance(x, Trial) else x.process.is_crowded for x in latest)
        return len(latest) > 1 and all(crowded)

    def _check_after_timing(self, is_first: bool) -> CheckAfterTiming:
        """A case's first round is checked thoroughly, and the others if that costs little."""
        pilots = (self._history.pilots[case] for case in self.cases)
        own = (p.check for p in pilots if p.status == "ok" and p.check.reference == p.case)
        if (reference := next(own, None)) is None or not reference.repeats:
            return "no"
        if is_first:
            return "new values" if reference.probe_s < SLOW_CALL_S else "one call"
        return "one call" if reference.probe_s < _CHEAP_CHECK_SHARE * self._plan.round_s else "no"

    def _time_limit_s(self) -> float:
        """The most wall time that the rounds of one comparison may take."""
        if self._settings.margin is not None:
            return self._settings.margin_timeout
        has_limit = self._settings.precision is not None and self._settings.rounds is None
        return stopping.PRECISION_TIMEOUT_S if has_limit else math.inf

    def _update_finished(self, next_round_s: float) -> None:
        """With `precision` or `margin`, finds the cases that need no more rounds."""
        settings, working = self._settings, self.working_cases()
        if settings.precision is None and settings.margin is None:
            return
        trials = {case: self._history.good_trials(case) for case in working}
        baseline = self.baseline if self.baseline in working and len(working) > 1 else None
        judged = set(working) - {baseline}
        done = stopping.cases_with_enough(trials, baseline, settings.precision, settings.margin)
        done |= {
            case
            for case in judged
            if self._spent_s[case] + next_round_s > self._time_limit_s()
            and len(trials[case]) >= MIN_ROUNDS
        }
        if self.in_pairs:
            self._finished |= done
        # Variants that share their rounds all go on to the end, to keep their times comparable.
        if judged <= done | self._finished:
            self._finished = set(working)

    def _missing_rounds(self) -> dict[int, int]:
        """How many rounds each working case still lacks."""
        working, planned, missing = self.working_cases(), self._planned_rounds(), {}
        for case in working:
            done = set(self._history.good_trials(case))
            if self.baseline in working:  # a round without the baseline gives no speed-up
                done &= self._history.good_trials(self.baseline).keys()
            missing[case] = 0 if case in self._finished else max(0, planned - len(done))
            if self._history.latest[case].status != "ok":  # only a new trial clears a failure
                missing[case] = max(1, missing[case])
        return missing
