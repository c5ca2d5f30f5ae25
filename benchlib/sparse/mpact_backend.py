"""MPACT, the MLIR sparse compiler. It needs an environment of its own."""

import importlib.util
import re
from collections.abc import Callable
from typing import Any

import torch

from benchlib.errors import Unsupported


def require(device: str) -> None:
    if importlib.util.find_spec("mpact") is None:
        raise Unsupported(
            "MPACT is not installed. On Linux x86-64, run this in benchlib's checkout: "
            "micromamba create -f environment-mpact.yml"
        )
    if device != "cpu":
        raise Unsupported("MPACT compiles for the CPU only.")


class _AsModule(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *operands: torch.Tensor) -> Any:
        return self.function(*operands)


def compiled(
    function: Callable[..., Any], operands: list[torch.Tensor]
) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """Return the compiled function, and a function that converts its result to a tensor."""
    from mpact.mpactbackend import mpact_jit_compile, mpact_jit_run

    module = function if isinstance(function, torch.nn.Module) else _AsModule(function)
    try:
        invoker, entry = mpact_jit_compile(module, *operands)
    except Exception as error:
        lines = [line.strip() for line in str(error).splitlines()]
        cause = next((line for line in lines if "error:" in line), lines[0] if lines else "")
        cause = re.sub(r'.*error: (".*?"[:\d]+ )?', "", cause)
        raise Unsupported(f"MPACT can't compile this: {cause[:120]}") from None

    def finish(result: Any) -> Any:
        if not isinstance(result, tuple):
            return result
        # A sparse result comes as bare arrays, in the layout of the first sparse operand.
        layout = next(operand.layout for operand in operands if operand.layout != torch.strided)
        shape = function(*(torch.empty(o.shape, dtype=o.dtype) for o in operands)).shape
        *indices, values = map(torch.tensor, result)
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(torch.stack(indices[1:]), values, shape)
        starts, positions = indices
        return torch.sparse_compressed_tensor(starts, positions, values, shape, layout=layout)

    return lambda *arguments: mpact_jit_run(invoker, entry, *arguments), finish
