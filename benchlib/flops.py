"""Counts a model's work, without computing anything where it can."""

import copy
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from benchlib.timing.worker.outputs import leaves

__all__ = ["Work", "count"]

_aten = torch.ops.aten
_PRODUCTS = (
    *(_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm),
    *(_aten.convolution, _aten.convolution_backward),
)


@dataclass(frozen=True)
class Work:
    flops: int  # in matrix products and convolutions, two for each multiply-add
    bytes: int  # of their operands and results, each tensor once
    operators: int  # of any kind, views aside


def _convolution_backward_flops(
    grad_output: Sequence[int], image: Sequence[int], weight: Sequence[int], *rest: Any, **_: Any
) -> int:
    """Each of the two gradients costs what the forward pass does; torch's count ignores groups."""
    transposed, wanted = rest[4], rest[7]
    positions = (image if transposed else grad_output)[2:]
    return 2 * image[0] * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


class _Operands(TorchDispatchMode):
    """Counts operators, and collects the storage that products read and write."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = 0
        self.storages: dict[int, torch.UntypedStorage] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.operators += not func.is_view
        if func.overloadpacket in _PRODUCTS:
            for _, leaf in leaves([args, result]):
                if isinstance(leaf, torch.Tensor):
                    self.storages[leaf.untyped_storage()._cdata] = leaf.untyped_storage()
        return result


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)


def count(
    model: torch.nn.Module,
    *inputs: Any,
    backward: bool = False,
    keywords: Mapping[str, Any] | None = None,
) -> Work:
    """The work in one call. `backward` adds the gradient of all that requires one.

    Activations, normalisation, the loss and the update add no FLOPs.
    """
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    arguments = (inputs, dict(keywords or {}))
    # On the meta device an LSTM falls apart into matrix products, which the counter knows.
    on_meta_by_id = {id(buffer): _on_meta(buffer) for buffer in model.buffers()}
    on_meta_by_id |= {
        id(p): torch.nn.Parameter(_on_meta(p), p.requires_grad) for p in model.parameters()
    }
    try:
        on_meta = tree_map_only(torch.Tensor, _on_meta, arguments)
        return _counted(copy.deepcopy(model, on_meta_by_id), on_meta, backward)
    except (RuntimeError, NotImplementedError):
        # The model looks at its data, so a copy really runs, on kernels that the counter knows.
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.backends.mkldnn.flags(enabled=False):
                return _counted(*copy.deepcopy((model, arguments)), backward)


def _counted(model: torch.nn.Module, arguments: Any, backward: bool) -> Work:
    mapping = {_aten.convolution_backward: _convolution_backward_flops}
    counter, operands = FlopCounterMode(display=False, custom_mapping=mapping), _Operands()
    with torch.enable_grad(), operands, counter:
        output = model(*arguments[0], **arguments[1])
        if backward:
            results = [leaf for _, leaf in leaves(output) if getattr(leaf, "requires_grad", False)]
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    moved = sum(storage.nbytes() for storage in operands.storages.values())
    return Work(int(counter.get_total_flops()), moved, operands.operators)
