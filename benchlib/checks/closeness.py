"""Decides whether two arrays of one shape agree.

Each value must be within a tolerance. But a tolerance alone can be blind, so the error must also be
well below that of *controls*, which are wrong answers, unless rounding explains it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from benchlib.checks.snapshots import Numbers
from benchlib.results.records import Arithmetic

# These allow for another order of summation, and lie far below the error of a wrong formula.
DEFAULT_RTOL = {
    torch.float64: 1e-9,
    torch.complex128: 1e-9,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
# Rounding to 16 bits adds up as the root of the number of operators. Those defaults allow for this
# many, and each adds this share of the type's epsilon to the mean error.
_SHALLOW_OPERATORS = 32
_EPSILONS_PER_OPERATOR = 0.25
_FEWEST_EPSILONS = 0.5
# In wider types, the order of a long sum can explain a mean error of this share of the tolerance.
_WIDE_ROUNDING_SHARE = 0.1
# The mean error of many values stays below this share of the tolerance for the worst one.
_MEAN_SHARE = 0.3
# The best constant has 0.7 of the error of an answer to another input.
CONTROL_SHARE = 0.4
# With fewer values than this, a control may be close by chance.
_MANY_VALUES = 32
_MIN_SLICE_VALUES = 4
# A row or a column may hold nothing but this share of the whole tensor's rounding errors.
_SLICE_ROUNDING_SHARE = 1 / 3
# A short one is wrong only if its error is this many times that of the usual one.
_FEW_VALUES_FACTOR = 4
# More wrong values than this are no cancellations.
_MAX_CANCELLATIONS = 256
# An activation such as GELU makes most values small, but a few of those keep the rounding error of
# its larger input. So in 16 bits, this share of the values may be off by this many times atol.
_OUTLIER_SHARE = 0.01
_OUTLIER_FACTOR = 8
# Rounding errs both ways. If this share of the values errs one way, a far smaller error counts.
_ONE_SIDED_SHARE = 0.95
_ONE_SIDED_RTOL_SHARE = 0.1
# Values are compared this many at a time, so that a huge output needs no huge temporary arrays.
_CHUNK = 1 << 18
# Magnitudes and mean errors come from a sample of about this many values.
_SAMPLE = 10_007
# A value that fills over this share of an array is a mask or a padding.
_FILLING_SHARE = 0.1
# Rounding errors add up as state moves, so a value may also be off by this many times rtol of the
# distance that it has moved. In float32, that is 1% of the distance.
_RTOLS_PER_DISTANCE = 100


class Tolerance(NamedTuple):
    """Each value may be off by scale × (atol + rtol × |expected|).

    By default, rtol follows the arithmetic, and atol is rtol × the array's typical magnitude. So
    cancellation near zero passes, and an array of tiny values is still checked.
    """

    rtol: float | None = None
    atol: float | None = None
    scale: float = 1.0
    arithmetic: Arithmetic = Arithmetic()


@dataclass
class Closeness:
    problem: str = ""  # empty if the arrays agree
    values: int = 0
    wrong_values: int = 0
    max_error: float = 0.0
    relative_error: float = 0.0  # the least rtol that every value is within
    magnitude: float = 0.0
    default_rtol: float = 0.0  # for the arithmetic of the two
    loosened_for: str = ""  # the arithmetic that has set the tolerance, if not the arrays' own
    tells_apart: bool = True  # False if a control is about as close, and passes too


def compare_arrays(
    old: Numbers, new: Numbers, tolerance: Tolerance, other: Numbers | None, start: Numbers | None
) -> Closeness:
    """`other` is the baseline's for another input. With state, `start` is its first one."""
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
        is_deep = precision.itemsize <= 2 and tolerance.arithmetic.operators > 1
        if (is_deep or tolerance.arithmetic.tf32) and len(wrong) <= _OUTLIER_SHARE * found.values:
            wrong = wrong[errors(expected[wrong], actual[wrong])[0] > _OUTLIER_FACTOR * atol]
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
    """The least precise of the types that the two were computed in. TF32 has float16's digits."""
    types = [old.precision, new.precision]
    if any(map(_default_rtol, types)):
        types += [getattr(torch, arithmetic.dtype)] if arithmetic.dtype else []
        types += [torch.float16] * arithmetic.tf32
    return max(types, key=_default_rtol)


