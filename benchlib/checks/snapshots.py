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
from numpy import ma  # otherwise NumPy loads it lazily, again in every fork

from benchlib.values.contents import is_dense
from benchlib.values.leaves import is_scipy_sparse, leaves
from benchlib.values.sizes import describe_size


class Numbers(NamedTuple):
    """A copy of a numeric part of an output."""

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
    """A copy of an output's parts, by a path such as "output[0]['logits']".

    Each part is a `Numbers`, a `Labels`, an `Unchecked` or a copy of some other value.
    """

    form = ""  # a description for messages, such as "a tuple of 2 items"


# torch can store these dtypes but has few operators for them, so they are converted.
_WIDER = {torch.uint16: torch.int64, torch.uint32: torch.int64, torch.uint64: torch.int64}
_WIDER[torch.complex32] = torch.complex64
# Values of these types are singletons, so they stay equal when sent to another process.
_SINGLETONS = (enum.Enum, torch.dtype)
_MAX_NAMED_KEYS = 6
# The check keeps several copies of an output, so an array with more values than this is sampled.
# The sample has about an eighth of this many values.
_MAX_VALUES = 1 << 27
_SAMPLED_PARTS = 8
# torch lacks these NumPy types, so they are converted.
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
            "numbers, which may be in tuples, lists or dicts. Or pass your own function as "
            "`check`, or check=False."
        )
    return copies


def copy_numbers(tensor: torch.Tensor) -> Numbers:
    return _numbers(_copy_tensor(_sample(tensor) if _is_huge(tensor) else tensor))


def _is_huge(leaf: Any) -> bool:
    is_plain = type(leaf) is np.ndarray or (torch.is_tensor(leaf) and is_dense(leaf))
    return is_plain and math.prod(leaf.shape) > _MAX_VALUES


def _sample(array: Any) -> Any:
    """Return evenly spaced values of a huge array, and all the values at its two ends.

    The ends are included because a kernel's last tile is the most likely to be wrong.
    """
    flat = (array.detach() if torch.is_tensor(array) else array).reshape(-1)
    step = len(flat) * _SAMPLED_PARTS // _MAX_VALUES
    end = _MAX_VALUES // _SAMPLED_PARTS // 4
    while math.gcd(step, len(flat)) > 1:  # otherwise the sample would miss some columns
        step += 1
    parts = [flat[:end], flat[::step], flat[-end:]]
    return torch.cat(parts) if torch.is_tensor(flat) else np.concatenate(parts)


def _form(output: Any) -> str:
    """Describe an output for a message, as in "a Tensor of shape 8×128"."""
    kind = type(output).__name__
    article = "an" if kind[0].lower() in "aeiou" or kind == "ndarray" else "a"
    if isinstance(output, Mapping):
        names = [str(name) for name in itertools.islice(output, _MAX_NAMED_KEYS + 1)]
        if len(names) > _MAX_NAMED_KEYS:
            names[-1] = "more"
        return f"{article} {kind} with {', '.join(names) or 'nothing'}"
    if isinstance(output, tuple | list):
        items = "item" if len(output) == 1 else "items"
        return f"{article} {kind} of {len(output):,} {items}"
    if hasattr(output, "shape") and (size := describe_size(output)):
        return f"{article} {kind} of shape {size}"
    return "None" if output is None else f"{article} {kind}"


def _split_table(leaf: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the labels and the values of a table or a column. Yield any other leaf unchanged."""
    if isinstance(leaf, np.ndarray) and leaf.dtype.names:
        for name in leaf.dtype.names:
            yield from _split_table(leaf[name], f"{path}[{name!r}]")
        return
    if type(leaf) is np.ndarray and leaf.dtype == object:
        yield from _split_objects(leaf, path)
        return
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
    values = leaf.to_numpy()
    if values.dtype != object or leaf.ndim == 1:
        yield from _split_table(values, path)
    else:
        for position in range(leaf.shape[1]):
            _, *parts = _split_table(leaf.iloc[:, position], f"{path}.iloc[:, {position}]")
            yield from parts  # without the index, which all the columns share


def _split_objects(cells: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield an array of objects as text, and then the arrays in it, joined into one.

    As text, two missing values are equal.
    """
    texts, arrays = [], []
    for cell in cells.flat:
        if isinstance(cell, list) and cell and all(isinstance(item, float) for item in cell):
            cell = np.array(cell)
        if isinstance(cell, np.ndarray):
            cell = torch.from_numpy(cell.copy()) if cell.dtype.kind in "biufc" else cell.tolist()
        if isinstance(cell, torch.Tensor):
            arrays.append(cell.detach().flatten())
            cell = f"an array of shape {tuple(cell.shape)}"
        texts.append(str(cell))
    yield path, np.array(texts).reshape(cells.shape)
    if arrays:
        yield f"{path}, with its arrays joined,", torch.cat(arrays)


def _split_arrow_table(table: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield the parts of a table from polars, PyArrow or a similar library.

    The paths are the same as for an equal pandas object.
    """
    names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    if names is None:
        yield from _split_table(np.asarray(table), path)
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
    """Return an array's values with zeros for the masked ones, and its mask or None."""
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
    # Only these types are converted. Others, such as dask's arrays, may do their work only when
    # they are converted, which would be outside the timed call.
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number | list):
        array = np.asarray(leaf)
        if array.dtype.kind not in "biufc":
            return array.tolist()
        # `.str` and the view turn aliases such as ulonglong into types that torch knows.
        dtype = np.dtype(_NARROWER.get(array.dtype.type, array.dtype.type)).str
        copied = _numbers(torch.from_numpy(np.array(array, order="C", dtype=dtype).view(dtype)))
        # A Python float often comes from `.item()`, and nothing tells which precision it had.
        first = leaf[0] if isinstance(leaf, list) else leaf
        is_python_number = isinstance(first, numbers.Number) and not isinstance(first, np.generic)
        if is_python_number and array.dtype.kind in "fc":
            return copied._replace(precision=torch.float32)
        return copied
    if (
        leaf is not None
        and type(leaf).__eq__ is object.__eq__
        and not isinstance(leaf, _SINGLETONS)
    ):
        return Unchecked(type(leaf).__name__)
    try:
        duplicate = copy.deepcopy(leaf)
        bool(duplicate == leaf)
    except (TypeError, ValueError, RuntimeError):  # it can't be copied, or == gives no single bool
        return Unchecked(type(leaf).__name__)
    return duplicate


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
