"""A side: one case, set up in some process. It lives for many rounds.

The loop in `rounds.py` gives it these commands, wherever it runs:

    set_up, and then for each round: begin_round, take_turn (many times), end_round, check_output
"""

import contextlib
import functools
import random
from typing import Any, NamedTuple

from benchlib.calls.backward import BackwardStopwatch, with_both_passes
from benchlib.calls.durations import LONG_CALL_S, rounded
from benchlib.calls.feed import Feed
from benchlib.calls.prepared import Feeding, PreparedCase
from benchlib.calls.stopwatch import Stopwatch
from benchlib.checks import decay
from benchlib.checks.first_outputs import with_advice_on_inputs
from benchlib.checks.probes import Checker, Exchange, Output
from benchlib.machine import compiling
from benchlib.machine.devices import Device, open_device
from benchlib.machine.global_state import seed_everything
from benchlib.machine.heap import age_allocator, fill_heap_gaps, shift_heap
from benchlib.machine.interrupts import uninterrupted
from benchlib.machine.threads import spread_threads
from benchlib.profiling.recorder import ProfileRecorder
from benchlib.results.records import CallProfile, Trial
from benchlib.spec.failures import CaseFailed
from benchlib.spec.workload import READY_SET_UPS, Workload
from benchlib.timing.host_state import HostState
from benchlib.timing.plan import Plan
from benchlib.timing.trial import TrialRecorder
from benchlib.timing.user_code import CaseCode
from benchlib.values.compiled import runs_compiled_code
from benchlib.values.new_buffers import block_of, digest_of_places, in_new_buffers, places_of
from benchlib.values.reach import reach


class Turn(NamedTuple):
    wall_s: float  # with its untimed part
    wait_share: float  # of its timed part, if other work has disturbed that; otherwise 0
    core: int | None = None  # on which it ended


