"""Counts a model's FLOPs and bytes, where possible without running its kernels."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from benchlib.copying import deep_copy
from benchlib.errors import InputError, MissingFigure
from benchlib.values.leaves import leaves

__all__ = ["Work", "count"]

_aten = torch.ops.aten
# torch's counter lacks these operators. Each function takes the operands' shapes and returns the
# number of multiply-adds.
_MULTIPLY_ADDS: dict[Any, Callable[..., int]] = {
    _aten.mv: lambda matrix, vector: math.prod(matrix),
    _aten.dot: lambda a, b: a[0],
    _aten.vdot: lambda a, b: a[0],
    _aten._int_mm: lambda a, b: math.prod(a) * b[-1],
    **dict.fromkeys((_aten.addmv, _aten.addmv_), lambda *shapes: math.prod(shapes[1])),
    **dict.fromkeys(
        (_aten.addbmm, _aten.addbmm_, _aten.addmm_, _aten.baddbmm_, _aten._addmm_activation),
        lambda *shapes: math.prod(shapes[1]) * shapes[2][-1],
    ),
}
_PRODUCTS = (
    *(_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, *_MULTIPLY_ADDS),
    *(_aten.convolution, _aten.convolution_backward),
)
# An operator with such a name multiplies matrices or convolves.
_PRODUCT_NAME = re.compile(
    r"mm(_|$)|matmul|conv(?!ert)|linear(?![123]d)|attention|transformer|rnn|lstm|gru|cdist"
    r"|linalg_(?!vector_norm|cross|check)"
)
# An operator from any other library may contain products, so it makes the totals unknown.
_KNOWN_LIBRARIES = ("aten", "prim", "prims", "profiler", "torchvision", "quantized")


@dataclass(frozen=True)
class Work:
    """The amount of work in one call of a model, as returned by `count`.

    Attributes:
        flops: The FLOPs in matrix products and convolutions, two for each multiply-add.
        bytes: The size of their operands and results. Each tensor is counted once.
        operators: The number of operator calls of any kind, except views.
        uncounted: The operators that could not be counted. If there are any, `flops` and `bytes`
            are None.
    """

    flops: int | None
    bytes: int | None
    operators: int
    uncounted: tuple[str, ...] = ()

    def known_flops(self) -> int | None:
        """Return `flops`, or raise an error that names the operators that were not counted.

        Pass this method as `Workload(flops=...)`, and the error becomes a warning in the row.
        """
        if self.uncounted:
            names = ", ".join(self.uncounted)
            raise MissingFigure(f"The FLOPs are unknown, because {names} can't be counted.")
        return self.flops


def _as_formula(multiply_adds: Callable[..., int]) -> Callable[..., int]:
    return lambda *shapes, **_: 2 * multiply_adds(*shapes)


def _convolution_backward_flops(
    grad_output: Sequence[int], image: Sequence[int], weight: Sequence[int], *rest: Any, **_: Any
) -> int:
    """Count each gradient as one forward pass. torch's own formula ignores groups."""
    transposed, _output_padding, _groups, output_mask = rest[4:8]
    gradients = output_mask[:2].count(True)  # of the image and the weight; the third is the bias's
    positions = (image if transposed else grad_output)[2:]
    return 2 * image[0] * math.prod(positions) * math.prod(weight) * gradients


class _Operands(TorchDispatchMode):
    """Counts operators, and collects the storage that products read and write."""

    def __init__(self, counted: Container[Any]) -> None:
        super().__init__()
        self.operators = 0
        self.storages: dict[int, torch.UntypedStorage] = {}
        self.uncounted: set[str] = set()
        self._counted = counted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operators += 1
        operator = func.overloadpacket
        name = operator.__name__
        tensors = [leaf for _, leaf in leaves([args, result]) if isinstance(leaf, torch.Tensor)]
        if operator not in self._counted:
            if func.namespace not in _KNOWN_LIBRARIES or _PRODUCT_NAME.search(name):
                self.uncounted.add(str(operator))
        elif any(tensor.layout != torch.strided for tensor in tensors):
            self.uncounted.add(f"{operator} on a sparse tensor")
        elif operator in _PRODUCTS:
            self.storages |= {t.untyped_storage()._cdata: t.untyped_storage() for t in tensors}
        return result


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta", requires_grad=tensor.requires_grad)


def _compact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy only the tensor's elements. A deep copy of a slice would include its whole storage."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


@torch.inference_mode(False)
def count(
    model: torch.nn.Module,
    *inputs: Any,
    backward: bool = False,
    keywords: Mapping[str, Any] | None = None,
) -> Work:
    """Count the FLOPs, bytes and operators in one call of `model(*inputs, **keywords)`.

    Only matrix products and convolutions count as FLOPs. Activations, normalisation, the loss and
    the optimizer step do not. With `backward=True`, the count includes the backward pass for every
    tensor that requires a gradient.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"flops.count needs an nn.Module, and got a {type(model).__name__}.")
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    arguments = (inputs, dict(keywords or {}))
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    with torch.random.fork_rng(devices=list(gpus)):
        # The meta device fails in many ways, such as when a model reads its tensors' values.
        with contextlib.suppress(Exception):
            return _count_on_meta(model, arguments, backward)
        return _count_on_copy(model, arguments, backward)


def _count_on_meta(model: torch.nn.Module, arguments: Any, backward: bool) -> Work:
    # On the meta device, an LSTM is decomposed into matrix products, which the counter knows.
    on_meta_by_id = {id(buffer): _on_meta(buffer) for buffer in model.buffers()}
    on_meta_by_id |= {
        id(p): torch.nn.Parameter(_on_meta(p), p.requires_grad) for p in model.parameters()
    }
    arguments = tree_map_only(torch.Tensor, _on_meta, arguments)
    return _counted(deep_copy(model, on_meta_by_id), arguments, backward)


def _count_on_copy(model: torch.nn.Module, arguments: Any, backward: bool) -> Work:
    """Run a real copy of the model, without the fused kernels that the counter does not know."""
    model, arguments = deep_copy((model, tree_map_only(torch.Tensor, _compact_copy, arguments)))
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.backends.mkldnn.flags(enabled=False):
            return _counted(model, arguments, backward)


def _counted(model: torch.nn.Module, arguments: Any, backward: bool) -> Work:
    mapping = {operator: _as_formula(formula) for operator, formula in _MULTIPLY_ADDS.items()}
    mapping[_aten.convolution_backward] = _convolution_backward_flops
    counter = FlopCounterMode(display=False, custom_mapping=mapping)
    operands = _Operands(counter.flop_registry)
    inputs, keywords = arguments
    with torch.enable_grad(), _without_fused_attention(), operands, counter:
        output = model(*inputs, **keywords)
        if backward:
            results = [leaf for _, leaf in leaves(output) if getattr(leaf, "requires_grad", False)]
            torch.autograd.backward(results, [torch.ones_like(result) for result in results])
    if operands.uncounted:
        return Work(None, None, operands.operators, tuple(sorted(operands.uncounted)))
    moved = sum(storage.nbytes() for storage in operands.storages.values())
    return Work(int(counter.get_total_flops()), moved, operands.operators)


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """Turn off the fast path that runs a transformer layer as one uncountable operator."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
