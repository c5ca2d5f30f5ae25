"""One side's turns in one round: untimed calls until it is steady, and then timed ones."""

import contextlib
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from benchlib.calls.durations import rounded
from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.machine import compiling
from benchlib.machine.devices import Cuda
from benchlib.machine.heap import HeapGrowth, page_faults
from benchlib.machine.pace import PaceGauge
from benchlib.machine.threads import spread_threads
from benchlib.machine.waits import WaitMeter
from benchlib.results.records import TimedInputs, Trial
from benchlib.timing.cuda.sampler import GpuSampler
from benchlib.timing.host_state import HostState
from benchlib.timing.plan import Plan
from benchlib.timing.watching import SAMPLE_S

# Torch.compile stops recompiling a function long before this. If code compiles more often, the
# compile time counts as part of its calls.
_MAX_RECOMPILATIONS = 32


class _TimedPart(NamedTuple):
    samples: list[Sample]
    wait_share: float
    by_input: list[tuple[str, float]]  # each call's time, with the name of its input
    page_faults: int


def _in_order(numbers: Sequence[int], in_a_row: int, first_call: int = 0) -> Iterator[int]:
    return (numbers[call // in_a_row % len(numbers)] for call in itertools.count(first_call))


class TrialRecorder:
    def __init__(
        self,
        case: int,
        host: HostState,
        watch: Stopwatch,
        plan: Plan,
        number: int,
        rng: random.Random,
    ) -> None:
        self._case, self._host, self._watch, self._rng = case, host, watch, rng
        self._plan = plan
        self._turn_plan = plan.turns[case]
        self._inputs = plan.inputs.of_round(number) if plan.inputs and watch.feed else None
        calls = self._inputs.calls if self._inputs else self._turn_plan.calls
        # A turn is one sample, unless its calls are long enough to be timed one by one.
        is_single = watch.workload.singly or self._turn_plan.call_s >= SAMPLE_S
        self._loops = 1 if is_single else calls
        self._samples_in_a_turn = calls if is_single else 1
        self._untimed_loops = max(1, min(calls, round(SAMPLE_S / 2 / self._turn_plan.call_s)))
        self._turns: list[_TimedPart] = []
        self._recompilations = 0
        self._pace = PaceGauge()
        self._meter: WaitMeter | None = None  # opened late, once all the threads exist
        self._gpu: GpuSampler | None = None
        if isinstance(watch.device, Cuda):
            held, on_device = self._turn_plan.held_sampling, host.job.on_device_clock
            self._gpu = GpuSampler(watch, watch.device, held, on_device)

        if watch.feed and self._inputs:
            watch.feed.keep(self._inputs.numbers if self._inputs.is_pool else ())
            self._untimed_inputs = self._choose_untimed_inputs()
            watch.feed.serve(self._untimed_inputs)

    def warm_up(self) -> None:
        """Make untimed calls, because the first ones in new memory copy pages and grow the heap."""
        watch, turn_plan = self._watch, self._turn_plan
        heap = HeapGrowth()
        while watch.calls < turn_plan.warm_up_calls:
            watch.sample(self._untimed_loops)
        if turn_plan.warm_up_s:
            self._call_for(turn_plan.warm_up_s)
            if heap.has_grown(during_s=max(turn_plan.warm_up_s, turn_plan.call_s)):
                loops = self._untimed_loops
                heap.wait_until_over(lambda: loops * sum(watch.sample(loops)))

    def settle(self) -> None:
        """Make the untimed calls with which a turn begins."""
        if settle_s := self._turn_plan.settle_s:
            self._call_for(settle_s)
            # The number of calls is random. With a fixed number, a recurring slow call could always
            # fall into the untimed part.
            calls = self._loops * self._samples_in_a_turn
            if extra := self._rng.randint(0, 1 + calls // 4):
                self._watch.sample(extra)

    def take_turn(self, first_call: int) -> float:
        """Take one turn, and return the share of its timed part that was lost to other work."""
        if len(self._plan.turns) > 1 or not self._turns:  # a single case stays warm
            self.settle()
        graphs = compiling.activity().graphs
        timed = self._time_calls(first_call)
        # Compiling for a new input shape happens only once and is not part of a call's cost, so
        # those calls are timed again.
        while self._inputs and compiling.activity().graphs > graphs:
            if self._recompilations == _MAX_RECOMPILATIONS:
                break
            self._recompilations += 1
            graphs = compiling.activity().graphs
            timed = self._time_calls(first_call)
        if self._gpu:
            self._gpu.after_turn(len(self._turns), timed.samples, self._loops)
        self._turns.append(timed)
        self._pace.measure_if_due()
        return timed.wait_share

    def finish(self, retaken: list[int]) -> Trial:
        assert self._meter is not None
        watch, turns = self._watch, self._turns
        samples = [sample for turn in turns for sample in turn.samples]
        counted = [turn for number, turn in enumerate(turns) if number not in retaken]
        calls = len(counted) * self._samples_in_a_turn * self._loops
        trial = Trial(
            case=self._case,
            loops=self._loops,
            seconds=[rounded(sum(sample)) for sample in samples],
            turns=[number for number, turn in enumerate(turns) for _ in turn.samples],
            disturbed={n: turn.wait_share for n, turn in enumerate(turns) if turn.wait_share},
            retaken=retaken,
            phases={
                name: [rounded(sample[index]) for sample in samples]
                for index, name in enumerate(watch.workload.phases or ())
            },
            pace_s=rounded(self._pace.pace_s()),
            active_threads=self._meter.active_threads(),
            inputs=self._describe_inputs(counted, calls),
        )
        if page_faults() is not None:
            trial.page_faults = round(sum(turn.page_faults for turn in counted) / calls, 2)
        if watch.times_every_call:
            trial.clock_s = rounded(watch.overhead() * len(samples[0]))
        if self._gpu:
            trial.gpu, trial.both_clocks = self._gpu.finish()
        return trial

    def close(self) -> None:
        if self._meter:
            self._meter.close()
        if self._watch.feed:
            self._watch.feed.forget()

    @contextlib.contextmanager
    def timed_inputs(self, first_call: int) -> Iterator[None]:
        """Serve the round's timed inputs within this block, starting at index `first_call`."""
        feed, inputs = self._watch.feed, self._inputs
        if not (feed and inputs):
            yield
            return
        feed.serve(_in_order(feed.pool or inputs.numbers, inputs.in_a_row, first_call))
        try:
            yield
        finally:
            feed.serve(self._untimed_inputs)

    def _choose_untimed_inputs(self) -> Iterator[int]:
        """Return inputs that resemble the timed ones, but do not put those into a cache."""
        feed, inputs, input_plan = self._watch.feed, self._inputs, self._plan.inputs
        assert feed and inputs and input_plan
        if input_plan.is_one_pass:
            return itertools.repeat(feed.first)
        if inputs.is_pool:
            return _in_order(feed.pool, inputs.in_a_row)
        return itertools.count(-inputs.numbers[0], -1)

    def _call_for(self, seconds: float) -> None:
        watch = self._watch
        deadline = watch.clock() + seconds
        watch.sample(self._untimed_loops)
        spread_threads()  # the call has woken the threads, which often wake on the same core
        while watch.clock() < deadline:
            watch.sample(self._untimed_loops)

    def _time_calls(self, first_call: int) -> _TimedPart:
        watch, feed = self._watch, self._watch.feed
        if self._meter is None:
            self._meter = self._host.open_wait_meter()
        meter = self._meter
        take_sample = self._gpu.sample if self._gpu else watch.sample
        by_input: list[tuple[str, float]] = []
        if feed and (feed.data or len(feed.sizes) > 1):
            watch.times_by_input = by_input
        with self.timed_inputs(first_call):
            faults_before = page_faults() or 0
            meter.start()
            start = watch.clock()
            samples = [take_sample(self._loops) for _ in range(self._samples_in_a_turn)]
            wait_share = meter.disturbed_share(watch.clock() - start)
            faults = (page_faults() or 0) - faults_before
        watch.times_by_input = None
        if self._gpu and self._gpu.on_device:
            wait_share = 0.0  # waits on the host do not affect the GPU's clock
        return _TimedPart(samples, wait_share, by_input, faults)

    def _describe_inputs(self, counted: list[_TimedPart], calls: int) -> TimedInputs | None:
        inputs, input_plan = self._inputs, self._plan.inputs
        if not (inputs and input_plan):
            return None
        times: dict[str, list[float]] = defaultdict(list)
        for turn in counted:
            if turn.wait_share:
                continue
            for name, seconds in turn.by_input:
                times[name].append(seconds)
        if input_plan.items:  # in a shared process, a cache may hold the items from the pilot
            are_new = input_plan.is_one_pass and not self._host.is_shared
        else:
            are_new = input_plan.vary
        return TimedInputs(
            count=min(calls, len(inputs.numbers)),
            are_new=are_new,
            is_pooled=inputs.is_pool and not input_plan.is_one_pass,
            recompilations=self._recompilations,
            seconds={name: rounded(fmean(values)) for name, values in times.items()},
        )
