"""Takes apart the common objects that pickle refuses, or would change.

Each function returns what `__reduce__` would, or None if the value is not of its kind.
"""

import contextlib
import contextvars
import functools
import io
import pkgutil
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

from benchlib.timing.transfer import rebuilding

Reduced = tuple[Any, ...] | None

_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_NEW_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_WEAK_REFERENCES = (weakref.ref, weakref.KeyedRef, weakref.WeakMethod)


class Call:
    """It unpickles as the result of that call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def reduce_object(value: Any) -> Reduced:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, torch.nn.Module):
        return _model(value)
    return _torch_object(value) or _python_object(value)


def _tensor(tensor: torch.Tensor) -> Reduced:
    """torch leaves out gradients and hooks, without which a training step does other work."""
    gradient = tensor.grad if tensor.is_leaf else None
    hooks = [
        list((each or {}).values())
        for each in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    ]
    special = _special_tensor(tensor)
    if gradient is None and not any(hooks):
        return special
    reduced: Any = special or tensor.__reduce_ex__(4)
    own_state = reduced[2] if len(reduced) > 2 else None
    return *reduced[:2], (own_state, gradient, *hooks), None, None, rebuilding.fill_tensor


def _special_tensor(tensor: torch.Tensor) -> Reduced:
    if type(tensor) is torch.Tensor and tensor.is_mkldnn:
        return rebuilding.mkldnn_tensor, (tensor.to_dense(),)
    if type(tensor) is torch.Tensor and not tensor.is_leaf and tensor.layout == torch.strided:
        return rebuilding.with_lost_history, (tensor.detach(),)
    return None


def _model(model: torch.nn.Module) -> Reduced:
    if isinstance(model, torch.jit.ScriptModule):
        torch.jit.save(model, saved := io.BytesIO())
        return rebuilding.script_module, (saved.getvalue(),)
    if isinstance(model, torch.fx.GraphModule):
        return _graph_module(model)
    if parametrize.is_parametrized(model):
        kind = parametrize.type_before_parametrizations(model)
        state = vars(model), list(model.get_submodule("parametrizations")._modules)
        fill = rebuilding.fill_parametrized_module
        return rebuilding.parametrized_module, (kind,), state, None, None, fill
    if compiled := vars(model).get("_compiled_call_impl"):
        # torch leaves out what `model.compile()` has made, so the copy would run uncompiled.
        reduced: Any = model.__reduce_ex__(4)
        return *reduced[:2], (reduced[2], compiled), None, None, rebuilding.fill_compiled_module
    return None


def _graph_module(model: torch.fx.GraphModule) -> Reduced:
    """torch would trace its code again, which loses hooks and fails for an exported model."""
    # Each instance has a class of its own, which holds its `forward`.
    kind = next(k for k in type(model).__mro__ if not k.__qualname__.endswith("GraphModuleImpl"))
    nodes = [
        (node.op, node.target, _by_name(node.args), _by_name(node.kwargs), node.name, node.type)
        for node in model.graph.nodes
    ]
    # These two hold the tracer's fake tensors.
    attributes: dict[str, Any] = vars(model) | {"_graph": None, "meta": {}}
    state = attributes, nodes, model.graph._codegen
    return rebuilding.empty, (kind,), state, None, None, rebuilding.fill_graph_module


def _by_name(arguments: Any) -> Any:
    def name(node: torch.fx.Node) -> Any:
        return rebuilding.NodeName(node.name)

    return torch.fx.map_arg(arguments, name)


def _torch_object(value: Any) -> Reduced:
    if isinstance(value, torch.jit.ScriptFunction):
        return rebuilding.script_module, (value.save_to_buffer({}),)
    if isinstance(value, torch.ScriptMethod):
        return getattr, (torch.jit._recursive.wrap_cpp_module(value.owner), value.name)
    if isinstance(value, torch.export.ExportedProgram):
        torch.export.save(value, saved := io.BytesIO())
        return torch.export.load, (Call(io.BytesIO, saved.getvalue()),)
    if getattr(type(value), "__getstate__", None) is torch.optim.Optimizer.__getstate__:
        # That leaves out hooks, and a subclass's own attributes.
        return rebuilding.optimizer, (type(value),), vars(value)
    if isinstance(value, torch.utils.data.DataLoader) and value._iterator is not None:
        # Its persistent worker processes stay here, and the copy starts its own.
        return object.__new__, (type(value),), vars(value) | {"_iterator": None}
    if type(value).__name__ == "JITFunction":
        # A Triton kernel holds a lock and compiled code, so the worker makes it again.
        options = {name: vars(value)[name] for name in _TRITON_OPTIONS if name in vars(value)}
        kernel: Any = type(value)
        return functools.partial(kernel, **options), (value.fn,)
    return None


def _python_object(value: Any) -> Reduced:
    if new_lock := _NEW_LOCKS.get(type(value)):
        return new_lock, ()
    if type(value) is threading.local:
        return threading.local, (), dict(vars(value))
    if type(value) in _WEAK_REFERENCES:
        return rebuilding.weak_reference, (value(),)
    if type(value) is contextvars.ContextVar:
        return _context_variable(value)
    if value is sys.stdout or value is sys.stderr:
        return pkgutil.resolve_name, ("sys:stdout" if value is sys.stdout else "sys:stderr",)
    return None


def _context_variable(variable: contextvars.ContextVar[Any]) -> Reduced:
    options, context = {}, contextvars.copy_context()
    with contextlib.suppress(LookupError):
        options["default"] = contextvars.Context().run(variable.get)
    values = [context[variable]] if variable in context else []
    return rebuilding.context_variable, (variable.name, options, *values)


def reduce_misnamed_class(kind: type) -> Reduced:
    """A compiled class, such as SDPBackend, whose module has it under another name."""
    members = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if members.get(kind.__qualname__) is kind or kind.__module__ == "__main__":
        return None
    name = next((name for name, member in members.items() if member is kind), None)
    return (pkgutil.resolve_name, (f"{kind.__module__}:{name}",)) if name else None
