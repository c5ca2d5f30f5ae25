"""The product of two matrices' signs, computed on bits."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from benchlib.binary import cpu, results
from benchlib.binary.gpu import choice
from benchlib.binary.kernels import FLOATS, Bits, Kernel, PanelKernel, finish
from benchlib.errors import InputError

MAX_DEPTH = 1 << 24  # float32 holds every whole number up to here
_CPU_KERNEL = PanelKernel("cpu", cpu)


@dataclass(frozen=True, eq=False)
class Packed:
    """The signs of a matrix, one bit each, packed along `dim`. `pack` creates it."""

    shape: tuple[int, int]
    dim: int
    _bits: Bits = field(repr=False)

    @property
    def T(self) -> "Packed":
        """The transpose, which shares these bits."""
        return replace(self, shape=(self.shape[1], self.shape[0]), dim=1 - self.dim)

    @property
    def device(self) -> torch.device:
        return self._bits[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._bits)


def kernel_for(device: torch.device) -> Kernel:
    return _CPU_KERNEL if device.type == "cpu" else choice.kernel_for(device)


def _check(name: str, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise InputError(f"{name} must be a torch tensor, not {type(x).__name__}.")
    if x.layout != torch.strided or x.is_nested:
        raise InputError(f"{name} must be a plain dense tensor, not a sparse or nested one.")
    if x.ndim != 2:
        raise InputError(f"{name} must be a matrix, but its shape is {tuple(x.shape)}.")
    if x.dtype not in FLOATS:
        raise InputError(f"{name} must hold floats of 16 to 64 bits, not {x.dtype}. Use .float().")
    if x.device.type not in ("cpu", "cuda"):
        raise InputError(f"{name} is on {x.device}, but the XNOR product needs cpu or cuda.")


def pack(x: torch.Tensor, dim: int) -> Packed:
    """Pack the signs of `x` along the axis that a product sums over.

    `dim` is 1 for a left operand, and 0 for a right one.
    """
    _check("x", x)
    if dim not in (0, 1, -1, -2):
        raise InputError(f"dim must be 1 for a left operand or 0 for a right one, not {dim!r}.")
    dim %= 2
    plain = x.detach().resolve_neg()
    lines = plain if dim == 1 else plain.T
    if (depth := lines.shape[1]) > MAX_DEPTH:
        raise InputError(f"Sums of {depth:,} signs exceed the limit of {MAX_DEPTH:,} in float32.")
    return Packed((x.shape[0], x.shape[1]), dim, kernel_for(x.device).pack(lines))


def matmul(
    a: torch.Tensor | Packed, b: torch.Tensor | Packed, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Return exactly sign(a) @ sign(b) in float32. Any value that is not below zero counts as +1.

    Either operand may be packed already. No gradient flows through the product.
    """
    return scaled_matmul(a, b, out=out)


def scaled_matmul(
    a: torch.Tensor | Packed,
    b: torch.Tensor | Packed,
    bias: torch.Tensor | None = None,
    scale: float = 1.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return (matmul(a, b) + sign(bias)) × scale, in a single kernel where possible."""
    for name, operand, dim in (("a", a, 1), ("b", b, 0)):
        if not isinstance(operand, Packed):
            _check(name, operand)
        elif operand.dim != dim:
            raise InputError(f"{name} is packed along the wrong axis. Use pack({name}, dim={dim}).")
    rows, depth = a.shape
    columns = b.shape[1]
    if depth != b.shape[0]:
        raise InputError(f"The shapes {tuple(a.shape)} and {tuple(b.shape)} can't be multiplied.")
    if a.device != b.device:
        raise InputError(f"a is on {a.device} and b on {b.device}. Move them to one device.")
    if out is not None:
        _check_out(out, (rows, columns), a.device)
    left = a if isinstance(a, Packed) else pack(a, 1)
    right = b if isinstance(b, Packed) else pack(b, 0)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    elif a.device.type == "cpu":
        out = results.empty(rows, columns)
    else:
        out = torch.empty(rows, columns, dtype=torch.float32, device=a.device)
    if not (depth and rows and columns):
        return finish(out.zero_(), bias, scale)
    kernel = kernel_for(a.device)
    if not len(left._bits) == len(right._bits) == kernel.parts:
        raise InputError("An operand was packed in a process with another kernel. Pack it again.")
    kernel.multiply(left._bits, right._bits, depth, out, bias, scale)
    return out


def _check_out(out: torch.Tensor, shape: tuple[int, int], device: torch.device) -> None:
    _check("out", out)
    fits = (out.shape, out.dtype, out.device) == (shape, torch.float32, device)
    if not (fits and out.is_contiguous()) or out.requires_grad:
        raise InputError(
            f"out must be a contiguous float32 tensor of shape {shape} on {device}, "
            "with no gradient."
        )
