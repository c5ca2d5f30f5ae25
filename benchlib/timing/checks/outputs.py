"""Decides whether two outputs agree."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from benchlib.timing.checks.snapshots import Labels, Numbers, Snapshot, Unchecked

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
# Rounding errors add up as state moves, so a value may also be off by this many times rtol of the
# distance that it has moved. In float32, that is 1% of the distance.
_RTOLS_PER_DISTANCE = 100
# Adam turns a gradient that is pure rounding noise into a full step. So once state has moved, this
# share of the values may differ by any amount.
_UNSTABLE_SHARE = 0.1


class Tolerance(NamedTuple):
    """Each value may be off by scale × (atol + rtol × |expected|).

    By default, rtol follows the dtype, and atol is rtol × the tensor's typical magnitude. So
    cancellation near zero passes, and a tensor of tiny values is still checked.
    """

    rtol: float | None = None
    atol: float | None = None
    scale: float = 1.0
    tf32: bool = False  # whether products were rounded to TF32 on the way


@dataclass
class Agreement:
    problem: str = ""  # empty when the outputs agree
    max_error: float | None = None
    relative_error: float | None = None
    informative: bool = False  # False when there was nothing but None, zeros and NaN to compare
    unchecked: list[str] = field(default_factory=list)  # the parts that were passed over
    values: int = 0
    wrong_values: int = 0
    figures: dict[str, Any] = field(default_factory=dict)  # a judge's, which become columns


def compare_outputs(
    expected: Snapshot, actual: Snapshot, tolerance: Tolerance, start: Snapshot | None = None
) -> Agreement:
    """For a workload with state, `start` is the expected output of its first call."""
    unchecked = _unchecked(expected, actual) | _unchecked(actual, expected)
    expected, actual = (
        {
            path: leaf
            for path, leaf in one.items()
            if path not in unchecked and (path in other or not isinstance(leaf, Labels))
        }
        for one, other in ((expected, actual), (actual, expected))
    )
    if unmatched := expected.keys() ^ actual.keys():
        path = max(unmatched)
        return Agreement(f"only {'the baseline' if path in expected else 'this one'} has {path}")
    result, only_values_differ = Agreement(), True
    result.unchecked = [f"{path} ({kind})" for path, kind in unchecked.items()]
    for path, old in expected.items():
        new, problem = actual[path], ""
        if not (isinstance(old, Numbers) and isinstance(new, Numbers)):
            result.informative |= old is not None and not isinstance(old, Labels)
            if type(old) is not type(new) or not bool(old == new):
                old, new = (
                    leaf.values if isinstance(leaf, Numbers) else leaf for leaf in (old, new)
                )
                problem, only_values_differ = (
                    f"is {new!r:.60}, and the baseline's is {old!r:.60}",
                    False,
                )
        elif old.values.shape != new.values.shape:
            shapes = tuple(new.values.shape), tuple(old.values.shape)
            problem = "has shape {}, and the baseline's has {}".format(*shapes)
            only_values_differ = False
        else:
            distance = _distance(start.get(path), old) if start else 0.0
            problem = _compare_values(old, new, tolerance, distance, result)
        if problem and not result.problem:
            result.problem = f"{path} {problem}"
    if start and only_values_differ and result.wrong_values <= _UNSTABLE_SHARE * result.values:
        result.problem = ""
    return result


def _unchecked(one: Snapshot, other: Snapshot) -> dict[str, str]:
    """The types to pass over, by path. Such an object can't stand in for the other's numbers."""
    return {
        path: leaf.kind
        for path, leaf in one.items()
        if isinstance(leaf, Unchecked) and isinstance(other.get(path), Unchecked | None)
    }


def _distance(start: object, now: Numbers) -> float:
    """How far the values have typically moved."""
    if not isinstance(start, Numbers) or start.values.shape != now.values.shape:
        return 0.0
    return _typical_magnitude(torch.sub(*map(_widened, _aligned(start.values, now.values))))


def _compare_values(
    old: Numbers, new: Numbers, tolerance: Tolerance, distance: float, into: Agreement
) -> str:
    """Updates the errors and counts in `into`. Returns what is wrong, or an empty string."""
    expected, actual = _aligned(old.values, new.values)
    magnitude = _typical_magnitude(expected)
    rtol = tolerance.rtol
    if rtol is None:
        rtol = max(_default_rtol(old.precision), _default_rtol(new.precision))
        if rtol and tolerance.tf32:  # it has as many digits as float16
            rtol = max(rtol, DEFAULT_RTOL[torch.float16])
    atol = rtol * magnitude if tolerance.atol is None else tolerance.atol
    atol = tolerance.scale * atol + min(1, _RTOLS_PER_DISTANCE * rtol) * distance
    rtol *= tolerance.scale
    wrong, largest, relative = 0, 0.0, 0.0
    if expected.dtype != actual.dtype or not magnitude or not torch.equal(expected, actual):
        for some_expected, some_actual in zip(
            expected.split(_CHUNK), actual.split(_CHUNK), strict=True
        ):
            error, size = _errors(some_expected, some_actual)
            if len(size):
                largest = max(largest, worst := float(error.max()))
                if worst > atol:
                    wrong += int((error > atol + rtol * size).sum())
                relative = max(relative, float((error / (size + (magnitude or 1.0))).max()))
    into.informative |= magnitude > 0
    into.max_error = max(into.max_error or 0.0, largest)
    into.relative_error = max(into.relative_error or 0.0, relative)
    into.values += len(expected)
    into.wrong_values += wrong
    if not wrong:
        return ""
    return (
        f"differs from the baseline's in {wrong:,} of {len(expected):,} values "
        f"(largest error {largest:.2g}; rtol {rtol:.2g}, atol {atol:.2g})"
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
