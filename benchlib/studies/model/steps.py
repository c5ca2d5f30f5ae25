"""Inference and a training step for any model, whatever it takes and returns."""

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from benchlib import flops
from benchlib.errors import Unsupported
from benchlib.models.steps import sgd_step
from benchlib.spec.workload import DTYPES, NetworkStep, Workload
from benchlib.values.leaves import leaves

_RTOL = 1e-3  # a deep network accumulates more rounding error than one kernel
_TF32_RTOL = 0.1  # TF32 rounds each operand to three digits
LEARNING_RATE = 1e-4  # small, so that undoing a step restores the weights almost exactly


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    batch: int

    def call(self, model: nn.Module) -> Any:
        return model(*self.args, **self.keywords)

    @property
    def example(self) -> tuple[Any, ...] | dict[str, Any]:
        """The inputs in the form that a change receives as `example_inputs`."""
        return self.keywords or self.args


def tensors(value: Any) -> list[torch.Tensor]:
    """Return the tensors in an output. Other objects, such as a decoder's cache, are skipped."""
    return [leaf for _, leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _loss(output: Any) -> torch.Tensor:
    """Return the model's own loss, or else the mean square of the outputs that have a gradient."""
    own = output.get("loss") if isinstance(output, Mapping) else None
    if isinstance(own, torch.Tensor):
        return own.mean()
    squares = [t.float().square().mean() for t in tensors(output) if t.requires_grad]
    if not squares:
        raise Unsupported("No output has a gradient, so there is nothing to train.")
    return sum(squares[1:], squares[0])


def network_step(
    model: nn.Module,
    inputs: Inputs,
    mode: str,
    rtol: float | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> NetworkStep:
    """Return the same step as `workload`, without counting its FLOPs and bytes."""
    if mode == "training":
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise Unsupported("The model has no weights to train.")
        step = sgd_step(
            model, lambda: _loss(inputs.call(model)), LEARNING_RATE, optimizer=optimizer
        )
    else:
        with contextlib.suppress(NotImplementedError):  # an exported module keeps its mode
            model.eval()
        forward = torch.no_grad()(functools.partial(inputs.call, model))
        step = Workload(phases={"forward": forward}, output=lambda: tensors(forward()))
    dtype = next((str(p.dtype).removeprefix("torch.") for p in model.parameters()), "float32")
    are_images = [tensor.dim() for tensor in tensors(inputs.example)] == [4]
    return NetworkStep(
        phases=step.phases,
        reset=step.reset,
        output=step.output,
        tf32_rtol=0 if rtol else _TF32_RTOL,
        items=inputs.batch,
        item_name="images" if are_images else "examples",
        dtype=dtype if dtype in DTYPES else "float32",
        rtol=rtol or (_RTOL if dtype == "float32" else None),
        singly=True,
    )


def workload(model: nn.Module, inputs: Inputs, mode: str, rtol: float | None = None) -> Workload:
    """Return a workload for the mode "inference" or "training".

    Each call is timed separately, so that tail latencies can be estimated.
    """

    @functools.cache
    def work() -> flops.Work | None:
        with contextlib.suppress(Exception):  # the step can be timed without a count
            backward = mode == "training"
            return flops.count(model, *inputs.args, keywords=inputs.keywords, backward=backward)
        return None

    def known_flops() -> float | None:
        counted = work()
        if not counted:
            return None
        return counted.known_flops() or None

    # The count splits a recurrent layer into operators that a real call never launches.
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
    return replace(
        network_step(model, inputs, mode, rtol),
        flops=known_flops,
        bytes=lambda: getattr(work(), "bytes", None) or None,
        operators=None if is_recurrent else lambda: getattr(work(), "operators", None),
    )
