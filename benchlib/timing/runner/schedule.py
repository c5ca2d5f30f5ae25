"""The order of work: first every pilot, then passes that give each unfinished group one round."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from benchlib.progress import Progress
from benchlib.timing.runner.ceilings import CeilingMonitor
from benchlib.timing.runner.machine_state import MemorySpeedProbe, load_average
from benchlib.timing.runner.pilots import PilotRunner
from benchlib.timing.runner.plan import MIN_ROUNDS, plan_group, trial_cost_s
from benchlib.timing.runner.pool import Pool, WorkerHandle
from benchlib.timing.runner.profiles import count_profile_rounds, run_profile_round
from benchlib.timing.runner.request import Request
from benchlib.timing.runner.reuse import DOUBTFUL_AFTER_REUSE
from benchlib.timing.runner.rounds import (
    CheckAfterTiming,
    PlannedCase,
    RoundOptions,
    run_apart,
    run_together,
)
from benchlib.timing.runner.sharing import (
    differ_from_pilots,
    disturb_each_other,
    have_rival_threads,
    may_share_data,
    reason_to_run_apart,
)
from benchlib.timing.spec.records import CROWDED_SHARE, FINAL_STATUSES, Profiles, Round, Trial
from benchlib.timing.store import Journal
from benchlib.timing.worker.commands import Worker
from benchlib.timing.worker.job import Task
from benchlib.timing.worker.trial import SLOW_CALL_S
from benchlib.timing.worker.warmup import WarmupEstimate

# Outputs are checked after every round if that takes less than this share of a round.
_CHEAP_CHECK_SHARE = 0.02


# Whether a case needs no more rounds, given its trials and its baseline's by round.
StoppingRule = Callable[[Mapping[int, Trial], Mapping[int, Trial] | None], bool]


@dataclass
class _Group:
    """Variants that are compared with each other, or a single case."""

    cases: list[int]  # the baseline comes first
    rounds: int = 0
    round_s: float = 0.0
    round_cost_s: float = 0.0  # the expected wall time of a round, for the progress bar
    apart: str = ""  # why each variant needs its own process, if it does
    sharing_is_tested: bool = False
    needs_fresh_processes: bool = False  # after a failure in one that had served before
    in_pairs: bool = False  # after running out of memory: one variant at a time meets the baseline
    is_finished: bool = False  # whether the stopping rule is satisfied, or its time is up
    spent_s: float = 0.0  # the wall time of its rounds in this measurement
    shortest_round_s: float = 0.0
    setup_order: list[int] = field(default_factory=list)  # of the last round

    @property
    def baseline(self) -> int:
        return self.cases[0]


class Schedule:
    """Measures whatever the journal still lacks, so a new run and a resumed one work alike."""

    def __init__(
        self,
        request: Request,
        tasks: Sequence[Task],
        pool: Pool,
        journal: Journal,
        stopping_rule: StoppingRule | None,
    ) -> None:
        self._request = request
        self._settings = request.settings
        self._tasks = tasks
        self._pool = pool
        self._journal = journal
        self._history = journal.history
        self._stopping_rule = stopping_rule
        self._memory_probe = MemorySpeedProbe()
        self._failed: set[int] = set()  # cases that only a resumed run will try again
        # This does not use `seed`: runs with the same layouts and orders would share their luck.
        self._rng = random.Random()

    def run(self, progress: Progress) -> None:
        pilots = PilotRunner(self._request, self._tasks, self._pool, self._journal)
        progress.begin("Checking", len(self._tasks))
        for cases in self._request.groups:
            pilots.run_group(cases)
            progress.advance(len(cases))
        groups = [self._plan(cases) for cases in self._request.groups]
        if unfinished := [group for group in groups if self._rounds_left(group)]:
            self._run_passes(unfinished, progress)
        if self._settings.explain:
            progress.begin("Profiling", len(groups))
            for group in groups:
                self._profile(group)
                progress.advance()

    def _profile(self, group: _Group) -> None:
        timed = [case for case in self._working_cases(group) if self._history.good_trials(case)]
        if not timed or (len(group.cases) > 1 and (group.baseline not in timed or len(timed) < 2)):
            return
        cases = [self._planned_case(case, group) for case in timed]
        done = min(len(self._history.profiles(case)) for case in timed)
        for number in range(done, count_profile_rounds(cases)):
            options = replace(self._round_options(group, number), check_decay=False)
            profiles = run_profile_round(self._pool, cases, options, bool(group.apart))
            self._journal.add(Profiles(profiles=profiles))
            if any(profile.failure for profile in profiles):
                return

    def _run_passes(self, groups: list[_Group], progress: Progress) -> None:
        """Passes spread a case's rounds over the whole run, so its interval includes any drift."""
        ceilings = CeilingMonitor(self._pool, self._journal, self._request.process_configs)
        progress.begin("Timing", sum(map(self._time_left, groups)))
        while groups:
            self._rng.shuffle(groups)
            for group in groups:
                if self._settings.ceilings:
                    ceilings.measure_if_due()
                left_s, start = self._time_left(group), time.monotonic()
                self._run_round(group)
                group.spent_s += (round_s := time.monotonic() - start)
                group.shortest_round_s = min(group.shortest_round_s or round_s, round_s)
                group.is_finished = self._is_finished(group)
                progress.advance(left_s - self._time_left(group))
            groups = [group for group in groups if self._rounds_left(group)]
        if self._settings.ceilings:
            ceilings.measure()

    def _time_left(self, group: _Group) -> float:
        planned_s = group.round_cost_s * self._rounds_left(group)
        if self._settings.margin is None:
            return planned_s
        return min(planned_s, max(0, self._settings.margin_timeout - group.spent_s))

    def _plan(self, cases: list[int]) -> _Group:
        group = _Group(cases)
        if pilots := [self._history.pilots[case] for case in self._working_cases(group)]:
            group.rounds, group.round_s = plan_group(pilots, self._settings)
            group.round_cost_s = sum(trial_cost_s(pilot, group.round_s) for pilot in pilots)
            group.is_finished = self._is_finished(group)
            # A resumed run keeps what its earlier rounds found out about sharing.
            earlier = [stored for case in cases for stored in self._history.rounds(case)]
            group.apart = next((stored.apart for stored in earlier if stored.apart), "")
            group.apart = group.apart or reason_to_run_apart(
                pilots, self._request.process_configs, self._settings
            )
            group.sharing_is_tested = any(len(stored.trials) == len(pilots) for stored in earlier)
        return group

    def _round_options(self, group: _Group, number: int) -> RoundOptions:
        # Being set up first can cost a few percent, so each order is followed by its reverse.
        if number % 2 and group.setup_order:
            group.setup_order = group.setup_order[::-1]
        else:
            group.setup_order = self._rng.sample(group.cases, len(group.cases))
        pilots = [self._history.pilots[case] for case in self._working_cases(group)]
        deadline = time.monotonic() + self._settings.margin_timeout - group.spent_s
        return RoundOptions(
            round_s=group.round_s,
            timeout=self._settings.timeout,
            check_decay=number == 0,
            rng=self._rng,
            setup_order=group.setup_order,
            check=self._check_after_timing(group, number),
            waits_for_calm_until=None if self._settings.margin is None else deadline,
            is_crowded=self._was_crowded(group),
            shares_data=may_share_data(pilots),
            reuse=self._pool.can_reuse and not group.needs_fresh_processes,
        )

    def _was_crowded(self, group: _Group) -> bool:
        """Other work holds up every variant. One that waits alone is in its own way."""
        latest = [self._history.latest[case] for case in self._working_cases(group)]
        return len(latest) > 1 and all((last.waiting or 0) >= CROWDED_SHARE for last in latest)

    def _run_round(self, group: _Group) -> None:
        numbers = [stored.number for case in group.cases for stored in self._history.rounds(case)]
        number = max(numbers, default=-1) + 1
        options = self._round_options(group, number)
        cases = [self._planned_case(case, group) for case in self._cases_for_next_round(group)]
        lost_before, reuses_before = self._pool.lost_templates(), self._pool.reuse_count
        trials = self._run_trials(group, cases, options)
        was_reused = self._pool.reuse_count > reuses_before and not group.apart
        if was_reused and any(trial.status in DOUBTFUL_AFTER_REUSE for trial in trials):
            group.needs_fresh_processes, was_reused = True, False
            options = replace(options, reuse=False)
            trials = self._run_trials(group, cases, options)
        has_crash = any(trial.status == "crashed" for trial in trials)
        if has_crash and self._pool.lost_templates() > lost_before:
            trials = self._run_trials(group, cases, options)  # they died with their template
        if len(trials) > 2 and any(trial.status == "out_of_memory" for trial in trials):
            # Each one fitted alone in its pilot, so the waiting ones may be what fills the memory.
            group.in_pairs = True
            return  # nothing is recorded, so the next pass repeats this round

        for trial in trials:
            trial.place = group.setup_order.index(trial.case)
        self._leave_out_own_processes(trials, workers=len(trials) if group.apart else 1)
        self._failed |= {trial.case for trial in trials if trial.status != "ok"}
        load, copy_s = load_average(), self._memory_probe.measure_if_due()
        self._journal.add(
            Round(
                number=number,
                trials=trials,
                apart=group.apart,
                reused_process=was_reused,
                load=load,
                copy_s=copy_s,
            )
        )

    def _leave_out_own_processes(self, trials: list[Trial], workers: int) -> None:
        """A worker counts all others on its GPU, the other variants and the caller among them."""
        own = workers - 1 + (torch.cuda.is_initialized() and not self._settings.in_process)
        for trial in trials:
            if trial.gpu and trial.gpu.other_processes:
                trial.gpu.other_processes = max(0, trial.gpu.other_processes - own)

    def _run_trials(
        self, group: _Group, cases: list[PlannedCase], options: RoundOptions
    ) -> list[Trial]:
        """Runs the cases together, and if that proves unsound, apart from now on."""
        can_part = len(cases) > 1 and not self._settings.in_process

        def find_objection(worker: WorkerHandle, trials: list[Trial]) -> str:
            if not can_part or any(trial.status != "ok" for trial in trials):
                return ""
            pilots = [self._history.pilots[planned.case] for planned in cases]
            if have_rival_threads(pilots, trials):
                return "their threads compete in one process"
            was_tested, group.sharing_is_tested = group.sharing_is_tested, True
            if was_tested or any(trial.gpu and trial.gpu.is_exclusive for trial in trials):
                return ""
            if options.shares_data and not worker.call(Worker.unchanged_bytes):
                return "they write to data that they would share"
            is_worth_testing = differ_from_pilots(pilots, trials, is_dear=options.reuse)
            if is_worth_testing and disturb_each_other(self._pool, cases, options, worker):
                return "they disturb each other in one process"
            return ""

        if not group.apart:
            trials, group.apart = run_together(self._pool, cases, options, find_objection)
            if can_part and any(trial.status not in ("ok", "mismatch") for trial in trials):
                # Running apart shows which case fails, and whether sharing was the cause.
                group.apart = "one of them failed in a shared process"
            if not group.apart:
                return trials
        return run_apart(self._pool, cases, options)

    def _check_after_timing(self, group: _Group, number: int) -> CheckAfterTiming:
        """The first round is checked thoroughly, and the others if that costs little."""
        pilots = [self._history.pilots[case] for case in group.cases]
        reference = next((p for p in pilots if p.status == "ok" and p.reference == p.case), None)
        if reference is None or not reference.repeats:
            return "no"
        if number == 0:
            return "new values" if reference.probe_s < SLOW_CALL_S else "one call"
        return "one call" if reference.probe_s < _CHEAP_CHECK_SHARE * group.round_s else "no"

    def _planned_case(self, case: int, group: _Group) -> PlannedCase:
        pilots, config = self._history.pilots, self._request.process_configs[case]
        pilot = pilots[case]
        warmup = WarmupEstimate(
            pilot.call_s, pilot.warmup_calls, pilot.trend, pilot.slow_sample_every
        )
        changed_inputs = sorted({i for other in group.cases for i in pilots[other].changed_inputs})
        return PlannedCase(
            self._tasks[case], config, warmup, changed_inputs, pilot.held_sampling, pilot.uses_tf32
        )

    def _working_cases(self, group: _Group) -> list[int]:
        return [
            case
            for case in group.cases
            if self._history.pilots[case].status == "ok"
            and self._history.latest[case].status not in FINAL_STATUSES
            and case not in self._failed
        ]

    def _is_finished(self, group: _Group) -> bool:
        if (is_enough := self._stopping_rule) is None:
            return False
        working, trials = self._working_cases(group), self._history.good_trials
        next_end_s = group.spent_s + group.shortest_round_s
        if self._settings.margin is not None and next_end_s >= self._settings.margin_timeout:
            return all(len(trials(case)) >= MIN_ROUNDS for case in working)
        if len(working) > 1 and group.baseline in working:
            return all(is_enough(trials(case), trials(group.baseline)) for case in working[1:])
        return all(is_enough(trials(case), None) for case in working)

    def _missing_rounds(self, group: _Group) -> dict[int, int]:
        """How many rounds each working case still lacks."""
        working, missing = self._working_cases(group), {}
        for case in working:
            done = set(self._history.good_trials(case))
            if group.baseline in working:  # a round without the baseline gives no speed-up
                done &= self._history.good_trials(group.baseline).keys()
            missing[case] = 0 if group.is_finished else max(0, group.rounds - len(done))
            if self._history.latest[case].status != "ok":  # only a new trial clears a failure
                missing[case] = max(1, missing[case])
        return missing

    def _rounds_left(self, group: _Group) -> int:
        return max(self._missing_rounds(group).values(), default=0)

    def _cases_for_next_round(self, group: _Group) -> list[int]:
        missing = self._missing_rounds(group)
        cases = [case for case in missing if missing[case] or case == group.baseline]
        return cases[:2] if group.in_pairs else cases
