"""`backward=True`: times a function's forward pass, and then its backward pass."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchlib.calls.draws import Draw
from benchlib.calls.gradient_watch import WrittenGradient
from benchlib.calls.stopwatch import Sample, Stopwatch
from benchlib.errors import InputError
from benchlib.spec.workload import Statement, Workload
from benchlib.values.leaves import leaves
from benchlib.values.named_tensors import is_float_tensor, tensors_in
from benchlib.values.reach import reached_by_calls

# An upstream gradient repeats this many random values. As a prime, it fits no tensor's rows.
_RANDOM_VALUES = 65_537

_NOTHING_TO_DIFFERENTIATE = (
    "backward=True needs an output to differentiate, and none of this function's outputs requires "
    "a gradient. Return a tensor that is computed from a floating-point argument or a parameter, "
    "without torch.no_grad() or .detach(), and leave the backward pass to benchlib."
)

# Runs a step as the phase with that number, and returns the step's result.
Timer = Callable[[int, Callable[[], Any]], Any]


def with_both_passes(workload: Workload) -> Workload:
    if workload.call is None:
        raise InputError("backward=True makes its own phases, so it needs a single function.")
    phases = {"forward": workload.call, "backward": torch.autograd.backward}
    return replace(workload, call=None, phases=phases)


class BackwardStopwatch(Stopwatch):
    """Each call starts without gradients, and leaves `.grad` and `requires_grad` as they were."""

    def __init__(self, workload: Workload, *arguments: Any, **options: Any) -> None:
        super().__init__(workload, *arguments, **options)
        self.prepares_calls = True
        self.written: list[WrittenGradient] = []  # while `keep` runs: those of its call
        self._forward = workload.steps[0]
        self._upstream = _UpstreamGradients()
        held = list(filter(is_float_tensor, reached_by_calls(workload)))
        self._parameters = [tensor for tensor in held if tensor.is_leaf and tensor.requires_grad]
        self._older_nodes = {tensor.grad_fn for tensor in held if not tensor.is_leaf}
        self._variables = workload.differentiated if isinstance(workload, Statement) else []
        # The first call settles these two.
        self._copies_arguments = False
        self._retains_graph = False

    def call(
        self, draw: Draw | None = None, keep: Callable[[Any], Any] | None = None
    ) -> tuple[Sample, Any]:
        try:
            return super().call(draw, keep)
        finally:
            self.written = []

    def make_calls(self, loops: int, timer: Callable[[int], AbstractContextManager[None]]) -> None:
        def timed(phase: int, step: Callable[[], Any]) -> Any:
            with timer(phase):
                return step()

        self.calls += loops
        for (draw,) in self.bursts(loops):
            self.prepare()
            self._run_passes(draw, timed)

    def saved_bytes(self, held_bytes: Callable[[], int]) -> int:
        """The memory that a forward pass keeps for the backward pass."""
        draw = self.feed.get(self.feed.first) if self.feed else None
        with self._ready_for_autograd(draw) as (forward, _):
            before = held_bytes()
            # The nodes keep the graph alive. An output counts only if the graph has saved it.
            nodes = [output.grad_fn for output in _differentiable(forward()).values()]
            return max(0, held_bytes() - before) if any(nodes) else 0

    def _first_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        try:
            result = self._later_call(draw)
        except RuntimeError as error:
            # autograd allows in-place work only on a tensor that is itself a result.
            if not (draw and "leaf Variable" in str(error)):
                raise
            self._copies_arguments = True
            result = self._later_call(draw)
        self._has_seen_results = True
        return result

    def _later_call(self, draw: Draw | None) -> tuple[Sample, Any]:
        sample, wait, clock = [], self.device.synchronize, self.clock

        def timed(phase: int, step: Callable[[], Any]) -> Any:
            wait()
            start = clock()
            result = step()
            wait()
            sample.append(clock() - start)
            return result

        output, self.written = self._run_passes(draw, timed)
        return sample, output

    def _run_passes(self, draw: Draw | None, timed: Timer) -> tuple[Any, list[WrittenGradient]]:
        with self._ready_for_autograd(draw) as (forward, lent):
            output = timed(0, forward)
            if not (outputs := _differentiable(output)):
                raise InputError(_NOTHING_TO_DIFFERENTIATE)
            if not self._has_seen_results:
                self._examine_graph(outputs.values(), lent)
            arguments = list(outputs.values()), self._upstream.of(outputs), self._retains_graph
            timed(1, functools.partial(torch.autograd.backward, *arguments))
            if not self._has_seen_results:
                self._upstream.look_for_changes()
            return output, lent.written()

    @contextlib.contextmanager
    def _ready_for_autograd(
        self, draw: Draw | None
    ) -> Iterator[tuple[Callable[[], Any], "_LentTensors"]]:
        """Gives the forward pass with its arguments bound, and the tensors that get gradients."""
        self._upstream.refill_if_changed()
        torch.clear_autocast_cache()  # under the caller's autocast, it would keep every argument
        with contextlib.closing(_LentTensors()) as lent, torch.enable_grad():
            arguments = [tensor for _, tensor in tensors_in(draw.values)] if draw else []
            for tensor in (*arguments, *self._variables, *self._parameters):
                lent.add(tensor)
            if draw is None:
                yield self._forward, lent
            elif self._copies_arguments:
                yield draw.bind(self._forward, lent.swap(draw.values, torch.clone)), lent
            elif all(tensor.is_leaf for tensor in arguments):
                yield draw.bind(self._forward), lent
            else:
                yield draw.bind(self._forward, lent.swap(draw.values, lambda leaf: leaf)), lent

    def _examine_graph(self, outputs: Iterable[torch.Tensor], lent: "_LentTensors") -> None:
        """Finds parameters that no variable leads to, and parts of a graph of the user's."""
        waiting: list[Any] = [output.grad_fn for output in outputs]
        seen = set()
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad") and lent.add(node.variable):
                self._parameters.append(node.variable)
        # A backward pass frees what the graph has saved, and the user's part must outlive it.
        self._retains_graph = not seen.isdisjoint(self._older_nodes)
        self._older_nodes = set()


