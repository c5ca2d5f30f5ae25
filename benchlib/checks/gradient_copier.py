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
        # With `output` or a check of their own, users have said what is to be compared.
        is_users_choice = case.workload.output is not None or case.own_check is not None
        self.are_checked = self._has_random_upstream or not is_users_choice

    def copy(self, output: Any) -> list[Gradient]:
        """Right after a call: its gradients, and an empty one for each tensor that could have one.

        If the call has written none, the list is empty.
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
            own = found.get(id(tensor)) or Gradient(Identity.of(NamedTensor(tensor, name, name)))
            own.is_written, own.was_changed = True, was_changed
            own.values = None if gradient is None else copy_numbers(gradient)
            if self._has_random_upstream and is_dense(tensor) and tensor.numel() <= upstream_values:
                own.point = tensor.detach()
            found[id(tensor)] = own
        return list(found.values())

    def weights(self) -> list[Identity]:
        held = self._case.held_tensors
        return [Identity.of(each) for each in held if isinstance(each.tensor, torch.nn.Parameter)]

    @contextlib.contextmanager
    def slightly_moved(self, step: float) -> Iterator[None]:
        """Within this block, the weights and the first input are off by about a rounding error."""
        case, feed = self._case, self._case.feed
        tensors = [each.tensor for each in case.held_tensors if _is_weight(each.tensor)]
        draw = feed.get(feed.first) if feed else None
        tensors += [each.tensor for each in case.argument_tensors(draw)]
        tensors += getattr(case.workload, "differentiated", ())
        finds_changes, case.finds_changes = case.finds_changes, False
        try:
            with gradient_noise.slightly_moved(tensors, step):
                yield
        finally:
            case.finds_changes = finds_changes


def _is_weight(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
