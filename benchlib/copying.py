"""Copies models, including those that `copy.deepcopy` refuses."""

import copy
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Value = TypeVar("Value")


class _DetachResults(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(value: Value, replacements: dict[int, Any] | None = None) -> Value:
    """Return a deep copy in which tensors that autograd has computed are detached.

    `copy.deepcopy` refuses such tensors, and `weight_norm` keeps one. `replacements` maps an
    object's id to the value to use instead of a copy.
    """
    with _DetachResults():
        return copy.deepcopy(value, replacements)
