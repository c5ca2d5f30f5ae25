"""Prepares the user's tensors for a backward pass, and restores them afterwards."""

import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchlib.calls.draws import Draw
from benchlib.calls.gradient_watch import WrittenGradient
from benchlib.errors import InputError
from benchlib.values.named_tensors import tensors_in


class LentTensors:
    """Sets `requires_grad` and clears `.grad` on some tensors, until `close` restores both."""

    def __init__(self, held: list[torch.Tensor], draws: list[Draw | None]) -> None:
        self._held = held
        self._arguments = {
            draw: [tensor for _, tensor in tensors_in(draw.values)] for draw in set(draws) if draw
        }
        # By id: each tensor, and the leaf that gets its gradient, which may be the tensor itself.
        self._leaves: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        # By id: each leaf, with the `requires_grad` and `.grad` to restore.
        self._states: dict[int, tuple[torch.Tensor, bool, torch.Tensor | None]] = {}
        tensors = list(itertools.chain(*self._arguments.values(), held))
        if any(tensor.is_inference() for tensor in tensors):
            raise InputError(
                "backward=True can't use an input that was created under torch.inference_mode(). "
                "Pass a clone of it."
            )
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: torch.Tensor) -> bool:
        """Prepare a tensor, and return whether it is new. A non-leaf gets a detached stand-in."""
        if id(tensor) in self._leaves or id(tensor) in self._states:
            return False
        leaf = tensor if tensor.is_leaf else tensor.detach()
        self._leaves[id(tensor)] = tensor, leaf
        self._states[id(leaf)] = leaf, leaf.requires_grad, leaf.grad
        leaf.requires_grad_()
        leaf.grad = None
        return True

    def leaves_of(self, draw: Draw | None) -> list[torch.Tensor]:
        """Return the leaf tensors that get gradients from a call on this input."""
        return [*self._held, *map(self._stand_in, self._arguments[draw])] if draw else self._held

    def arguments_of(self, draw: Draw, as_copies: bool) -> list[Any]:
        """Return the values to call with. With `as_copies`, the call may change them in place."""
        if not as_copies and all(tensor.is_leaf for tensor in self._arguments[draw]):
            return draw.values

        def swapped(tensor: torch.Tensor) -> torch.Tensor:
            leaf = self._stand_in(tensor)
            return leaf.clone() if as_copies and leaf.requires_grad else leaf

        return list(tree_map_only(torch.Tensor, swapped, draw.values))

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._leaves[id(tensor)][1] if id(tensor) in self._leaves else tensor

    def written(self) -> list[WrittenGradient]:
        gradients = (WrittenGradient(tensor, leaf.grad) for tensor, leaf in self._leaves.values())
        return [each for each in gradients if each.gradient is not None]

    def close(self) -> None:
        for leaf, requires_grad, gradient in self._states.values():
            leaf.requires_grad_(requires_grad)
            leaf.grad = gradient
