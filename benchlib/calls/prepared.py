"""A case that has been set up in this process."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from benchlib.calls.backward import BackwardStopwatch
from benchlib.calls.draws import Draw
from benchlib.calls.feed import Feed
from benchlib.calls.gradient_watch import GradientWatch, WrittenGradient
from benchlib.calls.stopwatch import Clock, Stopwatch
from benchlib.calls.user_data import read_data
from benchlib.machine import compiling
from benchlib.machine.global_state import seed_everything
from benchlib.spec.workload import Check, Data, Workload, as_workload
from benchlib.values.contents import Contents, is_array
from benchlib.values.named_tensors import (
    NamedTensor,
    argument_tensors,
    held_tensors,
    is_float_tensor,
)
from benchlib.values.reach import reached_by_calls


class Feeding(NamedTuple):
    """How a case that has `inputs` gets them."""

    first: int = 0  # the input of the first call, and of the checks
    changed: Collection[int] = ()  # the positions of the arguments that any variant changes


class PreparedCase:
    """A workload on its stopwatch, with its feed of inputs if it has any."""

    def __init__(
        self,
        setup: Callable[[], Any],
        new_stopwatch: Callable[[Workload, Feed | None], Stopwatch],
        seed: int,
        inputs_seed: int,
        feeding: Feeding,
        own_check: Check | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.seed = seed
        self.own_check = own_check
        self.feed: Feed | None = None
        self.is_checked = True  # if False, `Workload.output` is not called
        self.finds_changes = False  # whether `call` looks for arguments that it has changed
        # For each input number passed to `call_on_new_input`: the input's name and the call's time.
        self.new_inputs: dict[int, tuple[str, float | None]] = {}
        self.writes_gradients: bool | None = None  # unknown until a call has been watched
        # While `keep` runs: the gradients that its call has written, and that call's input.
        self.written: list[WrittenGradient] = []
        self.draw: Draw | None = None
        start = clock()
        seed_everything(seed)
        workload = as_workload(setup())
        if isinstance(workload.inputs, list):
            workload = replace(workload, inputs=read_data(workload.inputs, seed))
        if isinstance(workload.inputs, Data) or callable(workload.inputs):
            self.feed = Feed(workload.inputs, inputs_seed, feeding.first, feeding.changed)
        self.watch = new_stopwatch(workload, self.feed)
        # Set-ups use different amounts of random numbers, but all variants must get the same
        # dropout masks.
        seed_everything(seed + 1)
        self.setup_s = clock() - start

    @property
    def workload(self) -> Workload:
        return self.watch.workload

    @functools.cached_property
    def held_tensors(self) -> list[NamedTensor]:
        return held_tensors(self.workload.steps)

    def argument_tensors(self, draw: Draw | None) -> list[NamedTensor]:
        return argument_tensors(self.workload.steps[0], draw.values, draw.keywords) if draw else []

    def call(
        self,
        keep: Callable[[Any], Any] | None = None,
        draw: Draw | None = None,
        seed_offset: int = 1,
        watches_gradients: bool = False,
    ) -> tuple[float, Any]:
        """Make one call with a known seed, by default with the first call's input and seed.

        Return the call's time, and the result of `keep` on the output that is to be checked.
        """
        if self.feed:
            draw = draw or self.feed.get(self.feed.first)
            if self.finds_changes:
                self.feed.watch(draw)
        gradients = self._gradient_watch(draw) if watches_gradients else None

        def keep_checked_part(result: Any) -> Any:
            if watches_gradients:
                self._note_gradients(gradients, draw)
            if self.feed and draw and self.finds_changes:
                self.feed.find_changes([draw])
            try:
                return keep(self._checked_part(result, draw)) if keep else None
            finally:
                self.written = []
                self.draw = None

        seed_everything(self.seed + seed_offset)
        try:
            with gradients.watching() if gradients else contextlib.nullcontext():
                sample, output = self.watch.call(draw, keep_checked_part)
        except (AttributeError, TypeError) as error:
            if self.watch.calls == 1 and draw and self.feed and not self.feed.data:
                _add_hint(error, draw)
            raise
        return sum(sample), output

    def call_on_new_input(
        self, number: int, keep: Callable[[Any], Any] | None = None, watches_gradients: bool = False
    ) -> Any:
        """Call on input `number`, and record the time unless the call compiled something."""
        assert self.feed is not None
        draw = self.feed.get(number)
        activity_before = compiling.activity()
        seconds, output = self.call(keep, draw, watches_gradients=watches_gradients)
        has_compiled = compiling.activity() != activity_before
        self.new_inputs[number] = (draw.name, None if has_compiled else seconds)
        return output

    def _gradient_watch(self, draw: Draw | None) -> GradientWatch | None:
        if self.writes_gradients is False or isinstance(self.watch, BackwardStopwatch):
            return None
        reached = reached_by_calls(self.workload)
        tensors = [*filter(is_float_tensor, reached)]
        tensors += [each.tensor for each in self.argument_tensors(draw)]
        return GradientWatch(tensors, replays_graphs=torch.cuda.CUDAGraph in map(type, reached))

    def _note_gradients(self, gradients: GradientWatch | None, draw: Draw | None) -> None:
        if isinstance(self.watch, BackwardStopwatch):
            self.written = self.watch.written
        elif gradients:
            self.written = gradients.written()
        self.draw = draw
        self.writes_gradients = self.writes_gradients or bool(self.written)

    def _checked_part(self, result: Any, draw: Draw | None) -> Any:
        """Return the output to check.

        If the function returns nothing, as `kernel(out, x)` does, the arguments that it has changed
        count as its output.
        """
        if self.workload.output and self.is_checked:
            return self.workload.output()
        if result is not None or not (draw and self.feed and self.feed.changed):
            return result
        changed = [value for i, value in enumerate(draw.values) if i in self.feed.changed]
        plain = [
            value if is_array(value) or isinstance(value, list) else Contents(value).arrays
            for value in changed
        ]
        return plain[0] if len(plain) == 1 else plain


def _add_hint(error: Exception, draw: Draw) -> None:
    """Extend the error's message if `inputs` may have meant keywords or a series of inputs."""
    if len(draw.values) == 1 and isinstance(draw.values[0], Mapping | Iterator | DataLoader):
        hint = (
            f"The {type(draw.values[0]).__name__} that `inputs` returns is passed to the function "
            "as a single argument. Pass the data itself as inputs, or return a tuple of arguments."
        )
        error.args = (f"{str(error).rstrip('.')}. {hint}",)
