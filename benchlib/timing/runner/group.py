"""A group of variants, or a single case: its plan, and the rounds that it still lacks."""

import random
import time
from collections.abc import Callable, Mapping
from statistics import fmean

from benchlib.timing.runner.plan import MIN_ROUNDS, adapts_round_length, plan_group, trial_cost_s
from benchlib.timing.runner.request import Request
from benchlib.timing.runner.round_length import best_round_s
from benchlib.timing.runner.rounds import CheckAfterTiming, RoundOptions
from benchlib.timing.runner.sharing import may_share_data, reason_to_run_apart
from benchlib.timing.spec.records import CROWDED_SHARE, FINAL_STATUSES, Pilot, Trial
from benchlib.timing.store import History
from benchlib.timing.worker.trial import SLOW_CALL_S

# Outputs are checked after every round if that takes less than this share of a round.
_CHEAP_CHECK_SHARE = 0.02

# Whether a case needs no more rounds, given its trials and its baseline's by round.
StoppingRule = Callable[[Mapping[int, Trial], Mapping[int, Trial] | None], bool]


class Group:
    """It is made once its cases have had their pilots."""

    def __init__(
        self, cases: list[int], request: Request, history: History, rule: StoppingRule | None
    ) -> None:
        self.cases, self.baseline = cases, cases[0]
        self.failed: set[int] = set()  # cases that only a resumed run will try again
        self.apart = ""  # why each variant needs its own process, if it does
        self.sharing_is_tested = False
        self.needs_fresh_processes = False  # after a failure in one that had served before
        self.in_pairs = False  # after running out of memory: one at a time meets the baseline
        self._settings = request.settings
        self._history = history
        self._stopping_rule = rule
        self._rounds, self._round_s = 0, 0.0
        self._round_cost_s = 0.0  # the expected wall time of a round, for the progress bar
        self._is_finished = False  # whether the stopping rule is satisfied, or its time is up
        self._wall_s: list[float] = []  # of its rounds in this measurement
        self._timed_s = 0.0  # what those rounds were to take for each case
        self._setup_order: list[int] = []  # of the last round
        if pilots := self._pilots():
            self._rounds, self._round_s = plan_group(pilots, self._settings)
            self._round_cost_s = sum(trial_cost_s(pilot, self._round_s) for pilot in pilots)
            self._is_finished = self._has_enough()
            # A resumed run keeps what its earlier rounds found out about sharing.
            earlier = [stored for case in cases for stored in history.rounds(case)]
            self.apart = next((stored.apart for stored in earlier if stored.apart), "")
            self.apart = self.apart or reason_to_run_apart(
                pilots, request.process_configs, self._settings
            )
            self.sharing_is_tested = any(len(stored.trials) == len(pilots) for stored in earlier)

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
        planned_s = self._round_cost_s * self.rounds_left()
        if self._settings.margin is None:
            return planned_s
        return min(planned_s, max(0, self._until_timeout_s()))

    def cases_for_next_round(self) -> list[int]:
        missing = self._missing_rounds()
        cases = [case for case in missing if missing[case] or case == self.baseline]
        return cases[:2] if self.in_pairs else cases

    def begin_round(self, number: int, rng: random.Random, can_reuse: bool) -> RoundOptions:
        # Being set up first can cost a few percent, so each order is followed by its reverse.
        if number % 2 and self._setup_order:
            self._setup_order = self._setup_order[::-1]
        else:
            self._setup_order = rng.sample(self.cases, len(self.cases))
            if self._wall_s and adapts_round_length(self._settings):
                self._adapt_round_length()
        deadline = time.monotonic() + self._until_timeout_s()
        return RoundOptions(
            round_s=self._round_s,
            timeout=self._settings.timeout,
            check_decay=number == 0,
            rng=rng,
            setup_order=self._setup_order,
            check=self._check_after_timing(number),
            waits_for_calm_until=None if self._settings.margin is None else deadline,
            is_crowded=self._was_crowded(),
            shares_data=may_share_data(self._pilots()),
            reuse=can_reuse and not self.needs_fresh_processes,
        )

    def end_round(self, wall_s: float) -> None:
        self._wall_s.append(wall_s)
        self._timed_s += self._round_s
        self._is_finished = self._has_enough()

    def _pilots(self) -> list[Pilot]:
        return [self._history.pilots[case] for case in self.working_cases()]

    def _until_timeout_s(self) -> float:
        return self._settings.margin_timeout - sum(self._wall_s)

    def _adapt_round_length(self) -> None:
        if (pilots := self._pilots()) and (precision := self._settings.precision):
            trials = [self._history.good_trials(pilot.case) for pilot in pilots]
            mean_s = self._timed_s / len(self._wall_s)
            # Other work makes a start dearer than the pilots foretold.
            start_s = max(
                fmean(trial_cost_s(pilot, 0) for pilot in pilots),
                fmean(self._wall_s) / len(pilots) - mean_s,
            )
            self._round_s = best_round_s(trials, mean_s, start_s, precision)

    def _was_crowded(self) -> bool:
        """Other work holds up every variant. One that waits alone is in its own way."""
        latest = [self._history.latest[case] for case in self.working_cases()]
        return len(latest) > 1 and all((last.waiting or 0) >= CROWDED_SHARE for last in latest)

    def _check_after_timing(self, number: int) -> CheckAfterTiming:
        """The first round is checked thoroughly, and the others if that costs little."""
        pilots = [self._history.pilots[case] for case in self.cases]
        reference = next((p for p in pilots if p.status == "ok" and p.reference == p.case), None)
        if reference is None or not reference.repeats:
            return "no"
        if number == 0:
            return "new values" if reference.probe_s < SLOW_CALL_S else "one call"
        return "one call" if reference.probe_s < _CHEAP_CHECK_SHARE * self._round_s else "no"

    def _has_enough(self) -> bool:
        if (is_enough := self._stopping_rule) is None:
            return False
        working, trials = self.working_cases(), self._history.good_trials
        has_time = self._until_timeout_s() > min(self._wall_s, default=0)
        if self._settings.margin is not None and not has_time:
            return all(len(trials(case)) >= MIN_ROUNDS for case in working)
        if len(working) > 1 and self.baseline in working:
            return all(is_enough(trials(case), trials(self.baseline)) for case in working[1:])
        return all(is_enough(trials(case), None) for case in working)

    def _missing_rounds(self) -> dict[int, int]:
        """How many rounds each working case still lacks."""
        working, missing = self.working_cases(), {}
        for case in working:
            done = set(self._history.good_trials(case))
            if self.baseline in working:  # a round without the baseline gives no speed-up
                done &= self._history.good_trials(self.baseline).keys()
            missing[case] = 0 if self._is_finished else max(0, self._rounds - len(done))
            if self._history.latest[case].status != "ok":  # only a new trial clears a failure
                missing[case] = max(1, missing[case])
        return missing
