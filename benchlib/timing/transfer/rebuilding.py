"""Makes anew what pickle alone can't carry. `transfer/reducers.py` takes those objects apart."""

import contextvars
import functools
import io
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils import parametrize


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def tensor_of_newer_dtype(storage: torch.UntypedStorage, *rest: Any) -> torch.Tensor:
    """For float8 or uint16, torch pickles an untyped storage, and expects a typed one back."""
    return torch._utils._rebuild_tensor_v3(typed_storage(storage, torch.uint8), *rest)


def empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)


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


def fill_tensor(tensor: torch.Tensor, state: tuple[Any, Any, list[Any], list[Any]]) -> None:
    own_state, gradient, hooks, hooks_after_accumulating = state
    if own_state is not None:  # a subclass may have one
        tensor.__setstate__(own_state)
    if gradient is not None:
        tensor.grad = gradient
    for hook in hooks:
        tensor.register_hook(hook)
    for hook in hooks_after_accumulating:
        tensor.register_post_accumulate_grad_hook(hook)


def mkldnn_tensor(dense: torch.Tensor) -> torch.Tensor:
    return dense.to_mkldnn()


def script_module(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))


def replace_tensor(model: Any, path: str, tensor: torch.Tensor) -> None:
    *layers, name = path.split(".")
    setattr(functools.reduce(getattr, layers, model), name, tensor)


def parametrized_module(kind: type[torch.nn.Module]) -> torch.nn.Module:
    module = kind.__new__(kind)
    parametrize._inject_new_class(module)
    return module


def fill_parametrized_module(module: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    attributes, parametrizations = state
    vars(module).update(attributes)
    for name in parametrizations:
        parametrize._inject_property(module, name)


def fill_compiled_module(module: Any, state: tuple[Any, Callable[..., Any]]) -> None:
    module.__setstate__(state[0])
    module._compiled_call_impl = state[1]


@dataclass(frozen=True)
class NodeName:
    """Stands for a node of a graph, among the arguments of a later one."""

    name: str


def empty(kind: Any) -> Any:
    return kind.__new__(kind)


def fill_graph_module(module: Any, state: tuple[dict[str, Any], list[Any], Any]) -> None:
    attributes, nodes, code_generator = state
    vars(module).update(attributes)
    graph = torch.fx.Graph()
    made: dict[str, torch.fx.Node] = {}

    def resolved(argument: Any) -> Any:
        return made[argument.name] if isinstance(argument, NodeName) else argument

    for kind, target, arguments, keywords, name, annotation in nodes:
        arguments, keywords = torch.fx.node.map_aggregate((arguments, keywords), resolved)
        made[name] = graph.create_node(kind, target, arguments, keywords, name, annotation)
    graph.set_codegen(code_generator)
    module.graph = graph


def optimizer(kind: Any) -> Any:
    """A scheduler's wrapper refers to the class's `step`, which must by then run the hooks."""
    made = empty(kind)
    made._patch_step_function()
    return made


class _HoldingReference(weakref.ref[Any]):
    """It keeps its target alive, whose owner may have stayed in the caller."""

    target: Any


def weak_reference(target: Any) -> Any:
    if target is None:
        return weakref.ref(set())  # a dead one
    reference = _HoldingReference(target)
    reference.target = target
    return reference


def context_variable(name: str, options: dict[str, Any], *values: Any) -> Any:
    variable: Any = contextvars.ContextVar(name, **options)
    for value in values:
        variable.set(value)
    return variable


def cached_function(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)
