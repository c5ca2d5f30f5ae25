"""Copies an output into a form that later calls can't change, and that can be compared."""

import copy
import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ma  # NumPy would load it lazily, in every worker

from benchlib.timing.worker.leaves import is_scipy_sparse, leaves


class Numbers(NamedTuple):
    values: torch.Tensor  # on the CPU; dense, or sparse in the COO layout
    precision: torch.dtype  # the type whose default tolerance applies


Snapshot = dict[str, Any]  # by a path such as "output[0]['logits']": Numbers, or any other leaf


def snapshot(output: Any) -> Snapshot:
    copies = {}
    for path, leaf in leaves(output):
        values, hidden = _split_mask(leaf)
        copies[path] = _copy(values)
        if hidden is not None and hidden.any():
            copies[f"{path}.mask"] = _copy(hidden)
    return copies


def _split_mask(leaf: Any) -> tuple[Any, Any]:
    """A masked array's values, with zeros for the hidden ones, and where those are."""
    if isinstance(leaf, ma.MaskedArray):
        return leaf.filled(0), ma.getmaskarray(leaf)
    if isinstance(leaf, torch.masked.MaskedTensor):
        return leaf.to_tensor(0), ~leaf.get_mask()
    return leaf, None


def _copy(leaf: Any) -> Any:
    if is_scipy_sparse(leaf):
        coo = leaf.tocoo()
        indices = torch.from_numpy(np.array([coo.row, coo.col], dtype=np.int64))
        values = torch.from_numpy(coo.data.copy())
        leaf = torch.sparse_coo_tensor(indices, values, coo.shape, check_invariants=False)
    if isinstance(leaf, torch.Tensor):
        return Numbers(tensor := _copy_tensor(leaf), tensor.dtype)
    if isinstance(leaf, list) and isinstance(leaf[0], str | bytes):
        return leaf
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number | list):
        if (array := np.array(leaf, order="C")).dtype.kind not in "biufc":
            return array.tolist()
        tensor = torch.from_numpy(array)
        # A Python float often comes from `.item()`, and nothing tells which precision it had.
        first = leaf[0] if isinstance(leaf, list) else leaf
        is_python_float = array.dtype.kind in "fc" and not isinstance(
            first, np.ndarray | np.generic
        )
        return Numbers(tensor, torch.float32 if is_python_float else tensor.dtype)
    if leaf is not None and type(leaf).__eq__ is object.__eq__:
        raise TypeError(
            f"An output of type {type(leaf).__name__} can't be checked. Return tensors, arrays or "
            "numbers (in tuples, lists or dicts), or pass check=False or a function of your own."
        )
    return copy.deepcopy(leaf)


def _copy_tensor(leaf: torch.Tensor) -> torch.Tensor:
    tensor = leaf.detach()
    if tensor.is_nested:
        tensor = tensor.to_padded_tensor(0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout != torch.strided:
        return tensor.cpu().to_sparse_coo().clone().coalesce()
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
