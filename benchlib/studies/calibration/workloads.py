"""Calls of about a millisecond, each made of equal units of work."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

UNITS = 100  # in a call, so that one more unit is 1% more work

Call = Callable[[], Any]


def _compute() -> Call:
    a, b = torch.randn(2, 80, 80)
    return lambda: a @ b


def _memory() -> Call:
    # Each unit reads the next block of a ring, so more units don't mean a larger working set.
    # NumPy asks for huge pages, which are quicker to set up.
    blocks = itertools.cycle(torch.from_numpy(np.ones((512, 24_000), np.float32)).unbind())
    return lambda: next(blocks).sum()


class _Small(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.last = torch.randn(32, 32), torch.randn(10, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(functional.linear(x, self.hidden).relu(), self.last)


def _model() -> Call:
    model, x = _Small(), torch.randn(1, 32)
    return lambda: model(x)


_MAKERS = {"compute": _compute, "memory": _memory, "model": _model}
WORKLOADS = tuple(_MAKERS)


def planted(workload: str, percent: int) -> Call:
    """Return a call that does `percent` percent more units of work than the baseline."""
    unit, repeats = _MAKERS[workload](), range(UNITS + percent)

    def call() -> Any:
        for _ in repeats:
            result = unit()
        return result

    return call
