"""Detects that a workload uses a GPU although the user gave no `device`."""

from collections.abc import Iterable
from typing import Any

import torch

from benchlib.machine.devices import open_gpus


def gpu_holding(values: Iterable[Any]) -> str:
    """Return the name of the GPU that holds the most elements of these tensors, or ""."""
    sizes: dict[str, int] = {}
    for value in values:
        if issubclass(type(value), torch.Tensor) and value.device.type in ("cuda", "mps"):
            name = _name(value.device.type, value.device.index)
            is_lazy = torch.nn.parameter.is_lazy(value)
            sizes[name] = sizes.get(name, 0) + (0 if is_lazy else value.numel())
        elif issubclass(type(value), torch.cuda.CUDAGraph):  # a graph's tensors are not visible
            sizes.setdefault(_name("cuda", torch.cuda.current_device()), 0)
    return max(sizes, key=sizes.__getitem__, default="")


def allocation_counts() -> dict[str, int]:
    """Return each GPU's number of allocations so far, which includes temporary tensors."""
    return {
        _name("cuda", index): torch.cuda.memory_stats(index).get("allocation.all.allocated", 0)
        for index in open_gpus()
    }


def gpu_used_since(counts: dict[str, int]) -> str:
    """Return a GPU that has allocated memory since `allocation_counts` gave `counts`, or ""."""
    return next((name for name, n in allocation_counts().items() if n > counts.get(name, 0)), "")


def _name(kind: str, index: int | None) -> str:
    return f"{kind}:{index}" if index else kind
