"""A linear layer of signs, and the MLP built from it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from benchlib.binary.product import Packed, matmul, pack, scaled_matmul
from benchlib.errors import InputError


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x)
        return (x < 0).to(x.dtype).mul_(-2).add_(1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient * (context.saved_tensors[0].abs() <= 1)


def sign(x: torch.Tensor) -> torch.Tensor:
    """Return −1 where `x` is below zero, and +1 elsewhere.

    The gradient passes straight through where |x| ≤ 1.
    """
    return _Sign.apply(x)


def _can_be_fused(bias: torch.Tensor | None, device: torch.device, length: int) -> bool:
    """Return whether a kernel can add this bias, which it reads through a raw pointer."""
    if bias is None:
        return True
    is_plain = bias.dtype == torch.float32 and bias.is_contiguous()
    return is_plain and bias.device == device and bias.shape == (length,)


class Linear(nn.Linear):
    """A binary linear layer: (sign(x) @ sign(weight).T + sign(bias)) / √in_features.

    The scale keeps the sums in the range where the next sign passes a gradient. If no gradient is
    needed, the weights' signs are cached between calls: as bits, or with `xnor=False` as floats.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, xnor: bool = True
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.xnor = xnor
        # The state of the weight, and the signs that were computed from it.
        self._cache: tuple[Any, Packed | torch.Tensor] | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise InputError(f"The layer takes {self.in_features} features, not {tuple(x.shape)}.")
        bias, scale = self.bias, self.in_features**-0.5
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.parameters())):
            self._cache = None  # a fused optimiser changes the weight without raising its version
            sums = sign(x) @ sign(self.weight).T
        elif isinstance(signs := self.signs(), Packed):
            rows = x.reshape(-1, self.in_features)
            shape = (*x.shape[:-1], self.out_features)
            if x.dtype == torch.float32 and _can_be_fused(bias, x.device, self.out_features):
                return scaled_matmul(rows, signs.T, bias, scale).view(shape)
            sums = matmul(rows, signs.T).to(x.dtype).view(shape)
        else:
            sums = sign(x) @ signs.T
        if bias is not None:
            sums += sign(bias)
        return sums.mul_(scale)

    def signs(self) -> Packed | torch.Tensor:
        """Return the cached signs of the weights. After writing through `.data`, call `eval()`."""
        weight = self.weight
        version = None if weight.is_inference() else weight._version
        state = (id(weight), weight.data_ptr(), version, weight.dtype, self.xnor)
        if self._cache is None or self._cache[0] != state:
            signs = pack(weight, 1) if self.xnor else sign(weight.detach())
            self._cache = (state, signs)
        return self._cache[1]

    def train(self, mode: bool = True) -> "Linear":
        self._cache = None
        return super().train(mode)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._cache = None
        super()._load_from_state_dict(*arguments, **options)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_cache": None}


class MLP(nn.Module):
    """A multilayer perceptron with binary hidden layers and hardtanh activations.

    The first and last layers use floats. The layers between the hidden sizes are binary.
    """

    def __init__(
        self, hidden: Sequence[int] = (4096, 4096, 4096), inputs: int = 784, classes: int = 10
    ) -> None:
        super().__init__()
        if len(hidden) < 2:
            raise InputError("hidden needs at least two sizes, because a binary layer joins two.")
        inner = itertools.starmap(Linear, itertools.pairwise(hidden))
        self.layers = nn.ModuleList(
            [nn.Linear(inputs, hidden[0]), *inner, nn.Linear(hidden[-1], classes)]
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.flatten(1)
        has_gradient = torch.is_grad_enabled()
        for layer, following in itertools.pairwise(self.layers):
            x = layer(x)
            # A binary layer reads only signs, so before one, hardtanh affects only the gradient.
            if has_gradient or not isinstance(following, Linear):
                x = nn.functional.hardtanh(x, inplace=not has_gradient)
        return self.layers[-1](x)

    def use_xnor(self, on: bool) -> "MLP":
        """Switch between the XNOR form and the dense one, which share their weights."""
        for layer in self.layers:
            if isinstance(layer, Linear):
                layer.xnor = on
        return self

    def weight_bytes(self) -> int:
        """Return the bytes of weights that inference reads, in the current form."""
        total = sum(parameter.nbytes for parameter in self.parameters())
        binary = [layer for layer in self.layers if isinstance(layer, Linear)]
        return total + sum(layer.signs().nbytes - layer.weight.nbytes for layer in binary)
