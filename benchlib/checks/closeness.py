"""Decides whether two arrays of the same shape agree.

Each value must be within a tolerance. A tolerance alone can pass a wrong answer, so there is a
second test with *controls*, which are answers known to be wrong. The error must be well below that
of the controls, unless rounding explains it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchlib.checks.snapshots import Numbers
from benchlib.results.records import Arithmetic

# These tolerances allow for another order of summation, and are far below the error of a wrong
# formula.
DEFAULT_RTOL = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
# In 16 bits, rounding errors grow with the square root of the number of operators. The default
# tolerances allow for this many operators.
_SHALLOW_OPERATORS = 32
# The mean error that one operator causes, in epsilons.
_EPSILONS_PER_OPERATOR = 0.25
# A mean error of this many epsilons is always allowed.
_MIN_EPSILONS = 0.5
# In wider types, the order of a long sum can explain a mean error of this share of the tolerance.
_WIDE_ROUNDING_SHARE = 0.1
# The mean error of many values may be this share of the tolerance for a single value. A small value
# among large ones may have as much error as the large ones have on average.
_MEAN_SHARE = 0.3
# An error must be below this share of a control's error. A constant output's error can be as low
# as 0.7 of it, so the share must be well below 0.7.
CONTROL_SHARE = 0.4
# With fewer values than this, a control may be close by chance.
_MANY_VALUES = 32
# The mean error of fewer values varies more, so it may be this many times as large.
_FEW_VALUES_ROUNDING_FACTOR = 3
# A row or column is judged on its own if it has this many values, and if over this share of them
# are non-zero.
_MIN_SLICE_VALUES = 4
_MIN_FILLED_SHARE = 0.9
# A correct row or column may have errors of up to this share of the whole tensor's rounding error,
# however small its own values are.
_SLICE_ROUNDING_SHARE = 1 / 3
# A short row or column is wrong only if its error is this many times that of the median one.
_FEW_VALUES_FACTOR = 4
# If more values than this are wrong, cancellation is not the cause.
_MAX_CANCELLATIONS = 256
# An activation such as GELU makes most values small, but a few of those keep the rounding error of
# its larger input. So in 16 bits, this share of the values may be off by this many times atol.
_OUTLIER_SHARE = 0.01
_OUTLIER_FACTOR = 8
# Rounding errors go both ways. They are one-sided if this share of them points towards zero, or
# this share points away from it.
_ONE_SIDED_SHARE = 0.95
# The mean of one-sided errors may be only this share of rtol.
_ONE_SIDED_RTOL_SHARE = 0.1
# Values are compared this many at a time, so that a huge output needs no huge temporary arrays.
_CHUNK = 1 << 18
# Magnitudes and mean errors come from a sample of about this many values.
_SAMPLE = 10_007
# A value that fills more than this share of an array is taken to be a mask or padding.
_PADDING_SHARE = 0.1
# Rounding errors add up while a workload's state changes. So a value may also be off by this
# factor × rtol × the distance that it has moved. In float32, that is 1% of the distance.
_RTOLS_PER_DISTANCE = 100


class Tolerance(NamedTuple):
    """The allowed error of each value, which is scale × (atol + rtol × |expected|).

    By default, rtol depends on the precision of the arithmetic, and atol is rtol × the array's
    typical magnitude. So cancellation near zero passes, and an array of tiny values is still
    checked.
    """

    rtol: float | None = None
    atol: float | None = None
    scale: float = 1.0  # larger for later calls, and smaller to test whether a call repeats itself
    arithmetic: Arithmetic = Arithmetic()


@dataclass
class Closeness:
    """The result of comparing two arrays."""

    problem: str = ""  # empty if the arrays agree
    values: int = 0
    wrong_values: int = 0
    max_error: float = 0.0
    relative_error: float = 0.0  # the smallest rtol with which every value would pass
    magnitude: float = 0.0
    default_rtol: float = 0.0  # for the less precise arithmetic of the two variants
    loosened_for: str = ""  # the precision that set the tolerance, if it is not the arrays' dtype
    tells_apart: bool = True  # False if a wrong answer is about as close, and would pass too


def compare_arrays(
    old: Numbers, new: Numbers, tolerance: Tolerance, other: Numbers | None, start: Numbers | None
) -> Closeness:
    """Compare a variant's array, `new`, with the baseline's, `old`.

    `other` is the baseline's array for another input, which serves as a control. For a workload
    with state, `start` is the baseline's array from its first call.
    """
    expected, actual = aligned(old.values, new.values)
    found = Closeness(values=len(expected), magnitude=typical_magnitude(expected))
    if expected.dtype == actual.dtype and torch.equal(expected, actual):
        return found
    control = None if other is None or old.values.is_sparse else other.values.to_dense().flatten()
    if control is not None and found.values < _MANY_VALUES:  # a sum may be near zero by chance
        found.magnitude = max(found.magnitude, typical_magnitude(control))

    precision = precision_of(old, new, tolerance.arithmetic)
    found.default_rtol = _default_rtol(precision) * _depth_factor(precision, tolerance.arithmetic)
    rtol = tolerance.rtol
    if rtol is None:
        rtol = found.default_rtol
        if precision not in (old.precision, new.precision) and rtol:
            is_tf32 = str(precision) != f"torch.{tolerance.arithmetic.dtype}"
            found.loosened_for = "TF32" if is_tf32 else tolerance.arithmetic.dtype
    atol = rtol * found.magnitude if tolerance.atol is None else tolerance.atol
    atol = tolerance.scale * atol + min(1, _RTOLS_PER_DISTANCE * rtol) * _distance(start, old)
    is_default = tolerance.rtol is None and tolerance.atol is None
    wrong = _find_wrong_values(expected, actual, rtol * tolerance.scale, atol, is_default, found)
    if tolerance.atol is None and _is_float(expected) and _is_float(actual):
        wrong = _without_cancellations(old.values, wrong, actual, rtol * tolerance.scale)
        rounds_repeatedly = precision.itemsize <= 2 and tolerance.arithmetic.operators > 1
        may_have_outliers = rounds_repeatedly or tolerance.arithmetic.tf32
        if may_have_outliers and len(wrong) <= _OUTLIER_SHARE * found.values:
            error, _ = errors(expected[wrong], actual[wrong])
            wrong = wrong[error > _OUTLIER_FACTOR * atol]
    found.wrong_values = len(wrong)
    if found.wrong_values:
        found.problem = "differs from the baseline's"
        if found.values > 1:
            found.problem += f" in {found.wrong_values:,} of {found.values:,} values"
    elif found.max_error and start is None and _is_float(expected) and _is_float(actual):
        rounding = _rounding(precision, tolerance.arithmetic, found.values)
        _judge_by_controls(expected, actual, control, rounding, rtol, is_default, found)
        if is_default and not (found.problem or old.values.is_sparse):
            found.problem = _wrong_slice(old.values, new.values, rounding * found.magnitude, found)
    return found


def _is_float(values: torch.Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()


def precision_of(old: Numbers, new: Numbers, arithmetic: Arithmetic) -> torch.dtype:
    """Return the least precise dtype in which either array was computed.

    TF32 counts as float16, which has as many significant digits.
    """
    types = [old.precision, new.precision]
    if any(map(_default_rtol, types)):
        if arithmetic.dtype:
            types.append(getattr(torch, arithmetic.dtype))
        if arithmetic.tf32:
            types.append(torch.float16)
    return max(types, key=_default_rtol)


def _default_rtol(dtype: torch.dtype) -> float:
    return DEFAULT_RTOL.get(dtype, torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)


def _depth_factor(precision: torch.dtype, arithmetic: Arithmetic) -> float:
    """Return the factor by which a long computation in 16 bits widens the default rtol."""
    is_16_bit = precision.itemsize <= 2
    return max(1.0, math.sqrt(arithmetic.operators / _SHALLOW_OPERATORS)) if is_16_bit else 1.0


def _rounding(precision: torch.dtype, arithmetic: Arithmetic, values: int) -> float:
    """Return the mean relative error that rounding alone may cause."""
    if precision.itemsize > 2 or arithmetic.tf32:  # for TF32, the operators were not counted
        share = _WIDE_ROUNDING_SHARE if values >= _MANY_VALUES and not arithmetic.tf32 else 1
        return share * _default_rtol(precision)
    epsilons = max(_MIN_EPSILONS, _EPSILONS_PER_OPERATOR * math.sqrt(arithmetic.operators))
    if values < _MANY_VALUES:
        epsilons *= _FEW_VALUES_ROUNDING_FACTOR
    return epsilons * torch.finfo(precision).eps


def _find_wrong_values(
    expected: torch.Tensor,
    actual: torch.Tensor,
    rtol: float,
    atol: float,
    is_default: bool,
    into: Closeness,
) -> torch.Tensor:
    """Return the indices of the wrong values, and record the largest errors in `into`."""
    indices = [torch.zeros(0, dtype=torch.int64, device="cpu")]
    for start in range(0, len(expected), _CHUNK):
        old, new = expected[start : start + _CHUNK], actual[start : start + _CHUNK]
        error, size = errors(old, new)
        into.max_error = max(into.max_error, float(error.max()))
        relative = float((error / (size + (into.magnitude or 1.0))).max())
        into.relative_error = max(into.relative_error, relative)
        allowed = atol + rtol * size
        if is_default and _is_float(old) != _is_float(new):
            # Integer outputs must be equal, even if one side returns them as floats. They may
            # differ only as far as the float type can't represent the integer.
            integers, floats = (new, old) if _is_float(old) else (old, new)
            allowed = allowed.clamp(max=0.49) + errors(integers, integers.to(floats.dtype))[0]
        indices.append((error > allowed).nonzero()[:, 0] + start)
    return torch.cat(indices)


def _without_cancellations(
    expected: torch.Tensor, wrong: torch.Tensor, actual: torch.Tensor, rtol: float
) -> torch.Tensor:
    """Return `wrong` without the indices whose error is rounding noise for their row or column.

    A small value in a row or a column of large values has the rounding error of the large ones.
    `expected` has its original shape, and `actual` is flat.
    """
    if expected.dim() < 2 or expected.is_sparse or not 0 < len(wrong) <= _MAX_CANCELLATIONS:
        return wrong
    error = errors(expected.flatten()[wrong], actual[wrong])[0]
    magnitudes = torch.zeros_like(error)
    for axis, indices in enumerate(torch.unravel_index(wrong, expected.shape)):
        if expected.numel() // expected.shape[axis] >= _MANY_VALUES:
            for index in indices.unique():
                own = typical_magnitude(expected.select(axis, index).flatten())
                magnitudes[indices == index] = magnitudes[indices == index].clamp(min=own)
    return wrong[error > _MEAN_SHARE * rtol * magnitudes]


def _judge_by_controls(
    expected: torch.Tensor,
    actual: torch.Tensor,
    control: torch.Tensor | None,
    rounding: float,
    rtol: float,
    is_default: bool,
    into: Closeness,
) -> None:
    """Record a problem in `into` if the mean error is too large for a correct answer.

    The error is compared with that of two controls: the answer to another input, and the right
    values in another order. It is then compared with what rounding can explain.
    """
    indices = _sample_indices(len(expected))
    old = expected[indices]
    is_many = len(expected) >= _MANY_VALUES
    error = rms_relative_error(old, actual[indices], into.magnitude)
    controls = {}
    if control is not None:
        controls["the answer to another input"] = control[indices]
    if is_many and is_default:
        controls["the right values in another order"] = old[_shuffled(len(old))]
    for name, control_values in controls.items():
        control_error = rms_relative_error(old, control_values, into.magnitude)
        # If the correct output is constant, the control has no error and proves nothing.
        if control_error and error > CONTROL_SHARE * control_error:
            if is_default and error > rounding:
                into.problem = (
                    f"is hardly closer to the baseline's than a wrong answer, such as {name}"
                )
                return
            if is_many and control_error > rounding:
                into.tells_apart = False
    if not (is_default and is_many) or old.is_complex() or actual.is_complex():
        return
    # The sign is +1 where an error points away from zero, and -1 where it points towards zero.
    signs = ((widened(actual[indices]) - widened(old)) * old.sign()).sign()
    # If a share p of the signs is +1 and the rest is -1, their mean is 2p - 1.
    is_one_sided = abs(float(signs.nansum())) > (2 * _ONE_SIDED_SHARE - 1) * len(signs)
    is_loose = rtol >= DEFAULT_RTOL[torch.float16]
    share = _MEAN_SHARE if is_loose else _ONE_SIDED_RTOL_SHARE
    if (is_loose or is_one_sided) and error > max(rounding, rtol * share):
        into.problem = "differs from the baseline's by more, on average, than rounding explains"


def rms_relative_error(expected: torch.Tensor, actual: torch.Tensor, magnitude: float) -> float:
    """Return the root mean square of the errors, each relative to its value plus `magnitude`."""
    error, size = errors(expected, actual)
    return float((error / (size + (magnitude or 1.0))).clamp(max=1).square().mean().sqrt())


def _wrong_slice(
    expected: torch.Tensor, actual: torch.Tensor, noise: float, found: Closeness
) -> str:
    """Describe a row, column or channel that is wrong, or return an empty string.

    A slice of small values can pass the tolerance although it is hardly closer than zeros would be.
    """
    noise *= _SLICE_ROUNDING_SHARE
    if found.max_error <= noise or expected.dim() < 2:
        return ""
    error, size = (each.view(expected.shape) for each in errors(*aligned(expected, actual)))
    for axis, length in enumerate(expected.shape):
        if length > 1 and expected.numel() // length >= _MIN_SLICE_VALUES:
            others = [each for each in range(expected.dim()) if each != axis]
            mean, content = error.mean(others), size.mean(others)
            is_filled = size.count_nonzero(others) * length > expected.numel() * _MIN_FILLED_SHARE
            is_wrong = is_filled & (mean > noise) & (mean > CONTROL_SHARE * content)
            if expected.numel() // length < _MANY_VALUES:  # a few values may all be small by chance
                is_wrong &= mean > _FEW_VALUES_FACTOR * mean.median()
            if is_wrong.any():
                index = ", ".join([":"] * axis + [str(int(is_wrong.nonzero()[0]))])
                return f"is wrong in [{index}], whose values are small compared with the others"
    return ""


def _sample_indices(count: int) -> torch.Tensor | slice:
    """Return the indices of a random sample. Even steps could stay within one column."""
    if count <= _SAMPLE:
        return slice(None)
    return torch.randint(count, (_SAMPLE,), generator=_generator(), device="cpu")


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=_generator(), device="cpu")


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _distance(start: Numbers | None, now: Numbers) -> float:
    """Return the typical distance that the values have moved since `start`."""
    if start is None:
        return 0.0
    moves = torch.sub(*map(widened, aligned(start.values, now.values)))
    return _median_size(moves[_sample_indices(len(moves))]) or _median_size(moves)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def errors(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the absolute errors, and the magnitudes of the expected values.

    NaN and infinity agree only with themselves.
    """
    both_float32 = expected.dtype == actual.dtype == torch.float32  # close values subtract exactly
    a, b = (expected, actual) if both_float32 else (widened(expected), widened(actual))
    error = (a - b).abs()
    if expected.dtype == actual.dtype == torch.int64:
        # float64 can't tell large neighbouring integers apart.
        error = torch.maximum(error, (expected != actual).double())
    if len(error) and not error.max().isfinite():
        error = error.nan_to_num(torch.inf, torch.inf)
        error[(a == b) | (a.isnan() & b.isnan())] = 0
    return error, a.abs().nan_to_num_(0, 0)


