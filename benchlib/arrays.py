"""Three-dimensional inputs that NumPy and torch see with the same values and strides."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

__all__ = ["LAYOUTS", "as_tensor", "cube", "describe", "near_one", "traffic", "uniform"]

Array = NDArray[Any]
Values = Callable[[int], Array]

LAYOUTS = {
    "contiguous": (False, False),
    "transposed": (False, True),
    "strided": (True, False),
    "strided_transposed": (True, True),
}
_LINE_BYTES = 64
_PERIOD = 65_521  # a prime, so that the values repeat along no axis


def uniform(low: float, high: float) -> Values:
    return lambda count: np.random.uniform(low, high, count)


def near_one(count: int) -> Array:
    """Values whose product is 1, so that `prod` neither underflows nor overflows."""
    logarithms = np.random.uniform(-1e-3, 1e-3, count)
    return np.exp(logarithms - logarithms.mean())


def cube(
    elements: int,
    dtype: str,
    layout: str = "contiguous",
    stride: int = 18,
    values: Values | None = None,
) -> Array:
    """A cube of about that many elements. Without `values` it is an output, filled with zeros.

    A strided layout has `stride` elements from one to the next; a transposed one has its first two
    axes swapped.
    """
    strided, transposed = LAYOUTS[layout]
    stride = stride if strided else 1
    side = max(1, round(elements ** (1 / 3)))
    flat = np.empty(side**3 * stride, dtype)[::stride]
    # Repeating a block is several times quicker than drawing ten million values in every round.
    period = min(_PERIOD, len(flat))
    block = np.zeros(period, dtype) if values is None else values(period).astype(dtype)
    whole = len(flat) // period * period
    flat[:whole].reshape(-1, period)[:] = block
    flat[whole:] = block[: len(flat) - whole]
    array = flat.reshape(side, side, side)
    return array.swapaxes(0, 1) if transposed else array


def as_tensor(array: Array, device: str = "cpu") -> torch.Tensor:
    """On the CPU it shares the array's memory. `Tensor.to` would close the gaps of a stride."""
    tensor = torch.from_numpy(array)
    if device == "cpu":
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.copy_(tensor)


def traffic(array: Array) -> int:
    """Bytes in the cache lines that the elements lie in: memory moves whole lines."""
    return int(array.size * min(min(array.strides), _LINE_BYTES))


def describe(array: Array) -> dict[str, str]:
    """The shape, and the strides in elements."""
    return {
        "shape": "×".join(map(str, array.shape)),
        "strides": ", ".join(str(stride // array.itemsize) for stride in array.strides),
    }
