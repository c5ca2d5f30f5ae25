"""What every kernel of the XNOR product offers."""

from types import ModuleType
from typing import Protocol

import torch

from benchlib.binary.tiles import PANEL

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)

Bits = tuple[torch.Tensor, ...]  # a packed matrix, in the layout of the kernel that packed it


class Kernel(Protocol):
    name: str
    parts: int  # the tensors in its `Bits`, by which the two layouts can be told apart

    def pack(self, x: torch.Tensor) -> Bits:
        """The signs of each row."""

    def multiply(
        self,
        a: Bits,
        b: Bits,
        depth: int,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
    ) -> None:
        """Writes (a @ b.T + sign(bias)) × scale. Nothing is empty; `bias` is plain float32."""


class PanelKernel:
    """For a module whose `pack` and `multiply` work on [panel][word][line] of 32 bits."""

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
    if bias is not None:
        sums += torch.where(bias < 0, -1.0, 1.0)
    return sums if scale == 1 else sums.mul_(scale)
