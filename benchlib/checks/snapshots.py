"""Copies an output into a form that later calls can't change, and that can be compared."""

import copy
import enum
import itertools
import math
import numbers
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ma  # NumPy would load it lazily, in every fork

from benchlib.values.contents import is_dense
from benchlib.values.leaves import is_scipy_sparse, leaves
from benchlib.values.sizes import describe_size


class Numbers(NamedTuple):
    values: torch.Tensor  # on the CPU; dense, or sparse in the COO layout
    precision: torch.dtype  # the type whose default tolerance applies


@dataclass(frozen=True)
class Labels:
    """A table's index or columns. They are compared only if both outputs have them."""

    names: list[str]


@dataclass(frozen=True)
class Unchecked:
    """An object that can't be compared, such as a language model's cache."""

    kind: str


class Snapshot(dict[str, Any]):
    """By a path such as "output[0]['logits']": one of those, or another leaf."""

    form = ""  # what the output was, in the user's terms


# torch stores these types but hardly computes on them.
_WIDER = {torch.uint16: torch.int64, torch.uint32: torch.int64, torch.uint64: torch.int64}
_WIDER[torch.complex32] = torch.complex64
# There is only one of each of these, so it equals itself in another process too.
_NAMED = (enum.Enum, torch.dtype)
_MAX_NAMED_KEYS = 6
# The check keeps several copies of an output. Of a larger array, it takes about an eighth as many.
_MAX_VALUES = 1 << 27
_SAMPLED_PARTS = 8
# torch lacks these.
_NARROWER: dict[type, type] = {np.longdouble: np.float64, np.clongdouble: np.complex128}


def snapshot(output: Any) -> Snapshot:
    copies = Snapshot()
    copies.form = _form(output)
    for outer_path, outer in leaves(output):
        for path, leaf in _split_table(outer, outer_path):
            if _is_huge(leaf):
                copies[f"{path}.shape"] = tuple(leaf.shape)
                copies[f"most values of {path}"] = Unchecked("huge array")
                path, leaf = f"a sample of {path}", _sample(leaf)
            values, hidden = _split_mask(leaf)
            copies[path] = _copy(values)
            if hidden is not None and hidden.any():
                copies[f"{path}.mask"] = _copy(hidden)
    unchecked = [leaf for leaf in copies.values() if isinstance(leaf, Unchecked)]
    if unchecked and len(unchecked) == sum(leaf is not None for leaf in copies.values()):
        raise TypeError(
            f"An output of type {unchecked[0].kind} can't be checked. Return tensors, arrays or "
            "numbers (in tuples, lists or dicts), or pass check=False or a function of your own."
        )
    return copies


def copy_numbers(tensor: torch.Tensor) -> Numbers:
    return _numbers(_copy_tensor(_sample(tensor) if _is_huge(tensor) else tensor))


def _is_huge(leaf: Any) -> bool:
    is_plain = type(leaf) is np.ndarray or (torch.is_tensor(leaf) and is_dense(leaf))
    return is_plain and math.prod(leaf.shape) > _MAX_VALUES


def _sample(array: Any) -> Any:
    """Values from all over it, and both its ends, where a kernel's last tile may go wrong."""
    flat = (array.detach() if torch.is_tensor(array) else array).reshape(-1)
    step, end = len(flat) * _SAMPLED_PARTS // _MAX_VALUES, _MAX_VALUES // _SAMPLED_PARTS // 4
    while math.gcd(step, len(flat)) > 1:  # or it would meet only some of the columns
        step += 1
    parts = [flat[:end], flat[::step], flat[-end:]]
    return torch.cat(parts) if torch.is_tensor(flat) else np.concatenate(parts)


def _form(output: Any) -> str:
    kind = type(output).__name__
    article = f"a{'n' * (kind[0].lower() in 'aeiou' or kind == 'ndarray')} {kind}"
    if isinstance(output, Mapping):
        names = [str(name) for name in itertools.islice(output, _MAX_NAMED_KEYS + 1)]
        names[_MAX_NAMED_KEYS:] = ["more"] * (len(names) > _MAX_NAMED_KEYS)
        return f"{article} with {', '.join(names) or 'nothing'}"
    if isinstance(output, tuple | list):
        return f"{article} of {len(output):,} item{'s' * (len(output) != 1)}"
    if hasattr(output, "shape") and (size := describe_size(output)):
        return f"{article} of shape {size}"
    return "None" if output is None else article


