"""Explains a mismatch: where two arrays differ most, the likely cause, and a tolerance to try."""

import math
from collections.abc import Mapping

import torch

from benchlib.checks.closeness import Closeness, aligned, errors, rms_relative_error, widened
from benchlib.checks.snapshots import Numbers

# A cause is named if it leaves less than this share of the error.
_EXPLAINED_SHARE = 0.05
# Two sorted arrays hold the same values if they differ by at most this many epsilons.
_ORDER_EPSILONS = 2
# Rounding in a long or ill-conditioned computation can reach this many times the default tolerance.
_MAX_ROUNDING_FACTOR = 30
# A larger tolerance than this would pass many wrong answers.
_MAX_SUGGESTED_RTOL = 0.2
# Even in bfloat16, rounding leaves the mean error below this share.
_MAX_MEAN_ROUNDING = 0.02
# Sorting a larger output would hold up the run.
_MAX_SORTED_VALUES = 1 << 24


def explain(old: Numbers, new: Numbers, found: Closeness, siblings: list[Numbers]) -> str:
    """Return the sentences that follow the statement of a mismatch.

    `old` is the baseline's array, and `new` is the variant's. `siblings` are the other parts of the
    output, which agree.
    """
    expected, actual = aligned(old.values, new.values)
    error, size = errors(expected, actual)
    worst = int((error / (size + (found.magnitude or 1.0))).argmax())
    actual_text, expected_text = _shown(actual[worst].item()), _shown(expected[worst].item())
    values = f"{actual_text}, and the baseline's is {expected_text}"
    if old.values.dim() and not old.values.is_sparse:
        index = [int(i) for i in torch.unravel_index(torch.tensor(worst), old.values.shape)]
        example = f"At {index}, it is {values}."
    else:
        example = f"It is {values}."
    advice = _cause(old, new, error, siblings) or _rounding(old, new, found)
    return f"{example} {advice}".strip()


def _shown(value: complex) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _cause(old: Numbers, new: Numbers, error: torch.Tensor, siblings: list[Numbers]) -> str:
    """Describe the pattern in the difference, or return an empty string if there is none."""
    expected, actual = (widened(each) for each in aligned(old.values, new.values))

    if not actual.any():
        return "It holds only zeros."
    if count := int((~actual.isfinite() & expected.isfinite()).sum()):
        return f"It has NaN or inf in {count:,} of its values." if len(actual) > 1 else ""
    is_integer = not (old.values.is_floating_point() or old.values.is_complex())
    if is_integer and any(_are_ties(old.values, new.values, each.values) for each in siblings):
        return (
            "If these are indices, as from `sort` or `topk`, they may be ties that were taken in "
            "another order. To allow that, pass your own function as `check`."
        )
    is_real = not (expected.is_complex() or actual.is_complex())
    if is_real and 1 < len(expected) <= _MAX_SORTED_VALUES:
        if _is_reordered(expected, actual, error, (old.precision, new.precision)):
            ties = " For indices, ties can cause that." if is_integer else ""
            return f"The values are the same, in another order.{ties}"
        if cause := _factor_or_shift(expected, actual, error):
            return cause
    if old.precision.is_floating_point != new.precision.is_floating_point:
        new_dtype, old_dtype = (str(each.precision).removeprefix("torch.") for each in (new, old))
        return f"Its dtype is {new_dtype}, and the baseline's is {old_dtype}."
    return ""


def _is_reordered(
    expected: torch.Tensor,
    actual: torch.Tensor,
    error: torch.Tensor,
    precisions: tuple[torch.dtype, torch.dtype],
) -> bool:
    gaps, sizes = errors(expected.sort().values, actual.sort().values)
    # Any two samples of one distribution are close once they are sorted. So the sorted values
    # count as equal only if they differ by no more than rounding.
    epsilon = max(torch.finfo(p).eps if p.is_floating_point else 0 for p in precisions)
    epsilon = min(epsilon, torch.finfo(torch.float32).eps)  # 16 bits would hide too much
    is_equal = (gaps <= _ORDER_EPSILONS * epsilon * (sizes + sizes.mean())).all()
    return bool(is_equal and gaps.sum() < _EXPLAINED_SHARE * error.sum())


def _factor_or_shift(expected: torch.Tensor, actual: torch.Tensor, error: torch.Tensor) -> str:
    def explains(changed: torch.Tensor) -> bool:
        return bool(errors(changed, actual)[0].sum() < _EXPLAINED_SHARE * error.sum())

    is_finite = expected.isfinite() & actual.isfinite()
    a, b = expected[is_finite], actual[is_finite]
    if len(a) <= 2:  # so few values may fit by chance
        return ""
    factor = float(a @ b / (a @ a))  # the least-squares fit
    if factor and explains(expected * factor):
        return f"It is the baseline's times {factor:.6g}."
    shift = float((b - a).mean())
    return f"It is the baseline's plus {shift:.4g}." if explains(expected + shift) else ""


def _are_ties(expected: torch.Tensor, actual: torch.Tensor, values: torch.Tensor) -> bool:
    """Return whether two arrays of indices differ only where the sorted `values` are tied.

    A value is tied if it equals its neighbour. The last value may also be tied with one that was
    cut off, as in `topk`.
    """
    if values.shape != expected.shape or values.is_sparse or expected.is_sparse:
        return False
    differs = torch.atleast_1d(expected != actual.to_dense())
    values = torch.atleast_1d(values)
    for axis in range(values.dim()):
        is_tied = (values == values.roll(1, axis)) | (values == values.roll(-1, axis))
        is_tied.select(axis, -1).fill_(True)
        if is_tied[differs].all():
            return True
    return False


def _rounding(old: Numbers, new: Numbers, found: Closeness) -> str:
    """Return a sentence that suggests a tolerance, if rounding could explain the difference."""
    largest = min(_MAX_SUGGESTED_RTOL, _MAX_ROUNDING_FACTOR * found.default_rtol)
    is_small = old.values.is_floating_point() and 0 < found.relative_error < largest
    if not (is_small and found.wrong_values):
        return ""
    if rms_relative_error(*aligned(old.values, new.values), found.magnitude) > _MAX_MEAN_ROUNDING:
        return ""
    # Round the error up to one significant digit.
    step = 10 ** math.floor(math.log10(found.relative_error))
    rtol = math.floor(found.relative_error / step + 1) * step
    dtype = str(new.precision).removeprefix("torch.")
    in_type = "" if old.precision == new.precision else f" in {dtype}"
    return f"Rounding{in_type} could explain that. If it is acceptable, pass rtol={rtol:.1g}."


def siblings_of(path: str, expected: Mapping[str, object], problems: set[str]) -> list[Numbers]:
    """Return the output's other numeric parts that agree with the baseline's."""
    return [
        leaf
        for other, leaf in expected.items()
        if other != path and other not in problems and isinstance(leaf, Numbers)
    ]
