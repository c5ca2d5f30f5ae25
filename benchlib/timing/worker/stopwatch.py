"""The timing loop."""

import gc
import inspect
import itertools
import time
import types
from collections.abc import Callable
from typing import Any

from benchlib.timing.spec.workload import Workload
from benchlib.timing.worker.devices import Device

Clock = Callable[[], float]
Sample = list[float]  # seconds per call, one for each phase


def _repeat(call: Callable[[], Any], loops: int, wait: Callable[[], None], clock: Clock) -> float:
    repetitions = itertools.repeat(None, loops)
    wait()
    start = clock()
    for _ in repetitions:
        call()
    wait()
    return clock() - start


def _requires_argument(step: Callable[..., Any]) -> bool:
    try:
        inspect.signature(step).bind()
    except TypeError:
        return True
    except ValueError:  # a built-in with no signature
        pass
    return False


class Stopwatch:
    """Times one workload. The device is idle whenever the clock is read."""

    def __init__(
        self,
        workload: Workload,
        device: Device,
        *,
        cold_cache: bool = False,
        clock: Clock = time.perf_counter,
        before_sample: Callable[[], None] | None = None,
    ) -> None:
        self.workload = workload
        self.clock = clock
        self.calls = 0
        self._before_sample = before_sample
        self._wait = device.synchronize
        self._preparations = [workload.reset] if workload.reset else []
        if cold_cache:
            self._preparations.append(device.evict_cache)
        steps: list[Callable[..., Any]] = [workload.call] if workload.call is not None else []
        steps += (workload.phases or {}).values()
        self._steps = [(step, i > 0 and _requires_argument(step)) for i, step in enumerate(steps)]
        # With phases or a reset the clock is read around every call, and no loop can hide its cost.
        self.times_every_call = bool(self._preparations or workload.phases)
        # Python specialises a call site for one callee, so each workload gets its own loop.
        self._repeat = types.FunctionType(_repeat.__code__.replace(), globals())

    def overhead(self) -> float:
        """Seconds that reading the clock and waiting for an idle device add to one reading."""
        return min(_repeat(int, 0, self._wait, self.clock) for _ in range(5))

    def call(self) -> tuple[Sample, Any]:
        """One call: the time of each phase, and the last result that is not None."""
        for prepare in self._preparations:
            prepare()
        self.calls += 1
        wait, clock = self._wait, self.clock
        sample, result, output = [], None, None
        wait()
        for step, takes_result in self._steps:
            start = clock()
            result = step(result) if takes_result else step()
            wait()
            sample.append(clock() - start)
            if result is not None:
                output = result
        return sample, output

    def sample(self, loops: int) -> Sample:
        """The mean of `loops` calls. As in timeit, the garbage collector is off meanwhile."""
        if self._before_sample:
            self._before_sample()
        gc_was_enabled = gc.isenabled()
        gc.disable()
        try:
            if self.times_every_call:
                calls = [self.call()[0] for _ in range(loops)]
                return [sum(phase) / loops for phase in zip(*calls, strict=True)]
            self.calls += loops
            return [self._repeat(self.workload.call, loops, self._wait, self.clock) / loops]
        finally:
            if gc_was_enabled:
                gc.enable()
