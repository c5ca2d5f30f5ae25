"""Finds what the caller has added to torch or loaded from a file, and a new process lacks."""

import gc
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Collection, Iterable
from importlib.machinery import ExtensionFileLoader
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef

from benchlib.timing.machine.libraries import is_users_file
from benchlib.timing.transfer import load_extensions
from benchlib.timing.transfer.reducers import Call, Reduced

# Every process has the operators of these.
_BUILT_IN_NAMESPACES = {"aten", "prim", "prims", "quantized", "mkldnn", "mkl", "onednn", "profiler"}


def reduce_custom_operator(operator: CustomOpDef, is_imported: Callable[[Any], bool]) -> Reduced:
    """One made by `torch.library.custom_op` is imported with its module, or else defined again."""
    if is_imported(operator._init_fn):
        return load_extensions.imported_operator, (
            _module_of(operator._init_fn),
            operator._qualname,
        )
    definition = load_extensions.OperatorDefinition(
        name=operator._qualname,
        schema=operator._schema,
        tags=getattr(operator, "_tags", ()),
        kernels={device: _kernel_in(fn) for device, fn in operator._backend_fns.items()},
        fake=operator._abstract_fn,
        backward=operator._backward_fn,
        setup_context=operator._setup_context_fn,
        vmap=getattr(operator, "_vmap_fn", None),
        dispatch_rules=getattr(operator, "_torch_dispatch_fns", {}),
        autocast={
            "cpu": getattr(operator, "_autocast_cpu_dtype", None),  # as an older torch has it
            "cuda": getattr(operator, "_autocast_cuda_dtype", None),
            **getattr(operator, "_autocast_dtype", {}),
        },
    )
    return load_extensions.defined_operator, (definition,)


def _module_of(function: Any) -> types.ModuleType:
    return sys.modules[function.__module__]


def _kernel_in(wrapper: Any) -> Any:
    """The user's function, without the wrappers that torch has put around it."""
    while "register_kernel" in wrapper.__qualname__:
        inner = getattr(wrapper, "__wrapped__", None)
        wrapper = inner or inspect.getclosurevars(wrapper).nonlocals["fn"]
    return wrapper


def reduce_operator(operator: Any) -> Reduced:
    """Such as `torch.ops.aten.relu.default`."""
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return pkgutil.resolve_name, (f"torch:ops.higher_order.{operator.name()}",)
    definition = OPDEFS.get("::".join(str(operator).split(".")[:2]))
    return load_extensions.operator, (str(operator), definition)


def providers_of_operators(names: Collection[str]) -> list[Any]:
    """Values whose unpickling registers the namespaces of `torch.ops` among those names."""
    if not names:
        return []
    registered = {name.partition("::")[0] for name in torch._C._dispatch_get_all_op_names()}
    providers: list[Any] = []
    for namespace in sorted(registered.intersection(names) - _BUILT_IN_NAMESPACES):
        custom = [op for op in OPDEFS.values() if op._namespace == namespace and op._name in names]
        if namespace in sys.modules:  # such as torchvision
            providers += [sys.modules[namespace], *custom]
        else:
            # torch does not tell which compiled file has registered a namespace.
            providers += custom or _users_compiled_code()
    return providers


def _users_compiled_code() -> list[Any]:
    libraries = sorted(filter(is_users_file, torch.ops.loaded_libraries))
    loads = [Call(load_extensions.load_library, file) for file in libraries]
    return [*loads, *_users_compiled_modules()]


def _users_compiled_modules() -> list[types.ModuleType]:
    """`torch.utils.cpp_extension` keeps its modules out of `sys.modules`, and has no list."""
    modules = [value for value in gc.get_objects() if type(value) is types.ModuleType]
    return [module for module in modules if is_compiled(module) and is_users_file(_file(module))]


def is_compiled(module: types.ModuleType) -> bool:
    return isinstance(vars(module).get("__loader__"), ExtensionFileLoader)


def _file(module: types.ModuleType) -> str:
    return vars(module).get("__file__") or ""


def files_off_the_path(names: Iterable[str]) -> dict[str, str]:
    """The files of those modules that the caller has loaded, and that `import` would not find."""
    tops = {name.partition(".")[0] for name in names} - {"__main__"}
    lost = {top for top in tops if not any(f.find_spec(top, None) for f in sys.meta_path)}
    modules = {name: sys.modules[name] for name in lost & sys.modules.keys()}
    if lost - modules.keys():
        modules |= {m.__name__: m for m in _users_compiled_modules() if m.__name__ in lost}
    return {name: _file(module) for name, module in modules.items() if _file(module)}
