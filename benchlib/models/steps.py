"""Inference and training steps that time correctly."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from benchlib import flops
from benchlib.errors import Unsupported
from benchlib.spec.workload import EvenWork, Workload

# Its keys are the first parameters of the models that `sgd_step` has trained in this process.
_trained = WeakIdKeyDictionary()


def classification_loss(output: Any, labels: torch.Tensor) -> torch.Tensor:
    """Return the cross-entropy, summed over any auxiliary heads (Inception, GoogLeNet)."""
    if isinstance(output, Mapping):
        output = output.get("logits")
        if output is None:
            raise Unsupported("The model gives no logits, so it can't be trained as a classifier.")
    heads = output if isinstance(output, tuple) else (output,)
    losses = [nn.functional.cross_entropy(head, labels) for head in heads if head is not None]
    return sum(losses[1:], losses[0])


def inference(model: nn.Module, batch: torch.Tensor) -> Workload:
    """Return a workload for the forward pass, in eval mode and without autograd."""
    model.eval()

    def forward() -> Any:
        with torch.no_grad():
            return model(batch)

    return Workload(phases={"forward": forward}, **_work(model, batch, backward=False))


def _work(model: nn.Module, batch: torch.Tensor, backward: bool) -> dict[str, Any]:
    work = functools.cache(lambda: flops.count(model, batch, backward=backward))
    return {
        "items": len(batch),
        "item_name": "images" if batch.dim() == 4 else None,
        "dtype": batch.dtype if batch.is_floating_point() else torch.float32,
        "flops": lambda: work().known_flops(),
        "bytes": lambda: work().bytes,
        "operators": lambda: work().operators,
    }


def training(
    model: nn.Module,
    batch: torch.Tensor,
    target: torch.Tensor,
    loss: Callable[[Any, torch.Tensor], torch.Tensor] = classification_loss,
    lr: float = 0.01,
) -> Workload:
    """Return a workload for one SGD step: forward (with the loss), backward and update.

    The model is put in train mode. Every step starts from the same weights, so that they never
    drift to infinity or to denormal numbers. The checked output is the loss and the norm of each
    gradient.
    """
    step = sgd_step(model, lambda: loss(model(batch), target), lr, [batch])
    return dataclasses.replace(step, **_work(model, batch, backward=True))


def sgd_step(
    model: nn.Module,
    loss: Callable[[], torch.Tensor],
    lr: float,
    inputs: Sequence[torch.Tensor] = (),
    optimizer: torch.optim.Optimizer | None = None,
) -> Workload:
    """Return a workload like that of `training`, for any function that computes a loss.

    `inputs` are the input tensors that may get a gradient. An `optimizer` must be plain SGD with
    the learning rate `lr`, or its steps can't be undone.
    """
    model.train()
    parameters = list(model.parameters())
    optimizer = optimizer or torch.optim.SGD(parameters, lr=lr)
    last: dict[str, torch.Tensor] = {}

    def forward() -> torch.Tensor:
        with _batch_norm_limit():
            value = loss()
        last["loss"] = value.detach()
        return value

    @torch.no_grad()
    def undo_step() -> None:
        # Before the first step, any gradients are left over from the user's own training.
        if not _is_first_step(parameters[0]):
            # Stepping back needs no second copy of the weights, which would count as memory.
            for parameter in parameters:
                if parameter.grad is not None:
                    parameter.add_(parameter.grad, alpha=lr)
        optimizer.zero_grad()
        for tensor in inputs:
            tensor.grad = None

    def output() -> dict[str, torch.Tensor]:
        # Only norms are compared, because rounding can flip a ReLU and so change single entries.
        gradients = [t.grad for t in (*parameters, *inputs) if t.grad is not None]
        return last | {"gradient_norms": torch.stack([g.to_dense().norm() for g in gradients])}

    return EvenWork(
        phases={"forward": forward, "backward": torch.Tensor.backward, "update": optimizer.step},
        reset=undo_step,
        output=output,
    )


def _is_first_step(parameter: nn.Parameter) -> bool:
    """Return True only the first time for each parameter, since workloads may share a model."""
    is_first = parameter not in _trained
    _trained[parameter] = None
    return is_first


@contextlib.contextmanager
def _batch_norm_limit() -> Iterator[None]:
    """Turn batch norm's error about a single value per channel into Unsupported."""
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise Unsupported(
            "Batch norm can't train on one value per channel. Use a larger batch."
        ) from None