def typical_magnitude(values: torch.Tensor) -> float:
    """Return the median magnitude of the finite, non-zero values, ignoring masks and padding."""
    some = widened(values[_sample_indices(len(values))])
    some = some[(some != 0) & some.isfinite()]
    if not len(some):
        return _median_size(widened(values[values != 0]))
    parts = some.abs() if some.is_complex() else some
    overall_median = _median_size(parts)
    _, inverse, counts = parts.unique(return_inverse=True, return_counts=True)
    is_data = counts[inverse] <= max(1, _PADDING_SHARE * len(parts))
    if is_data.any():
        parts = parts[is_data]
    # An additive mask gives values such as x - 1e4. They are large, but the gaps between them have
    # the size of x. So the result is capped at 4 times a small gap between random pairs, or at 4
    # times the smallest magnitude if that is larger.
    spread = (parts - parts[_shuffled(len(parts))]).abs()
    spread = spread[spread > 0]
    small_gap = float(spread.quantile(0.25)) if len(spread) >= _MANY_VALUES else math.inf
    return min(overall_median, _median_size(parts), 4 * max(small_gap, float(parts.abs().min())))


def _median_size(values: torch.Tensor) -> float:
    sizes = values.abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if len(sizes) else 0.0


def aligned(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return both tensors' values as flat tensors whose positions correspond.

    If both tensors are sparse, they are not made dense.
    """
    if not (
        expected.is_sparse and actual.is_sparse and expected.sparse_dim() == actual.sparse_dim()
    ):
        return expected.to_dense().flatten(), actual.to_dense().flatten()
    indices = torch.cat([expected.indices(), actual.indices()], dim=1)

    def spread(*parts: torch.Tensor) -> torch.Tensor:
        values = torch.cat([widened(part) for part in parts])
        union = torch.sparse_coo_tensor(indices, values, expected.shape, check_invariants=False)
        return union.coalesce().values().flatten()

    a, b = expected.values(), actual.values()
    return spread(a, torch.zeros_like(b)), spread(torch.zeros_like(a), b)
