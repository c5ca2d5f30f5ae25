"""Counts a model's floating-point operations, without computing anything."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchlib.worker.outputs import leaves

__all__ = ["count"]


def _convolution_backward(
    grad_output: Sequence[int], image: Sequence[int], weight: Sequence[int], *rest: Any, **_: Any
) -> int:
    """Each of the two gradients costs what the forward pass does; torch's count ignores groups."""
    transposed, wanted = rest[4], rest[7]
    positions = (image if transposed else grad_output)[2:]
    return 2 * image[0] * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)


def count(model: torch.nn.Module, *inputs: torch.Tensor, backward: bool = False) -> int:
    """FLOPs in the matrix products and convolutions of one call: two for each multiply-add.

    With `backward`, adds the gradients of every parameter and input that requires one. Activations,
    normalisation, the loss and the update are not counted.
    """
    # On the meta device an LSTM falls apart into matrix products, which the counter knows.
    tensors = itertools.chain(model.named_parameters(), model.named_buffers())
    state = {name: _on_meta(tensor) for name, tensor in tensors}
    mapping = {torch.ops.aten.convolution_backward: _convolution_backward}
    counter = FlopCounterMode(display=False, custom_mapping=mapping)
    with torch.inference_mode(False), torch.set_grad_enabled(True), counter:
        output = torch.func.functional_call(model, state, tuple(map(_on_meta, inputs)))
        if backward:
            results = [leaf for _, leaf in leaves(output) if getattr(leaf, "requires_grad", False)]
            torch.autograd.backward(results, [torch.empty_like(result) for result in results])
    return int(counter.get_total_flops())