def _differentiable(output: Any) -> dict[str, torch.Tensor]:
    tensors = ((path, leaf) for path, leaf in leaves(output) if isinstance(leaf, torch.Tensor))
    return {path: tensor for path, tensor in tensors if tensor.requires_grad}


class _LentTensors:
    """Tensors that require a gradient and have none, until `close` puts them back as they were."""

    def __init__(self) -> None:
        self._leaves: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each with its stand-in
        self._states: dict[int, tuple[torch.Tensor, bool, torch.Tensor | None]] = {}

    def add(self, tensor: torch.Tensor) -> bool:
        """Returns whether it is new. One that belongs to a graph gets a stand-in that does not."""
        if id(tensor) in self._leaves or id(tensor) in self._states:
            return False
        leaf = tensor if tensor.is_leaf else tensor.detach()
        self._leaves[id(tensor)] = tensor, leaf
        self._states[id(leaf)] = leaf, leaf.requires_grad, leaf.grad
        leaf.requires_grad_().grad = None
        return True

    def swap(self, values: list[Any], convert: Callable[[torch.Tensor], Any]) -> list[Any]:
        """The values, with each lent tensor replaced by `convert` of its stand-in."""

        def swapped(tensor: torch.Tensor) -> Any:
            return convert(self._leaves[id(tensor)][1]) if id(tensor) in self._leaves else tensor

        return list(tree_map_only(torch.Tensor, swapped, values))

    def written(self) -> list[WrittenGradient]:
        gradients = (WrittenGradient(tensor, leaf.grad) for tensor, leaf in self._leaves.values())
        return [each for each in gradients if each.gradient is not None]

    def close(self) -> None:
        for leaf, requires_grad, gradient in self._states.values():
            leaf.requires_grad_(requires_grad).grad = gradient


class _UpstreamGradients:
    """Random gradients for the outputs. They depend only on an output's path and shape."""

    def __init__(self) -> None:
        self._by_path: dict[str, torch.Tensor] = {}
        self._forms: dict[str, tuple[Any, ...]] = {}
        self._get_changed = False  # some backward kernels write into theirs, to save memory

    def of(self, outputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
        for path, output in outputs.items():
            if output.layout != torch.strided or output.is_nested:
                raise InputError(f"backward=True needs dense tensors, and {path} is not one.")
            form = output.shape, output.stride(), output.dtype, output.device
            if self._forms.get(path) != form:
                self._forms[path], self._by_path[path] = form, _random_like(output, path)
        return [self._by_path[path] for path in outputs]

    def look_for_changes(self) -> None:
        kept = self._by_path.items()
        self._get_changed = not all(each.equal(_random_like(each, path)) for path, each in kept)

    def refill_if_changed(self) -> None:
        if self._get_changed:
            self._by_path = {path: _random_like(old, path) for path, old in self._by_path.items()}


def _random_like(output: torch.Tensor, path: str) -> torch.Tensor:
    """It has the output's memory layout, as the gradient from a next layer would."""
    values, count = _random_values(path).to(output.device, output.dtype), output.numel()
    repeated = values.repeat(-(-count // _RANDOM_VALUES))[:count]
    return torch.empty_like(output).copy_(repeated.view(output.shape))


@functools.lru_cache(maxsize=16)
def _random_values(path: str) -> torch.Tensor:
    """Their sizes lie between 0.25 and 0.75, so that even a single one is unlike 0 and 1."""
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    values = torch.rand(_RANDOM_VALUES, generator=generator, dtype=torch.float32, device="cpu")
    return torch.where(values < 0.5, values - 0.75, values - 0.25)
