"""A trial on a GPU: samples on the compared clock, a few on both clocks, and the GPU's state."""

from benchlib.timing.cuda.clock import DeviceClock, Reading
from benchlib.timing.cuda.monitor import GpuMonitor
from benchlib.timing.cuda.use import refusal
from benchlib.timing.machine.devices import Cuda
from benchlib.timing.sampling.stopwatch import Sample, Stopwatch
from benchlib.timing.sampling.trial import UNTIMED, TrialRecorder, rounded
from benchlib.timing.sampling.turns import TurnOutcome
from benchlib.timing.spec.records import BothClocks, HeldSampling, Trial, Warmup

# Both clocks are read in these turns. They are the same for all variants, so the readings pair up,
# and they are few, so that most of a round goes to the clock that is compared.
_TURNS_ON_BOTH_CLOCKS = frozenset({0, 2, 6, 14, 30})


class GpuTrialRecorder(TrialRecorder):
    def __init__(
        self,
        case: int,
        watch: Stopwatch,
        warmup: Warmup,
        gpu: Cuda,
        held: HeldSampling | None,
        on_device: bool,
    ) -> None:
        """Prepares a trial on that GPU.

        `held` is None if the GPU's clock can't time the case. `on_device` compares by it.
        """
        super().__init__(case, watch, warmup)
        self._device_clock = DeviceClock(watch, gpu, held.launch_s) if held else None
        self._held_loops = held.loops if held else 0
        if watch.feed and on_device:  # the variants must meet the same inputs
            self._held_loops = 1 if watch.workload.singly else watch.feed.drawing.calls
        self._on_device = on_device
        self._both = BothClocks()
        self._monitor = GpuMonitor(gpu, watch.clock)

    def take_turn(self, turn: int) -> TurnOutcome:
        outcome = super().take_turn(turn)
        return "undisturbed" if self._on_device and outcome == "disturbed" else outcome

    def finish(self) -> Trial:
        trial = super().finish()
        trial.gpu = self._monitor.state()
        trial.both_clocks = self._both if self._both.turns else None
        if self._on_device:
            # A wait of the host is hidden behind the hold, and changes no time on the GPU's clock.
            trial.loops, trial.disturbed = self._held_loops, {}
        return trial

    def _sample(self, turn: int) -> Sample:
        on_both = turn in _TURNS_ON_BOTH_CLOCKS and turn not in self._both.turns
        wall_turn, held_turn = (UNTIMED, turn) if self._on_device else (turn, UNTIMED)
        wall = super()._sample(wall_turn) if on_both or not self._on_device else []
        with self.inputs_for(held_turn):
            held = self._read_held() if on_both or self._on_device else None
        self._monitor.after_sample()
        if on_both and held:
            self._both.turns.append(turn)
            self._both.wall_s.append(rounded(sum(wall)))
            self._both.device_s.append(rounded(sum(held.device)))
            self._both.host_s.append(rounded(sum(held.host)))
        if not self._on_device:
            return wall
        if held is None:
            raise refusal("waits")
        return held.device

    def _read_held(self) -> Reading | None:
        return self._device_clock.read(self._held_loops) if self._device_clock else None
