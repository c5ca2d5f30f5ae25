"""Generates seeded sparse tensors with an exact number of non-zeros, without a dense copy."""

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

Positions = NDArray[np.int64]  # distinct flat indices, each row × columns + column
Rng = np.random.Generator


def _uniform(rng: Rng, rows: int, columns: int, count: int) -> Positions:
    return rng.choice(rows * columns, count, replace=False, shuffle=False)


def _banded(rng: Rng, rows: int, columns: int, count: int) -> Positions:
    """Draw positions inside the narrowest band around the diagonal that can hold them."""
    width = -(-count // rows)
    row, offset = np.divmod(_uniform(rng, rows, width, count), width)
    # Each row's part of the band is centred on the diagonal, and shifted to stay in the matrix.
    first = np.clip((2 * row + 1) * columns // (2 * rows) - width // 2, 0, columns - width)
    return row * columns + first + offset


def _block(rng: Rng, rows: int, columns: int, count: int) -> Positions:
    """Draw full tiles at random positions, and one tile that is partly filled."""
    down, across = -(-rows // _TILE), -(-columns // _TILE)
    # This many tiles are enough even if every clipped tile along the edges is drawn.
    enough = min(down * across, count, count // _TILE**2 + down + across)
    tiles = rng.choice(down * across, enough, replace=False)
    top, left = (n * _TILE for n in np.divmod(tiles, across))
    widths = np.minimum(_TILE, columns - left)
    tile, index = _spread(np.minimum(_TILE, rows - top) * widths, count)
    return (top[tile] + index // widths[tile]) * columns + left[tile] + index % widths[tile]


def _power_law(rng: Rng, rows: int, columns: int, count: int) -> Positions:
    """Draw positions so that the k-th fullest row has about c / k entries, or is full."""
    ranks = np.arange(1, min(rows, count) + 1)
    # Bisection finds the largest c for which rows of c // rank entries stay within the count.
    low, high = 0, columns * len(ranks) + 1
    while high - low > 1:
        middle = (low + high) // 2
        if np.minimum(middle // ranks, columns).sum() <= count:
            low = middle
        else:
            high = middle
    degrees = np.minimum(low // ranks, columns)
    left_over = count - degrees.sum()
    degrees[np.flatnonzero(degrees < columns)[:left_over]] += 1
    rank, index = _spread(degrees, count)
    # Each entry of a row draws its column from a separate range, so the columns are distinct.
    column = rng.integers(index * columns // degrees[rank], (index + 1) * columns // degrees[rank])
    return rng.choice(rows, len(ranks), replace=False)[rank] * columns + column


def _spread(sizes: Positions, count: int) -> tuple[Positions, Positions]:
    """Fill groups of these sizes with `count` items. Return each item's group and index in it."""
    starts = np.cumsum(sizes) - sizes
    group = np.repeat(np.arange(len(sizes)), np.clip(count - starts, 0, sizes))
    return group, np.arange(count) - starts[group]


_PATTERNS: dict[str, Callable[[Rng, int, int, int], Positions]] = {
    "uniform": _uniform,
    "banded": _banded,
    "block": _block,
    "power_law": _power_law,
}
PATTERNS = tuple(_PATTERNS)


def count_nonzeros(size: int, sparsity: float) -> int:
    """Return size − ceil(sparsity × size).

    The sparsity is read as the decimal that was typed, so that 0.07 × 100 is exactly 7.
    """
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
    """Return a random tensor with that sparsity, or that many non-zeros.

    The values are uniform in the range `values`, and don't depend on the layout. Without a seed,
    one is drawn from torch's generator. If the shape does not have two axes, the layout must be
    dense or COO, and the pattern treats the last axis as columns and all others as rows.
    """
    if pattern not in _PATTERNS:
        raise InputError(f"There is no pattern {pattern!r}. {suggestion(pattern, PATTERNS)}")
    size = math.prod(shape)
    if not shape or min(shape) < 1 or max(shape) >= 2**31 or size >= 2**62:
        raise InputError(
            f"Bad shape {tuple(shape)}. Each side must be at least 1 and below 2³¹, and their "
            "product must be below 2⁶²."
        )
    if (sparsity is None) == (nonzeros is None):
        raise InputError("Give either sparsity or nonzeros.")
    count = (nonzeros or 0) if sparsity is None else count_nonzeros(size, sparsity)
    limit = min(size, MAX_NONZEROS)
    if not 0 <= count <= limit:
        raise InputError(f"The number of non-zeros must be from 0 to {limit:,}, not {count:,}.")
    rng = np.random.default_rng(int(torch.randint(2**62, ())) if seed is None else seed)
    positions = np.empty(0, np.int64)
    if count:
        positions = _PATTERNS[pattern](rng, size // shape[-1], shape[-1], count)
        positions.sort()
    indices = torch.from_numpy(np.stack(np.unravel_index(positions, shape)))
    del positions
    entries = _values(rng, count, values, dtype)
    coo = torch.sparse_coo_tensor(
        indices, entries, tuple(shape), is_coalesced=True, check_invariants=False
    )
    return convert(coo, layout)


def _values(rng: Rng, count: int, span: tuple[float, float], dtype: torch.dtype) -> torch.Tensor:
    entries = torch.zeros(count, dtype=dtype)
    # A range that includes zero may give zeros, especially in an integer dtype. Draw those again.
    for _ in range(100):
        missing = entries == 0
        if not (needed := int(missing.sum())):
            return entries
        entries[missing] = torch.from_numpy(rng.uniform(*span, needed)).to(dtype)
    raise InputError(f"Nearly all values in the range {span} are zero in {dtype}. Widen the range.")
