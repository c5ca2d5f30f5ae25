"""Makes anew what pickle alone can't carry. `runner/reducers.py` takes those objects apart."""

import functools
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def array(memory: Any, layout: tuple[Any, ...], is_writable: bool) -> Any:
    shape, dtype, offset, strides = layout
    result: Any = np.ndarray(shape, dtype, memory, offset, strides)
    result.flags.writeable = is_writable
    return result


class LostHistory(torch.autograd.Function):
    """Stands for an autograd graph that has stayed in the caller."""

    was_reached = False  # by a backward pass in this process, which then ended too early

    @staticmethod
    def forward(context: Any, tensor: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(context: Any, *_: Any) -> tuple[None, None]:
        LostHistory.was_reached = True
        return None, None


def with_lost_history(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_inference():
        return tensor
    with torch.enable_grad():
        return LostHistory.apply(tensor, torch.empty(0, device="cpu", requires_grad=True))


def with_gradient(
    rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...], gradient: torch.Tensor
) -> torch.Tensor:
    """Without its gradients, an optimizer's step would do nothing."""
    tensor = rebuild(*arguments)
    tensor.grad = gradient
    return tensor


def mkldnn_tensor(dense: torch.Tensor) -> torch.Tensor:
    return dense.to_mkldnn()


def script_module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


def parametrized_module(kind: type[torch.nn.Module]) -> torch.nn.Module:
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    return module


def fill_parametrized_module(module: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    attributes, parametrizations = state
    vars(module).update(attributes)
    for name in parametrizations:
        parametrize._inject_property(module, name)


def cached_function(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
