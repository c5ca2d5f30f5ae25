"""One case in one round, from its first call to its `Trial`."""

import contextlib
import mmap
import random
from collections import defaultdict
from statistics import fmean
from typing import Any

from benchlib.timing.machine import compiling
from benchlib.timing.machine.heap import slows
from benchlib.timing.machine.threads import spread_threads
from benchlib.timing.sampling import cycles
from benchlib.timing.sampling.disturbance import WaitMeter, open_wait_meter
from benchlib.timing.sampling.pace import PaceGauge
from benchlib.timing.sampling.stopwatch import Sample, Stopwatch
from benchlib.timing.sampling.turns import TurnOutcome
from benchlib.timing.sampling.warmup import SAMPLE_S, choose_loops, use_up_backlog, warm_up
from benchlib.timing.spec.drawing import Drawing
from benchlib.timing.spec.records import TimedInputs, Trial, Warmup

try:
    import resource
except ImportError:  # Windows
    resource = None  # type: ignore[assignment]

# A call this slow is too expensive to repeat without need, and outlasts the machine's short bursts.
SLOW_CALL_S = 0.25
# Cold caches and sleeping threads add a noticeable share to calls that are shorter than this.
SHORT_CALL_S = 0.02
# If the pilot may have missed a cycle, a round begins after untimed calls of up to this length,
# which is about as long as the pilot has watched.
_MAX_OFFSET_S = 0.07
# A coarse clock can measure zero, which has no logarithm.
_SMALLEST_TIME_S = 1e-12
# torch.compile gives up on a function long before this. Code that compiles more often pays for it.
_MAX_RECOMPILATIONS = 32
# With inputs, a quick variant makes untimed calls before each turn: up to this many, within this
# share of the slowest variant's call.
_MAX_WARMING_CALLS = 8
_WARMING_SHARE = 1 / 3
UNTIMED = -1  # stands for the turn of a sample that belongs to none


def first_call_is_enough_warmup(call_s: float, round_s: float) -> bool:
    """Whether a call is so long that one is enough, unless the pilot found a longer warm-up."""
    outlasts_round = call_s >= 2 * round_s  # another call would then cost more than the timing
    return call_s >= SLOW_CALL_S or (call_s >= SHORT_CALL_S and outlasts_round)


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt if resource else 0


def rounded(seconds: float) -> float:
    """Six digits are more than any timing needs, and keep the stored files small."""
    return max(float(f"{seconds:.6g}"), _SMALLEST_TIME_S)


