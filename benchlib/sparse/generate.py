"""Seeded sparse tensors with an exact number of non-zeros. They are never dense on the way."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
import torch
from numpy.typing import NDArray

from benchlib.errors import InputError, suggestion
from benchlib.sparse.layouts import convert

MAX_NONZEROS = 2 * 10**9  # their indices and values alone would take 48 GB
_TILE = 16  # the side of a tile in the block pattern, and of the largest block that BSR picks

Places = NDArray[np.int64]  # distinct, each as row × columns + column
Rng = np.random.Generator


def _uniform(rng: Rng, rows: int, columns: int, count: int) -> Places:
    return rng.choice(rows * columns, count, replace=False, shuffle=False)


def _banded(rng: Rng, rows: int, columns: int, count: int) -> Places:
    """Inside the narrowest band about the diagonal that holds them."""
    width = -(-count // rows)
    row, offset = np.divmod(_uniform(rng, rows, width, count), width)
    first = np.clip((2 * row + 1) * columns // (2 * rows) - width // 2, 0, columns - width)
    return row * columns + first + offset


def _block(rng: Rng, rows: int, columns: int, count: int) -> Places:
    """Full tiles at random places, and one tile that is partly filled."""
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    # Enough even if every clipped tile along the edges is drawn.
    enough = min(down * across, count, count // _TILE**2 + down + across)
    top, left = (n * _TILE for n in np.divmod(rng.choice(down * across, enough, False), across))
    widths = np.minimum(_TILE, columns - left)
    tile, index = _spread(np.minimum(_TILE, rows - top) * widths, count)
    return (top[tile] + index // widths[tile]) * columns + left[tile] + index % widths[tile]


def _power_law(rng: Rng, rows: int, columns: int, count: int) -> Places:
    """The k-th fullest row has about 1/k as many as the fullest, or is full."""
    ranks = np.arange(1, min(rows, count) + 1)
    # Bisection finds the largest c for which rows of c // rank entries stay within the count.
    low, high = 0, columns * len(ranks) + 1
    while high - low > 1:
        middle = (low + high) // 2
        fits = np.minimum(middle // ranks, columns).sum() <= count
        low, high = (middle, high) if fits else (low, middle)
    degrees = np.minimum(low // ranks, columns)
    degrees[np.flatnonzero(degrees < columns)[: count - degrees.sum()]] += 1
    rank, index = _spread(degrees, count)
    # A row is cut into one stretch for each entry, so the columns drawn from them are distinct.
    column = rng.integers(index * columns // degrees[rank], (index + 1) * columns // degrees[rank])
    return rng.choice(rows, len(ranks), replace=False)[rank] * columns + column


def _spread(sizes: Places, count: int) -> tuple[Places, Places]:
    """For the first `count` items of groups of those sizes: the group, and the place within it."""
    starts = np.cumsum(sizes) - sizes
    group = np.repeat(np.arange(len(sizes)), np.clip(count - starts, 0, sizes))
    return group, np.arange(count) - starts[group]


_PATTERNS: dict[str, Callable[[Rng, int, int, int], Places]] = {
    "uniform": _uniform,
    "banded": _banded,
    "block": _block,
    "power_law": _power_law,
}
PATTERNS = tuple(_PATTERNS)


def count_nonzeros(size: int, sparsity: float) -> int:
    """size − ceil(sparsity × size), with the sparsity as it was typed: 0.07 × 100 is 7."""
    if not 0 <= sparsity <= 1:
        raise InputError(f"sparsity must be between 0 and 1, not {sparsity}.")
    return size - math.ceil(Fraction(str(sparsity)) * size)


def random(
    shape: Sequence[int],
    sparsity: float | None = None,
    *,
    nonzeros: int | None = None,
    pattern: str = "uniform",
    layout: str = "csr",
    dtype: torch.dtype = torch.float64,
    values: tuple[float, float] = (1, 100),
    seed: int | None = None,
) -> torch.Tensor:
    """A tensor with that sparsity, or that many non-zeros, uniform in the range `values`.

    Without a seed it draws one from torch's generator. The layout does not change the values. With
    other than two axes, the layout must be dense or COO, and the pattern spans the last axis
    against all the others.
    """
    if pattern not in _PATTERNS:
        raise InputError(f"There is no pattern {pattern!r}. {suggestion(pattern, PATTERNS)}")
    if not shape or min(shape) < 1 or max(shape) >= 2**31 or (size := math.prod(shape)) >= 2**62:
        raise InputError(
            f"Each side must be from 1 to 2³¹, and {tuple(shape)} is not such a shape."
        )
    if (sparsity is None) == (nonzeros is None):
        raise InputError("Give either sparsity or nonzeros.")
    count = count_nonzeros(size, sparsity) if sparsity is not None else nonzeros or 0
    if not 0 <= count <= min(size, MAX_NONZEROS):
        raise InputError(f"{count:,} non-zeros are not within 0 to {min(size, MAX_NONZEROS):,}.")
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
    places = np.empty(0, np.int64)
    if count:
        places = _PATTERNS[pattern](rng, size // shape[-1], shape[-1], count)
        places.sort()
    indices = torch.from_numpy(np.stack(np.unravel_index(places, shape)))
    del places
    entries = _values(rng, count, values, dtype)
    coo = torch.sparse_coo_tensor(
        indices, entries, tuple(shape), is_coalesced=True, check_invariants=False
    )
    return convert(coo, layout)


def _values(rng: Rng, count: int, span: tuple[float, float], dtype: torch.dtype) -> torch.Tensor:
    entries = torch.zeros(count, dtype=dtype)
    # A range that includes zero may draw it, most of all in an integer dtype.
    for _ in range(100):
        missing = entries == 0
        if not (needed := int(missing.sum())):
            return entries
        entries[missing] = torch.from_numpy(rng.uniform(*span, needed)).to(dtype)
    raise InputError(f"The range {span} holds hardly anything but zero in {dtype}.")
