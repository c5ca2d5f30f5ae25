"""The timing loop."""

import functools
import gc
import inspect
import itertools
import time
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from benchlib.calls import completion
from benchlib.calls.draws import Draw
from benchlib.calls.feed import Feed
from benchlib.machine.devices import Device
from benchlib.spec.workload import Statement, TwoPartCall, WithTeardown, Workload

# If a sample leaves more new objects than this, their garbage collection is timed with the sample.
# Otherwise the next variant would pay for it.
_MAX_UNCOLLECTED = 100

Clock = Callable[[], float]
Sample = list[float]  # seconds per call, one for each phase


def _repeat(call: Callable[[], Any], loops: int, wait: Callable[[], None], clock: Clock) -> float:
    repetitions = itertools.repeat(None, loops)
    wait()
    start = clock()
    for _ in repetitions:
        call()
    if loops:
        _collect_young_objects()
    wait()
    return clock() - start


def _run_loop(
    loop: Callable[[Iterable[None]], None], loops: int, wait: Callable[[], None], clock: Clock
) -> float:
    """Time a statement that has its own compiled loop, as `_repeat` times a function."""
    repetitions = itertools.repeat(None, loops)
    return _repeat(lambda: loop(repetitions), 1, wait, clock)


def _each(
    calls: Sequence[Callable[[], Any]],
    ends: list[float] | None,
    wait: Callable[[], None],
    clock: Clock,
) -> float:
    """Time the calls. If given, `ends` gets the time at the start and after each call."""
    wait()
    start = clock()
    if ends is None:
        for call in calls:
            call()
    else:
        ends.append(start)
        for call in calls:
            call()
            ends.append(clock())
    _collect_young_objects()
    wait()
    return clock() - start


def _collect_young_objects() -> None:
    if gc.get_count()[0] > _MAX_UNCOLLECTED and gc.isenabled():
        gc.collect(0)


