"""Converts between sparse layouts, without a dense copy unless the dense layout is requested."""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch

from benchlib.errors import InputError, Unsupported, suggestion
from benchlib.machine.quotas import total_memory, usable_memory

TORCH_LAYOUTS = {
    "dense": torch.strided,
    "csr": torch.sparse_csr,
    "coo": torch.sparse_coo,
    "csc": torch.sparse_csc,
    "bsr": torch.sparse_bsr,
}
LAYOUTS = tuple(TORCH_LAYOUTS)
_DENSE_COPIES = 16  # memory must hold the operands, results and checked outputs of several variants
# One dense product holds two operands, a result and the checked copy of it.
_COPIES_IN_FREE_MEMORY = 4


@contextlib.contextmanager
def without_beta_notice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (.* support is in beta|invariant checks)")
        yield


def fits_dense(shape: Sequence[int], itemsize: int = 8) -> bool:
    """Return whether a dense tensor fits into 1/16 of all memory and 1/4 of the free memory."""
    size = math.prod(shape) * itemsize
    # The limit on total memory is usually the stricter one, so that all processes agree.
    return (
        size * _DENSE_COPIES <= total_memory() and size * _COPIES_IN_FREE_MEMORY <= usable_memory()
    )


def require_dense_fits(shape: Sequence[int], itemsize: int) -> None:
    if not fits_dense(shape, itemsize):
        raise Unsupported(
            f"The dense form of {'×'.join(f'{side:,}' for side in shape)} would take "
            f"{math.prod(shape) * itemsize / 2**30:,.1f} GiB, which is too much for this machine."
        )


def convert(
    tensor: torch.Tensor, layout: str, block: tuple[int, int] | None = None
) -> torch.Tensor:
    """Return the tensor in another layout.

    `block` is the height and width of BSR's blocks. By default, it is chosen to fit the non-zeros.
    """
    if layout not in TORCH_LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. {suggestion(layout, LAYOUTS)}")
    if layout == "dense":
        require_dense_fits(tensor.shape, tensor.dtype.itemsize)
        return tensor.to_dense()
    if layout != "coo" and tensor.ndim != 2:
        raise Unsupported(f"{layout.upper()} needs a matrix, but this has {tensor.ndim} axes.")
    with without_beta_notice():
        # Conversions to and from BSR go through SciPy, which has no 16-bit floats.
        involves_bsr = layout == "bsr" or tensor.layout == torch.sparse_bsr
        if involves_bsr and tensor.dtype in (torch.float16, torch.bfloat16):
            return convert(tensor.float(), layout, block).to(tensor.dtype)
        if tensor.layout == torch.sparse_bsr:
            tensor = from_scipy(to_scipy(tensor).tocsr()).to(tensor.device)
        if layout == "coo":
            return tensor.to_sparse_coo().coalesce()
        if layout == "bsr":
            return _to_bsr(tensor, block or fitting_block(tensor))
        return tensor.to_sparse(layout=TORCH_LAYOUTS[layout])


def _to_bsr(matrix: torch.Tensor, block: tuple[int, int]) -> torch.Tensor:
    """Convert to BSR through SciPy. torch 2.4 would visit every block, even the empty ones."""
    if any(size < 1 or side % size for side, size in zip(matrix.shape, block, strict=True)):
        raise InputError(f"A block of {block} does not divide the shape {tuple(matrix.shape)}.")
    bsr = to_scipy(convert(matrix, "csr")).tobsr(block)
    bsr.sort_indices()
    starts, columns = (torch.from_numpy(part).long() for part in (bsr.indptr, bsr.indices))
    values = torch.from_numpy(bsr.data)
    made = torch.sparse_bsr_tensor(starts, columns, values, bsr.shape, check_invariants=False)
    return made.to(matrix.device)


def fitting_block(matrix: torch.Tensor) -> tuple[int, int]:
    """Return the largest BSR block, of side 2, 4, 8 or 16, that is at least half full on average.

    Each side is reduced until it divides the shape. The smallest block is used if none is half
    full.
    """
    rows, columns = convert(matrix, "coo").indices().cpu().numpy()

    def block_up_to(limit: int) -> tuple[int, int]:
        return _largest_divisor(matrix.shape[0], limit), _largest_divisor(matrix.shape[1], limit)

    best = block_up_to(2)
    for height, width in map(block_up_to, (4, 8, 16)):
        blocks = np.sort(rows // height * matrix.shape[1] + columns // width)
        stored_blocks = np.count_nonzero(np.diff(blocks)) + 1
        if stored_blocks * height * width > 2 * len(rows):
            break
        best = height, width
    return best


def _largest_divisor(number: int, limit: int) -> int:
    return max(n for n in range(1, limit + 1) if number % n == 0)


def from_scipy(matrix: Any) -> torch.Tensor:
    """Return a SciPy matrix as a CSR tensor, with duplicates summed and explicit zeros dropped."""
    csr = scipy.sparse.csr_array(matrix)
    csr.sum_duplicates()
    csr.eliminate_zeros()
    starts, columns = (torch.from_numpy(part).long() for part in (csr.indptr, csr.indices))
    with without_beta_notice():
        return torch.sparse_csr_tensor(
            starts, columns, torch.from_numpy(csr.data), csr.shape, check_invariants=False
        )


def _parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the tensor's values, followed by its index tensors."""
    if tensor.layout == torch.strided:
        return [tensor]
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), *tensor._indices()]
    if tensor.layout == torch.sparse_csc:
        return [tensor.values(), tensor.row_indices(), tensor.ccol_indices()]
    return [tensor.values(), tensor.col_indices(), tensor.crow_indices()]


def to_scipy(tensor: torch.Tensor) -> Any:
    """Return the SciPy array of the same layout, or the NumPy array for a dense tensor."""
    values, *indices = (part.numpy(force=True) for part in _parts(tensor))
    if tensor.layout == torch.strided:
        return values
    # SciPy's own constructors pick 32-bit indices wherever they suffice.
    if max(*tensor.shape, values.size) < 2**31:
        indices = [part.astype(np.int32) for part in indices]
    if tensor.layout == torch.sparse_coo:
        return scipy.sparse.coo_array((values, tuple(indices)), shape=tensor.shape)
    return scipy_class(layout_name(tensor))((values, *indices), shape=tensor.shape)


def scipy_class(layout: str) -> Any:
    return getattr(scipy.sparse, f"{layout}_array")


def layout_name(value: Any) -> str:
    if scipy.sparse.issparse(value):
        return str(value.format)
    names = {layout: name for name, layout in TORCH_LAYOUTS.items()}
    return names.get(getattr(value, "layout", torch.strided), "bsc")


def nonzeros(tensor: torch.Tensor) -> int:
    """Return the number of non-zeros. Stored zeros, as in BSR's blocks, are not counted."""
    return int(_parts(tensor)[0].count_nonzero())


def sparsity(tensor: torch.Tensor) -> float:
    """Return the fraction of zeros, rounded so that the density has three significant digits."""
    density = nonzeros(tensor) / max(1, tensor.numel())
    return round(1 - float(f"{density:.3g}"), 15)


def storage_bytes(value: Any) -> int:
    """Return the bytes in the values and indices of a tensor, or of a NumPy or SciPy array."""
    if isinstance(value, torch.Tensor):
        return sum(part.nbytes for part in _parts(value))
    if not scipy.sparse.issparse(value):
        return int(value.nbytes)
    indices = (value.row, value.col) if value.format == "coo" else (value.indices, value.indptr)
    return sum(part.nbytes for part in (value.data, *indices))
