"""The timing loop."""

import gc
import inspect
import itertools
import time
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from benchlib.timing.machine.devices import Device
from benchlib.timing.sampling.completion import Completer, completer_for, require_finished
from benchlib.timing.spec.workload import Workload

# A sample that leaves more young objects than this collects them, or the next variant would pay.
_MAX_UNCOLLECTED = 100

Clock = Callable[[], float]
Sample = list[float]  # seconds per call, one for each phase


def _repeat(call: Callable[[], Any], loops: int, wait: Callable[[], None], clock: Clock) -> float:
    repetitions = itertools.repeat(None, loops)
    wait()
    start = clock()
    for _ in repetitions:
        call()
    if loops and gc.get_count()[0] > _MAX_UNCOLLECTED and gc.isenabled():
        gc.collect(0)
    wait()
    return clock() - start


def _completing(step: Callable[..., Any], complete: Completer) -> Callable[..., Any]:
    return lambda *arguments: complete(step(*arguments))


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
        self._has_seen_results = False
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
        if not self._has_seen_results:
            return self._first_call()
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
        """The mean of `loops` calls. The garbage collector stays on, as in the user's program."""
        if self._before_sample:
            self._before_sample()
        if self.times_every_call or not self._has_seen_results:
            calls = [self.call()[0] for _ in range(loops)]
            return [sum(phase) / loops for phase in zip(*calls, strict=True)]
        self.calls += loops
        return [self._repeat(self._steps[0][0], loops, self._wait, self.clock) / loops]

    def make_calls(self, loops: int, timer: Callable[[int], AbstractContextManager[None]]) -> None:
        """The calls of a sample, for another clock: `timer(phase)` encloses each timed stretch."""
        self.calls += loops
        if not self.times_every_call:
            call = self._steps[0][0]
            with timer(0):
                for _ in range(loops):
                    call()
            return
        for _ in range(loops):
            for prepare in self._preparations:
                prepare()
            result = None
            for phase, (step, takes_result) in enumerate(self._steps):
                with timer(phase):
                    result = step(result) if takes_result else step()

    def _first_call(self) -> tuple[Sample, Any]:
        """Also finds the steps that put their work off, and makes them finish it from now on."""
        sample, result, output = [], None, None
        self._wait()
        for index, (step, takes_result) in enumerate(self._steps):
            is_passed_on = any(takes for _, takes in self._steps[index + 1 : index + 2])
            start = self.clock()
            result = step(result) if takes_result else step()
            self._wait()
            sample.append(self.clock() - start)
            # The next phase may be the one that is meant to consume a generator.
            if not is_passed_on or inspect.isawaitable(result):
                while complete := completer_for(result):
                    step, start = _completing(step, complete), self.clock()
                    result = complete(result)
                    self._wait()
                    sample[-1] += self.clock() - start
                self._steps[index] = step, takes_result
                require_finished(result)
            if result is not None:
                output = result
        self._has_seen_results = True
        return sample, output
