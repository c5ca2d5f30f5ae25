"""The product on one-bit tensor cores. xnor.cu describes the layout and has the kernels."""

import functools

import torch

from benchlib.binary.gpu import nvrtc
from benchlib.binary.kernels import Bits

# These constants must match those in xnor.cu.
_PANEL = 128  # lines
_STEP_CHUNKS = 8
_STEP_SIGNS = 128 * _STEP_CHUNKS
_SHARED_BYTES = 3 * (2 * _PANEL * _STEP_SIGNS // 8 + 8)  # three stages, each with a barrier
# The blocks that pack one step of one panel. `pack_rows` uses a warp for each line, and
# `pack_columns` a thread for each chunk of a line.
_PACK_BLOCKS = {
    "pack_rows": _PANEL * 32 // nvrtc.THREADS,
    "pack_columns": _PANEL * _STEP_CHUNKS // nvrtc.THREADS,
}


@functools.cache
def _module(device: torch.device) -> nvrtc.Module:
    major, minor = torch.cuda.get_device_capability(device)
    return nvrtc.Module(device, "sm_90a" if major == 9 else f"sm_{major}{minor}")


class TensorCoreKernel:
    parts = 2

    def __init__(self, name: str, device: torch.device) -> None:
        """`name` is "mma" or "wgmma"."""
        self.name = name
        self._launch = _module(device).launch

    def pack(self, x: torch.Tensor) -> Bits:
        """Return the packed words, and the number of set bits in each line."""
        lines, depth = x.shape
        panels, steps = -(-lines // _PANEL), -(-depth // _STEP_SIGNS)
        shape = (panels, steps * _STEP_CHUNKS, _PANEL, 4)
        words = torch.empty(shape, dtype=torch.int32, device=x.device)
        ones = torch.zeros(panels * _PANEL, dtype=torch.int32, device=x.device)
        if x.numel():
            method = "pack_rows" if x.stride(1) <= x.stride(0) else "pack_columns"
            name = f"{method}_{str(x.dtype).removeprefix('torch.')}"
            blocks = panels * steps * _PACK_BLOCKS[method]
            self._launch(name, blocks, 0, x, words, ones, lines, depth, *x.stride(), shape[1])
        return words, ones

    def multiply(
        self,
        a: Bits,
        b: Bits,
        depth: int,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        scale: float,
    ) -> None:
        (words_a, ones_a), (words_b, ones_b) = a, b
        tensors = (words_a, words_b, ones_a, ones_b, out, bias)
        numbers = (*out.shape, depth, words_a.shape[1], float(scale))
        blocks = words_a.shape[0] * words_b.shape[0]
        self._launch(f"multiply_{self.name}", blocks, _SHARED_BYTES, *tensors, *numbers)
