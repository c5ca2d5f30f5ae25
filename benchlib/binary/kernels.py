"""The interface that every kernel of the XNOR product implements.

A *line* is a row of the left operand or a column of the right one, and the *depth* is its length.
A *word* holds 32 signs of one line. A *panel* is a group of adjacent lines, stored together.
"""

from types import ModuleType
from typing import Protocol

import torch

from benchlib.binary.tiles import PANEL

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Bits = tuple[torch.Tensor, ...]  # a packed matrix, in the layout of the kernel that packed it


class Kernel(Protocol):
    name: str
    parts: int  # the number of tensors in its `Bits`; kernels with equal counts share a layout

    def pack(self, x: torch.Tensor) -> Bits:
        """Return the packed signs of each row."""

    def multiply(
        self,
        a: Bits,
        b: Bits,
        depth: int,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
    ) -> None:
        """Write (a @ b.T + sign(bias)) × scale into `out`.

        No operand may be empty, and `bias` must be contiguous float32.
        """


class PanelKernel:
    """A kernel whose module packs and multiplies 32-bit words in the layout [panel][word][line]."""

    parts = 1

    def __init__(self, name: str, module: ModuleType) -> None:
        self.name = name
        self._module = module

    def pack(self, x: torch.Tensor) -> Bits:
        lines, depth = x.shape
        shape = (-(-lines // PANEL), -(-depth // 32), PANEL)
        words = torch.empty(shape, dtype=torch.int32, device=x.device)
        if x.numel():
            self._module.pack(x, words)
        return (words,)

    def multiply(
        self,
        a: Bits,
        b: Bits,
        depth: int,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
    ) -> None:
        self._module.multiply(*a, *b, depth, out)
        finish(out, bias, scale)


def finish(sums: torch.Tensor, bias: torch.Tensor | None, scale: float) -> torch.Tensor:
    """Add the sign of the bias to the sums and scale them, in place."""
    if bias is not None:
        sums += torch.where(bias < 0, -1.0, 1.0)
    return sums if scale == 1 else sums.mul_(scale)
