"""Looks for two slips with modules: inference in train mode, and a method that is not compiled."""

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
    """The name of a kind of layer that `eval()` would change, if no gradient was ever computed.

    It is empty if some such layer is in eval mode, since the workload may not use them all.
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
    """For a workload that has compiled nothing here. `values` are all that it reaches.

    `torch.compile(model)` passes any method but `forward` on to the eager model.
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
    methods, pass_on = [], wrapper.__getattr__

    def noting_methods(module: Any, name: str) -> Any:
        if inspect.ismethod(found := pass_on(module, name)):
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
