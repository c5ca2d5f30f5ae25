"""Reads the gradients and the weights of one case, for the check."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from benchlib.calls.backward import BackwardStopwatch
from benchlib.calls.prepared import PreparedCase
from benchlib.checks import gradient_noise
from benchlib.checks.gradients import Gradient, Identity
from benchlib.checks.snapshots import copy_numbers
from benchlib.values.contents import is_dense
from benchlib.values.leaves import leaves
from benchlib.values.named_tensors import NamedTensor, describe_unnamed


class GradientCopier:
    def __init__(self, case: PreparedCase) -> None:
        self._case = case
        self._has_random_upstream = isinstance(case.watch, BackwardStopwatch)
        # A user who gives `output` or a check function has chosen what to compare.
        is_users_choice = case.workload.output is not None or case.own_check is not None
        self.are_checked = self._has_random_upstream or not is_users_choice

    def copy(self, output: Any) -> list[Gradient]:
        """Return copies of the gradients that the last call has written.

        The list also has an empty `Gradient` for each other tensor that could have had one. If the
        call has written no gradient, the list is empty.
        """
        case = self._case
        if not (case.written and self.are_checked):
            return []
        found: dict[int, Gradient] = {}
        for each in case.argument_tensors(case.draw):
            found.setdefault(id(each.tensor), Gradient(Identity.of(each)))
        written = {id(each.tensor) for each in case.written}
        for each in case.held_tensors:
            if id(each.tensor) in written or _is_weight(each.tensor):
                found.setdefault(id(each.tensor), Gradient(Identity.of(each)))

        upstream_values = sum(leaf.numel() for _, leaf in leaves(output) if torch.is_tensor(leaf))
        for tensor, gradient, was_changed in case.written:
            name = describe_unnamed(tensor)
            entry = found.get(id(tensor)) or Gradient(Identity.of(NamedTensor(tensor, name, name)))
            entry.is_written = True
            entry.was_changed = was_changed
            entry.values = None if gradient is None else copy_numbers(gradient)
            if self._has_random_upstream and is_dense(tensor) and tensor.numel() <= upstream_values:
                entry.point = tensor.detach()
            found[id(tensor)] = entry
        for position, entry in enumerate(found.values()):
            entry.position = position
        return list(found.values())

    def weights(self) -> list[Identity]:
        held = self._case.held_tensors
        return [Identity.of(each) for each in held if isinstance(each.tensor, torch.nn.Parameter)]

    @contextlib.contextmanager
    def slightly_moved(self, step: float) -> Iterator[None]:
        """Perturb the weights and the first input by about a rounding error, within the block."""
        case, feed = self._case, self._case.feed
        tensors = [each.tensor for each in case.held_tensors if _is_weight(each.tensor)]
        draw = feed.get(feed.first) if feed else None
        tensors += [each.tensor for each in case.argument_tensors(draw)]
        tensors += getattr(case.workload, "differentiated", ())
        finds_changes = case.finds_changes
        case.finds_changes = False
        try:
            with gradient_noise.slightly_moved(tensors, step):
                yield
        finally:
            case.finds_changes = finds_changes


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
