"""One training step, on a copy of the user's model and optimizer."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from benchlib.copying import deep_copy

# A function that takes the model, its example inputs and the optimizer, and returns them by name.
ApplyChange = Callable[..., Mapping[str, Any]]


def as_plain(batch: Any) -> Any:
    """Convert a dict-like batch, such as a tokenizer's, to a dict that torch can traverse."""
    return dict(batch) if hasattr(batch, "keys") else batch


class Step:
    """Call it with a batch, which is a dict or a sequence of the model's inputs and the target."""

    def __init__(
        self, parts: Mapping[str, Any], first_batch: Any, device: str, change: ApplyChange
    ) -> None:
        model, optimizer, loss = deep_copy([parts["model"], parts["optimizer"], parts["loss"]])
        self._device, self._first_batch = device, first_batch
        self._weights = list(model.to(device).train().parameters())
        self._loss = loss.to(device) if isinstance(loss, nn.Module) else loss
        batch = self.on_device(first_batch)
        example = batch if isinstance(batch, dict) else tuple(batch[:-1])
        changed = change(model, example, optimizer=optimizer)
        self.model, self.optimizer = changed["model"], changed["optimizer"]

    def __call__(self, batch: Any) -> torch.Tensor:
        loss = self.forward(batch)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def on_device(self, batch: Any) -> Any:
        def move(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, non_blocking=True)

        return tree_map_only(torch.Tensor, move, as_plain(batch))

    def forward(self, batch: Any) -> torch.Tensor:
        self.optimizer.zero_grad()
        batch = self.on_device(batch)
        if isinstance(batch, dict):
            return self._loss(self.model(**batch), batch)
        return self._loss(self.model(*batch[:-1]), batch[-1])

    def phases(self) -> dict[str, Callable[..., Any]]:
        """Return the phases of a step on the first batch, for a `Workload`."""
        return {
            "forward": lambda: self.forward(self._first_batch),
            "backward": torch.Tensor.backward,
            "update": self.optimizer.step,
        }

    def first_result(self, seed: int) -> list[Any]:
        """Take one step, and return its loss, each gradient's norm, and the update's norm."""
        before = [weight.detach().clone() for weight in self._weights]
        torch.manual_seed(seed)
        loss = self(self._first_batch)
        gradients = [w.grad.to_dense().norm() for w in self._weights if w.grad is not None]
        updates = [(w.detach() - old).norm() for w, old in zip(self._weights, before, strict=True)]
        return [loss.tolist(), torch.stack(gradients).tolist(), torch.stack(updates).norm().item()]