def _completing(step: Callable[..., Any], complete: completion.Completer) -> Callable[..., Any]:
    return lambda *arguments, **keywords: complete(step(*arguments, **keywords))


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
        feed: Feed | None = None,
        *,
        timeout: float | None = None,
        cold_cache: bool = False,
        clock: Clock = time.perf_counter,
        before_sample: Callable[[], None] | None = None,
    ) -> None:
        self.workload = workload
        self.device = device
        self.clock = clock
        self.calls = 0
        self.feed = feed
        # While this is a list, it gets the name of each call's input, with the call's time.
        self.times_by_input: list[tuple[str, float]] | None = None
        self._timeout = timeout  # for finishing the first result
        self._is_gpu = device.cache_bytes() is not None
        self._has_seen_results = False  # whether `_first_call` has run
        self.before_sample = before_sample
        self._wait = device.synchronize
        self._preparations = [workload.reset] if workload.reset else []
        if cold_cache:
            self._preparations.append(device.evict_cache)
        steps = workload.steps
        # Each step is paired with whether it takes the previous step's result.
        self._steps = [(step, i > 0 and _requires_argument(step)) for i, step in enumerate(steps)]
        # With phases or a reset the clock is read around every call, and no loop can hide its cost.
        self.times_every_call = bool(self._preparations or workload.phases)
        self.prepares_every_call = bool(self._preparations)
        self._own_loop = workload.loop if isinstance(workload, Statement) and not feed else None
        # Python optimises a call site for the function that it calls. So that variants don't
        # affect each other in that way, each stopwatch gets its own copy of the loops' code.
        self._repeat = types.FunctionType(_repeat.__code__.replace(), globals())
        self._each = types.FunctionType(_each.__code__.replace(), globals())

    def overhead(self) -> float:
        """Return the seconds that reading the clock and synchronizing add to one measurement."""
        return min(_repeat(int, 0, self._wait, self.clock) for _ in range(5))

    def call(
        self, draw: Draw | None = None, keep: Callable[[Any], Any] | None = None
    ) -> tuple[Sample, Any]:
        """Make one call, and return each phase's time and the last result that is not None.

        The call gets `draw`, or else the feed's next input. If `keep` is given, its return value
        replaces the result. It runs before the teardown and before the input is restored.
        """
        if self.feed and draw:
            self.feed.lend(draw)
        elif self.feed:
            (draw,) = self.feed.take(1)
        self.prepare()
        self.calls += 1
        sample, output = (
            self._later_call(draw) if self._has_seen_results else self._first_call(draw)
        )
        if isinstance(self.workload, TwoPartCall):
            first_s = min(self.workload.first_part_s(), sample[0])
            sample = [first_s, sum(sample) - first_s]
        output = keep(output) if keep else output
        self.tear_down()
        if self.feed and draw:
            if self.times_by_input is not None:
                self.times_by_input.append((draw.name, sum(sample)))
            self.feed.put_back()
        return sample, output

    def sample(self, loops: int) -> Sample:
        """Return the mean time of `loops` calls. Garbage collection stays on, as in real use."""
        if self.before_sample:
            self.before_sample()
        if self.times_every_call or not self._has_seen_results:
            calls = [self.call()[0] for _ in range(loops)]
            return [sum(phase) / loops for phase in zip(*calls, strict=True)]
        self.calls += loops
        if self._own_loop:
            return [_run_loop(self._own_loop, loops, self._wait, self.clock) / loops]
        if self.feed is None:
            return [self._repeat(self._steps[0][0], loops, self._wait, self.clock) / loops]
        return [sum(map(self._time_burst, self.bursts(loops))) / loops]

    def make_calls(self, loops: int, timer: Callable[[int], AbstractContextManager[None]]) -> None:
        """Make a sample's calls for another clock. `timer(phase)` encloses each timed part."""
        self.calls += loops
        for draws in self.bursts(loops, is_one_by_one=self.times_every_call):
            calls = [draw.bind(self._steps[0][0]) if draw else self._steps[0][0] for draw in draws]
            self.prepare()
            with timer(0):
                for call in calls[:-1]:
                    call()
                result = calls[-1]()
            for phase, (step, takes_result) in enumerate(self._steps[1:], 1):
                with timer(phase):
                    result = step(result) if takes_result else step()
            del result
            self.tear_down()

    def when_idle(self, now: float) -> float:
        """Wait for any queued GPU work, and return the time at which it ended.

        Without queued work, return `now`, so that the check itself is not timed.
        """
        if not self.device.may_have_queued_work():
            return now
        self._wait()
        return self.clock()

    def prepare(self) -> None:
        """Run the untimed steps that come before each call."""
        for step in self._preparations:
            step()

    def bursts(self, loops: int, is_one_by_one: bool = False) -> Iterator[list[Any]]:
        """Yield the inputs of `loops` calls, in groups that run back to back.

        Without a feed, each input is None.
        """
        while loops:
            most = 1 if is_one_by_one else loops
            draws: list[Any] = self.feed.take(most) if self.feed else [None] * most
            loops -= len(draws)
            yield draws
            draws.clear()  # the next inputs can then reuse the memory
        if self.feed:
            self.feed.put_back()

    def tear_down(self) -> None:
        if isinstance(self.workload, WithTeardown):
            self.workload.teardown()

    def _time_burst(self, draws: list[Draw]) -> float:
        calls = [draw.bind(self._steps[0][0]) for draw in draws]
        # The calls of a burst can't be timed separately on a GPU, where a call only queues work.
        is_itemized = self.times_by_input is not None and not self._is_gpu and len(calls) > 1
        ends: list[float] = []
        _collect_young_objects()  # the garbage from drawing the inputs must not be timed
        seconds: float = self._each(calls, ends if is_itemized else None, self._wait, self.clock)
        if self.times_by_input is not None:
            # If the calls were not timed separately, `ends` is empty and nothing is added.
            times = [seconds] if len(calls) == 1 else [b - a for a, b in itertools.pairwise(ends)]
            self.times_by_input += zip((draw.name for draw in draws), times, strict=False)
        return seconds

    def _later_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        wait, clock = self._wait, self.clock
        steps = self._steps.copy()
        if draw:
            steps[0] = draw.bind(steps[0][0]), False
        sample, result, output = [], None, None
        wait()
        for step, takes_result in steps:
            start = clock()
            result = step(result) if takes_result else step()
            end = clock()
            sample.append(self.when_idle(end) - start)
            if result is not None:
                output = result
        return sample, output

    def _first_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        """Make the first call, and wrap steps that defer their work so that they finish it."""
        sample, result, output = [], None, None
        self._wait()
        for index, (step, takes_result) in enumerate(self._steps):
            is_last = index == len(self._steps) - 1
            is_passed_on = not is_last and self._steps[index + 1][1]
            call: Callable[..., Any] = draw.bind(step) if draw and index == 0 else step
            completers: list[completion.Completer] = []
            start = self.clock()
            result = call(result) if takes_result else call()
            # The next phase may be the one that is meant to consume a generator.
            is_final = not is_passed_on or inspect.isawaitable(result)
            if is_final:
                result, completers = completion.finish(result, self._timeout)
            self._wait()
            sample.append(self.clock() - start)
            if completion.holds_asynchronous_arrays(result):
                completers.append(completion.wait_for_arrays)
                completion.wait_for_arrays(result)
                sample[-1] = self.clock() - start
            self._steps[index] = functools.reduce(_completing, completers, step), takes_result
            if completers:
                self._own_loop = None
            if is_final:
                completion.require_finished(result)
            if result is not None:
                output = result
        self._has_seen_results = True
        return sample, output