class Side:
    def __init__(self, host: HostState, case: int) -> None:
        self.host, self.job, self.case = host, host.job, case
        self.compiled_at_start = compiling.activity()
        self._until_closed = contextlib.ExitStack()
        self._until_round_ends = contextlib.ExitStack()
        self._padding: list[Any] = []
        self._first_call_s: float | None = None  # until the first round has recorded it
        self._first_output: Output | None = None
        self._profiler: ProfileRecorder | None = None

    @functools.cached_property
    def device(self) -> Device:
        return open_device(self.job.device)

    @functools.cached_property
    def code(self) -> CaseCode:
        return self.host.code.load(self.case)

    @property
    def has_users_set_up(self) -> bool:
        """False for `compare` and `%%compare`, which only call what the caller has made."""
        return not isinstance(getattr(self.code.setup, "func", None), READY_SET_UPS)

    @property
    def has_own_luck(self) -> bool:
        """Whether a new side would get other memory than this one, apart from its new buffers."""
        if self.job.meets_others:  # nearly all its luck is that of its caller
            return False
        return self.has_users_set_up or not self.host.is_shared

    def protect_given_objects(self) -> None:
        """In a shared process: keeps its changes from the other sides, and has them undone."""
        if objects := self.host.objects:
            self._until_closed.callback(objects.take_back, self.case)
            objects.lend(self.case, reach(self.code.setup))

    def build(self, feeding: Feeding) -> PreparedCase:
        """Runs the user's set-up."""
        job, pinner = self.job, self.host.pinner
        given = (found.value for found in reach(self.code.setup))
        # The addresses of the memory that is the same on every side of this case.
        self.given_places = set(filter(self.host.code.is_inherited, places_of(given)))
        device = self.device  # a set-up must find its GPU as the current one
        if not job.cold_allocator:
            age_allocator()
        if job.cold_compile:
            compiling.use_private_cache(job.scratch / f"compiled-{self.case}")
        if pinner:
            pinner.before_set_up()
        (setup, own_check), stopwatch = self.code, functools.partial(self._stopwatch, device)
        case = PreparedCase(
            setup, stopwatch, job.seed, job.inputs_seed, feeding, own_check, self.host.clock
        )
        if pinner:
            pinner.after_set_up()
        if (objects := self.host.objects) and objects.has_lent_to(self.case):
            if self.has_users_set_up:  # it may have put new objects into a cache of the caller's
                objects.lend(self.case, reach(setup))
            objects.narrow(self.case, reach(case.workload))
        return case

    def set_up(self, plan: Plan, number: int, changes_given: bool, is_reference: bool) -> None:
        """Builds the case for the round with that number, and makes its first call."""
        if changes_given:
            self.protect_given_objects()
        elif self.host.objects:
            self.host.objects.drop_large_copies()
        feeding = Feeding()
        if plan.inputs:
            feeding = Feeding(plan.inputs.of_round(number).first, plan.inputs.changed)
        self._shift_memory(random.Random())
        self._plan, self._case = plan, self.build(feeding)
        self._case.is_checked = is_reference
        watches = is_reference and Checker(self._case).watches_gradients
        self._first_call_s, _ = self._case.call(self._note_first_output, watches_gradients=watches)
        self._case.is_checked = True
        self._forget_inputs()
        if changes_given and self.host.objects:
            self.host.objects.note_changes(self.case)

    def begin_round(self, number: int, seed: int) -> None:
        """Gives the workload new buffers, a shifted heap and new inputs, and warms it up."""
        plan, case, rng = self._plan, self._case, random.Random(seed)
        self._forget_inputs()
        seed_everything(self.job.seed + 2 + number)  # a call may be slow at random
        self._shift_memory(rng)
        self._fixed_memory = self._move_arrays(rng)
        if self.job.cold_allocator and not self.host.is_caller:
            self._padding += fill_heap_gaps()
        self._recorder = TrialRecorder(self.case, self.host, case.watch, plan, number, rng)
        self._until_round_ends.callback(self._recorder.close)
        # The first call in new memory may grow the heap, and long calls have no untimed part.
        if self._first_call_s is not None or not plan.turns[self.case].settle_s:
            self._recorder.warm_up()

    def take_turn(self, first_call: int, core: int | None) -> Turn:
        """`first_call` is the place of its first timed call among those of the round."""
        start = self.host.clock()
        self._begin_turn(core)
        wait_share = self._recorder.take_turn(first_call)
        return Turn(self.host.clock() - start, wait_share, self._end_turn())

    def end_round(self, retaken: list[int], looks_for_decay: bool) -> Trial:
        """Returns the round's samples. `retaken` are the turns that don't count."""
        trial = self._recorder.finish(retaken)
        trial.fixed_memory = self._fixed_memory
        trial.keeps_luck = self.has_own_luck and self._first_call_s is None
        if self._first_call_s is not None:
            trial.first_call_s, self._first_call_s = rounded(self._first_call_s), None
        with uninterrupted():  # the arrays move back
            self._until_round_ends.close()
        if looks_for_decay:
            watch = self._case.watch
            has_cheap_output = min(trial.seconds) < LONG_CALL_S and not watch.feed
            output = watch.call()[1] if has_cheap_output else None
            now = decay.find_special_values(watch.workload, output)
            trial.decay = decay.find_decay(self._special_values, now)
        return trial

    def check_output(self, exchange: Exchange, with_new_values: bool) -> bool:
        """The reference saves its outputs, and any other side compares its own with those.

        The reference returns False if its output has moved with its calls, too slowly for the
        pilot to see. The variants would then differ by their numbers of calls.
        """
        checker = Checker(self._case, exchange)
        try:
            if exchange.is_reference:
                assert self._first_output is not None
                return checker.save_after_timing(exchange.file, self._first_output, with_new_values)
            problem = with_advice_on_inputs(checker.compare_probes(exchange.file), self._case.feed)
        finally:
            self._forget_inputs()
        if problem:
            raise CaseFailed.mismatch(f"After the timing, {problem[0].lower()}{problem[1:]}")
        return True

    def take_profiled_turn(self, first_call: int, core: int | None) -> Turn:
        """Like `take_turn`, under the profiler. `end_profiled_round` ends such a round."""
        start, watch = self.host.clock(), self._case.watch
        self._begin_turn(core)
        if self._profiler is None:
            is_compiled = runs_compiled_code(watch.workload, self.compiled_at_start)
            on_gpu = self.job.device.startswith("cuda")
            self._profiler = ProfileRecorder(self.case, watch, on_gpu, is_compiled)
        self._recorder.settle()
        with self._recorder.timed_inputs(first_call):
            wait_share = self._profiler.take_turn()
        return Turn(self.host.clock() - start, wait_share, self._end_turn())

    def end_profiled_round(self, retaken: list[int]) -> CallProfile:
        assert self._profiler is not None
        profile, self._profiler, self._first_call_s = self._profiler.finish(retaken), None, None
        self._until_round_ends.close()
        return profile

    def close(self) -> None:
        """Leaves the objects that it was given as it found them."""
        self._padding = []
        self._until_round_ends.close()
        self._until_closed.close()

    def _forget_inputs(self) -> None:
        if self._case.feed:
            self._case.feed.forget()

    def _stopwatch(self, device: Device, workload: Workload, feed: Feed | None) -> Stopwatch:
        pinner = self.host.pinner
        if self.job.backward:
            workload = with_both_passes(workload)
        return (BackwardStopwatch if self.job.backward else Stopwatch)(
            workload,
            device,
            feed,
            timeout=self.job.timeout,
            cold_cache=self.job.cold_cache,
            clock=self.host.clock,
            before_sample=pinner.before_sample if pinner else None,
        )

    def _note_first_output(self, output: Any) -> None:
        spread_threads()
        if self._case.is_checked:
            self._first_output = Checker(self._case).keep(output)
        is_comparable = not (self._case.feed or self._case.workload.output)
        workload = self._case.workload
        self._special_values = decay.find_special_values(
            workload, output if is_comparable else None
        )

    def _shift_memory(self, rng: random.Random) -> None:
        self._padding = [*shift_heap(rng), *self.device.shift_memory(rng)]

    def _move_arrays(self, rng: random.Random) -> int | None:
        """Returns a digest of the addresses that are the same in every round, if there are any."""
        plan, host = self._plan, self.host
        values = [found.value for found in reach(self._case.workload)]
        places = places_of(values)
        # What a set-up has just made is new already.
        old = places if self._first_call_s is None else places & self.given_places
        old = old - host.new_buffers  # variants that share an array here share its new buffer too
        if not plan.moves_given_memory:
            old -= self.given_places
        arrays = [v for v in values if old and (block := block_of(v)) and block.address in old]
        moving = in_new_buffers(arrays, plan.writes, not host.is_caller, rng)
        addresses = self._until_round_ends.enter_context(moving)
        host.new_buffers |= addresses
        self._until_round_ends.callback(host.new_buffers.difference_update, addresses)
        return digest_of_places(self.given_places & (places_of(values) if addresses else places))

    def _begin_turn(self, core: int | None) -> None:
        """Cores differ in speed, so each process starts on the core that the last one has left."""
        if self.host.pinner or self.job.meets_others:
            spread_threads(core)

    def _end_turn(self) -> int | None:
        if self.host.pinner:
            self.host.pinner.after_turn()
        return spread_threads() if self.host.pinner or self.job.meets_others else None
