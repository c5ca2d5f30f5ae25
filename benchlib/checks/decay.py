"""Detects data that decays: repeated calls turn it into NaN, inf, denormals or zeros.

Arithmetic on such special values runs at another speed.
"""

import functools
import math
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchlib.results.records import Decay
from benchlib.spec.workload import Workload
from benchlib.values.leaves import leaves

# Decay affects a whole array, so this many of its values are enough to show it.
_SAMPLED_VALUES = 2048
# A large model has thousands of arrays, and the check must stay cheap.
_MAX_ARRAYS = 64
# This depth is enough to get from a function to its model, and then to the model's weights.
_MAX_DEPTH = 3
# Ordinary data may hold a few denormals, and only a larger share slows it down.
_DENORMAL_SHARE = 0.01

SpecialValues = dict[str, set[str]]  # by an array's name: "NaN", "inf", "denormals" or "zeros"


def _reachable(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the arrays that a value refers to, with their names.

    The output is not enough, because an in-place workload may return none of its arrays.
    """
    if isinstance(value, torch.Tensor | np.ndarray):
        yield name, value
    elif depth:
        for key, item in _named_parts(value, name):
            yield from _reachable(item, key, depth - 1)


def _named_parts(value: Any, name: str) -> list[tuple[str, Any]]:
    inner: list[tuple[str, Any]] = []
    if isinstance(value, torch.nn.Module):
        inner = [(f"{name}.{key}", parameter) for key, parameter in value.named_parameters()]
    elif isinstance(value, functools.partial):
        inner = [(name, value.func), *((f"input {i}", arg) for i, arg in enumerate(value.args))]
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        inner = [(key, value.__globals__.get(key)) for key in code.co_names]
        for key, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            try:
                inner.append((key, cell.cell_contents))
            except ValueError:  # not assigned yet
                continue
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        inner = [(name, value.__self__)]
    elif isinstance(value, list | tuple):
        inner = [(f"{name}[{i}]", item) for i, item in enumerate(value[:_MAX_ARRAYS])]
    elif isinstance(value, dict):
        inner = [(f"{name}[{key!r}]", value[key]) for key in list(value)[:_MAX_ARRAYS]]
    elif not isinstance(value, types.ModuleType | type):
        inner = [(f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
    return inner


def _special_values(array: Any) -> set[str]:
    if isinstance(array, torch.Tensor):
        plain = type(array) in (torch.Tensor, torch.nn.Parameter) and not array.is_nested
        if not (plain and array.layout == torch.strided and array.is_floating_point()):
            return set()
        tiny = torch.finfo(array.dtype).tiny
    elif type(array) is np.ndarray and array.dtype.kind == "f":
        tiny = float(np.finfo(array.dtype).tiny)
    else:
        return set()
    if 0 in array.shape or getattr(array, "is_meta", False):
        return set()
    # Slicing first keeps the copy small. Freeing a large block would change the allocator's state.
    long_axes = max(1, sum(size > 1 for size in array.shape))
    per_axis = max(2, int(_SAMPLED_VALUES ** (1 / long_axes)))
    sample: Any = array[
        tuple(slice(None, None, math.ceil(size / per_axis)) for size in array.shape)
    ]
    if torch.is_tensor(sample):
        sample = sample.detach().to("cpu", torch.float64, copy=True).numpy()
    sizes = np.abs(sample)
    present_by_kind = {
        "NaN": np.isnan(sizes).any(),
        "inf": np.isinf(sizes).any(),
        "denormals": ((sizes > 0) & (sizes < tiny)).mean() > _DENORMAL_SHARE,
        "zeros": not sizes.any(),
    }
    return {kind for kind, present in present_by_kind.items() if present}


def find_special_values(workload: Workload, output: Any) -> SpecialValues:
    arrays = dict(leaves(output))
    for step in workload.steps:
        arrays.update(_reachable(step, "its data", _MAX_DEPTH))
    return {name: _special_values(arrays[name]) for name in list(arrays)[:_MAX_ARRAYS]}


def find_decay(before: SpecialValues, after: SpecialValues) -> Decay | None:
    """Return the first array that has gained special values, or None."""
    for name in before:
        if new := after.get(name, set()) - before[name]:
            return Decay(array=name, values=sorted(new))
    return None