def _default_rtol(dtype: torch.dtype) -> float:
    return DEFAULT_RTOL.get(dtype, torch.finfo(dtype).eps if dtype.is_floating_point else 0.0)


def _depth_factor(precision: torch.dtype, arithmetic: Arithmetic) -> float:
    is_short = precision.itemsize <= 2
    return max(1.0, math.sqrt(arithmetic.operators / _SHALLOW_OPERATORS)) if is_short else 1.0


def _rounding(precision: torch.dtype, arithmetic: Arithmetic, values: int) -> float:
    """The mean relative error that honest rounding may cause."""
    if precision.itemsize > 2 or arithmetic.tf32:  # for TF32, the operators were not counted
        share = _WIDE_ROUNDING_SHARE if values >= _MANY_VALUES and not arithmetic.tf32 else 1
        return share * _default_rtol(precision)
    epsilons = max(_FEWEST_EPSILONS, _EPSILONS_PER_OPERATOR * math.sqrt(arithmetic.operators))
    return epsilons * torch.finfo(precision).eps * (1 if values >= _MANY_VALUES else 3)


def _find_wrong_values(
    expected: torch.Tensor,
    actual: torch.Tensor,
    rtol: float,
    atol: float,
    is_default: bool,
    into: Closeness,
) -> torch.Tensor:
    """Returns their places, and notes the largest errors."""
    places = [torch.zeros(0, dtype=torch.int64, device="cpu")]
    for chunk, (old, new) in enumerate(
        zip(expected.split(_CHUNK), actual.split(_CHUNK), strict=True)
    ):
        error, size = errors(old, new)
        if not len(size):
            continue
        into.max_error = max(into.max_error, float(error.max()))
        relative = float((error / (size + (into.magnitude or 1.0))).max())
        into.relative_error = max(into.relative_error, relative)
        allowed = atol + rtol * size
        if is_default and _is_float(old) != _is_float(new):
            # A float must still name the same whole number, as far as its type can hold that.
            whole, inexact = (new, old) if _is_float(old) else (old, new)
            allowed = allowed.clamp(max=0.49) + errors(whole, whole.to(inexact.dtype))[0]
        places.append((error > allowed).nonzero()[:, 0] + chunk * _CHUNK)
    return torch.cat(places)


