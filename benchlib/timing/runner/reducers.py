"""Takes apart the common objects that pickle refuses, or would change.

Each function returns what `__reduce__` would, or None if the value is not of its kind.
"""

import functools
import io
import pkgutil
import sys
import threading
from typing import Any

import torch
from torch.nn.utils import parametrize

from benchlib.timing.worker import rebuilding

Reduced = tuple[Any, ...] | None

_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
_NEW_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def reduce_object(value: Any) -> Reduced:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    return _torch_object(value) or _python_object(value)


def _tensor(tensor: torch.Tensor) -> Reduced:
    if type(tensor) is torch.Tensor and tensor.is_mkldnn:
        return rebuilding.mkldnn_tensor, (tensor.to_dense(),)
    if type(tensor) is torch.Tensor and not tensor.is_leaf and tensor.layout == torch.strided:
        return rebuilding.with_lost_history, (tensor.detach(),)
    if tensor.is_leaf and tensor.grad is not None:
        rebuild, arguments, *rest = tensor.__reduce_ex__(4)
        return rebuilding.with_gradient, (rebuild, arguments, tensor.grad), *rest
    return None


def _torch_object(value: Any) -> Reduced:
    if isinstance(value, torch.jit.ScriptModule):
        torch.jit.save(value, saved := io.BytesIO())
        return rebuilding.script_module, (saved.getvalue(),)
    if isinstance(value, torch.jit.ScriptFunction):
        return rebuilding.script_module, (value.save_to_buffer({}),)
    if isinstance(value, torch.ScriptMethod):
        return getattr, (torch.jit._recursive.wrap_cpp_module(value.owner), value.name)
    if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
        kind = parametrize.type_before_parametrizations(value)
        state = vars(value), list(value.get_submodule("parametrizations")._modules)
        fill = rebuilding.fill_parametrized_module
        return rebuilding.parametrized_module, (kind,), state, None, None, fill
    if isinstance(value, torch.utils.data.DataLoader) and value._iterator is not None:
        # Its persistent worker processes stay here, and the copy starts its own.
        return object.__new__, (type(value),), vars(value) | {"_iterator": None}
    if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return pkgutil.resolve_name, (f"torch:ops.{value}",)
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
    if value is sys.stdout or value is sys.stderr:
        return pkgutil.resolve_name, ("sys:stdout" if value is sys.stdout else "sys:stderr",)
    return None


def reduce_misnamed_class(kind: type) -> Reduced:
    """A compiled class, such as SDPBackend, whose module has it under another name."""
    members = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if members.get(kind.__qualname__) is kind or kind.__module__ == "__main__":
        return None
    name = next((name for name, member in members.items() if member is kind), None)
    return (pkgutil.resolve_name, (f"{kind.__module__}:{name}",)) if name else None
