"""Notices that work which was given no `device` runs on a GPU."""

from collections.abc import Iterable
from typing import Any

import torch

from benchlib.machine.devices import open_gpus


def gpu_holding(values: Iterable[Any]) -> str:
    """The name of the GPU that has most of the tensors among the values, or "" if none has any."""
    sizes: dict[str, int] = {}
    for value in values:
        if issubclass(type(value), torch.Tensor) and value.device.type in ("cuda", "mps"):
            name = _name(value.device.type, value.device.index)
            is_lazy = torch.nn.parameter.is_lazy(value)
            sizes[name] = sizes.get(name, 0) + (0 if is_lazy else value.numel())
        elif issubclass(type(value), torch.cuda.CUDAGraph):  # it hides its tensors
            sizes.setdefault(_name("cuda", torch.cuda.current_device()), 0)
    return max(sizes, key=sizes.__getitem__, default="")


def allocation_counts() -> dict[str, int]:
    """How many tensors each GPU has been given so far. This shows a call's temporary ones."""
    return {
        _name("cuda", index): torch.cuda.memory_stats(index).get("allocation.all.allocated", 0)
        for index in open_gpus()
    }


def gpu_used_since(counts: dict[str, int]) -> str:
    return next((name for name, n in allocation_counts().items() if n > counts.get(name, 0)), "")


def _name(kind: str, index: int | None) -> str:
    return f"{kind}:{index}" if index else kind
