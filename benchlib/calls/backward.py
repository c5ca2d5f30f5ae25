"""`backward=True`: times a function's forward pass, and then its backward pass."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from benchlib.calls.draws import Draw
from benchlib.calls.gradient_watch import WrittenGradient
from benchlib.calls.lent_tensors import LentTensors
from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.calls.upstream import UpstreamGradients
from benchlib.errors import InputError
from benchlib.spec.workload import Statement, Workload
from benchlib.values.named_tensors import is_float_tensor
from benchlib.values.reach import reached_by_calls

# A burst is a series of calls that run back to back. It begins with an untimed warm-up call only if
# it has at least this many calls, because the warm-up would add too much time to a shorter one.
_MIN_CALLS_FOR_WARM_UP = 4


def with_both_passes(workload: Workload) -> Workload:
    """Return the workload with two phases, "forward" and "backward", in place of its call."""
    if workload.call is None:
        raise InputError("backward=True makes its own phases, so it needs a single function.")
    # The second function only names its phase. BackwardStopwatch runs the backward pass itself.
    phases = {"forward": workload.call, "backward": torch.autograd.backward}
    return replace(workload, call=None, phases=phases)


class BackwardStopwatch(Stopwatch):
    """Times a forward and a backward pass.

    Each call starts without gradients, and restores `.grad` and `requires_grad` afterwards.
    """

    def __init__(self, workload: Workload, *arguments: Any, **options: Any) -> None:
        super().__init__(workload, *arguments, **options)
        # The gradients that the current call has written. `call` clears them when it returns, so
        # they must be read in its `keep` callback.
        self.written: list[WrittenGradient] = []
        self._forward = workload.steps[0]
        self._upstream = UpstreamGradients()
        held = list(filter(is_float_tensor, reached_by_calls(workload)))
        # The autograd nodes that the user's code has created before the first call.
        self._older_nodes = {tensor.grad_fn for tensor in held if not tensor.is_leaf}
        # The tensors that get gradients in every call.
        self._held = [tensor for tensor in held if tensor.is_leaf and tensor.requires_grad]
        if isinstance(workload, Statement):
            self._held += workload.differentiated
        # The first call determines these two flags.
        self._copies_arguments = False  # needed if the function changes an argument in place
        self._retains_graph = False  # needed if the call's graph includes one of the older nodes

    def call(
        self, draw: Draw | None = None, keep: Callable[[Any], Any] | None = None
    ) -> tuple[Sample, Any]:
        try:
            return super().call(draw, keep)
        finally:
            self.written = []

    def sample(self, loops: int) -> Sample:
        """Return the mean time of each pass over `loops` calls.

        The calls run in bursts, since preparing each call separately would leave the caches cold.
        """
        if self.prepares_every_call or not self._has_seen_results:
            return super().sample(loops)
        if self.before_sample:
            self.before_sample()
        self.calls += loops
        bursts: Iterable[list[Draw | None]] = self.bursts(
            loops, is_one_by_one=self._copies_arguments
        )
        if self.feed and self.feed.pool and not (self.feed.changed or self._copies_arguments):
            # All inputs are in memory and no call changes them, so one burst is enough.
            bursts = [[draw for burst in bursts for draw in burst]]
        calls = [sample for draws in bursts for sample in self._run_burst(draws)]
        return [sum(phase) / loops for phase in zip(*calls, strict=True)]

    def make_calls(self, loops: int, timer: Callable[[int], AbstractContextManager[None]]) -> None:
        self.calls += loops
        for (draw,) in self.bursts(loops, is_one_by_one=True):
            self.prepare()
            with self._lending([draw]) as lent:
                forward = self._bind(draw, lent)
                with timer(0):
                    output = forward()
                outputs, upstream = self._upstream.of(output)
                with timer(1):
                    torch.autograd.backward(outputs, upstream, self._retains_graph)
            self.tear_down()

    def saved_bytes(self, held_bytes: Callable[[], int]) -> int:
        """Return the memory that a forward pass keeps for the backward pass."""
        draw = self.feed.get(self.feed.first) if self.feed else None
        with self._lending([draw]) as lent:
            forward = self._bind(draw, lent)
            before = held_bytes()
            # Keep the graph alive through its nodes, but drop the outputs. An output's memory is
            # then counted only if the graph has saved that output for the backward pass.
            nodes = [output.grad_fn for output in self._upstream.of(forward())[0]]
            return max(0, held_bytes() - before) if any(nodes) else 0

    def _first_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        try:
            result = self._later_call(draw)
        except RuntimeError as error:
            # Autograd forbids in-place operations on a leaf tensor, but allows them on a clone.
            if not (draw and "leaf Variable" in str(error)):
                raise
            self._copies_arguments = True
            result = self._later_call(draw)
        self._upstream.look_for_changes()  # some kernels overwrite their upstream gradient
        self._has_seen_results = True
        return result

    def _later_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        with self._lending([draw]) as lent:
            sample, output = self._time_passes(self._bind(draw, lent), lent)
            self.written = lent.written()
        return sample, output

    def _run_burst(self, draws: list[Draw | None]) -> list[Sample]:
        # While the inputs were created, the workload's code left the CPU's caches and its threads
        # went to sleep. Without a warm-up call, that would add to the forward time only.
        warm_up: list[Draw | None] = []
        if self.feed and len(draws) >= _MIN_CALLS_FOR_WARM_UP:
            warm_up.append(self.feed.get(self.feed.first))
        all_draws = [*warm_up, *draws]
        samples = []
        with self._lending(all_draws) as lent:
            calls = [(self._bind(draw, lent), lent.leaves_of(draw)) for draw in all_draws]
            for forward, own_leaves in calls:
                samples.append(self._time_passes(forward, lent)[0])
                for leaf in own_leaves:
                    leaf.grad = None
        del samples[: len(warm_up)]
        if self.times_by_input is not None:
            pairs = zip(draws, samples, strict=True)
            self.times_by_input += [(draw.name, sum(sample)) for draw, sample in pairs if draw]
        return samples

    def _time_passes(self, forward: Callable[[], Any], lent: LentTensors) -> tuple[Sample, Any]:
        wait, clock = self.device.synchronize, self.clock
        self._upstream.refill_if_changed()
        # If the caller has entered autocast, its cache would keep a copy of every call's arguments.
        torch.clear_autocast_cache()
        wait()
        start = clock()
        output = forward()
        end = clock()
        forward_s = self.when_idle(end) - start

        outputs, upstream = self._upstream.of(output)
        if not self._has_seen_results:
            self._examine_graph(outputs, lent)
        wait()
        start = clock()
        torch.autograd.backward(outputs, upstream, self._retains_graph)
        end = clock()
        return [forward_s, self.when_idle(end) - start], output

    @contextlib.contextmanager
    def _lending(self, draws: list[Draw | None]) -> Iterator[LentTensors]:
        """Enable gradients for the held tensors and the inputs, and restore them afterwards."""
        with contextlib.closing(LentTensors(self._held, draws)) as lent, torch.enable_grad():
            yield lent

    def _bind(self, draw: Draw | None, lent: LentTensors) -> Callable[[], Any]:
        if draw is None:
            return self._forward
        return draw.bind(self._forward, lent.arguments_of(draw, self._copies_arguments))

    def _examine_graph(self, outputs: Iterable[torch.Tensor], lent: LentTensors) -> None:
        """Walk the first call's autograd graph, to complete `_held` and to set `_retains_graph`.

        The graph may lead to parameters that could not be found from the workload's variables.
        """
        waiting: list[Any] = [output.grad_fn for output in outputs]
        seen = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad") and lent.add(node.variable):
                self._held.append(node.variable)
        # A backward pass frees the tensors that the graph has saved. Nodes that existed before the
        # call are not rebuilt by the next call, so a graph that includes them must be retained.
        self._retains_graph = not seen.isdisjoint(self._older_nodes)
        self._older_nodes = set()
