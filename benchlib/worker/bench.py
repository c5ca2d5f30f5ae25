"""One case in one process, from its first call to its trial."""

from statistics import median
from typing import Any

from benchlib.spec.records import Trial
from benchlib.worker.decay import Health, decay_warnings, health
from benchlib.worker.gauges import Gauges
from benchlib.worker.placement import settle
from benchlib.worker.timing import Sample, Stopwatch
from benchlib.worker.warmup import SAMPLE_S, warm_up

try:
    import resource
except ImportError:  # Windows
    resource = None  # type: ignore[assignment]

SLOW_CALL_S = 0.25
_COLD_MATTERS_S = 0.02
_VISIT_S = 0.004


def first_call_suffices(call_s: float, round_s: float) -> bool:
    """Whether a call is so long that, unless the pilot saw more, one is warm-up enough."""
    return call_s >= min(SLOW_CALL_S, max(_COLD_MATTERS_S, 2 * round_s))


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt if resource else 0


def _rounded(seconds: float) -> float:
    """Six digits keep files small. The floor keeps logarithms finite on a coarse clock."""
    return max(float(f"{seconds:.6g}"), 1e-12)


class Bench:
    def __init__(self, case: int, watch: Stopwatch) -> None:
        self._case = case
        self._watch = watch
        self._samples: list[Sample] = []
        self._turns: list[int] = []
        self._loops = 1
        self.turn_s = SAMPLE_S  # as the pilot would have it
        self._call_s = self._first_call_s = 0.0
        self._faults = 0
        self._health: Health | None = None
        self._gauges: Gauges | None = None

    def warm_up(self, call_s: float, calls: int, round_s: float, watch_decay: bool) -> None:
        """`call_s` and `calls` are what the pilot found."""
        sample, output = self._watch.call()
        settle()
        self._first_call_s, self._call_s = sum(sample), call_s
        if watch_decay:
            self._health = health(self._watch.workload, output)
        del output
        if calls or not first_call_suffices(call_s, round_s):
            self._loops, self._call_s = warm_up(self._watch, calls, round_s)
        self.turn_s = max(SAMPLE_S, self._loops * call_s)

    def turn(self, number: int) -> None:
        self._gauges = self._gauges or Gauges()
        faults = _page_faults()
        sample = self._watch.sample(self._loops)
        self._faults += _page_faults() - faults
        self._samples.append(sample)
        self._turns.append(number)
        self._gauges.read()

    def visit(self, number: int) -> None:
        """A turn in a process that has just been woken: its caches and threads are cold."""
        if self._call_s < _COLD_MATTERS_S:
            self._watch.sample(self._loops)
            settle()
        deadline = self._watch.clock() + _VISIT_S
        self.turn(number)
        while self._watch.clock() < deadline:
            self.turn(number)

    def forget(self) -> float:
        """Drops the samples so far, and returns their median."""
        middle = median(map(sum, self._samples))
        self._samples, self._turns, self._faults = [], [], 0
        return _rounded(middle)

    def trial(self) -> Trial:
        names = list(self._watch.workload.phases or ())
        calls = self._loops * len(self._samples)
        gauges = self._gauges or Gauges()
        return Trial(
            pace_s=_rounded(gauges.pace_s()),
            waiting=gauges.waiting(),
            case=self._case,
            warnings=self._warnings(),
            loops=self._loops,
            seconds=[_rounded(sum(sample)) for sample in self._samples],
            turns=self._turns,
            phases={
                name: [_rounded(sample[i]) for sample in self._samples]
                for i, name in enumerate(names)
            },
            first_call_s=_rounded(self._first_call_s),
            page_faults=round(self._faults / calls, 2) if resource else None,
        )

    def _warnings(self) -> list[str]:
        if self._health is None:
            return []
        watch = self._watch
        output: Any = watch.call()[1] if self._call_s < _COLD_MATTERS_S else None
        warnings = decay_warnings(self._health, health(watch.workload, output))
        if watch.reads_every_call and watch.overhead() * len(self._samples[0]) > self._call_s / 20:
            warnings.append(
                "Reading the clock around each phase or reset takes over 5% of this time. "
                "Time a larger piece of work, or a bare callable."
            )
        return warnings
