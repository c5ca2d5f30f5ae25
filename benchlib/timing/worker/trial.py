"""One case in one round, from its first call to its `Trial`."""

import mmap

from benchlib.timing.spec.records import CROWDED_SHARE, Trial
from benchlib.timing.worker import decay
from benchlib.timing.worker.cpu_monitor import CpuMonitor
from benchlib.timing.worker.heap import slows
from benchlib.timing.worker.stopwatch import Sample, Stopwatch
from benchlib.timing.worker.threads import spread_threads
from benchlib.timing.worker.warmup import SAMPLE_S, WarmupEstimate, warm_up

try:
    import resource
except ImportError:  # Windows
    resource = None  # type: ignore[assignment]

# A call this slow is too expensive to repeat without need, and outlasts the machine's short bursts.
SLOW_CALL_S = 0.25
# Cold caches and sleeping threads add a noticeable share to calls that are shorter than this.
SHORT_CALL_S = 0.02
# Waking a process costs time, so it then takes samples for at least this long.
_TURN_AFTER_WAKING_S = 0.004
# If reading the clock takes a larger share of a call, the user should know.
_MAX_CLOCK_SHARE = 0.05
# In a crowded process, each variant needs this many calm samples.
_CALM_SAMPLES = 3
# A coarse clock can measure zero, which has no logarithm.
_SMALLEST_TIME_S = 1e-12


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

    def __init__(self, case: int, watch: Stopwatch) -> None:
        self.expected_sample_s = SAMPLE_S  # how long a sample would take at the pilot's speed
        self.slow_sample_every = 0
        self._case = case
        self._watch = watch
        self._samples: list[Sample] = []
        self._turns: list[int] = []
        self._loops = 1
        self._call_s = self._first_call_s = self._pilot_call_s = 0.0
        self._page_faults = self._counted_calls = 0
        self._special_values: decay.SpecialValues | None = None  # after the first call
        self._cpu: CpuMonitor | None = None

    def warm_up(self, estimate: WarmupEstimate, round_s: float, check_decay: bool) -> None:
        faults_before = _page_faults()
        sample, output = self._watch.call()
        spread_threads()
        # A call that has touched little new memory can't begin a stretch of heap growth.
        touched = (_page_faults() - faults_before) * mmap.PAGESIZE
        is_warm = estimate.call_s >= SHORT_CALL_S and not slows(touched, estimate.call_s)
        self._first_call_s, self._call_s = sum(sample), estimate.call_s
        self._pilot_call_s = max(estimate.call_s, _SMALLEST_TIME_S)
        self.slow_sample_every = estimate.slow_sample_every
        if check_decay:
            self._special_values = decay.find_special_values(self._watch.workload, output)
        del output  # later calls should find its memory free
        if estimate.calls or not (is_warm or first_call_is_enough_warmup(estimate.call_s, round_s)):
            self._loops, self._call_s = warm_up(self._watch, estimate.calls, round_s)
        self.expected_sample_s = max(SAMPLE_S, self._loops * estimate.call_s)

    def take_sample(self, turn: int) -> None:
        self._cpu = self._cpu or CpuMonitor()
        self._samples.append(self._sample(turn))
        self._turns.append(turn)
        self._cpu.measure_pace_if_due()

    def rewarm(self) -> None:
        """After the process was suspended, an unrecorded sample warms its caches and threads."""
        # A periodic slow call could fall into that sample every time, and so stay hidden.
        if self._call_s < SHORT_CALL_S and not self.slow_sample_every:
            self._watch.sample(self._loops)
            spread_threads()

    def take_turn_after_waking(self, turn: int) -> None:
        self.rewarm()
        self._cpu = self._cpu or CpuMonitor()
        with self._cpu.during_turn():
            deadline = self._watch.clock() + _TURN_AFTER_WAKING_S
            self.take_sample(turn)
            while self._watch.clock() < deadline:
                self.take_sample(turn)

    @property
    def was_calm(self) -> bool:
        """Whether its threads had their cores throughout the last turn after waking."""
        return self._cpu is None or self._cpu.was_calm

    def slowdowns_by_other_work(self) -> list[float]:
        """If the threads have waited for cores: the three best samples over a calm call's time."""
        times = sorted(map(sum, self._samples))[:_CALM_SAMPLES]
        if not (times and self._cpu and (self._cpu.waiting_share() or 0) >= CROWDED_SHARE):
            return [1.0]
        calm_s = max(_SMALLEST_TIME_S, min(times[0], self._pilot_call_s))
        return [seconds / calm_s for seconds in times]

    def best_time_since(self, samples: int) -> float:
        """The time of the quickest sample after the first so many."""
        return rounded(min(map(sum, self._samples[samples:])))

    @property
    def sample_count(self) -> int:
        return len(self._samples)

    def finish(self) -> Trial:
        cpu = self._cpu or CpuMonitor()
        # The wait is read first, because looking for warnings can make another call.
        waiting, active_threads = cpu.waiting_share(), cpu.active_threads()
        warnings = self._warnings()
        return Trial(
            case=self._case,
            warnings=warnings,
            loops=self._loops,
            seconds=[rounded(sum(sample)) for sample in self._samples],
            turns=list(self._turns),
            phases={
                name: [rounded(sample[i]) for sample in self._samples]
                for i, name in enumerate(self._watch.workload.phases or ())
            },
            first_call_s=rounded(self._first_call_s),
            page_faults=round(self._page_faults / self._counted_calls, 2) if resource else None,
            pace_s=rounded(cpu.pace_s()),
            waiting=waiting,
            active_threads=active_threads,
        )

    def _sample(self, turn: int) -> Sample:
        faults_before = _page_faults()
        sample = self._watch.sample(self._loops)
        self._page_faults += _page_faults() - faults_before
        self._counted_calls += self._loops
        return sample

    def _warnings(self) -> list[str]:
        if self._special_values is None:
            return []
        watch = self._watch
        output = watch.call()[1] if self._call_s < SHORT_CALL_S else None
        now = decay.find_special_values(watch.workload, output)
        warnings = decay.warnings(self._special_values, now)
        if watch.times_every_call:
            clock_s = watch.overhead() * len(self._samples[0])
            if clock_s > self._call_s * _MAX_CLOCK_SHARE:
                warnings.append(
                    "Reading the clock around each phase or reset takes over 5% of this time. "
                    "Time a larger piece of work, or a bare callable."
                )
        return warnings