class TrialRecorder:
    """Warms a workload up, and then collects its samples."""

    def __init__(self, case: int, watch: Stopwatch, warmup: Warmup) -> None:
        self._case = case
        self._watch = watch
        self._warmup = warmup
        self._loops = self._samples_per_turn = 1
        self._first_call_s = 0.0
        self._samples: list[Sample] = []
        self._turns: list[int] = []
        self._disturbed: dict[int, float] = {}
        self._page_faults = self._counted_calls = 0
        self._meter: WaitMeter | None = None  # opened late, when all the threads exist
        self._pace = PaceGauge()
        self._first_call_took_memory = False
        self._timed_calls = 0  # with inputs: the place of the next one among the round's
        self._recompilations = 0
        self._times_by_input: dict[str, list[float]] = defaultdict(list)

    def make_first_call(self) -> Any:
        """Returns its output."""
        faults_before = _page_faults()
        feed = self._watch.feed
        sample, output = self._watch.call(feed.get(feed.drawing.first) if feed else None)
        spread_threads()
        self._first_call_s, call_s = sum(sample), self._warmup.call_s
        # A call that has touched little new memory can't begin a stretch of heap growth.
        touched = (_page_faults() - faults_before) * mmap.PAGESIZE
        self._first_call_took_memory = slows(touched, max(call_s, SAMPLE_S))
        return output

    def warm_up(self, round_s: float, turn_s: float, rng: random.Random) -> None:
        """Makes the calls that follow the first, and sizes the samples and the turns."""
        warmup, took_memory = self._warmup, self._first_call_took_memory
        if self._watch.feed:
            self._watch.feed.fill_pool()
        is_short = warmup.call_s < SHORT_CALL_S
        is_enough = first_call_is_enough_warmup(warmup.call_s, round_s)
        if warmup.calls or is_short or (took_memory and not is_enough):
            self._loops = warm_up(
                self._watch, warmup.calls, round_s, is_short and took_memory
            ).loops
        self._loops = choose_loops(self._watch, round_s, warmup.call_s, self._loops)
        sample_s = max(self._loops * warmup.call_s, SAMPLE_S)
        if warmup.cycle_calls:
            # A short cycle must not shorten the samples, since the start of each is slower.
            count = max(1, round(turn_s / warmup.cycle_s), round(self._loops / warmup.cycle_calls))
            self._loops, self._samples_per_turn = cycles.split(
                count * warmup.cycle_calls, self._loops
            )
        else:
            self._samples_per_turn = max(1, round(turn_s / sample_s))
        if feed := self._watch.feed:  # the variants must meet the same inputs
            loops = 1 if self._watch.workload.singly else feed.drawing.calls
            self._loops, self._samples_per_turn = loops, feed.drawing.calls // loops
        if warmup.runs_ahead:
            use_up_backlog(self._watch, warmup, rng)
        elif warmup.may_hide_a_cycle and is_short:
            # Rounds that all began at the same call might all end before the first slow one.
            for _ in range(rng.randint(0, int(_MAX_OFFSET_S / sample_s))):
                self._watch.sample(self._loops)

    def rewarm(self) -> None:
        """After the process was suspended, an unrecorded sample warms its caches and threads."""
        if self._warmup.call_s < SHORT_CALL_S:
            self._watch.sample(self._loops)
            spread_threads()

    def take_turn(self, turn: int) -> TurnOutcome:
        """Takes the samples of one turn, and records whether other work has disturbed them."""
        meter = self._meter = self._meter or open_wait_meter()
        feed, compiled = self._watch.feed, compiling.activity().graphs
        by_input: list[tuple[str, float]] = []
        for _ in range(self._count_warming_calls(feed.drawing) if feed else 0):
            self._watch.call(feed.get(feed.drawing.first) if feed else None)
        if feed and (feed.data or len(feed.sizes) > 1):
            self._watch.times_by_input = by_input
        self._timed_calls = turn * self._loops * self._samples_per_turn
        meter.start()
        start = self._watch.clock()
        samples = [self._sample(turn) for _ in range(self._samples_per_turn)]
        share = meter.disturbed_share(self._watch.clock() - start)
        self._watch.times_by_input = None
        # Like the first compiling, that for a new shape is done once, and is no cost of a call.
        has_compiled = feed and compiling.activity().graphs > compiled
        if has_compiled and self._recompilations < _MAX_RECOMPILATIONS:
            self._recompilations += 1
            return "compiled"
        if share:
            self._disturbed[turn] = share
        for name, seconds in () if share else by_input:
            self._times_by_input[name].append(seconds)
        self._samples += samples
        self._turns += [turn] * len(samples)
        self._pace.measure_if_due()
        return "disturbed" if share else "undisturbed"

    def probe(self) -> float:
        """The time of a call in a sample that belongs to no trial."""
        self._timed_calls = 0  # every probe of every process meets the same inputs
        with self.inputs_for(turn=0):
            return rounded(sum(self._sample(UNTIMED)))

    def finish(self) -> Trial:
        assert self._meter is not None
        active_threads = self._meter.active_threads()
        self._meter.close()
        watch, readings = self._watch, len(self._samples[0])
        return Trial(
            case=self._case,
            loops=self._loops,
            seconds=[rounded(sum(sample)) for sample in self._samples],
            turns=self._turns,
            disturbed=self._disturbed,
            phases={
                name: [rounded(sample[i]) for sample in self._samples]
                for i, name in enumerate(watch.workload.phases or ())
            },
            first_call_s=rounded(self._first_call_s),
            page_faults=round(self._page_faults / self._counted_calls, 2) if resource else None,
            pace_s=rounded(self._pace.pace_s()),
            active_threads=active_threads,
            clock_s=rounded(watch.overhead() * readings) if watch.times_every_call else None,
            inputs=self._timed_inputs(),
        )

    def _count_warming_calls(self, drawing: Drawing) -> int:
        """The number of untimed calls that warm the caches after a far slower variant's turn."""
        call_s = self._warmup.mean_s
        if self._warmup.cycle_calls or not 0 < call_s < SHORT_CALL_S:
            return 0
        return min(_MAX_WARMING_CALLS, int(_WARMING_SHARE * drawing.slowest_s / call_s))

    def _timed_inputs(self) -> TimedInputs | None:
        if (feed := self._watch.feed) is None:
            return None
        calls = self._loops * len(self._samples)
        return TimedInputs(
            count=min(calls, len(feed.drawing.pool or range(calls))),
            are_new=feed.drawing.are_new,
            is_pooled=feed.drawing.pool is not None and feed.drawing.may_repeat,
            recompilations=self._recompilations,
            seconds={name: rounded(fmean(times)) for name, times in self._times_by_input.items()},
        )

    def inputs_for(self, turn: int) -> contextlib.AbstractContextManager[None]:
        """For the next sample."""
        if self._watch.feed is None or turn == UNTIMED:
            return contextlib.nullcontext()
        self._timed_calls += self._loops
        return self._watch.feed.timed_from(self._timed_calls - self._loops)

    def _sample(self, turn: int) -> Sample:
        faults_before = _page_faults()
        with self.inputs_for(turn):
            sample = self._watch.sample(self._loops)
        self._page_faults += _page_faults() - faults_before
        self._counted_calls += self._loops
        return sample
