"""Detects two mistakes with modules: inference in train mode, and calling an uncompiled method."""

import cProfile
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from benchlib.errors import Unsupported
from benchlib.replacing import replaced

_COMPILER = "torch._dynamo.eval_frame"


def layer_in_train_mode(values: Sequence[Any]) -> str:
    """Return the class name of a layer that seems to run inference in train mode, or "".

    Only layers that `eval()` would change count, and only if no parameter has a gradient. If any
    such layer is in eval mode, nothing is reported, because the workload may not use the others.
    """
    modules = [value for value in values if issubclass(type(value), nn.Module)]
    parameters = [value for value in values if issubclass(type(value), nn.Parameter)]
    layers = list(filter(_depends_on_mode, modules))
    is_trained = any(parameter.grad is not None for parameter in parameters)
    if not (layers and parameters) or is_trained or not all(layer.training for layer in layers):
        return ""
    return type(layers[0]).__name__


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats


def require_compiled_method(call: Callable[[], Any], values: Sequence[Any]) -> None:
    """Raise Unsupported if the call uses a compiled model only through its eager methods.

    `torch.compile(model)` passes any method but `forward` on to the eager model. This check is for
    a workload that has compiled nothing in this process. `values` are all the objects that it
    reaches.
    """
    if (compiler := sys.modules.get(_COMPILER)) is None:
        return
    wrapper = compiler.OptimizedModule
    may_compile = (
        "compile" in value.__code__.co_names
        if type(value) is types.FunctionType
        else issubclass(type(value), wrapper)
        for value in values
    )
    if not any(may_compile):
        return
    methods: list[str] = []
    original_getattr = wrapper.__getattr__

    def noting_methods(module: Any, name: str) -> Any:
        found = original_getattr(module, name)
        if inspect.ismethod(found):
            methods.append(name)
        return found

    with replaced(wrapper, "__getattr__", noting_methods), cProfile.Profile() as profile:
        call()
    entered = (entry.code for entry in profile.getstats() if not isinstance(entry.code, str))
    if methods and not any(
        code.co_filename == compiler.__file__ and code.co_name in ("compile_wrapper", "_fn")
        for code in entered
    ):
        raise Unsupported(nothing_compiled(methods[0]))


def nothing_compiled(method: str) -> str:
    return (
        f"Nothing was compiled: torch.compile(model) leaves `{method}` eager. Compile that method, "
        "or set `model.forward = torch.compile(model.forward)`."
    )