def _without_cancellations(
    expected: torch.Tensor, wrong: torch.Tensor, actual: torch.Tensor, rtol: float
) -> torch.Tensor:
    """Removes from `wrong` the places whose error is rounding noise for their row or column.

    A small value in a row or a column of large ones has their rounding error.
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
    """The controls are the answer to another input, and the right values in the wrong places."""
    places = _sample_places(len(expected))
    old, is_many = expected[places], len(expected) >= _MANY_VALUES
    error = mean_error(old, actual[places], into.magnitude)
    controls = {"the answer to another input": control} if control is not None else {}
    if is_many and is_default:
        controls["the right values in another order"] = expected
    for name, values in controls.items():
        wrong = old[_shuffled(len(old))] if values is expected else values[places]
        # An output that is rightly constant has no wrong control.
        if (gap := mean_error(old, wrong, into.magnitude)) and error > CONTROL_SHARE * gap:
            if is_default and error > rounding:
                into.problem = (
                    f"is hardly closer to the baseline's than a wrong answer, such as {name}"
                )
                return
            into.tells_apart &= not (is_many and gap > rounding)
    if not (is_default and is_many) or old.is_complex() or actual.is_complex():
        return
    signs = ((widened(actual[places]) - widened(old)) * old.sign()).sign()
    is_one_sided = abs(float(signs.nansum())) > (2 * _ONE_SIDED_SHARE - 1) * len(signs)
    is_loose = rtol >= DEFAULT_RTOL[torch.float16]
    if (is_loose or is_one_sided) and error > max(
        rounding, rtol * (_MEAN_SHARE if is_loose else _ONE_SIDED_RTOL_SHARE)
    ):
        into.problem = "differs from the baseline's by more, on average, than rounding explains"


def mean_error(expected: torch.Tensor, actual: torch.Tensor, magnitude: float) -> float:
    """The root mean square of the errors, each relative to its value and the typical magnitude."""
    error, size = errors(expected, actual)
    return float((error / (size + (magnitude or 1.0))).clamp(max=1).square().mean().sqrt())


def _wrong_slice(
    expected: torch.Tensor, actual: torch.Tensor, noise: float, found: Closeness
) -> str:
    """Looks for a row, column or channel of small values that are no closer than zeros would be."""
    noise *= _SLICE_ROUNDING_SHARE
    if found.max_error <= noise or expected.dim() < 2:
        return ""
    error, size = (each.view(expected.shape) for each in errors(*aligned(expected, actual)))
    for axis, length in enumerate(expected.shape):
        if length > 1 and expected.numel() // length >= _MIN_SLICE_VALUES:
            others = [each for each in range(expected.dim()) if each != axis]
            mean, content = error.mean(others), size.mean(others)
            is_filled = size.count_nonzero(others) * length > expected.numel() * 0.9
            if expected.numel() // length < _MANY_VALUES:  # so few may all be small by chance
                is_filled &= mean > _FEW_VALUES_FACTOR * mean.median()
            is_wrong = is_filled & (mean > noise) & (mean > CONTROL_SHARE * content)
            if is_wrong.any():
                place = ", ".join([":"] * axis + [str(int(is_wrong.nonzero()[0]))])
                return f"is wrong in [{place}], whose values are small beside the others"
    return ""


def _sample_places(count: int) -> torch.Tensor | slice:
    """Chooses the places of a sample at random, since even steps could stay in one column."""
    if count <= _SAMPLE:
        return slice(None)
    return torch.randint(count, (_SAMPLE,), generator=_generator(), device="cpu")


def _shuffled(count: int) -> torch.Tensor:
    return torch.randperm(count, generator=_generator(), device="cpu")


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _distance(start: Numbers | None, now: Numbers) -> float:
    """How far the values have typically moved."""
    if start is None:
        return 0.0
    moves = torch.sub(*map(widened, aligned(start.values, now.values)))
    return _median_size(moves[_sample_places(len(moves))]) or _median_size(moves)


def widened(values: torch.Tensor) -> torch.Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def errors(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Absolute errors and expected magnitudes. NaN and infinity agree only with themselves."""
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
    """The median size of the finite values that are not zero. A mask does not raise it."""
    some = widened(values[_sample_places(len(values))])
    if not len(some := some[(some != 0) & some.isfinite()]):
        return _median_size(widened(values[values != 0]))
    parts = some.abs() if some.is_complex() else some
    of_all = _median_size(parts)
    _, inverse, counts = parts.unique(return_inverse=True, return_counts=True)
    if (is_own := counts[inverse] <= max(1, _FILLING_SHARE * len(parts))).any():
        parts = parts[is_own]
    # A mask that is added leaves different values, but they differ no more than the others do.
    spread = (parts - parts[_shuffled(len(parts))]).abs()
    spread = spread[spread > 0]
    near = float(spread.quantile(0.25)) if len(spread) >= _MANY_VALUES else math.inf
    return min(of_all, _median_size(parts), 4 * max(near, float(parts.abs().min())))


def _median_size(values: torch.Tensor) -> float:
    sizes = values.abs()
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    return float(sizes.median()) if len(sizes) else 0.0


def aligned(expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Flat values at the same places. Two sparse tensors are never made dense."""
    if not (
        expected.is_sparse and actual.is_sparse and expected.sparse_dim() == actual.sparse_dim()
    ):
        return expected.to_dense().flatten(), actual.to_dense().flatten()
    places = torch.cat([expected.indices(), actual.indices()], dim=1)

    def spread(*parts: torch.Tensor) -> torch.Tensor:
        values = torch.cat([widened(part) for part in parts])
        union = torch.sparse_coo_tensor(places, values, expected.shape, check_invariants=False)
        return union.coalesce().values().flatten()

    a, b = expected.values(), actual.values()
    return spread(a, torch.zeros_like(b)), spread(torch.zeros_like(a), b)
