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
# Every call of a compiled function goes through one of these, depending on the version of torch.
_ENTRY_POINTS = ("compile_wrapper", "_fn")


def layer_in_train_mode(values: Sequence[Any]) -> str:
    """Return the class name of a layer that seems to run inference in train mode, or "".

    This looks at dropout and batch norm layers, and assumes inference if no parameter has a
    gradient. If one layer is in eval mode, it returns "", as the workload may not use the others.
    """
    modules = [value for value in values if issubclass(type(value), nn.Module)]
    parameters = [value for value in values if issubclass(type(value), nn.Parameter)]
    layers = list(filter(_depends_on_mode, modules))
    is_trained = any(parameter.grad is not None for parameter in parameters)
    if layers and parameters and not is_trained and all(layer.training for layer in layers):
        return type(layers[0]).__name__
    return ""


def _depends_on_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats


def require_compiled_method(call: Callable[[], Any], values: Sequence[Any]) -> None:
    """Raise Unsupported if the call uses a compiled model only through its eager methods.

    `torch.compile(model)` compiles only `forward`, and other methods run on the eager model. Use
    this check if the workload has compiled nothing. `values` are all objects that it can reach.
    """
    if (compiler := sys.modules.get(_COMPILER)) is None or _is_profiler_running():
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
    eager_methods: list[str] = []
    original_getattr = wrapper.__getattr__

    def recording_getattr(module: Any, name: str) -> Any:
        found = original_getattr(module, name)
        if inspect.ismethod(found):
            eager_methods.append(name)
        return found

    # The profiler is used only to list the functions that run. It gives built-in ones as strings.
    with replaced(wrapper, "__getattr__", recording_getattr), cProfile.Profile() as profile:
        call()
    called = (entry.code for entry in profile.getstats() if not isinstance(entry.code, str))
    ran_compiled_code = any(
        code.co_filename == compiler.__file__ and code.co_name in _ENTRY_POINTS for code in called
    )
    if eager_methods and not ran_compiled_code:
        raise Unsupported(nothing_compiled(eager_methods[0]))


def _is_profiler_running() -> bool:
    """Return whether the user runs a profiler. Python allows only one at a time."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.PROFILER_ID):
        return True
    return sys.getprofile() is not None


def nothing_compiled(method: str) -> str:
    return (
        f"Nothing was compiled: torch.compile(model) leaves `{method}` eager. Compile that method, "
        "or set `model.forward = torch.compile(model.forward)`."
    )
