"""Copies a workload's output, and decides whether two outputs agree."""

import copy
import dataclasses
import numbers
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# These allow for another order of summation, and lie far below the error of a wrong formula.
DEFAULT_RTOL = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
# Values are compared this many at a time, so that a huge output needs no huge temporary arrays.
_CHUNK = 1 << 18
# The typical magnitude comes from a sample of about this many values.
_MAGNITUDE_SAMPLE = 10_007

Snapshot = dict[str, Any]  # from a path such as "output[0]['logits']" to a leaf


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """Each value inside nested tuples, lists, dicts and dataclasses, with its path."""
    if _is_scipy_sparse(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key!r}]")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]")
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name), f"{path}[{field.name!r}]")
    else:
        yield path, value


def _is_scipy_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def snapshot(output: Any) -> Snapshot:
    """A copy that later calls can't change, with every numeric leaf as a CPU tensor."""
    return {path: _copy(leaf) for path, leaf in leaves(output)}


def _copy(leaf: Any) -> Any:
    if _is_scipy_sparse(leaf):
        coo = leaf.tocoo()
        indices = torch.from_numpy(np.array([coo.row, coo.col], dtype=np.int64))
        values = torch.from_numpy(coo.data.copy())
        return torch.sparse_coo_tensor(
            indices, values, coo.shape, check_invariants=False
        ).coalesce()
    if isinstance(leaf, np.ndarray | np.generic | numbers.Number):
        array = np.array(leaf, order="C")
        # A float that float32 holds exactly most likely came from `.item()`, with its precision.
        if type(leaf) is float and abs(leaf) < 1e38 and float(np.float32(leaf)) == leaf:
            array = array.astype(np.float32)
        return torch.from_numpy(array) if array.dtype.kind in "biufc" else array.tolist()
    if not isinstance(leaf, torch.Tensor):
        if leaf is not None and type(leaf).__eq__ is object.__eq__:
            raise TypeError(
                f"An output of type {type(leaf).__name__} can't be checked. Return tensors, "
                "arrays or numbers (in tuples, lists or dicts), or pass check=False."
            )
        return copy.deepcopy(leaf)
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


@dataclass
class Agreement:
    problem: str = ""  # empty when the outputs agree
    max_error: float | None = None
    relative_error: float | None = None
    informative: bool = False  # False when there was nothing but None, zeros and NaN to compare


def compare_outputs(
    expected: Snapshot, actual: Snapshot, rtol: float | None, atol: float | None
) -> Agreement:
    """Each element may be off by atol + rtol × |expected|.

    By default atol is rtol × the typical magnitude of that tensor: cancellation near zero passes,
    and a tensor of tiny values is still checked.
    """
    if unmatched := expected.keys() ^ actual.keys():
        path = max(unmatched)
        return Agreement(f"only {'the baseline' if path in expected else 'this one'} has {path}")
    result = Agreement()
    for path, expected_leaf in expected.items():
        actual_leaf = actual[path]
        if isinstance(expected_leaf, torch.Tensor) and isinstance(actual_leaf, torch.Tensor):
            problem = _compare_tensors(expected_leaf, actual_leaf, rtol, atol, result)
        else:
            result.informative |= expected_leaf is not None
            same = type(expected_leaf) is type(actual_leaf) and bool(expected_leaf == actual_leaf)
            problem = (
                ""
                if same
                else f"is {actual_leaf!r:.60}, and the baseline's is {expected_leaf!r:.60}"
            )
        if problem and not result.problem:
            result.problem = f"{path} {problem}"
    return result


def _compare_tensors(
    expected: torch.Tensor,
    actual: torch.Tensor,
    rtol: float | None,
    atol: float | None,
    into: Agreement,
) -> str:
    """Updates the errors in `into`. Returns what is wrong, or an empty string."""
    if expected.shape != actual.shape:
        return f"has shape {tuple(actual.shape)}, and the baseline's has {tuple(expected.shape)}"
    if rtol is None:
        rtol = max(_default_rtol(expected.dtype), _default_rtol(actual.dtype))
    expected, actual = _aligned(expected, actual)
    scale = _typical_magnitude(expected)
    allowed = rtol * scale if atol is None else atol
    wrong, largest, relative = 0, 0.0, 0.0
    for a, b in zip(expected.split(_CHUNK), actual.split(_CHUNK), strict=True):
        error, size = _errors(a, b)
        if len(size):
            into.informative = into.informative or bool(size.any())
            largest = max(largest, worst := float(error.max()))
            if worst > allowed:
                wrong += int((error > allowed + rtol * size).sum())
            relative = max(relative, float((error / (size + (scale or 1.0))).max()))
    into.max_error = max(into.max_error or 0.0, largest)
    into.relative_error = max(into.relative_error or 0.0, relative)
    if not wrong:
        return ""
    return (
        f"differs from the baseline's in {wrong:,} of {len(expected):,} values "
        f"(largest error {largest:.2g}; rtol {rtol:.2g}, atol {allowed:.2g})"
    )


def _default_rtol(dtype: torch.dtype) -> float:
    return DEFAULT_RTOL.get(dtype, torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)


def _widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _errors(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Absolute errors and expected magnitudes. NaN and infinity agree only with themselves."""
    both_float32 = (
        expected.dtype == actual.dtype == torch.float32
    )  # the difference of close values is exact
    a, b = (expected, actual) if both_float32 else (_widened(expected), _widened(actual))
    error = (a - b).abs()
    if expected.dtype == actual.dtype == torch.int64:
        # float64 can't tell large neighbouring integers apart.
        error = torch.maximum(error, (expected != actual).double())
    if len(error) and not error.max().isfinite():
        error = error.nan_to_num(torch.inf, torch.inf)
        error[(a == b) | (a.isnan() & b.isnan())] = 0
    return error, a.abs().nan_to_num_(0, 0)


def _typical_magnitude(values: torch.Tensor) -> float:
    """The median of the finite non-zero magnitudes, which one huge value can't inflate."""
    for some in (values[:: len(values) // _MAGNITUDE_SAMPLE + 1], values):
        sizes = _widened(some[some != 0]).abs()
        if len(sizes := sizes[sizes.isfinite()]):
            return float(sizes.median())
    return 0.0


def _aligned(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat values at the same places. Two sparse tensors are never made dense."""
    if not (
        expected.is_sparse and actual.is_sparse and expected.sparse_dim() == actual.sparse_dim()
    ):
        return expected.to_dense().flatten(), actual.to_dense().flatten()
    places = torch.cat([expected.indices(), actual.indices()], dim=1)

    def spread(*parts: torch.Tensor) -> torch.Tensor:
        values = torch.cat([_widened(part) for part in parts])
        union = torch.sparse_coo_tensor(places, values, expected.shape, check_invariants=False)
        return union.coalesce().values().flatten()

    a, b = expected.values(), actual.values()
    return spread(a, torch.zeros_like(b)), spread(torch.zeros_like(a), b)
