"""The order of work: first every pilot, then passes that give each unfinished group one round."""

import functools
import random
import time
from dataclasses import replace

from benchlib.progress import Progress
from benchlib.timing.processes.pool import Pool, WorkerHandle
from benchlib.timing.processes.reuse import DOUBTFUL_AFTER_REUSE
from benchlib.timing.schedule.ceilings import CeilingMonitor
from benchlib.timing.schedule.group import Group
from benchlib.timing.schedule.pilots import PilotRunner
from benchlib.timing.schedule.profiles import count_profile_rounds, run_profile_round
from benchlib.timing.schedule.request import Request
from benchlib.timing.schedule.rounds import (
    PlannedCase,
    RoundOptions,
    run_apart,
    run_together,
)
from benchlib.timing.schedule.sharing import (
    differ_from_pilots,
    disturb_each_other,
    have_rival_threads,
)
from benchlib.timing.spec.failures import CannotServe
from benchlib.timing.spec.records import Profiles, Round, Trial
from benchlib.timing.stats import estimate
from benchlib.timing.stats.costs import Trials, choose_turns, costs
from benchlib.timing.store import Journal


class Schedule:
    """Measures whatever the journal still lacks, so a new run and a resumed one work alike."""

    def __init__(
        self,
        request: Request,
        pool: Pool,
        journal: Journal,
    ) -> None:
        self._request = request
        self._settings = request.settings
        self._pool = pool
        self._journal = journal
        self._history = journal.history
        # This does not use `seed`: runs with the same layouts and orders would share their luck.
        self._rng = random.Random()

    def run(self, progress: Progress) -> None:
        pilots = PilotRunner(self._request, self._pool, self._journal)
        progress.begin("Checking", len(self._request.labels))
        for cases in self._request.groups:
            pilots.run_group(cases)
            progress.advance(len(cases))
        place = self._pool.place
        groups = [
            Group(cases, self._request, self._history, place) for cases in self._request.groups
        ]
        if unfinished := [group for group in groups if group.rounds_left()]:
            self._run_passes(unfinished, progress)
        if self._settings.explain:
            progress.begin("Profiling", len(groups))
            for group in groups:
                self._profile(group)
                progress.advance()

    def _profile(self, group: Group) -> None:
        timed = [case for case in group.working_cases() if self._history.good_trials(case)]
        if not timed or (len(group.cases) > 1 and (group.baseline not in timed or len(timed) < 2)):
            return
        cases = self._planned_cases(timed, group)
        done = min(len(self._history.profiles(case)) for case in timed)
        for number in range(done, count_profile_rounds(cases)):
            options = replace(
                group.begin_round(number, self._rng, self._pool.can_reuse), check_decay=False
            )
            profiles = run_profile_round(self._pool, cases, options, bool(group.apart))
            self._journal.add(Profiles(profiles=profiles))
            if any(profile.failure for profile in profiles):
                return

    def _run_passes(self, groups: list[Group], progress: Progress) -> None:
        """Gives each group a round by turns, so that its interval includes the machine's drift."""
        ceilings = CeilingMonitor(self._pool, self._journal, self._request.process_configs)
        for group in groups:
            if self._pool.has_kept(self._request.kept_config(group.baseline)):
                group.plan_rounds(is_kept=True)
        progress.begin("Timing", sum(group.time_left() for group in groups))
        while groups:
            self._rng.shuffle(groups)
            for group in groups:
                if self._settings.ceilings:
                    ceilings.measure_if_due()
                left_s, start = group.time_left(), time.monotonic()
                cases = group.cases_for_next_round()
                self._run_round(group, cases)
                group.end_round(cases, time.monotonic() - start)
                if group.is_kept and not group.rounds_left():
                    self._pool.release(self._request.kept_config(group.baseline))
                    group.is_kept = False
                progress.advance(left_s - group.time_left())
                if len(self._request.groups) == 1:
                    progress.report(functools.partial(_speedup_so_far, self._trials_of(group)))
            groups = [group for group in groups if group.rounds_left()]
        if self._settings.ceilings:
            ceilings.measure()

    def _trials_of(self, group: Group) -> list[Trials]:
        return [dict(self._history.good_trials(case)) for case in group.cases]

    def _run_round(self, group: Group, in_round: list[int]) -> None:
        numbers = [stored.number for case in group.cases for stored in self._history.rounds(case)]
        number = max(numbers, default=-1) + 1
        options = group.begin_round(number, self._rng, self._pool.can_reuse)
        cases = self._planned_cases(in_round, group)
        lost_before, reuses_before = self._pool.lost_templates(), self._pool.reuse_count
        try:
            trials = self._run_trials(group, cases, options)
        except CannotServe:
            if not group.is_kept:
                raise
            trials = []
        if group.is_kept and not (trials and trials[0].status in ("ok", "timeout")):
            # The fork may be the cause. Nothing is recorded, so the next pass repeats this round.
            self._pool.release(self._request.kept_config(group.baseline))
            group.plan_rounds(is_kept=False)
            return
        was_reused = self._pool.reuse_count > reuses_before and not group.apart
        if was_reused and any(trial.status in DOUBTFUL_AFTER_REUSE for trial in trials):
            group.needs_fresh_processes, was_reused = True, False
            options = replace(options, reuse=False)
            trials = self._run_trials(group, cases, options)
        is_given = any(self._history.pilots[case].process.given_bytes for case in in_round)
        if options.moves_memory and is_given and any(t.status != "ok" for t in trials):
            # A raw pointer may still lead to the old memory. The next pass repeats this round.
            group.may_move_memory = False
            return
        has_crash = any(trial.status == "crashed" for trial in trials)
        if has_crash and self._pool.lost_templates() > lost_before:
            trials = self._run_trials(group, cases, options)  # they died with their template
        if len(trials) > 2 and any(trial.status == "out_of_memory" for trial in trials):
            # Each one fitted alone in its pilot, so the waiting ones may be what fills the memory.
            group.in_pairs = True
            return  # nothing is recorded, so the next pass repeats this round

        for trial in trials:
            self._pool.require_fit(trial)
            if group.is_kept:  # the round has only seen a later call
                trial.first_call_s = self._history.pilots[trial.case].first_call_s
            trial.place = options.setup_order.index(trial.case)
        self._leave_out_own_processes(trials)
        group.failed |= {trial.case for trial in trials if trial.status != "ok"}
        self._journal.add(
            Round(
                number=number,
                trials=trials,
                apart=group.apart,
                reused_process=was_reused or group.is_kept,
                place=self._pool.place,
                why_no_fork=self._pool.why_no_fork,
            )
        )

    def _leave_out_own_processes(self, trials: list[Trial]) -> None:
        """A worker knows its siblings on the GPU, but takes other templates' for strangers."""
        configs = [self._request.process_configs[trial.case] for trial in trials]
        for trial, config in zip(trials, configs, strict=True):
            if trial.gpu and trial.gpu.other_processes:
                own = len(configs) - configs.count(config)
                trial.gpu.other_processes = max(0, trial.gpu.other_processes - own)

    def _run_trials(
        self, group: Group, cases: list[PlannedCase], options: RoundOptions
    ) -> list[Trial]:
        """Runs the cases together, and if that proves unsound, apart from now on."""
        can_part, in_caller = len(cases) > 1, self._pool.place == "caller"

        def find_objection(worker: WorkerHandle, trials: list[Trial]) -> str:
            if not can_part or any(trial.status != "ok" for trial in trials):
                return ""
            pilots = [self._history.pilots[planned.case] for planned in cases]
            if have_rival_threads(pilots, trials):
                return "their threads compete in one process"
            was_tested, group.sharing_is_tested = group.sharing_is_tested, True
            if (
                was_tested
                or in_caller
                or any(trial.gpu and trial.gpu.is_exclusive for trial in trials)
            ):
                return ""
            is_worth_testing = differ_from_pilots(pilots, trials, opens_gpu=options.reuse)
            if is_worth_testing and disturb_each_other(self._pool, cases, pilots, options, worker):
                return "they disturb each other in one process"
            return ""

        if not group.apart:
            trials, group.apart = run_together(self._pool, cases, options, find_objection)
            if (
                can_part
                and not in_caller
                and any(trial.status not in ("ok", "mismatch") for trial in trials)
            ):
                # Running apart shows which case fails, and whether sharing was the cause.
                group.apart = "one of them failed in a shared process"
            if not group.apart:
                return trials
        return run_apart(self._pool, cases, options)

    def _planned_cases(self, cases: list[int], group: Group) -> list[PlannedCase]:
        request, pilots, warmups = self._request, self._history.pilots, group.warmups()
        return [
            PlannedCase(
                case,
                request.kept_config(case) if group.is_kept else request.process_configs[case],
                warmups[case],
                pilots[case].gpu.held_sampling,
                pilots[case].check.arithmetic,
            )
            for case in cases
        ]


def _speedup_so_far(variants: list[Trials]) -> str:
    """Such as "1.31× [1.28, 1.35]", for each variant after the baseline."""
    turns, texts = choose_turns(variants), []
    for trials in variants[1:]:
        if ratio := estimate.speedup(costs(variants[0], turns), costs(trials, turns)):
            found = ratio.estimate()
            is_bounded = found.half_width < 1  # it says nothing after a round or two
            texts.append(
                f"{found.value:.2f}×"
                + (f" [{found.low:.2f}, {found.high:.2f}]" if is_bounded else "")
            )
    return f"so far {', '.join(texts)}" if texts else ""