def _split_table(leaf: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The values and the labels of a table or a column. Any other leaf stays as it is."""
    if hasattr(type(leaf), "__arrow_c_stream__") and not hasattr(leaf, "axes"):
        yield from _split_arrow_table(leaf, path)
        return
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(leaf, pandas.Index | pandas.api.extensions.ExtensionArray):
        leaf = pandas.Series(leaf)
    if pandas is None or not isinstance(leaf, pandas.Series | pandas.DataFrame):
        yield path, leaf
        return
    for name, axis in zip(("index", "columns"), leaf.axes, strict=False):
        yield f"{path}.{name}", Labels(list(map(str, axis)))
    if (values := leaf.to_numpy()).dtype != object:
        yield path, values
    elif leaf.ndim == 1:
        yield from _split_objects(values, path)
    else:
        for position in range(leaf.shape[1]):
            _, *parts = _split_table(leaf.iloc[:, position], f"{path}.iloc[:, {position}]")
            yield from parts  # without the index, which they share


def _split_objects(cells: Any, path: str) -> Iterator[tuple[str, Any]]:
    """A column of objects as text, in which a missing value equals another, and its arrays."""
    texts, arrays = [], []
    for cell in cells:
        if isinstance(cell, list) and cell and all(isinstance(item, float) for item in cell):
            cell = np.array(cell)
        if isinstance(cell, np.ndarray):
            cell = torch.from_numpy(cell.copy()) if cell.dtype.kind in "biufc" else cell.tolist()
        if isinstance(cell, torch.Tensor):
            arrays.append(cell.detach().flatten())
            cell = f"an array of shape {tuple(cell.shape)}"
        texts.append(str(cell))
    yield path, np.array(texts)
    if arrays:
        yield f"{path}, with its arrays joined,", torch.cat(arrays)


def _split_arrow_table(table: Any, path: str) -> Iterator[tuple[str, Any]]:
    """For polars, PyArrow and their kin. The paths are those of an equal pandas object."""
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    if names is None:
        values = np.asarray(table)
        yield from _split_objects(values, path) if values.dtype == object else [(path, values)]
        return
    yield f"{path}.columns", Labels(list(map(str, names)))
    parts = [
        part
        for i, name in enumerate(names)
        for part in _split_arrow_table(table[name], f"{path}.iloc[:, {i}]")
    ]
    columns = [column for _, column in parts]
    if columns and all(_is_numeric_column(column) for column in columns):
        yield path, np.stack(columns, axis=1)
    else:
        yield from parts


def _is_numeric_column(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf"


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
    if hasattr(type(leaf), "__dlpack__") and not isinstance(leaf, torch.Tensor | np.ndarray):
        try:
            leaf = torch.from_dlpack(leaf)
        except (BufferError, RuntimeError, TypeError):  # such as an array on several devices
            leaf = np.asarray(leaf)
    if isinstance(leaf, torch.Tensor):
        return _numbers(_copy_tensor(leaf))
    if isinstance(leaf, list) and isinstance(leaf[0], str | bytes):
        return leaf
    # Other objects that convert to an array, such as dask's, may do their work only then.
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number | list):
        if (array := np.asarray(leaf)).dtype.kind not in "biufc":
            return array.tolist()
        dtype = np.dtype(_NARROWER.get(array.dtype.type, array.dtype.type)).str
        copied = _numbers(torch.from_numpy(np.array(array, order="C", dtype=dtype).view(dtype)))
        # A Python float often comes from `.item()`, and nothing tells which precision it had.
        first = leaf[0] if isinstance(leaf, list) else leaf
        is_pythons = isinstance(first, numbers.Number) and not isinstance(first, np.generic)
        if is_pythons and array.dtype.kind in "fc":
            return copied._replace(precision=torch.float32)
        return copied
    if leaf is not None and type(leaf).__eq__ is object.__eq__ and not isinstance(leaf, _NAMED):
        return Unchecked(type(leaf).__name__)
    try:
        bool((own := copy.deepcopy(leaf)) == leaf)
    except (TypeError, ValueError, RuntimeError):  # its == gives no single answer
        return Unchecked(type(leaf).__name__)
    return own


def _numbers(tensor: torch.Tensor) -> Numbers:
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    dtype = torch.float32 if is_float8 else _WIDER.get(tensor.dtype, tensor.dtype)
    return Numbers(tensor.to(dtype), tensor.dtype)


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
