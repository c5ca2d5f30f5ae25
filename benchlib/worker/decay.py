"""Notices data that repeated calls have driven to values which compute at another speed."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchlib.spec.workload import Workload
from benchlib.worker.outputs import leaves

_SAMPLED = 2048
_MAX_ARRAYS = 64

Health = dict[str, set[str]]  # from an array's name to what is odd about its values


def _reachable(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Arrays that a callable holds on to, since an in-place workload may return nothing."""
    inner: list[tuple[str, Any]] = []
    if isinstance(value, torch.Tensor | np.ndarray):
        yield name, value
    elif isinstance(value, torch.nn.Module):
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
    for key, item in inner if depth else ():
        yield from _reachable(item, key, depth - 1)


def _oddities(array: Any) -> set[str]:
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
    # Slicing first keeps the copy small: freeing a large block would retune the allocator.
    side = max(2, int(_SAMPLED ** (1 / max(1, sum(size > 1 for size in array.shape)))))
    some = array[tuple(slice(None, None, -(-size // side)) for size in array.shape)]
    sizes = np.abs(some.detach().cpu().double().numpy() if torch.is_tensor(some) else some)
    found = {
        "NaN": np.isnan(sizes).any(),
        "inf": np.isinf(sizes).any(),
        "denormals": ((sizes > 0) & (sizes < tiny)).mean() > 0.01,
        "zeros": not sizes.any(),
    }
    return {kind for kind, present in found.items() if present}


def health(workload: Workload, output: Any) -> Health:
    arrays = dict(leaves(output))
    for step in (workload.call, *(workload.phases or {}).values()):
        arrays.update(_reachable(step, "its data", depth=3))
    return {name: _oddities(arrays[name]) for name in list(arrays)[:_MAX_ARRAYS]}


def decay_warnings(before: Health, after: Health) -> list[str]:
    for name in before:
        if new := after.get(name, set()) - before[name]:
            return [
                f"Repeated calls turned {name} into {' and '.join(sorted(new))}, which may compute "
                "at another speed. Restore the data with Workload(reset=...)."
            ]
    return []
