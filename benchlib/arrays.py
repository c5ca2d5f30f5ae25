"""Three-dimensional inputs that NumPy and torch see with the same values and strides."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from benchlib.profiling.ceilings import CACHE_LINE_BYTES

__all__ = ["LAYOUTS", "as_tensor", "describe", "shared_cube", "traffic"]

Array = NDArray[Any]
Values = tuple[float, float] | Literal["near_one", "zeros"]

LAYOUTS = ("contiguous", "transposed", "strided", "strided_transposed")
_PERIOD = 65_521  # the values repeat with this period; it is prime, so no axis aligns with it


def shared_cube(elements: int, dtype: str, layout: str, stride: int, values: Values) -> Array:
    """Return a cubic array of about `elements` elements. Variants in one process share its memory.

    In a strided layout, neighbouring elements are `stride` elements apart. A transposed layout has
    its first two axes swapped. `values` is a range to draw from, "zeros", or "near_one". The last
    gives values whose product is close to 1, so that `prod` neither underflows nor overflows.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    side = max(1, round(elements ** (1 / 3)))
    step = stride if layout.startswith("strided") else 1
    array = _flat(side**3, dtype, step, values, torch.initial_seed()).reshape(side, side, side)
    return array.swapaxes(0, 1) if layout.endswith("transposed") else array


@functools.lru_cache(maxsize=2)
def _flat(count: int, dtype: str, step: int, values: Values, seed: int) -> Array:
    # Repeating a block is several times quicker than drawing ten million values in every round.
    block = _draw(min(_PERIOD, count), values, np.random.default_rng(seed)).astype(dtype)
    flat = np.empty(count * step, dtype)[::step]
    whole = count // len(block) * len(block)
    flat[whole:] = block[: count - whole]
    rows = flat[:whole].reshape(-1, len(block))
    if len(rows) == 1:
        rows[:] = block
        return flat
    # Most of the time is spent on page faults, which several threads can handle in parallel.
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda part: np.copyto(part, block), np.array_split(rows, threads)))
    return flat


def _draw(count: int, values: Values, rng: np.random.Generator) -> Array:
    if values == "zeros":
        return np.zeros(count)
    if values == "near_one":
        logarithms = rng.uniform(-1e-3, 1e-3, count)
        return np.exp(logarithms - logarithms.mean())
    return rng.uniform(*values, count)


def as_tensor(array: Array, device: str = "cpu") -> torch.Tensor:
    """Return a tensor with the array's strides, which `Tensor.to` would not keep.

    On the CPU, the tensor shares the array's memory.
    """
    tensor = torch.from_numpy(array)
    if device == "cpu":
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return copy.copy_(tensor)


def traffic(array: Array) -> int:
    """Return the size in bytes of the cache lines that hold the array's elements."""
    return int(array.size * min(min(array.strides), CACHE_LINE_BYTES))


def describe(array: Array) -> dict[str, str]:
    """Return the array's shape and its strides, in elements, as text."""
    return {
        "shape": "×".join(map(str, array.shape)),
        "strides": ", ".join(str(stride // array.itemsize) for stride in array.strides),
    }
