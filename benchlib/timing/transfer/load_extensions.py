"""Gives a worker the operators and modules that `find_extensions.py` has found in the caller."""

import importlib.util
import pkgutil
import types
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

import torch

Function = Callable[..., Any]


class OperatorDefinition(NamedTuple):
    name: str  # such as "mine::twice"
    schema: str
    tags: Sequence[Any]
    kernels: Mapping[str | None, Function]  # by the type of device
    fake: Function | None
    backward: Function | None
    setup_context: Function | None
    vmap: Function | None
    dispatch_rules: Mapping[type, Function]
    autocast: Mapping[str, torch.dtype | None]


def defined_operator(definition: OperatorDefinition) -> Any:
    """Variants in one process share it, since a second definition would break the first."""
    (device, kernel), *other_kernels = definition.kernels.items()
    # One with other code is from an imported module, whose operator the caller has replaced.
    known = torch._library.custom_ops.OPDEFS.get(definition.name)
    if known and _code(known._init_fn) == _code(kernel):
        return known
    arguments = torch._C.parse_schema(definition.name + definition.schema).arguments
    operator = torch.library.custom_op(
        definition.name,
        kernel,
        mutates_args=[a.name for a in arguments if a.alias_info and a.alias_info.is_write],
        device_types=device,
        schema=definition.schema,
        **({"tags": definition.tags} if definition.tags else {}),
    )
    for device, kernel in other_kernels:
        operator.register_kernel(device, kernel)
    if definition.fake:
        operator.register_fake(definition.fake)
    if definition.backward:
        operator.register_autograd(definition.backward, setup_context=definition.setup_context)
    if definition.vmap:
        operator.register_vmap(definition.vmap)
    for kind, rule in definition.dispatch_rules.items():
        operator.register_torch_dispatch(kind, rule)
    for device, dtype in definition.autocast.items():
        if dtype:
            operator.register_autocast(device, dtype)
    return operator


def _code(function: Function) -> types.CodeType | None:
    return getattr(function, "__code__", None)


def imported_operator(_module: types.ModuleType, name: str) -> Any:
    """Unpickling the module has defined it."""
    return torch._library.custom_ops.OPDEFS[name]


def operator(path: str, _definition: Any) -> Any:
    """Unpickling the definition, if it needs one, has registered it."""
    return pkgutil.resolve_name(f"torch:ops.{path}")


def load_library(file: str) -> None:
    torch.ops.load_library(file)


class FileFinder:
    """The last entry of `sys.meta_path`, for modules that the caller has loaded from a file."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._files = files

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        file = self._files.get(name)
        return importlib.util.spec_from_file_location(name, file) if file else None
