"""A side is one case that has been set up in some process. It can last for many rounds.

Wherever a side runs, `group.py` and `rounds.py` send it these commands:

    set_up, and then for each round: begin_round, take_turn (many times), end_round, check_output

A side's "luck" is the effect that its memory layout happens to have on its speed. "Given" objects
are those that the set-up inherits from the caller.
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
from benchlib.checks.exchange import Exchange, Output
from benchlib.checks.first_outputs import with_advice_on_inputs
from benchlib.checks.probes import Checker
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
from benchlib.values.new_buffers import addresses_of, block_of, digest_of_addresses, in_new_buffers
from benchlib.values.reach import reach


class Turn(NamedTuple):
    wall_s: float  # including the untimed calls
    wait_share: float  # the share of the timed part lost to other work; 0 if undisturbed
    core: int | None = None  # the core on which the turn ended


class Side:
    def __init__(self, host: HostState, case: int) -> None:
        self.host, self.job, self.case = host, host.job, case
        self.compiled_at_start = compiling.activity()
        self._until_closed = contextlib.ExitStack()
        self._until_round_ends = contextlib.ExitStack()
        self._padding: list[Any] = []
        self._first_call_s: float | None = None  # reset once the first round has recorded it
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
        """Whether the user wrote the set-up. `compare` and `%%compare` use ready-made ones."""
        return not isinstance(getattr(self.code.setup, "func", None), READY_SET_UPS)

    @property
    def has_own_luck(self) -> bool:
        """Whether a new side would get a different memory layout, apart from its new buffers."""
        if self.job.has_peer_process:  # the caller has built the workload, so its layout stays
            return False
        return self.has_users_set_up or not self.host.is_shared

    @property
    def _is_in_first_round(self) -> bool:
        return self._first_call_s is not None

    def protect_given_objects(self) -> None:
        """In a shared process, hide this side's changes from other sides and undo them later."""
        if objects := self.host.objects:
            self._until_closed.callback(objects.take_back, self.case)
            objects.lend(self.case, reach(self.code.setup))

    def build(self, feeding: Feeding) -> PreparedCase:
        """Run the user's set-up, and return the prepared case."""
        job, pinner = self.job, self.host.pinner
        given = (found.value for found in reach(self.code.setup))
        # These addresses are the same on every side of this case.
        self.given_addresses = set(filter(self.host.code.is_inherited, addresses_of(given)))
        device = self.device  # this makes the GPU the current one before the set-up runs
        if not job.cold_allocator:
            age_allocator()
        if job.cold_compile:
            compiling.use_private_cache(job.scratch / f"compiled-{self.case}")
        if pinner:
            pinner.before_set_up()
        setup, own_check = self.code
        stopwatch = functools.partial(self._stopwatch, device)
        case = PreparedCase(
            setup, stopwatch, job.seed, job.inputs_seed, feeding, own_check, self.host.clock
        )
        if pinner:
            pinner.after_set_up()
        objects = self.host.objects
        if objects and objects.has_lent_to(self.case):
            if self.has_users_set_up:  # the set-up may have added objects to a caller's cache
                objects.lend(self.case, reach(setup))
            objects.narrow(self.case, reach(case.workload))
        return case

    def set_up(self, plan: Plan, number: int, changes_given: bool, is_reference: bool) -> None:
        """Build the case for round `number`, and make its first call."""
        if changes_given:
            self.protect_given_objects()
        elif self.host.objects:
            self.host.objects.drop_large_copies()
        feeding = Feeding()
        if plan.inputs:
            feeding = Feeding(plan.inputs.of_round(number).first, plan.inputs.changed)
        self._shift_memory(random.Random())
        self._plan = plan
        self._case = self.build(feeding)
        # Only the reference's first output is kept, so the other sides need not compute theirs.
        self._case.is_checked = is_reference
        watches = is_reference and Checker(self._case).watches_gradients
        self._first_call_s, _ = self._case.call(self._note_first_output, watches_gradients=watches)
        self._case.is_checked = True
        self._forget_inputs()
        if changes_given and self.host.objects:
            self.host.objects.note_changes(self.case)

    def begin_round(self, number: int, seed: int) -> None:
        """Give the workload new buffers, a shifted heap and new inputs, and warm it up."""
        plan, case = self._plan, self._case
        rng = random.Random(seed)
        self._forget_inputs()
        # A call's time may depend on random numbers. The set-up and the first call use the offsets
        # 0 and 1.
        seed_everything(self.job.seed + 2 + number)
        self._shift_memory(rng)
        self._fixed_memory = self._move_arrays(rng)
        if self.job.cold_allocator and not self.host.is_caller:
            self._padding += fill_heap_gaps()
        self._recorder = TrialRecorder(self.case, self.host, case.watch, plan, number, rng)
        self._until_round_ends.callback(self._recorder.close)
        # The first call in new memory may grow the heap. So warm up if the side is new, or if its
        # turns have no untimed calls.
        if self._is_in_first_round or not plan.turns[self.case].settle_s:
            self._recorder.warm_up()

    def take_turn(self, first_call: int, core: int | None) -> Turn:
        """Take one turn. `first_call` is the index of its first timed call in the round."""
        start = self.host.clock()
        self._begin_turn(core)
        wait_share = self._recorder.take_turn(first_call)
        return Turn(self.host.clock() - start, wait_share, self._end_turn())

    def end_round(self, retaken: list[int], looks_for_decay: bool) -> Trial:
        """Return the round's samples. `retaken` lists the turns that do not count.

        With `looks_for_decay`, also check whether the calls have turned the data into NaN or zeros.
        """
        trial = self._recorder.finish(retaken)
        trial.fixed_memory = self._fixed_memory
        trial.keeps_luck = self.has_own_luck and not self._is_in_first_round
        if self._first_call_s is not None:
            trial.first_call_s = rounded(self._first_call_s)
            self._first_call_s = None
        with uninterrupted():  # this moves the arrays back to their original buffers
            self._until_round_ends.close()
        if looks_for_decay:
            watch = self._case.watch
            has_cheap_output = min(trial.seconds) < LONG_CALL_S and not watch.feed
            output = watch.call()[1] if has_cheap_output else None
            now = decay.find_special_values(watch.workload, output)
            trial.decay = decay.find_decay(self._special_values, now)
        return trial

    def check_output(self, exchange: Exchange, with_new_values: bool) -> bool:
        """Save the outputs if this is the reference, or else compare them with the saved ones.

        The reference returns False if its output has changed from call to call, too slowly for the
        pilot to notice. The variants would then differ only because they made different numbers of
        calls.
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
        """Take one turn under the profiler. End such a round with `end_profiled_round`."""
        start = self.host.clock()
        watch = self._case.watch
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
        profile = self._profiler.finish(retaken)
        self._profiler = None
        self._first_call_s = None
        self._until_round_ends.close()
        return profile

    def close(self) -> None:
        """Restore the objects that this side was given."""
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
        stopwatch_class = BackwardStopwatch if self.job.backward else Stopwatch
        return stopwatch_class(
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
        """Move the workload's large arrays to new buffers for this round.

        Return a digest of the addresses that stay the same in every round, or None if there are
        none.
        """
        plan, host = self._plan, self.host
        values = [found.value for found in reach(self._case.workload)]
        addresses = addresses_of(values)
        # Arrays that the set-up has just created are in new memory already.
        to_move = addresses & self.given_addresses if self._is_in_first_round else addresses
        # Variants that share an array also share its new buffer.
        to_move = to_move - host.new_buffers
        if not plan.moves_given_memory:
            to_move -= self.given_addresses
        arrays = []
        if to_move:
            for value in values:
                block = block_of(value)
                if block and block.address in to_move:
                    arrays.append(value)
        moving = in_new_buffers(arrays, plan.writes, not host.is_caller, rng)
        new_addresses = self._until_round_ends.enter_context(moving)
        host.new_buffers |= new_addresses
        self._until_round_ends.callback(host.new_buffers.difference_update, new_addresses)
        if new_addresses:
            addresses = addresses_of(values)
        return digest_of_addresses(self.given_addresses & addresses)

    def _begin_turn(self, core: int | None) -> None:
        """Move to the core on which the previous turn ended, because cores differ in speed."""
        if self.host.pinner or self.job.has_peer_process:
            spread_threads(core)

    def _end_turn(self) -> int | None:
        if self.host.pinner:
            self.host.pinner.after_turn()
        return spread_threads() if self.host.pinner or self.job.has_peer_process else None
